"""QuantizedTensor and quantize, against ml_dtypes and each format's own rule."""

import pickle
import re

import ml_dtypes
import numpy as np
import pytest
import raggedmm
import torch
from harness import LAYOUTS, NAN, assert_same, placed
from quantized_harness import (
    BLOCKS,
    E4M3,
    E8M0,
    FORMATS,
    bytes_of,
    codes_of,
    decode,
    exact_quantized,
    placed_quantized,
    scale_shape,
    spread,
    values_of,
)
from raggedmm import QuantizedTensor, quantize

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
INF = float("inf")


def largest_code(format):
    return 6.0 if "fp4" in format else 448.0


def nearest(values, format):
    dtype = ml_dtypes.float4_e2m1fn if "fp4" in format else ml_dtypes.float8_e4m3fn
    limit = largest_code(format)
    return torch.from_numpy(values.clamp(-limit, limit).numpy().astype(dtype).astype(np.float64))


def block_maxima(x, format):
    (height, width), (*leading, rows, columns) = BLOCKS[format], scale_shape(format, x.shape)
    height, width = height or x.shape[-2], width or x.shape[-1]
    padded = torch.nn.functional.pad(
        x.abs(), (0, columns * width - x.shape[-1], 0, rows * height - x.shape[-2])
    )
    return padded.view(*leading, rows, height, columns, width).amax((-3, -1))


def by_the_rule(x, format, rounding="up"):
    """The codes and the scales, as values. NumPy divides, as PyTorch would multiply by a reciprocal."""

    def divide(a, b):
        with np.errstate(divide="ignore"):
            return torch.as_tensor(np.asarray(a, np.float32) / np.asarray(b, np.float32))

    x = x.float().cpu()
    largest = block_maxima(x, format)
    if format.startswith("fp8"):
        scale = divide(largest, 448).clamp(min=2.0**-126)
        return nearest(divide(x, spread(scale, format, x.shape)), format), scale.double()
    if format.startswith("mx"):
        up = (largest.double() / largest_code(format)).log2().ceil()
        floor = largest.double().log2().floor() - (2 if "fp4" in format else 8)
        scale = (up if rounding == "up" else floor).clamp(min=-127).exp2()
        return nearest((x / spread(scale, format, x.shape)).float(), format), scale
    inverse = divide(2688, x.abs().amax((-2, -1), keepdim=True))
    scale = nearest(largest * (inverse * divide(1, 6)), "fp8")
    multiplier = divide(1, scale.float() * divide(1, inverse)).clamp(max=torch.finfo().max)
    return nearest(x * spread(multiplier, format, x.shape), format), scale


def scales_of(quantized):
    scale = quantized.scale.cpu().reshape(scale_shape(quantized.format, quantized.shape))
    if scale.itemsize == 4:
        return scale.double()
    return decode(scale, ml_dtypes.float8_e8m0fnu if scale.dtype == E8M0 else ml_dtypes.float8_e4m3fn)


def assert_follows_the_rule(x, format, **keywords):
    quantized = quantize(x, format, **keywords)
    codes, scales = by_the_rule(x, format, **keywords)
    assert_same(scales_of(quantized), scales)
    assert_same(codes_of(quantized), codes)
    assert codes_of(quantized).signbit().equal(codes.signbit())


def assert_same_bytes(actual, expected):
    for name in ("data", "scale", *(["global_scale"] if expected.format == "nvfp4" else [])):
        assert bytes_of(getattr(actual, name)).equal(bytes_of(getattr(expected, name))), name


