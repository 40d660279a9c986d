"""What only INT4 has: group sizes, zero points, scales in three dtypes, and FP16 rows."""

import io
import itertools
import re

import pytest
import raggedmm
import torch
from harness import NAN, assert_same
from layer_harness import TOLERANCES, assert_rows_close
from quantized_harness import (
    FP16_INTEGER_FORMATS,
    INTEGER_FORMATS,
    Integers,
    QuantizedProduct,
    bytes_of,
    exact_quantized,
    values_of,
)
from raggedmm import QuantizedTensor, QuantizedWeights, grouped_mm, quantize
from test_quantized_layer import QuantizedLayer, dequantized

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
every_dtype = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
every_kind = pytest.mark.parametrize("format", INTEGER_FORMATS + FP16_INTEGER_FORMATS, ids=str)


def random_weights(*shape, group_size, scale_dtype, has_zero_point):
    """Its scales have all their bits, and either sign."""
    blocks = (*shape[:-1], shape[-1] // group_size)
    return QuantizedTensor(
        torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8),
        (torch.randn(blocks) * torch.randint(-6, 6, blocks).exp2()).to(scale_dtype),
        "int4",
        zero_point=torch.randint(17, blocks, dtype=torch.uint8) if has_zero_point else None,
    )


def check_values(dtype, device, tuning=None, is_transposed=False):
    """A product with the identity gives the very weights that the kernel has expanded."""
    for group_size, scale_dtype, has_zero_point, is_prepared in [
        (32, dtype, False, True),
        (128, dtype, True, True),
        (64, FP16 if dtype == BF16 else BF16, True, True),
        (256, dtype, False, False),
    ]:
        stored = random_weights(
            1, 256, 256, group_size=group_size, scale_dtype=scale_dtype, has_zero_point=has_zero_point
        )
        stored.scale[stored.scale.abs() < 2**-14] = 1  # FP16 has no room for such a scale's last bits
        weights = stored.to(device).prepare() if is_prepared else stored.to(device)
        eye = torch.eye(256, dtype=dtype, device=device).requires_grad_(is_transposed)
        found = grouped_mm(eye, weights.mT, offs=[256], tuning=tuning)
        found = torch.autograd.grad(found, eye, eye.detach())[0] if is_transposed else found.mT
        assert_same(found, values_of(stored)[0])


@every_dtype
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_value_is_rounded_once(dtype, is_transposed, device):
    check_values(dtype, device, is_transposed=is_transposed)


@every_dtype
def test_fp32_scales_keep_their_bits(dtype, device):
    stored = random_weights(1, 128, 128, group_size=32, scale_dtype=FP32, has_zero_point=True)
    stored.scale.copy_(1 + torch.rand_like(stored.scale))
    found = grouped_mm(torch.eye(128, dtype=dtype, device=device), stored.to(device).mT, offs=[128]).mT.cpu()
    wanted = values_of(stored)[0]
    assert (found != wanted.to(dtype)).float().mean() < 0.01
    assert ((found - wanted).abs() <= wanted.abs() * torch.finfo(dtype).eps * 0.51).all()


@pytest.mark.parametrize(("depth", "group_size", "pitch"), [(512, 128, 4), (2880, 64, 48), (384, 384, 1)])
def test_prepare_pads_only_the_scales_that_kernels_could_not_copy_whole(depth, group_size, pitch):
    weights = random_weights(2, 8, depth, group_size=group_size, scale_dtype=BF16, has_zero_point=True)
    assert weights.prepare().scale.stride(1) == pitch
    assert_same(weights.prepare().dequantize(), weights.dequantize())


@every_kind
def test_every_kind_in_every_form(format, device):
    for fields in (
        {"sizes": (3, 0, 2, 1), "is_prepared": True},
        {"sizes": (20, 0, 33, 1), "is_prepared": True, "layout": "odd", "is_slabs": True},
        {"sizes": (300, 129), "is_list": True, "layout": "column"},
        {"out_dtype": FP32, "accumulate": True, "bias_dtype": FP32, "layout": "padded"},
    ):
        product = QuantizedProduct((None, format), k=384, **fields)
        product.check(device)
        product.check_input_gradient(device)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("symmetric", [True, False])
