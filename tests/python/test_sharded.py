"""Expert parallelism, against the layer in one process."""

import datetime
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import raggedmm
import torch
import torch.distributed as dist
import torch.distributed.nn  # before any group is made: see the example
from harness import assert_same
from layer_harness import TOLERANCES, Layer, assert_rows_close

ROOT = Path(__file__).parents[2]
BF16 = torch.bfloat16
# A layer's fields, and the share of its tokens that the ranks before each one have.
CASES = [
    ({}, (0, 0.3, 0.4, 0.9)),
    ({"bias_dtype": torch.float32, "activation": "gpt_oss", "weight_on_input": True}, (0, 0, 0.5, 1)),
    ({"routing": "one expert", "weights_dtype": None}, (0, 1, 1, 1)),  # only the last rank receives
    ({"routing": "all skipped"}, (0, 0.5, 0.5, 0.7)),
    ({"tokens": 0}, (0, 0, 0, 0)),
]


def results(function, values, ids, grad, fields, device):
    leaves = {
        name: value.to(
            device, torch.float32 if "bias" in name or name == "weights" else BF16
        ).requires_grad_()
        for name, value in values.items()
    }
    biases = {}
    if "down_bias" in leaves:
        biases = {"gate_up_bias": (leaves["gate_bias"], leaves["up_bias"]), "down_bias": leaves["down_bias"]}
    out = function(
        leaves["x"],
        ids.to(device),
        leaves.get("weights"),
        (leaves["gate"], leaves["up"]),
        leaves["down"],
        **biases,
        **{name: fields[name] for name in ("activation", "weight_on_input") if name in fields},
    )
    out.backward(grad.to(device, BF16))
    return {"out": out} | {name: leaf.grad for name, leaf in leaves.items()}


