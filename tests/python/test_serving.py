"""What engines ask of the layer: their own buffers, an addend, a share of the experts, codes, and slabs."""

import functools
import re

import pytest
import raggedmm
import torch
from harness import NAN, Guarded, assert_same, kernels_of, placed
from layer_harness import Layer, activate, poison_free_memory
from quantized_harness import PAIRS
from raggedmm import Tuning, grouped_mlp, moe_experts, quantize, workspace_bytes
from test_quantized_layer import BLOCK_FP8, QuantizedLayer

BF16 = torch.bfloat16
FORMS = [
    {},
    {"tokens": 1, "routing": "skewed"},
    {"size_kind": "counts"},
    {"size_kind": "offs", "weights_dtype": None},
    {"is_callable": True},
    {"is_callable": True, "size_kind": "offs"},
    {"hidden": 37, "dtype": torch.float32},
]
ROW_FORMATS = [pair for pair in PAIRS if pair[0]]


def call_of(device, **fields):
    layer = Layer(**fields)
    return layer.arguments(layer.leaves(layer.values()[0], device))


def gradients(function, keywords, names):
    leaves = {name: keywords[name].detach().requires_grad_() for name in names}
    poison_free_memory(keywords["x"].device)
    out = function(**keywords | leaves)
    return out, *torch.autograd.grad(out, list(leaves.values()), torch.ones_like(out))


def assert_all_same(found, expected):
    for each in zip(found, expected, strict=True):
        assert_same(*each)


def assert_reported(call, device, on_the_cpu, on_a_gpu):
    """Returns the result, if there is one. In the emulator, CPU tensors take the GPU's kernels."""
    if device == "cpu":
        with pytest.raises(ValueError, match=re.escape(on_the_cpu)):
            call()
        return None
    result = call()
    with pytest.raises(RuntimeError, match=on_a_gpu):
        raggedmm.raise_device_errors()
    return result


@pytest.mark.parametrize("fields", FORMS, ids=str)
def test_out_may_be_anywhere_or_an_input(fields, device):
    function, keywords = call_of(device, **fields)
    x, expected = keywords["x"], function(**keywords)
    for layout in ("row", "spread"):
        out = Guarded(x.shape, x.dtype, device, layout)
        assert function(**keywords, out=out.tensor) is out.tensor
        assert_same(out.tensor, expected)
        out.assert_guards_intact()
    addend = torch.randn_like(x)
    with_addend = function(**keywords, addend=addend)
    assert_same(function(**keywords, addend=addend, out=addend), with_addend)
    version = x._version
    assert_same(function(**keywords, out=x), expected)
    assert x._version > version


def check_addend(fields, device):
    """A weight of 1 + 2^-9 leaves bits that a rounding before the addend would lose."""
    function, keywords = call_of(device, **fields | {"top_k": 1, "weights_dtype": None})
    rows = function(**keywords)
    weights = torch.full((len(rows), 1), 1 + 2**-9, device=device)
    keywords |= {"row_weights": weights[:, 0]} if "size_kind" in fields else {"topk_weights": weights}
    for layout in ("row", "spread"):
        addend = placed(-rows + (rows == 0), rows.dtype, device, layout)
        assert_same(function(**keywords, addend=addend), rows * weights + addend)
    addend = torch.randn_like(rows).requires_grad_()
    assert_same(*torch.autograd.grad(function(**keywords, addend=addend), addend, rows), rows)


@pytest.mark.parametrize("fields", FORMS, ids=str)
def test_an_addend_joins_the_sum_before_it_is_rounded(fields, device):
    check_addend(fields, device)


