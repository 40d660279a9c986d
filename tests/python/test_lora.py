"""Adapters inside the layer, against FP64."""

import dataclasses
import re

import pytest
import raggedmm
import torch
from harness import NAN, assert_same, fusing
from layer_harness import TOLERANCES, assert_rows_close, assert_same_results
from quantized_harness import FORMATS
from raggedmm import LoRA, Tuning
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from training_harness import FACTORS, Adapted

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORMS = [
    {},
    *[{"rank": rank} for rank in (1, 5, 64, 100, 256)],
    *[{"dtype": dtype} for dtype in (FP16, FP32)],
    *[{"order": order} for order in ("up_first", "interleaved", "two tensors")],
    *[{"factor_layout": layout} for layout in ("column", "spread", "peft")],
    *[{"targets": targets} for targets in (("gate_up",), ("down",))],
    *[{"order": "two tensors", "targets": targets} for targets in (("gate", "up", "down"), ("up",))],
    *[{"routing": routing} for routing in ("odd experts", "all skipped")],
    {"factor_dtype": FP32, "factor_layout": "peft", "scale": 1},
    *[{"dtype": dtype, "scale": 2} for dtype in (BF16, FP16, FP32)],
    {"layout": "column", "bias_dtype": FP32, "activation": "gpt_oss", "order": "interleaved"},
    {"is_list": True, "tokens": 400},
    {"activation": "relu2", "weights_dtype": None},
    {"weight_on_input": True},
    {"hidden": 19, "features": 13, "order": "two tensors"},
    {"size_kind": "counts"},
    {"size_kind": "offs list", "weights_dtype": None},
    {"is_callable": True, "factor_dtype": FP32, "bias_dtype": BF16},
    {"is_callable": True, "order": "two tensors", "size_kind": "counts"},
    {"tokens": 1, "routing": "skewed"},
    {"tokens": 1, "routing": "skewed", "dtype": FP32},
    {"size_kind": "counts", "dtype": FP32, "order": "two tensors"},
    {"tokens": 0},
]


@pytest.mark.parametrize("fields", FORMS, ids=str)
def test_the_output_and_every_gradient(fields, device):
    layer = Adapted(**fields)
    trained = layer.check(device)
    with torch.no_grad():
        assert_same(layer.run(device, ("nothing",))["out"], trained["out"])


def check_fused_adapters(device, **fields):
    """Each adapter's term is a stage of its product, whether that has the activation or not."""
    layer = Adapted(**fields)
    with fusing():
        expected = dataclasses.replace(layer, tuning=Tuning(fuse_activation=False)).check(device)
    for fuse_gather in (False, True):
        with fusing("activation", "gradient"):
            found = dataclasses.replace(layer, tuning=Tuning(fuse_gather=fuse_gather)).run(device)
        assert_same_results(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["row", "column"])
@pytest.mark.parametrize("order", ["gate_first", "up_first", "interleaved"])
@pytest.mark.parametrize(("tokens", "rank"), [(3, 16), (700, 5), (2000, 80), (500, 256)])
def test_the_activation_stays_fused(tokens, rank, order, layout):
    scale = 1.5 if layout == "column" else 0.5
    check_fused_adapters(
        "cuda", tokens=tokens, rank=rank, scale=scale, order=order, layout=layout, hidden=328, features=200
    )


@pytest.mark.parametrize("name", [*FACTORS, "x", "weights"])
def test_a_gradient_is_the_same_when_it_is_the_only_one(name, device):
    layer = Adapted(order="two tensors", targets=("gate", "up", "down"))
    assert_same(layer.run(device, (name,))[name], layer.run(device)[name])


@pytest.mark.parametrize("format", FORMATS)
def test_over_quantized_weights(format, device):
    for fields in ({"is_prepared": True, "tokens": 300}, {"order": "two tensors", "is_list": True}):
        Adapted(
            hidden=160,
            features=96,
            format=format,
            activation="relu2" if "tokens" in fields else "reglu2",
            **fields,
        ).check(device)


@pytest.mark.parametrize("tokens", [5, 300])
def test_an_adapter_reads_activations_before_they_are_quantized(tokens, device):
    """With weights of zeros, only the adapters are left."""
    layer = Adapted(tokens=tokens, hidden=128, features=128, format="fp8_128x128")
    leaves = layer.leaves(layer.values()[0], device)
    function, keywords = layer.arguments(leaves | {name: 0 * leaves[name] for name in ("gate", "up", "down")})
    expected = function(**keywords)
    assert expected.abs().sum() > 0
    assert_same(function(**keywords, activation_format="fp8_1x128"), expected)


@pytest.mark.parametrize(
    "fields",
    [{}, {"tokens": 700}, {"is_callable": True}, {"format": "mxfp4", "hidden": 64, "features": 96}],
    ids=str,
)
@pytest.mark.parametrize("zero", ["a", "b", "scale"])
def test_an_adapter_of_zeros_changes_no_bit(fields, zero, device):
    class Idle(Adapted):
        def leaves(self, values, device):
            own = super().leaves(values, device)
            return own | {
                name: 0 * own[name] for name in FACTORS if name in own and name.endswith("_" + zero)
            }

    layer = Idle(scale=0 if zero == "scale" else 1.5, bias_dtype=FP32, **fields)
    found = layer.run(device)
    plain = dataclasses.replace(layer, targets=()).run(device)
    assert_same_results({name: found[name] for name in plain}, plain)


