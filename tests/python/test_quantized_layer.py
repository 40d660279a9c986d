"""The experts layer with quantized weights, against the same steps taken one at a time."""

import dataclasses
import functools
import re
from dataclasses import dataclass

import pytest
import raggedmm
import torch
from harness import NAN, assert_same, fusing, kernels_of
from layer_harness import (
    TOLERANCES,
    UNGATED,
    Layer,
    activate,
    assert_rows_close,
    poison_free_memory,
    running_its_variant,
)
from quantized_harness import (
    FORMATS,
    FP8_PAIRS,
    FP16_INTEGER_FORMATS,
    INTEGER_FORMATS,
    PAIRS,
    Integers,
    exact_quantized,
    quantized_as,
)
from raggedmm import QuantizedTensor, Tuning, quantize
from test_layer import ACTIVATIONS

BF16 = torch.bfloat16
BLOCK_FP8 = FP8_PAIRS[0]


@dataclass(frozen=True)
class QuantizedLayer(Layer):
    hidden: int = 160
    features: int = 192
    pair: tuple = BLOCK_FP8
    is_prepared: bool = False

    def call(self, device):
        """The function and its keywords, with weights whose scales differ from row to row."""
        format = self.pair[1]
        layer = dataclasses.replace(self, is_list=False, dtype=getattr(format, "dtype", self.dtype))
        function, keywords = layer.arguments(layer.leaves(layer.values()[0], device))

        def quantized(weights):
            sizes = 0.5 + torch.arange(weights.shape[1], device=device)[:, None] / weights.shape[1]
            stored = quantized_as(weights * sizes, format)
            stored = stored.prepare() if self.is_prepared else stored
            return list(stored) if self.is_list else stored

        gate_up = keywords["gate_up"]
        keywords["gate_up"] = (
            tuple(map(quantized, gate_up)) if isinstance(gate_up, tuple) else quantized(gate_up)
        )
        return function, keywords | {"down": quantized(keywords["down"]), "activation_format": self.pair[0]}

    def result(self, device):
        function, keywords = self.call(device)
        poison_free_memory(device)
        with running_its_variant(self.tuning):
            return function(**keywords)


def dequantized(keywords):
    def values(weights):
        if isinstance(weights, QuantizedTensor):
            return weights.dequantize(keywords["x"].dtype)
        return type(weights)(values(each) for each in weights)

    return (
        keywords
        | {name: values(keywords[name]) for name in ("gate_up", "down")}
        | {"activation_format": None}
    )


def by_steps(layer, keywords):
    """From quantize and grouped_mm, on the rows that are not skipped."""
    x, ids = keywords["x"], layer.ids().to(keywords["x"].device)
    token, slot = ((ids >= 0) & (ids < layer.experts)).nonzero(as_tuple=True)
    order = ids[token, slot].argsort(stable=True)
    token, slot = token[order], slot[order]
    counts = ids[token, slot].bincount(minlength=layer.experts)
    weights = keywords["row_weights"][:, None] if layer.size_kind else keywords["topk_weights"]
    weights = weights[token, slot, None]

    def project(rows, name):
        rows = quantize(rows, layer.pair[0]) if layer.pair[0] else rows
        return raggedmm.grouped_mm(rows, keywords[name].mT, counts=counts, bias=keywords[f"{name}_bias"])

    pre = project((x[token] * weights).to(BF16) if layer.weight_on_input else x[token], "gate_up").float()
    rows = project(activate("relu2", pre, None).to(BF16), "down").float()
    terms = torch.zeros((*ids.shape, layer.hidden), device=x.device)
    terms[token, slot] = rows if layer.weight_on_input else rows * weights
    return terms.sum(1)


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_the_layer_is_its_steps(pair, device):
    """Squared ReLU is exact, and a sum of two has one order, so the bits are the same."""
    for fields in (
        {},
        {"tokens": 400, "bias_dtype": torch.float32, "is_prepared": True},
        {"tokens": 1, "routing": "skewed", "experts": 40},
        {"tokens": 6},
        {"weight_on_input": True},
        {"size_kind": "counts"},
        {"size_kind": "offs list", "weight_on_input": True},
    ):
        layer = QuantizedLayer(pair=pair, activation="relu2", **fields)
        function, keywords = layer.call(device)
        poison_free_memory(device)
        assert_same(function(**keywords), by_steps(layer, keywords))


