"""The input gradient, straight from quantized weights."""

import dataclasses

import pytest
import raggedmm
import torch
from harness import ACROSS_VARIANTS, assert_same, kernels_of
from layer_harness import assert_same_results
from quantized_harness import E4M3, E8M0, FORMATS, QuantizedProduct, values_of
from raggedmm import QuantizedTensor, Tuning, grouped_mm, quantize
from test_quantized_products import EVERY_HEIGHT, SERVED
from training_harness import Adapted

BF16 = torch.bfloat16
FORCED = [
    pytest.param(variant, pair, is_prepared, id=f"{variant}-{pair[1]}-{is_prepared}")
    for variant in ACROSS_VARIANTS
    for pair, is_prepared in SERVED[variant.split("_")[1]]
    if pair[0] is None
]


def gradient(grad, weights, **keywords):
    x = grad.new_zeros((*grad.shape[:-1], weights.shape[-1])).requires_grad_()
    return torch.autograd.grad(grouped_mm(x, weights.mT, **keywords), x, grad)[0]


def check_variant(variant, pair, is_prepared, device, sizes):
    """Dense rows of 416 and 96 columns have scales that are no whole words."""
    for max_sms, schedule, fields in [
        (2, "static", {"sizes": sizes, "n": 328, "k": 416, "layout": "padded"}),
        (None, "dynamic", {"n": 1064, "k": 288, "is_slabs": True}),
        (4, "dynamic", {"sizes": (20, 0, 1) * 4, "is_list": True, "n": 40, "k": 96}),
    ]:
        tuning = Tuning(variant=variant, max_sms=max_sms, schedule=schedule)
        product = QuantizedProduct(pair, is_prepared=is_prepared, tuning=tuning, **fields)
        assert variant in product.check_input_gradient(device)


@pytest.mark.gpu
@pytest.mark.parametrize(("variant", "pair", "is_prepared"), FORCED)
def test_every_height_on_every_grid(variant, pair, is_prepared):
    check_variant(variant, pair, is_prepared, "cuda", EVERY_HEIGHT)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp8_128x128", "mxfp4"])
@pytest.mark.parametrize("k", [512, 544])
def test_rare_races_between_tiles(format, k):
    sizes = tuple(torch.randint(300, (40,), generator=torch.Generator().manual_seed(0)).tolist())
    QuantizedProduct((None, format), sizes, n=520, k=k).check_input_gradient("cuda", repeats=300)


@pytest.mark.parametrize("format", FORMATS)
def test_any_layout_and_shape(format, device):
    step = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}.get(format, 1)
    for fields in (
        *[{"layout": layout, "n": 160, "k": 160} for layout in ("padded", "odd", "column")],
        {"n": 1, "k": step},
        {"n": 9, "k": 129 * step if step == 1 else 3 * step, "is_prepared": True},
        {"n": 0, "k": 32},
        {"out_dtype": torch.float32, "n": 72, "k": 96},
        {"tuning": Tuning(max_sms=1), "n": 72, "k": 96},
    ):
        QuantizedProduct((None, format), **fields).check_input_gradient(device)


@pytest.mark.parametrize("format", FORMATS)
def test_it_has_the_bits_of_a_product_with_the_dequantized_weights(format, device):
    """But for NVFP4's global scale, which is not rounded into them."""
    torch.manual_seed(0)
    grad = torch.randn(300, 648, dtype=BF16, device=device)
    values = torch.randn(1, 648, 352, device=device) * torch.rand(648, 1, device=device)
    weights = quantize(values, format, global_scale=2**-9 if format == "nvfp4" else None)
    expected = grouped_mm(grad, weights.dequantize(), offs=[300])
    assert_same(gradient(grad, weights, offs=[300]), expected)
    assert_same(gradient(grad, weights.prepare(), offs=[7])[:7], expected[:7])
    assert "dequantize" not in kernels_of(lambda: gradient(grad, weights, offs=[300]))
    assert_same(gradient(grad, weights, offs=[300], tuning=Tuning(max_sms=1)), expected)


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize("format", FORMATS[4:])
def test_every_code_times_every_scale_expands_exactly(format, is_prepared, device):
    """Each group has one scale, and one stored row with every code."""
    width = 512 if "fp4" in format else 256
    blocks = width // (16 if format == "nvfp4" else 32)
    stored = QuantizedTensor(
        torch.arange(256, dtype=torch.uint8).repeat(256, 1, 1).view(torch.uint8 if "fp4" in format else E4M3),
        torch.arange(256, dtype=torch.uint8)[:, None, None]
        .repeat(1, 1, blocks)
        .view(E4M3 if format == "nvfp4" else E8M0),
        format,
        1.0 if format == "nvfp4" else None,
    )
    weights = stored.to(device).prepare() if is_prepared else stored.to(device)
    found = gradient(torch.ones(256, 1, 1, dtype=BF16, device=device), weights).cpu()
    expected = values_of(stored).to(BF16)
    assert_same(found.where(expected.isfinite(), 0), expected.where(expected.isfinite(), 0))
    assert not found[expected.isnan()].isfinite().any()


def test_it_has_a_gradient_itself(device):
    weights = quantize(torch.randn(2, 40, 64, device=device), "mxfp4")
    x, grad, other = (torch.randn(9, width, dtype=BF16, device=device) for width in (64, 40, 64))
    out = grouped_mm(x.requires_grad_(), weights.mT, offs=[4, 9])
    (first,) = torch.autograd.grad(out, x, grad.requires_grad_(), create_graph=True)
    assert_same(torch.autograd.grad(first, grad, other)[0], grouped_mm(other, weights.mT, offs=[4, 9]))


@pytest.mark.parametrize("order", ["gate_first", "up_first", "interleaved", "two tensors"])
def test_a_qlora_step_has_the_bits_of_one_over_the_same_values(order, device):
    class Dequantized(Adapted):
        def _quantized(self, weights):
            return weights.to(BF16)

    layer = Adapted(tokens=300, hidden=160, features=96, format="mxfp4", order=order)
    assert_same_results(layer.run(device), Dequantized(**dataclasses.asdict(layer)).run(device))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp4", "fp8_128x128"])
def test_a_qlora_step_needs_little_more_memory_than_a_frozen_one_in_bf16(format):
    def peak(function):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        function().sum().backward()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    def new(*shape):
        return torch.randn(shape, dtype=BF16, device="cuda")

    x, ids = new(2048, 512), torch.randint(8, (2048, 2), device="cuda")
    weights = new(8, 4096, 512), new(8, 512, 2048)
    codes = [quantize(each, format) for each in weights]
    adapters = {
        name: raggedmm.LoRA(
            new(8, 16, each.shape[2]).requires_grad_(), new(8, each.shape[1], 16).requires_grad_(), 2
        )
        for name, each in zip(("gate_up_lora", "down_lora"), weights, strict=True)
    }
    frozen = peak(lambda: raggedmm.moe_experts(x.detach().requires_grad_(), ids, None, *weights))
    adapted = peak(lambda: raggedmm.moe_experts(x.detach().requires_grad_(), ids, None, *codes, **adapters))
    assert adapted - frozen < 4 << 20  # the activations would take 16 MiB, and the weights 48