def test_tuning_and_the_batch_change_no_bit(device):
    layer = Adapted(tokens=500)
    expected = layer.run(device)
    for tuning in (Tuning(fuse_activation=False), Tuning(max_sms=1)):
        assert_same_results(dataclasses.replace(layer, tuning=tuning).run(device), expected)
    function, keywords = layer.arguments(layer.leaves(layer.values()[0], device))
    one = {name: keywords[name][7:8] for name in ("x", "topk_ids", "topk_weights")}
    assert_same(function(**keywords | one), expected["out"][7:8])


def test_nan_in_an_idle_expert_s_adapter_reaches_nothing(device):
    layer = Adapted(routing="odd experts")
    leaves = layer.leaves(layer.values()[0], device)
    function, keywords = layer.arguments(leaves)
    expected = function(**keywords)
    for name in leaves.keys() & FACTORS:
        leaves[name][2] = NAN
    assert_same(function(**layer.arguments(leaves)[1]), expected)


def call_of(device, **fields):
    layer = Adapted(routing="skewed", **fields)
    function, keywords = layer.arguments(layer.leaves(layer.values()[0], device))
    for name in ("gate_up_lora", "down_lora"):
        a, b, scale = keywords[name]
        keywords[name] = LoRA(a.detach().requires_grad_(), b.detach().requires_grad_(), scale)
    return function, keywords


def results_of(function, keywords):
    out = function(**keywords)
    factors = [*keywords["gate_up_lora"][:2], *keywords["down_lora"][:2]]
    return dict(enumerate([out, *torch.autograd.grad(out, factors, torch.ones_like(out))]))


@pytest.mark.parametrize("is_callable", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile(backend, is_callable, device):
    torch.compiler.reset()
    function, keywords = call_of(
        device, is_callable=is_callable, factor_layout="peft", factor_dtype=FP32, scale=2
    )
    expected = results_of(function, keywords)
    found = results_of(torch.compile(function, fullgraph=True, backend=backend), keywords)
    for name in expected:
        assert_rows_close(found[name], expected[name], TOLERANCES[BF16] if is_callable else 0)


def test_checkpointing(device):
    function, keywords = call_of(device)
    found = results_of(lambda **given: checkpoint(function, use_reentrant=False, **given), keywords)
    assert_same_results(found, results_of(function, keywords))


@pytest.mark.gpu
def test_a_graph_replays_with_other_ids():
    function, keywords = call_of("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = results_of(function, keywords)
    keywords["topk_ids"].copy_(keywords["topk_ids"].flip(0))
    graph.replay()
    assert_same_results(found, results_of(function, call_of("cuda")[1] | {"topk_ids": keywords["topk_ids"]}))


def test_only_narrow_rows_are_kept_and_frozen_weights_cost_no_product(device):
    function, keywords = call_of(device)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        function(**keywords)
    given = [*keywords.values(), *keywords["gate_up_lora"], *keywords["down_lora"]]
    assert [each.shape for each in kept if not any(each is own for own in given)] == [(100, 256)]
    with FlopCounterMode(display=False) as counter:
        results_of(function, keywords)
    first, second = 72 * 176, 88 * 72
    adapters = 16 * (72 + 176 + 88 + 72)
    assert counter.get_total_flops() == 2 * 100 * (first + 2 * second + 3 * adapters - 16 * 72)


def changed(keywords, **parts):
    return {"down_lora": keywords["down_lora"]._replace(**parts)}


@pytest.mark.parametrize("is_callable", [False, True])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda own: {"down_lora": tuple(own["down_lora"])},
            TypeError,
            "down_lora is tuple, expected a LoRA",
        ),
        (
            lambda own: {"gate_up_lora": own["down_lora"]},
            ValueError,
            "gate_up_lora.a has shape [5, 16, 88], expected [5, r, 72]",
        ),
        (lambda own: changed(own, a=None), TypeError, "down_lora.a is NoneType"),
        (lambda own: changed(own, a=torch.ones(5, 0, 88)), ValueError, "with r from 1 to 4096"),
        (
            lambda own: changed(own, b=torch.ones(5, 72, 8)),
            ValueError,
            "down_lora.b has shape [5, 72, 8], expected [5, 72, 16]",
        ),
        (lambda own: changed(own, b=torch.ones(5, 72, 16).half()), ValueError, "down_lora.b has dtype"),
        (lambda own: changed(own, scale=NAN), ValueError, "down_lora.scale is nan"),
        (lambda own: changed(own, scale=torch.ones(())), TypeError, "down_lora.scale is Tensor"),
    ],
)
def test_a_bad_adapter_is_refused(change, error, message, is_callable):
    function, keywords = call_of("cpu", is_callable=is_callable)
    with pytest.raises(error, match=re.escape(message)), raggedmm.record_launches() as launches:
        function(**keywords | change(keywords))
    assert launches == []