@pytest.mark.parametrize(
    "pair", [BLOCK_FP8, FP8_PAIRS[1], (None, "mxfp4"), (None, "nvfp4"), (None, "fp8_128x128")], ids=str
)
def test_every_variant_of_the_layer_is_near_that_with_dequantized_weights(pair, device):
    for fields in (
        *ACTIVATIONS.values(),
        {"order": "interleaved", "activation": "gpt_oss", "bias_dtype": BF16},
        {"order": "up_first", "tokens": 400},
        {"order": "two tensors", "is_list": True, "tokens": 400},
        {"x_layout": "misaligned"},
        {"tokens": 0},
        {"routing": "all skipped"},
    ):
        function, keywords = QuantizedLayer(pair=pair, **fields).call(device)
        assert_rows_close(
            function(**keywords), function(**dequantized(keywords)), 0.12 if pair[0] else TOLERANCES[BF16]
        )


def test_some_weights_may_be_plain(device):
    function, keywords = QuantizedLayer(pair=(None, "mxfp4"), order="two tensors").call(device)
    plain = dequantized(keywords)
    for mixed in ({"down": keywords["down"]}, {"gate_up": (plain["gate_up"][0], keywords["gate_up"][1])}):
        assert_rows_close(function(**plain | mixed), function(**plain), TOLERANCES[BF16])


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name not in ("callable", *UNGATED)])
def test_quantizing_in_the_epilogue_gives_the_bits_of_the_separate_kernels(activation):
    for fields in (
        {"features": 128},
        {"features": 448, "order": "up_first", "hidden": 1184},
        {"features": 320, "order": "two tensors", "is_list": True},
        {"features": 448, "order": "interleaved", "bias_dtype": BF16},
        {"features": 64, "tokens": 3, "experts": 40},
    ):
        layer = QuantizedLayer(**{"tokens": 700} | fields | ACTIVATIONS[activation])
        function, keywords = layer.call("cuda")
        with fusing():
            expected = function(**keywords | {"tuning": Tuning(fuse_activation=False)})
        for max_sms in (2, None):
            poison_free_memory("cuda")
            with fusing("activation"):
                actual = function(**keywords | {"tuning": Tuning(fuse_activation=True, max_sms=max_sms)})
            assert_same(actual, expected)


def check_fusion(layer, device):
    function, keywords = layer.call(device)
    keywords["x"].requires_grad_()
    with fusing():
        expected = function(**keywords | {"tuning": Tuning(fuse_activation=False)})
    poison_free_memory(device)
    with fusing("activation"):
        actual = function(**keywords | {"tuning": Tuning(fuse_activation=True, max_sms=2)})
    assert_same(actual, expected)
    assert_same(*(torch.autograd.grad(out.sum(), keywords["x"])[0] for out in (actual, expected)))


def check_fusion_with_expanded_weights(format, is_prepared, device, of_rows=None):
    for fields in (
        {"order": "interleaved", "activation": "gpt_oss", "bias_dtype": torch.float32, "tokens": 300},
        {"activation": "gelu", "features": 64},
        {"order": "up_first", "features": 160, "bias_dtype": getattr(format, "dtype", BF16)},
        {"order": "two tensors", "features": 96},
        {"order": "two tensors", "is_list": True, "experts": 5},
        {"order": "up_first", "is_list": True},
    ):
        common = {"pair": (of_rows, format), "is_prepared": is_prepared, "experts": 2, "tokens": 40}
        check_fusion(QuantizedLayer(**common | fields), device)