def test_quantize_clips_nothing_and_rounds_to_the_nearest(dtype, symmetric, device):
    x = (torch.randn(2, 1, 9, 1152) * torch.randn(9, 1).exp() + torch.randn(9, 1)).to(dtype)
    for group_size in (32, 64, 128, 1152):
        found = quantize(x.to(device), "int4", group_size=group_size, symmetric=symmetric)
        assert (found.scale.dtype, found.scale.shape[-1]) == (dtype, 1152 // group_size)
        assert (found.zero_point is None) == symmetric
        groups = x.float().unflatten(-1, (-1, group_size))
        below, above = -groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        step = torch.maximum(below / 8, above / 7) if symmetric else below / 15 + above / 15
        assert_same(found.scale, step)
        errors = (values_of(found).view_as(groups) - groups).abs().amax(-1)
        assert (errors <= step * (0.5 + 16 * torch.finfo(dtype).eps)).all()
        on_cpu = quantize(x, "int4", group_size=group_size, symmetric=symmetric)
        assert bytes_of(found.data).equal(bytes_of(on_cpu.data))
        for each in (found, found.prepare()):
            assert_same(each.dequantize(dtype), values_of(on_cpu).float())


@pytest.mark.parametrize("symmetric", [True, False])
def test_quantize_keeps_zeros_and_a_nan_in_their_groups(symmetric, device):
    x = torch.randn(2, 3, 128)
    x[0, 0, :32], x[0, 1, 40], x[0, 2, 127], x[1, 2] = 0, NAN, -torch.inf, NAN
    counts = torch.tensor([3, 2], device=device)
    values = quantize(x.to(device), "int4", symmetric=symmetric, counts=counts).dequantize()
    assert not values[0, 0, :32].any()
    assert not values[1, 2].any()
    assert values.isnan().view(-1, 32).sum(1).tolist() == [32 * (group in (5, 11)) for group in range(24)]


@every_dtype
def test_the_layer_its_gradients_and_adapters(dtype, device):
    for fields, symmetric in itertools.product(
        [{"tokens": 3}, {"tokens": 400, "order": "two tensors"}, {"is_list": True}, {"is_callable": True}],
        [True, False],
    ):
        format = Integers(64, not symmetric, dtype=dtype)
        layer = QuantizedLayer(hidden=128, pair=(None, format), is_prepared=symmetric, **fields)
        function, keywords = layer.call(device)
        a, b = (torch.randn(layer.experts, *shape, device=device) / 8 for shape in ((8, 192), (128, 8)))
        keywords["down_lora"] = raggedmm.LoRA(a, b, 2)
        leaves = [each.requires_grad_() for each in (keywords["x"], a, b)]
        outs = [function(**each) for each in (keywords, dequantized(keywords))]
        results = [(out, *torch.autograd.grad(out, leaves, outs[1].detach())) for out in outs]
        for found, wanted in zip(*results, strict=True):
            assert_rows_close(found, wanted, TOLERANCES[dtype])


def test_gate_and_up_may_differ(device):
    function, keywords = QuantizedLayer(3, hidden=128, pair=(None, Integers()), order="two tensors").call(
        device
    )
    gate, up = keywords["gate_up"]
    for options in ({"group_size": 128}, {"symmetric": False}):
        keywords["gate_up"] = gate, quantize(up.dequantize(), "int4", **options)
        assert_rows_close(function(**keywords), function(**dequantized(keywords)), TOLERANCES[BF16])


def test_zero_points_travel_with_their_tensor(device):
    weights = quantize(torch.randn(3, 16, 64, device=device).half(), "int4", symmetric=False)
    values, saved = weights.dequantize(), io.BytesIO()
    torch.save(weights.prepare(), saved)
    module = QuantizedWeights(torch.empty_like(weights)).bfloat16()
    module.load_state_dict(QuantizedWeights(weights).state_dict())
    for each in (torch.load(io.BytesIO(saved.getvalue())), module(), weights.mT.mT, weights.cpu()):
        assert_same(each.dequantize(), values)
    assert_same(weights[1:].dequantize(), values[1:])
    with pytest.raises(ValueError, match="zero points"):
        weights.copy_(quantize(values.half(), "int4"))


@pytest.mark.slow
def test_compile(device):
    def run(x, values):
        weights = quantize(values, "int4", group_size=64, symmetric=False)
        return grouped_mm(x, weights.mT, offs=[2, 5]) + weights.dequantize(FP16)[0, :, 0]

    x, values = (torch.randn(shape, device=device).half() for shape in ((5, 128), (2, 8, 128)))
    x.requires_grad_()
    outs = [each(x, values) for each in (torch.compile(run, fullgraph=True, backend="aot_eager"), run)]
    assert_same(*outs)
    assert_same(*[torch.autograd.grad(out.sum(), x)[0] for out in outs])


def test_bad_input_gets_a_message():
    own, x = exact_quantized(Integers(), 2, 4, 256), torch.zeros(3, 256, dtype=BF16)
    data, scale, zero_point = own.data, own.scale, torch.zeros(2, 4, 8, dtype=torch.uint8)
    other = QuantizedTensor(data, scale, "int4", zero_point=zero_point)
    for call, message in [
        (
            lambda: QuantizedTensor(data, scale[..., :3], "int4"),
            "expected [2, 4] and then one of [8, 4, 2, 1]",
        ),
        (lambda: QuantizedTensor(data, scale.double(), "int4"), "scale has dtype torch.float64"),
        (lambda: QuantizedTensor(data[..., :8], scale[..., :1], "int4"), "a multiple of 32 for int4"),
        (lambda: QuantizedTensor(data, scale, "int4", zero_point=zero_point.int()), "expected torch.uint8"),
        (lambda: QuantizedTensor(data, scale, "int4", zero_point=zero_point[0]), "expected [2, 4, 8]"),
        (lambda: QuantizedTensor(data, zero_point, "mxfp4", zero_point=zero_point), "for int4 only"),
        (lambda: quantize(x, "int4", group_size=48), "group_size is 48, expected one of [32, 64, 128, 256]"),
        (lambda: quantize(x, "mxfp4", group_size=32), "group_size is set for mxfp4"),
        (lambda: quantize(x, "int4", rounding="floor"), "expected mxfp8 or mxfp4"),
        (lambda: grouped_mm(x.float(), own.mT, offs=[1, 3]), "float16 by int4"),
        (lambda: grouped_mm(quantize(x, "int4"), own.mT, offs=[1, 3]), "mat_a is int4"),
        (lambda: grouped_mm(x, [own[0].mT, other[1].mT], offs=[1, 3]), "zero points for all or for none"),
        (
            lambda: grouped_mm(
                x, [own[0].mT, quantize(x[:1].repeat(4, 1), "int4", group_size=64).mT], offs=[1, 3]
            ),
            "scale[1] has shape [4, 4], expected [4, 8]",
        ),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            call()