def varied(*shape, dtype=torch.float32):
    """Normal values whose size changes from row to row, and along each."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.randn((*shape[:-1], 1), generator=generator) + (torch.arange(shape[-1]) / 40).sin()
    return (torch.randn(shape, generator=generator) * (1.5 * sizes).exp()).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_random_values_follow_the_format_s_rule(format, dtype, device):
    for shape in [(3, 130, 1184), (1, 32), (2, 2, 5, 160), (3, 20000)]:
        assert_follows_the_rule(varied(*shape, dtype=dtype).to(device), format)


@pytest.mark.parametrize("format", FORMATS[:4])
def test_fp8_takes_any_width(format, device):
    for width in (1, 15, 129, 1031):
        assert_follows_the_rule(varied(2, 131, width, dtype=torch.bfloat16).to(device), format)


@pytest.mark.parametrize("format", FORMATS)
def test_every_code_and_every_tie(format, device):
    """Each block starts with the largest code, so its scale is 1, or for NVFP4 its two scales' product is."""
    codes = nearest(torch.linspace(0, largest_code(format), 2**19), format).unique().float()
    assert len(codes) == (8 if "fp4" in format else 127)
    ties = (codes[1:] + codes[:-1]) / 2
    points = torch.cat([codes, ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1])])
    points = torch.cat([points, -points])
    x = torch.full((len(points), 32), largest_code(format))
    x[:, 1::2] = points[:, None]
    keywords = {"global_scale": 1.0} if format == "nvfp4" else {}
    quantized = quantize(x.to(device), format, **keywords)
    assert (scales_of(quantized) == 1).all()
    assert_same(codes_of(quantized), nearest(x, format))


@pytest.mark.parametrize("rounding", ["up", "floor"])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_every_mx_scale(format, rounding, device):
    tops = torch.tensor([1, 1.5, 1.75])[:, None] * torch.arange(-140, 128).double().exp2().float()
    tops = torch.cat([tops, tops.nextafter(torch.tensor(INF)), tops.nextafter(torch.tensor(0.0))]).flatten()
    x = tops[:, None] * torch.linspace(-1, 1, 32)
    assert_follows_the_rule(x.to(device), format, rounding=rounding)


def test_the_two_mx_rules_on_500():
    x = torch.full((1, 32), 500.0)
    assert [quantize(x, "mxfp8", rounding=each).dequantize()[0, 0] for each in ("up", "floor")] == [512, 448]