def check_fusion_of_large_fp8_groups(pair, device):
    for fields in (
        {"order": "interleaved", "activation": "gpt_oss", "bias_dtype": torch.float32, "tokens": 300},
        {"order": "up_first", "bias_dtype": BF16},
        {"order": "two tensors", "is_list": True, "features": 64},
        {"activation": "gelu", "features": 320, "bias_dtype": BF16},
    ):
        layer = QuantizedLayer(**{"pair": pair, "experts": 2, "tokens": 70} | fields)
        check_fusion(layer, device)
        function, keywords = layer.call(device)
        assert "sm90_fp8_tall_activation_pair" in kernels_of(functools.partial(function, **keywords))


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize("pair", FP8_PAIRS, ids=str)
def test_large_fp8_groups_fuse_with_the_bits_of_the_separate_kernels(pair):
    check_fusion_of_large_fp8_groups(pair, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize("format", [*FORMATS, *INTEGER_FORMATS, *FP16_INTEGER_FORMATS], ids=str)
def test_fusing_with_expanded_weights_gives_the_bits_of_the_separate_kernels(format, is_prepared):
    check_fusion_with_expanded_weights(format, is_prepared, "cuda")


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize(("format", "name"), [("mxfp4", "w4a16"), ("fp8_128x128", "w8a16")])
def test_large_groups_of_expanded_weights_fuse_the_activation_of_long_reductions(format, name):
    def kernels(**fields):
        function, keywords = QuantizedLayer(pair=(None, format), tokens=700, **fields).call("cuda")
        return kernels_of(lambda: function(**keywords))

    fused, plain = f"sm90_{name}_activation_pair", f"sm90_{name}_pair"
    assert kernels(hidden=2080) == ["sort", fused, plain, "combine"]
    assert fused in kernels(hidden=2080, is_list=True)
    assert kernels(hidden=2048) == ["sort", plain, "activation", plain, "combine"]


@pytest.mark.gpu
@pytest.mark.sm90
def test_large_groups_quantize_in_the_epilogue():
    function, keywords = QuantizedLayer(tokens=700).call("cuda")
    products = ["sm90_fp8_tall_activation_pair", "sm90_fp8_tall_pair"]
    assert kernels_of(lambda: function(**keywords)) == ["sort", "quantize", *products, "combine"]
    assert len(kernels_of(lambda: function(**keywords | {"tuning": Tuning(fuse_activation=False)}))) == 7


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [BLOCK_FP8, FP8_PAIRS[1], ("nvfp4", "nvfp4")], ids=str)
def test_max_sms_holds_for_quantizing_too(pair):
    layer = QuantizedLayer(pair=pair, tokens=700)
    function, keywords = layer.call("cuda")
    with raggedmm.record_launches() as launches:
        limited = function(**keywords | {"tuning": Tuning(max_sms=4)})
    assert_same(limited, function(**keywords))
    assert max(each.blocks for each in launches) == 4