def check_case(fields, starts, device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    layer = Layer(**{"tokens": 90, "top_k": 3, "experts": 8} | fields)
    (values, grad), ids = layer.values(), layer.ids()
    cuts = [round(start * layer.tokens) for start in starts[:ranks]] + [layer.tokens]
    tokens, experts = slice(*cuts[rank : rank + 2]), slice(8 * rank // ranks, 8 * (rank + 1) // ranks)

    def own(tensors):
        return {
            name: each[tokens if name in ("out", "x", "weights") else experts]
            for name, each in tensors.items()
        }

    expected = own(results(raggedmm.moe_experts, values, ids, grad, fields, device))
    for capacity in (None, 270):
        sharded = functools.partial(raggedmm.sharded_moe_experts, capacity=capacity)
        actual = results(sharded, own(values), ids[tokens], grad[tokens], fields, device)
        assert_same(actual["out"], expected["out"])
        for name in expected:
            assert_rows_close(actual[name], expected[name], TOLERANCES[BF16], name)


def check_a_capacity_in_a_graph_and_its_overflow(device):
    torch.manual_seed(0)
    ranks = dist.get_world_size()
    x, ids = torch.randn(6, 8, device=device), torch.arange(6, device=device)[:, None] % (2 * ranks)
    weights = [torch.randn(2, rows, 8, device=device) for rows in (16, 8)]
    sharded = functools.partial(raggedmm.sharded_moe_experts, x, ids, None, *weights)
    if ranks < 4:
        assert_same(torch.compile(sharded, fullgraph=True, backend="aot_eager")(capacity=6), sharded())
    if device == "cpu":
        with pytest.raises(ValueError, match="capacity is 1, expected at least"):
            sharded(capacity=1)
        return
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = sharded(capacity=5)
    ids[2] = -1
    graph.replay()
    assert_same(captured, sharded())
    raggedmm.raise_device_errors()
    ids[2] = 0
    graph.replay()
    assert captured.isnan().all(1).tolist() == [False] * 5 + [True]
    with pytest.raises(RuntimeError, match="capacity was too small"):
        raggedmm.raise_device_errors()


def check_a_recipe(device):
    """A rank's rows come in another order, and so only its weights' gradients differ."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    layer = Layer(tokens=40, top_k=3, experts=8)
    (values, grad), ids = layer.values(), layer.ids()
    experts = slice(8 * rank // ranks, 8 * (rank + 1) // ranks)
    own = {name: each if name in ("x", "weights") else each[experts] for name, each in values.items()}
    recipe = raggedmm.BlockFP8()
    expected = results(functools.partial(raggedmm.moe_experts, recipe=recipe), values, ids, grad, {}, device)
    actual = results(
        functools.partial(raggedmm.sharded_moe_experts, recipe=recipe), own, ids, grad, {}, device
    )
    assert_same(actual["out"], expected["out"])
    assert_rows_close(actual["down"], ranks * expected["down"][experts], 2**-3)


def check_quantized_weights_in_a_subgroup(device):
    group, _ = dist.new_subgroups(min(2, dist.get_world_size()))
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    torch.manual_seed(0)
    weights = [raggedmm.quantize(torch.randn(4, rows, 64, device=device), "mxfp4") for rows in (128, 64)]
    torch.manual_seed(dist.get_rank())
    x, ids = torch.randn(20, 64, dtype=BF16, device=device), torch.randint(4, (20, 2), device=device)
    own = [each[4 * rank // ranks : 4 * (rank + 1) // ranks] for each in weights]
    assert_same(
        raggedmm.sharded_moe_experts(x, ids, None, *own, group=group),
        raggedmm.moe_experts(x, ids, None, *weights),
    )


def check_parameter_lists(device):
    torch.manual_seed(0)
    x, ids = torch.randn(9, 8, device=device), torch.randint(2 * dist.get_world_size(), (9, 2), device=device)
    stacks = [torch.randn(2, rows, 8, device=device, requires_grad=True) for rows in (16, 8)]
    lists = [torch.nn.ParameterList(list(each.detach())) for each in stacks]
    actual, expected = (raggedmm.sharded_moe_experts(x, ids, None, *each) for each in (lists, stacks))
    assert_same(actual, expected)
    (actual + expected).sum().backward()
    assert_same(lists[1][1].grad, stacks[1].grad[1])


def check_that_every_rank_hears_of_a_disagreement():
    ids, weights = torch.zeros(3, 1, dtype=torch.int64), (torch.ones(1, 16, 8), torch.ones(1, 8, 8))
    with pytest.raises(
        ValueError, match=r"x on rank \d has width 8, dtype torch.float32 and (a|no) gradient"
    ):
        raggedmm.sharded_moe_experts(
            torch.ones(3, 8, requires_grad=dist.get_rank() == 1), ids, None, *weights
        )


def run_rank(rank, ranks, device, store):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo", f"file://{store}", datetime.timedelta(seconds=60), ranks, rank
    )
    for fields, starts in CASES:
        check_case(fields, starts, device)
    check_a_recipe(device)
    check_quantized_weights_in_a_subgroup(device)
    check_parameter_lists(device)
    check_a_capacity_in_a_graph_and_its_overflow(device)
    if ranks > 1:
        check_that_every_rank_hears_of_a_disagreement()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "where"), [(2, "cpu"), (4, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)]
)
def test_each_rank_gets_its_part_of_the_whole_layer(ranks, where, tmp_path):
    torch.multiprocessing.spawn(run_rank, (ranks, where, tmp_path / "store"), ranks)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({}, ValueError, "there is no process group"),
        ({"down": []}, ValueError, "down has no experts"),
        ({"down": None}, TypeError, "down is NoneType"),
        (
            {"topk_weights": torch.ones(3, 2)},
            ValueError,
            r"topk_weights has shape \[3, 2\], expected \[3, 1\]",
        ),
        ({"offs": [3]}, TypeError, "offs is given"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(change, error, message):
    arguments = {
        "x": torch.ones(3, 8),
        "topk_ids": torch.zeros(3, 1, dtype=torch.int64),
        "topk_weights": None,
    }
    with pytest.raises(error, match=message):
        raggedmm.sharded_moe_experts(
            **arguments | {"gate_up": torch.ones(1, 16, 8), "down": torch.ones(1, 8, 8)} | change
        )


@pytest.mark.slow
def test_the_example_learns():
    launcher = (
        "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    )
    result = subprocess.run(
        [
            sys.executable,
            *launcher.split(),
            "--nproc-per-node=2",
            ROOT / "examples/expert_parallel.py",
            "--steps=40",
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    first, *_, last = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert last < first / 2