@pytest.mark.parametrize(
    "fields", [{}, {"pair": (None, "mxfp4")}, {"is_list": True}, {"size_kind": "counts"}], ids=str
)
def test_one_workspace_serves_every_smaller_batch(fields, device):
    function, keywords = QuantizedLayer(**{"tokens": 90, "features": 64, "hidden": 64} | fields).call(device)
    size = workspace_bytes(function, **keywords)
    workspace = Guarded((1, size // 2 + 1), BF16, device, "misaligned")
    for tokens in (90, 41, 40, 1, 0) if "size_kind" not in fields else (90,):
        own = keywords | {
            name: keywords[name][:tokens] for name in ("x", "topk_ids", "topk_weights") if name in keywords
        }
        assert workspace_bytes(function, **own) <= size
        assert_same(function(**own, workspace=workspace.tensor), function(**own))
    workspace.assert_guards_intact()
    assert not workspace.tensor.isnan().all()


@pytest.mark.gpu
def test_with_out_and_a_workspace_nothing_is_allocated():
    function, keywords = call_of("cuda")
    own = {
        "out": keywords["x"],
        "workspace": torch.empty(workspace_bytes(function, **keywords), dtype=torch.uint8, device="cuda"),
    }
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    function(**keywords, **own)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def a_share(device, **fields):
    """A call with 5 of 20 experts, and the same with ids that are already local."""
    function, keywords = call_of(device, routing="skewed", **fields)
    expert_map = torch.full((20,), -1, dtype=torch.int32, device=device)
    expert_map[torch.tensor([17, 2, 8, 3, 11])] = torch.arange(5, dtype=torch.int32, device=device)
    ids = (
        torch.arange(keywords["topk_ids"].numel(), device=device).view_as(keywords["topk_ids"]) * 7 + 3
    ) % 20
    return (
        function,
        keywords | {"topk_ids": ids, "expert_map": expert_map},
        keywords | {"topk_ids": expert_map[ids]},
    )


def check_share(fields, device):
    function, mapped, local = a_share(device, **fields)
    names = ("x", "topk_weights", "down")
    expected, pairs = gradients(function, local, names), int((local["topk_ids"] >= 0).sum())
    for capacity in (None, pairs, pairs + 1, 10**6):
        assert_same(function(**mapped, capacity=capacity), expected[0])
        assert_all_same(gradients(function, mapped | {"capacity": capacity}, names), expected)


SHARES = [
    {},
    {"tokens": 1, "top_k": 6},
    {"tokens": 1, "top_k": 6, "layout": "column"},
    {"tokens": 4},
    {"is_callable": True},
    {"order": "two tensors"},
]


@pytest.mark.parametrize("fields", [*SHARES, {"tokens": 9000, "hidden": 8, "features": 8}], ids=str)
def test_an_expert_map_and_a_capacity_change_no_bit(fields, device):
    check_share(fields, device)


@pytest.mark.parametrize("pair", [BLOCK_FP8, ("fp8_row", "fp8_row"), ("nvfp4", "nvfp4")], ids=str)
def test_a_capacity_with_quantized_rows(pair, device):
    function, keywords = QuantizedLayer(pair=pair, tokens=200).call(device)
    pairs = int(((keywords["topk_ids"] >= 0) & (keywords["topk_ids"] < 5)).sum())
    poison_free_memory(device)
    assert_same(function(**keywords, capacity=pairs + 3), function(**keywords))


def test_delayed_gradients_follow_the_map_and_the_slabs(device):
    function, mapped, _ = a_share(device)
    for own, keywords in ((function, mapped | {"capacity": 30}), (grouped_mlp, slabs_of(device)[0])):
        buffers, delay = (
            [torch.zeros_like(keywords[name]) for name in ("gate_up", "down")],
            raggedmm.DelayedGradients(),
        )
        gradients(own, keywords | {"grad_buffers": buffers, "delay": delay}, ["x"])
        delay.run()
        assert_all_same(buffers, gradients(own, keywords, ("gate_up", "down"))[1:])


def test_a_capacity_bounds_the_workspace_and_what_backward_keeps(device):
    function, keywords, _ = a_share(device, tokens=2000, top_k=8)
    assert workspace_bytes(function, **keywords, capacity=4000) < workspace_bytes(function, **keywords) / 3.5
    keywords["x"].requires_grad_()
    out = function(**keywords, capacity=4000)
    assert out.grad_fn.saved_tensors[0].shape == (4000, 2 * 88)


def check_reports(device, emulated=None):
    for fields in ({}, {"tokens": 1, "top_k": 6}):
        function, keywords, _ = a_share(emulated or device, **fields)
        call = functools.partial(function, **keywords)
        for bad in (20, -1):
            keywords["topk_ids"][0, 1] = bad
            message = f"topk_ids[0, 1] is {bad}, expected 0 to 19, as expert_map has 20 entries"
            assert_reported(call, device, message, "outside expert_map")
        keywords["topk_ids"][0, 1], keywords["expert_map"][0] = 0, 5
        assert_reported(call, device, "expert_map[0] is 5, expected -1 to 4", "outside expert_map")
        keywords["expert_map"] = keywords["expert_map"].long().fill_(2**32)
        assert_reported(call, device, "expected -1 to 4", "outside expert_map")

    function, keywords, local = a_share(emulated or device)
    result = assert_reported(
        lambda: function(**keywords, capacity=23),
        device,
        "capacity is 23, expected at least 25",
        "capacity was too small",
    )
    if result is not None:
        is_lost = result.isnan().all(1)
        assert is_lost.nonzero().tolist() == (local["topk_ids"] == 4).any(1).nonzero()[-2:].tolist()
        assert_same(result[~is_lost], function(**keywords)[~is_lost])


def test_a_bad_id_and_an_overflow_are_reported(device):
    check_reports(device)


def check_codes(pair, device):
    for fields in ({}, {"tokens": 1}, {"tokens": 130}, {"size_kind": "counts"}):
        function, keywords = QuantizedLayer(pair=pair, routing="skewed", **fields).call(device)
        expected, codes = function(**keywords), quantize(keywords["x"], pair[0])
        scale = codes.scale.mT.contiguous().mT if codes.scale.dim() == 2 else codes.scale
        shifted = torch.cat((codes.data.view(torch.uint8),) * 2, 1).roll(1, 1)[:, 1 : 1 + codes.data.shape[1]]
        for data in (codes.data, shifted.view(codes.data.dtype)):
            x = raggedmm.QuantizedTensor(data, scale, pair[0], codes.global_scale)
            poison_free_memory(device)
            assert_same(function(**keywords | {"x": x, "activation_format": None}), expected)


@pytest.mark.parametrize("pair", ROW_FORMATS, ids=str)
def test_rows_may_come_quantized(pair, device):
    check_codes(pair, device)


def slabs_of(device, layer=None):
    """A call on slabs whose unused rows are NaN, the same on packed rows, and where those lie."""
    layer = layer or Layer(size_kind="counts", routing="skewed")
    _, packed = (
        layer.call(device)
        if hasattr(layer, "call")
        else layer.arguments(layer.leaves(layer.values()[0], device))
    )
    is_used = torch.arange(32, device=device) < torch.as_tensor(packed["counts"], device=device)[:, None]
    slabs = {
        name: packed[name].new_full((5, 32, *packed[name].shape[1:]), NAN).index_put((is_used,), packed[name])
        for name in ("x", "row_weights")
    }
    return packed | slabs, packed, is_used


def check_slabs(fields, device):
    slabs, packed, is_used = slabs_of(device, Layer(**{"size_kind": "counts", "routing": "skewed"} | fields))
    names = ("x", "row_weights", "down")
    expected = gradients(grouped_mlp, packed, names)
    for capacity in (None, 50):
        *by_row, grad_down = gradients(grouped_mlp, slabs | {"capacity": capacity}, names)
        assert_all_same([*(each[is_used] for each in by_row), grad_down], expected)
        assert not any(each[~is_used].any() for each in by_row)
    assert grouped_mlp(**slabs, out=slabs["x"]) is slabs["x"]
    assert_same(slabs["x"], by_row[0])


@pytest.mark.parametrize(
    "fields",
    [{}, {"size_kind": "counts list"}, {"size_kind": "counts int64", "weight_on_input": True}],
    ids=str,
)
def test_slabs_are_their_packed_rows(fields, device):
    check_slabs(fields, device)


def test_slabs_may_come_quantized_or_take_a_callable(device):
    slabs, packed, is_used = slabs_of(
        device, QuantizedLayer(size_kind="counts", routing="skewed", activation="reglu2")
    )
    expected = grouped_mlp(**packed)
    assert_same(grouped_mlp(**slabs | {"x": quantize(slabs["x"], "fp8_1x128")})[is_used], expected)
    own = grouped_mlp(**slabs | {"activation": lambda pre: activate("reglu2", *pre.float().chunk(2, 1))})
    assert_same(own, grouped_mlp(**slabs))
    slabs["counts"][1] = 33
    assert_reported(lambda: grouped_mlp(**slabs), device, "counts[1] is 33, expected 0 to 32", "counts were")


@pytest.mark.gpu
@pytest.mark.sm90
def test_a_rank_with_few_experts_plans_for_its_own_pairs():
    function, keywords, local = a_share("cuda", tokens=40)
    assert "sm90_bf16_streaming" in kernels_of(lambda: function(**keywords))
    assert "sm90_bf16_streaming" not in kernels_of(lambda: function(**local))


@pytest.mark.slow
def test_compile(device):
    torch.compiler.reset()
    function, keywords, _ = a_share(device)
    keywords |= {"capacity": 30, "addend": keywords["x"].flip(0)}
    workspace = torch.empty(workspace_bytes(function, **keywords), dtype=torch.uint8, device=device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=False)
    expected = gradients(function, keywords, ("x", "addend"))
    assert_all_same(gradients(compiled, keywords, ("x", "addend")), expected)
    compiled(**keywords, out=keywords["x"], workspace=workspace)
    assert_same(keywords["x"], expected[0])
    slabs = slabs_of(device, QuantizedLayer(size_kind="counts", routing="skewed"))[0]
    slabs["x"] = quantize(slabs["x"], "fp8_1x128")
    assert_same(
        torch.compile(grouped_mlp, fullgraph=True, backend="aot_eager")(**slabs), grouped_mlp(**slabs)
    )


def test_bad_input_is_refused_by_name(device):
    _, keywords = QuantizedLayer(routing="skewed").call(device)
    x, ids = keywords["x"], torch.zeros(20, dtype=torch.int32, device=device)
    codes, wide = quantize(x, "fp8_1x128"), x.new_zeros(51, 160)
    needed = workspace_bytes(moe_experts, **keywords)
    for change, error, message in [
        ({"workspace": ids}, ValueError, "workspace has 80 bytes, expected at least"),
        ({"workspace": ids[:0]}, ValueError, "workspace has 0 bytes, expected at least"),
        ({"workspace": ids.new_empty(needed)[::2]}, ValueError, "workspace is not contiguous"),
        ({"workspace": needed}, TypeError, "workspace is int, expected a Tensor"),
        ({"out": wide}, ValueError, "out has shape [51, 160], expected [50, 160]"),
        ({"out": x.float()}, ValueError, "out has dtype float32"),
        ({"out": wide[1:], "x": wide[:-1]}, ValueError, "overlap"),
        ({"out": wide[1:], "addend": wide[:-1]}, ValueError, "overlap"),
        (
            {"out": wide[1:], "x": x.clone().requires_grad_()},
            ValueError,
            "out is given and an argument requires grad",
        ),
        ({"addend": wide}, ValueError, "addend has shape [51, 160], expected [50, 160]"),
        ({"expert_map": ids[:4]}, ValueError, "expert_map has 4 entries, expected one for each expert"),
        ({"expert_map": ids.float()}, ValueError, "expert_map has dtype float32"),
        ({"expert_map": ids[None]}, ValueError, "expert_map has shape [1, 20]"),
        ({"capacity": 0}, ValueError, "capacity is 0, expected 1 to"),
        ({"capacity": 1.5}, TypeError, "capacity is float, expected an int"),
        (
            {"x": codes, "activation_format": "fp8_row"},
            ValueError,
            "activation_format is fp8_row, expected none or that of x",
        ),
        (
            {"x": quantize(x, "mxfp8"), "activation_format": None},
            ValueError,
            "x is mxfp8 and gate_up is fp8_128x128",
        ),
        (
            {"x": codes, "weight_on_input": True},
            ValueError,
            "x is quantized, expected plain values for weight_on_input",
        ),
        (
            {"x": codes, "activation": torch.relu},
            ValueError,
            "x is quantized, expected plain values for a callable",
        ),
        (
            {"x": codes, "addend": x.clone().requires_grad_()},
            ValueError,
            "x is quantized and an argument requires grad",
        ),
        ({"workspace": ids, "tuning": Tuning(max_sms=2)}, ValueError, "workspace has 80 bytes"),
    ]:
        with pytest.raises(error, match=re.escape(message)):
            moe_experts(**keywords | change)
    slabs, packed, _ = slabs_of(device)
    for own, message in [
        (slabs | {"x": slabs["x"][:4], "row_weights": None}, "expected a slab for each of 5 experts"),
        (slabs | {"offs": slabs["counts"], "counts": None}, "expected counts for slabs"),
        (slabs | {"row_weights": packed["row_weights"]}, "row_weights has shape [50], expected [5, 32]"),
        (slabs | {"out": x.new_empty(5, 33, 72)[:, 1:]}, "expected slabs with no gaps"),
        (packed | {"capacity": 9}, "capacity is 9, expected none for rows that are sorted"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            grouped_mlp(**own)
