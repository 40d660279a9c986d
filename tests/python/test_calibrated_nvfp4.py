"""The NVFP4 layer with `activation_scales`."""

import functools

import pytest
import raggedmm
import torch
from harness import NAN, assert_same
from layer_harness import assert_rows_close, poison_free_memory
from quantized_harness import values_of
from raggedmm import Tuning, quantize
from test_quantize import nearest
from test_quantized_layer import QuantizedLayer

BF16 = torch.bfloat16
NVFP4 = "nvfp4"
LARGEST = 6 * 448
LIMITS = (2.3, 1.7)  # which some of the tokens' values pass, and some activations
FUSIONS = [
    {"order": "up_first", "features": 144, "bias_dtype": torch.float32, "tokens": 220},
    {"order": "interleaved", "activation": "gpt_oss", "features": 80},
    {"order": "two tensors", "features": 16, "size_kind": "counts", "is_list": True},
    {"tokens": 1, "routing": "skewed", "weight_on_input": True},
]


def calibrated(device, limits=LIMITS, **fields):
    function, keywords = QuantizedLayer(**{"experts": 2} | fields, pair=(NVFP4, NVFP4)).call(device)
    return function, keywords | {"activation_scales": torch.tensor(limits, device=device) / LARGEST}


def rounded(values, global_scale):
    """In FP64, by ml_dtypes."""
    blocks = values.double().unflatten(-1, (-1, 16))
    scales = nearest(blocks.abs().amax(-1, keepdim=True) / (6 * global_scale), "fp8") * global_scale
    return (nearest((blocks / scales).nan_to_num(), NVFP4) * scales).flatten(-2)


def check_by_the_rule(device):
    function, keywords = calibrated(device, activation="reglu2", size_kind="counts", routing="skewed")
    scales, counts = keywords["activation_scales"].tolist(), keywords["counts"].tolist()

    def project(rows, name, index):
        assert rows.abs().max() > LIMITS[index]
        parts = zip(rounded(rows, scales[index]).split(counts), values_of(keywords[name]), strict=True)
        return torch.cat([own @ weights.mT for own, weights in parts]).to(BF16).float()

    gate, up = project(keywords["x"].cpu(), "gate_up", 0).chunk(2, 1)
    rows = project((gate.relu().square() * up).to(BF16), "down", 1)
    expected = rows * keywords["row_weights"].cpu()[:, None]
    found, dynamic = (function(**keywords | own).cpu() for own in ({}, {"activation_scales": None}))
    # A sum that rounds the other way may change a code.
    assert (found - expected).norm() < expected.norm() / 100 < (dynamic - expected).norm() / 10


def test_the_layer_follows_the_rule_and_saturates(device):
    check_by_the_rule(device)


def check_fusion(device, tuning, **fields):
    """Returns the kernels that ran with `tuning`."""
    function, keywords = calibrated(device, **fields)
    poison_free_memory(device)
    with raggedmm.record_launches() as launches:
        found = function(**keywords | {"tuning": tuning})
    assert_same(found, function(**keywords | {"tuning": Tuning(fuse_activation=False)}))
    assert found.abs().sum() > 0
    return [each.kernel for each in launches]


@pytest.mark.gpu
@pytest.mark.parametrize("fields", FUSIONS, ids=str)
def test_fusing_changes_no_bit(fields):
    for tuning in (None, Tuning(fuse_activation=True)):
        check_fusion("cuda", tuning, **fields)


def test_a_token_has_the_same_bits_in_any_batch(device):
    function, keywords = calibrated(device, tokens=300)
    keywords["x"][-1], keywords["x"][-2] = 1e4, NAN
    whole = function(**keywords)
    assert whole[:-2].isfinite().all()
    for tokens in (1, 7):
        few = {name: keywords[name][:tokens] for name in ("x", "topk_ids", "topk_weights")}
        assert_same(function(**keywords | few), whole[:tokens])


def test_every_way_to_the_layer_takes_them(device):
    function, keywords = calibrated(device, activation="relu2")
    expected, x, scales = function(**keywords), keywords["x"], keywords["activation_scales"]
    for change in (
        {"activation": lambda pre: pre.float().relu().square()},
        {"activation_scales": scales.repeat_interleave(3)[::3]},
        {"x": quantize(x, NVFP4, global_scale=scales[0]), "activation_format": None},
        {"x": x.detach().requires_grad_()},
    ):
        assert_same(function(**keywords | change), expected)
    backend = "inductor" if device == "cuda" else "aot_eager"
    for activation in ("relu2", lambda pre: pre.float().relu().square()):
        compiled = torch.compile(function, fullgraph=True, backend=backend)
        assert_same(compiled(**keywords | {"activation": activation}), expected)


def test_a_backward_pass_treats_the_rounding_as_exact(device):
    function, keywords = calibrated(device, limits=(8, 64))
    x = keywords["x"].requires_grad_()
    found, expected = (
        torch.autograd.grad(function(**keywords | own).sum(), x)[0]
        for own in ({}, {"activation_scales": None})
    )
    assert_rows_close(found, expected, 0.3)


def test_a_shared_expert_keeps_its_own_scales(device):
    _, keywords = calibrated(device)
    x, gate_up, down = (keywords[name] for name in ("x", "gate_up", "down"))
    options = {name: keywords[name] for name in ("activation_format", "activation_scales")}
    block = functools.partial(raggedmm.moe_block, top_k=1, shared=(gate_up[0], down[0]), **options)
    out, _, (ids, weights, _) = block(x, x[:2], gate_up, down, return_routing=True)
    shared = raggedmm.grouped_mlp(x, gate_up[:1], down[:1], counts=[len(x)], activation_format=NVFP4)
    assert_same(raggedmm.moe_experts(x, ids, weights, gate_up, down, addend=shared, **options), out)
    assert_same(block(x.detach().requires_grad_(), x[:2], gate_up, down), out)


def check_bad_scales_are_reported(device):
    for limits in ((0, 1), (1, -1), (1, NAN)):
        function, keywords = calibrated(device, limits, tokens=9)
        function(**keywords)
        with pytest.raises(RuntimeError, match="global_scale was bad"):
            raggedmm.raise_device_errors()


@pytest.mark.gpu
def test_a_gpu_reports_a_bad_scale():
    check_bad_scales_are_reported("cuda")


def test_bad_input(device):
    function, keywords = calibrated(device)
    scales = keywords["activation_scales"]
    cases = [
        ({"activation_format": None}, "activation_scales is given and activation_format is None"),
        ({"activation_scales": scales[:1]}, r"activation_scales has shape \[1\] .* expected \[2\]"),
        ({"activation_scales": scales.double()}, "dtype torch.float64, expected .* torch.float32"),
        ({"activation_scales": scales.clone().requires_grad_()}, "activation_scales requires grad"),
        (
            {"activation_scales": torch.tensor([1, 0.0])},
            r"\[1\] is 0, expected a pos" if device == "cpu" else "is on cpu",
        ),
    ]
    for change, message in cases:
        with pytest.raises(ValueError, match=message):
            function(**keywords | change)
    with pytest.raises(TypeError, match="activation_scales is tuple, expected a Tensor"):
        function(**keywords | {"activation_scales": (1.0, 1.0)})