@pytest.mark.parametrize("format", ["fp8_tensor", "nvfp4"])
def test_a_scale_of_the_whole_batch_is_the_documented_exception(format, device):
    function, keywords = QuantizedLayer(pair=(format, format), routing="skewed").call(device)
    expected = function(**keywords)
    assert_same(function(**keywords), expected)
    keywords["x"][-1] *= 1000
    assert not torch.equal(function(**keywords)[:-1], expected[:-1])
    assert f'"{format}"' in raggedmm.moe_experts.__doc__


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_a_nan_stays_in_its_token(pair, device):
    function, keywords = QuantizedLayer(pair=pair, tokens=300, routing="skewed").call(device)
    keywords["x"][7, 3] = NAN
    assert function(**keywords).isnan().any(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize(
    "pair",
    [BLOCK_FP8, ("mxfp4", "mxfp4"), (None, "nvfp4"), (None, Integers()), ("fp8_1x128", "mxfp4")],
    ids=str,
)
def test_a_token_has_the_same_bits_in_any_batch(pair, device):
    function, keywords = QuantizedLayer(pair=pair, tokens=400).call(device)
    expected = function(**keywords)
    for tokens in (1, 9, 60):
        first = {name: keywords[name][:tokens] for name in ("x", "topk_ids", "topk_weights")}
        assert_same(function(**keywords | first), expected[:tokens])


@pytest.mark.parametrize(
    "fields", [{}, {"is_callable": True}, {"is_list": True, "size_kind": "offs"}], ids=str
)
@pytest.mark.parametrize("pair", [BLOCK_FP8, *[(None, format) for format in FORMATS]], ids=str)
def test_gradients_pass_through_frozen_weights(pair, fields, device):
    layer = QuantizedLayer(pair=pair, bias_dtype=torch.float32, is_prepared=True, routing="skewed", **fields)
    function, keywords = layer.call(device)
    names = ("x", "row_weights" if layer.size_kind else "topk_weights", "gate_up_bias", "down_bias")
    leaves = [keywords[name].requires_grad_() for name in names]
    grad = layer.values()[1].to(device, BF16)
    actual, expected = (
        torch.autograd.grad(function(**each), leaves, grad) for each in (keywords, dequantized(keywords))
    )
    for name, found, wanted in zip(names, actual, expected, strict=True):
        assert_rows_close(found, wanted, 0.12 if pair[0] else TOLERANCES[BF16], name)


def test_autocast_leaves_the_scales_alone(device):
    function, keywords = QuantizedLayer().call(device)
    with torch.autocast(device, BF16):
        actual = function(**keywords | {"x": keywords["x"].float()})
    assert_same(actual, function(**keywords))


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields", [{}, {"pair": (None, "mxfp4"), "is_list": True}, {"is_callable": True}], ids=str
)
def test_compile(fields, device):
    function, keywords = QuantizedLayer(**fields).call(device)
    x = keywords["x"].requires_grad_()
    actual, expected = (
        each(**keywords) for each in (torch.compile(function, fullgraph=True, backend="aot_eager"), function)
    )
    assert_same(actual, expected)
    assert_same(*[torch.autograd.grad(each.sum(), x)[0] for each in (actual, expected)])


@pytest.mark.gpu
@pytest.mark.parametrize("fields", [{}, {"tokens": 700}, {"pair": ("nvfp4", "nvfp4")}], ids=str)
def test_a_graph_replays_with_new_routing(fields):
    function, keywords = QuantizedLayer(routing="skewed", **fields).call("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = function(**keywords)
    for lowest, highest in [(0, 5), (1, 2), (-3, 10)]:
        keywords["topk_ids"].random_(lowest, highest)
        graph.replay()
        assert_same(captured, function(**keywords))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_forward_pass_dequantizes_no_weights(format):
    function, keywords = QuantizedLayer(4, hidden=1056, features=544, pair=(None, format)).call("cuda")
    keywords["x"].requires_grad_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    function(**keywords)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before < keywords["down"].data.nbytes / 10


def test_bad_input_gets_a_message(device):
    function, keywords = QuantizedLayer().call(device)
    for changes, message in [
        (
            {"activation_format": "fp8_row"},
            "activation_format is fp8_row and gate_up is fp8_128x128, expected",
        ),
        ({"activation_format": "int8"}, "activation_format is 'int8', expected one of"),
        ({"down": keywords["down"].dequantize()}, "activation_format is fp8_1x128 and down is not quantized"),
        (
            {"x": keywords["x"].float()},
            "x is float32 and gate_up is fp8_128x128, expected bfloat16 by any format",
        ),
        ({"down": keywords["down"].mT}, "down has blocks that do not run along the reduction"),
        (
            {"down": exact_quantized("fp8_128x128", 5, 160, 128).to(device)},
            "expected each expert's to be [2I, H] = [256, 160]",
        ),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            function(**keywords | changes)