@pytest.mark.parametrize("format", FORMATS)
def test_dequantize_decodes_every_code_and_every_scale(format, device):
    data = torch.arange(256, dtype=torch.uint8).repeat(2, 256, 1)
    data = data if "fp4" in format else data.view(E4M3)
    blocks = scale_shape(format, (2, 256, 512 if "fp4" in format else 256))
    scale = varied(*blocks)
    if not format.startswith("fp8"):
        scale = (
            torch.arange(256, dtype=torch.uint8)[:, None]
            .expand(blocks)
            .view(E4M3 if format == "nvfp4" else E8M0)
        )
    stored = QuantizedTensor(data, scale, format, torch.tensor([0.3, 7.0]) if format == "nvfp4" else None)
    expected = values_of(stored).float()
    for quantized in (
        stored.to(device),
        stored.to(device).prepare(),
        placed_quantized(stored, device, "column"),
    ):
        for dtype in DTYPES:
            assert_same(quantized.dequantize(dtype), expected)
        assert_same(quantized.mT.dequantize(), expected.mT)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_the_cpu_and_the_gpu_write_the_same_bytes(format, dtype):
    any_bits = torch.randint(256, (3, 300, 160 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    tiny = varied(3, 300, 160) * torch.arange(-150, -100).exp2().repeat(6)[:, None]
    for x in (any_bits, any_bits.nan_to_num(), tiny.to(dtype), varied(3, 300, 160, dtype=dtype)):
        assert_same_bytes(quantize(x.cuda(), format), quantize(x, format))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout, device):
    x = varied(2, 130, 160, dtype=torch.bfloat16)
    for format in FORMATS:
        assert_same_bytes(quantize(placed(x, x.dtype, device, layout), format), quantize(x, format))


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_zero(format, device):
    x = varied(2, 256, 256)
    x[0] = x[1, :128] = 0
    values = quantize(x.to(device), format).dequantize().cpu()
    assert not values[x == 0].any()
    assert values[1, 128:].isfinite().all()


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
@pytest.mark.parametrize("format", FORMATS)
def test_nan_and_infinity_make_their_own_block_nan_and_change_no_other(format, bad, device):
    x = varied(2, 256, 256)
    x[1, 130, 140] = 0
    expected = quantize(x, format).dequantize(torch.float32)
    x[1, 130, 140] = bad
    is_bad = (~x.isfinite()).float()
    expected[
        (is_bad if format == "fp8_tensor" else spread(block_maxima(is_bad, format), format, x.shape)) > 0
    ] = NAN
    assert_same(quantize(x.to(device), format).dequantize(torch.float32), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_what_lies_in_masked_rows_reaches_no_byte(format, device):
    counts = torch.tensor([1, 0, 3, 0, 0, 2, 2, 0])
    x, is_masked = varied(8, 64, 256), torch.arange(64) >= counts[:, None]
    expected = quantize(x.masked_fill(is_masked[..., None], 0), format)
    for fill in (0, NAN, 1e30):
        filled = x.masked_fill(is_masked[..., None], fill).to(device)
        assert_same_bytes(quantize(filled, format, counts=counts.to(device)), expected)


def test_bad_counts_are_refused_or_reported(device):
    def call():
        quantize(torch.ones(2, 4, 32, device=device), "mxfp8", counts=torch.tensor([1, 5], device=device))
        raggedmm.raise_device_errors()

    with pytest.raises(ValueError if device == "cpu" else RuntimeError, match="counts"):
        call()


@pytest.mark.parametrize("format", FORMATS)
def test_empty_tensors(format, device):
    for shape in [(0, 4, 32), (2, 0, 32), (2, 4, 0), (0, 32)]:
        quantized = quantize(torch.ones(shape, device=device), format)
        assert quantized.shape == quantized.prepare().dequantize().shape == shape
        assert scales_of(quantized).isfinite().all()


@pytest.mark.parametrize("format", FORMATS)
def test_any_number_of_groups(format, device):
    for groups in (33, 1025, 4097):
        assert_follows_the_rule(varied(groups, 1, 32).to(device), format)


def test_a_tensor_keeps_what_it_is_given():
    data, scale = torch.zeros(3, 5, 16, dtype=torch.uint8), torch.ones(3, 5, 2).to(E4M3)
    global_scale = torch.tensor([1.0, 2.0, 3.0])
    quantized = QuantizedTensor(data, scale, "nvfp4", global_scale)
    assert quantized.data is data
    assert quantized.scale is scale
    assert quantized.global_scale is global_scale
    assert (quantized.shape, quantized.mT.shape, quantized.mT.mT.shape) == (
        (3, 5, 32),
        (3, 32, 5),
        (3, 5, 32),
    )
    assert [(each.shape, each.global_scale) for each in quantized.mT] == [
        ((32, 5), value) for value in (1, 2, 3)
    ]
    assert repr(quantized[1:]) == "QuantizedTensor(nvfp4, shape=[2, 5, 32], device=cpu)"
    assert QuantizedTensor(data.view(torch.float4_e2m1fn_x2), scale, "nvfp4", 2.0).shape == (3, 5, 32)


@pytest.mark.parametrize(("format", "shape"), [("fp8_row", (3, 5)), ("fp8_tensor", (3,))])
def test_trailing_dimensions_of_one_are_accepted(format, shape):
    stored = exact_quantized(format, 3, 5, 8)
    for ones in range(4):
        scale = stored.scale.view(*shape, *[1] * ones)
        assert_same(QuantizedTensor(stored.data, scale, format).dequantize(), values_of(stored))


def test_the_order_of_prepared_codes_never_changes():
    """Users may save a prepared tensor."""
    data = (torch.arange(16) * 37 + 11).to(torch.uint8)[None]
    stored = QuantizedTensor(data, torch.tensor([[127]], dtype=torch.uint8), "mxfp4")
    prepared = pickle.loads(pickle.dumps(stored.prepare()))
    assert bytes(prepared.data[0].tolist()).hex() == "fbf80b542046e5744d1b7719b2f0c22b"
    assert_same(prepared.dequantize(), values_of(stored))
    assert prepared.prepare().data is prepared.data


FP8, PACKED = torch.zeros(2, 130, 160).to(E4M3), torch.zeros(2, 130, 80, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: QuantizedTensor(FP8, torch.ones(2, 1, 2), "fp8_128x128"),
            ValueError,
            "scale has shape [2, 1, 2], expected [2, 2, 2]",
        ),
        (
            lambda: QuantizedTensor(FP8, torch.ones(2, 2, 130), "fp8_1x128"),
            ValueError,
            "expected [2, 130, 2]",
        ),
        (
            lambda: QuantizedTensor(FP8, torch.ones(2, 130).double(), "fp8_row"),
            ValueError,
            "expected torch.float32 or torch.bfloat16 or torch.float16 for fp8_row",
        ),
        (
            lambda: QuantizedTensor(FP8, torch.ones(2, 130, 5), "mxfp8"),
            ValueError,
            "expected torch.float8_e8m0fnu or torch.uint8",
        ),
        (
            lambda: QuantizedTensor(FP8, FP8, "mxfp4"),
            ValueError,
            "data has dtype torch.float8_e4m3fn, expected torch.uint8",
        ),
        (lambda: QuantizedTensor(PACKED, FP8[..., :10], "nvfp4"), ValueError, "global_scale is None"),
        (
            lambda: QuantizedTensor(PACKED, FP8[..., :10], "nvfp4", torch.ones(3)),
            ValueError,
            "expected a scalar or [2]",
        ),
        (
            lambda: QuantizedTensor(PACKED, PACKED[..., :5], "mxfp4", 1.0),
            ValueError,
            "expected one for nvfp4 only",
        ),
        (lambda: QuantizedTensor(PACKED[..., :8], PACKED[..., :1], "mxfp4"), ValueError, "a multiple of 32"),
        (
            lambda: QuantizedTensor(FP8, torch.ones(2, device="meta"), "fp8_tensor"),
            ValueError,
            "scale is on meta",
        ),
        (lambda: QuantizedTensor(FP8, 1.0, "fp8_tensor"), TypeError, "scale is float, expected a Tensor"),
        (
            lambda: quantize(torch.ones(2, 32), "fp8"),
            ValueError,
            "format is 'fp8', expected one of ('fp8_1x128', ",
        ),
        (lambda: quantize(torch.ones(2, 24), "nvfp4"), ValueError, "a multiple of 16 for nvfp4"),
        (lambda: quantize(torch.ones(32), "mxfp8"), ValueError, "expected 2 or more dimensions"),
        (
            lambda: quantize(torch.ones(2, 32).double(), "mxfp8"),
            ValueError,
            "expected bfloat16, float16 or float32",
        ),
        (
            lambda: quantize(torch.ones(2, 32), "mxfp8", rounding="down"),
            ValueError,
            "expected 'up' or 'floor'",
        ),
        (
            lambda: quantize(torch.ones(2, 32), "fp8_row", rounding="floor"),
            ValueError,
            "expected mxfp8 or mxfp4",
        ),
        (
            lambda: quantize(torch.ones(2, 32), "mxfp8").dequantize(torch.int8),
            ValueError,
            "dtype is torch.int8",
        ),
    ],
)
def test_bad_input_gets_a_message(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


def test_mxfp8_s_codes_in_a_block_of_nan_are_nan_too(device):
    x = torch.ones(1, 64, device=device)
    x[0, 3] = INF
    assert quantize(x, "mxfp8").data.view(torch.uint8)[0].tolist() == [0x7F] * 32 + [0x78] * 32


@pytest.mark.parametrize("bad", [0.0, -1.0, NAN, INF])
def test_a_useless_global_scale_is_refused_or_reported(bad, device):
    x, good = torch.ones(2, 8, 32, device=device), quantize(torch.ones(2, 8, 32), "nvfp4")
    for call in (
        lambda: quantize(x, "nvfp4", global_scale=bad),
        lambda: QuantizedTensor(good.data, good.scale, "nvfp4", torch.tensor([1, bad])),
        lambda: (quantize(x, "nvfp4", global_scale=x.new_tensor([1, bad])), raggedmm.raise_device_errors()),
    ):
        with pytest.raises((ValueError, RuntimeError), match=r"global_scale .* expected a positive number"):
            call()


def test_the_least_and_the_greatest_values_get_a_global_scale_that_is_accepted():
    for value in (1e-44, torch.finfo(torch.float32).max):
        assert 0 < quantize(torch.full((1, 16), value), "nvfp4").global_scale < INF


def test_to_a_tensor_takes_only_its_device(device):
    weights = quantize(torch.randn(2, 8, 32), "nvfp4")
    moved = weights.to(torch.ones(1, dtype=torch.bfloat16, device=device))
    assert (moved.device.type, moved.data.dtype, moved.global_scale.dtype) == (
        device,
        torch.uint8,
        torch.float32,
    )
    assert_same(moved.dequantize(), weights.dequantize())
