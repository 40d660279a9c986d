"""The two FP8 products of a backward pass, and the casts that make their operands."""

import itertools

import pytest
import raggedmm
import torch
from harness import (
    NAN,
    SIZE_KINDS,
    Guarded,
    assert_same,
    check_product,
    exact,
    kernels_of,
    placed,
    reference,
    size_arguments,
    spans,
)
from layer_harness import poison_free_memory
from quantized_harness import E4M3, bytes_of, exact_quantized, values_of
from raggedmm import QuantizedTensor, Tuning, grouped_mm, quantize, quantize_columns
from raggedmm._quant.casts import cast_weights

BF16, FP32 = torch.bfloat16, torch.float32
ROWS, SQUARES = "fp8_1x128", "fp8_128x128"
FORMAT_PAIRS = list(itertools.product([ROWS, SQUARES], repeat=2))
SIZES = [0, 1, 127, 129, 0, 300, 128, 83, 256]


def check_weight_gradient(
    device,
    formats=(ROWS, ROWS),
    sizes=SIZES,
    m=200,
    n=328,
    out_dtype=BF16,
    out_layout="row",
    accumulate=False,
    has_bias=False,
    size_kind="offs",
    tuning=None,
    repeats=1,
):
    """Codes past the last group are NaN, though they share a block with its own."""
    torch.manual_seed(0)
    a, b = (
        exact_quantized(format, lines, sum(sizes) + 24, is_small=True)
        for format, lines in zip(formats, (m, n), strict=True)
    )
    bias = 3 * exact(len(sizes), n) if has_bias else None
    expected = reference(values_of(a), values_of(b).mT, sizes, bias)
    for each in (a, b):
        each.data[:, sum(sizes) :] = NAN
    keywords = size_arguments(sizes, size_kind, device) | {
        "tuning": tuning,
        "bias": bias.to(device, FP32) if has_bias else None,
    }
    out = Guarded(expected.shape, out_dtype, device, out_layout)
    check_product(a.to(device), b.to(device).mT, keywords, out, expected, accumulate, repeats)


def check_every_output(device, **fields):
    outputs = itertools.product([BF16, FP32], ["padded row", "column", "spread"], [False, True])
    for index, (out_dtype, out_layout, accumulate) in enumerate(outputs):
        own = {
            "out_dtype": out_dtype,
            "out_layout": out_layout,
            "accumulate": accumulate,
            "has_bias": index % 5 == 1,
        }
        check_weight_gradient(
            device, FORMAT_PAIRS[index % 3], **{"m": [8, 72, 136, 200][index % 4]} | own | fields
        )


def check_lists_of_outputs(device, tuning=None, sizes=SIZES * 2):
    a, b = (exact_quantized(ROWS, lines, sum(sizes), is_small=True) for lines in (200, 136))
    expected = reference(values_of(a), values_of(b).mT, sizes)
    for dtype, accumulate in itertools.product([BF16, FP32], [False, True]):
        outs = [placed(torch.ones(200, 136), dtype, device, "padded row") for _ in sizes]
        grouped_mm(
            a.to(device), b.to(device).mT, counts=sizes, out=outs, accumulate=accumulate, tuning=tuning
        )
        assert_same(torch.stack(outs), expected + accumulate)


def check_nan_stays_in_its_group(device, tuning=None):
    sizes = [70, 1, 150, 35]
    for poisoned, (start, end) in enumerate(spans(sizes)):
        a, b = (exact_quantized(ROWS, lines, sum(sizes), is_small=True) for lines in (136, 72))
        expected = reference(values_of(a), values_of(b).mT, sizes)
        a.data[:, start:end] = b.data[:, start:end] = expected[poisoned] = NAN
        assert_same(grouped_mm(a.to(device), b.to(device).mT, counts=sizes, tuning=tuning), expected)


@pytest.mark.parametrize("formats", FORMAT_PAIRS, ids=str)
def test_a_weight_gradient_is_that_of_the_dequantized_operands(formats, device):
    check_weight_gradient(device, formats)
    check_weight_gradient(device, formats, [128, 0, 384, 128], m=131, n=77)


def test_a_weight_gradient_into_every_output(device):
    check_every_output(device, n=136)
    check_lists_of_outputs(device)


@pytest.mark.parametrize("size_kind", SIZE_KINDS)
def test_a_weight_gradient_takes_every_kind_of_sizes(size_kind, device):
    check_weight_gradient(device, m=24, n=40, size_kind=size_kind)


@pytest.mark.parametrize("sizes", [[], [0, 0], [1]], ids=str)
def test_a_weight_gradient_of_hardly_any_rows(sizes, device):
    check_weight_gradient(device, sizes=sizes)


def test_nan_stays_in_its_group_within_a_block(device):
    check_nan_stays_in_its_group(device)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["static", "dynamic"])
@pytest.mark.parametrize("max_sms", [None, 2])
def test_sm90_fp8_wgrad_pair_at_every_height_many_times(max_sms, schedule):
    tuning = Tuning(variant="sm90_fp8_wgrad_pair", max_sms=max_sms, schedule=schedule)
    for m, formats in zip([64, 128, 448, 1000], FORMAT_PAIRS, strict=True):
        check_weight_gradient("cuda", formats, [*SIZES * 3, 2500], m, 712, tuning=tuning, repeats=30)
    check_every_output("cuda", tuning=tuning, repeats=10)
    check_lists_of_outputs("cuda", tuning)


@pytest.mark.gpu
def test_one_sm_takes_the_portable_kernel_for_a_weight_gradient():
    tuning = Tuning(max_sms=1)
    assert set(kernels_of(lambda: check_every_output("cuda", tuning=tuning))) == {"portable_quantized_short"}
    check_nan_stays_in_its_group("cuda", tuning)
    check_lists_of_outputs("cuda", tuning)


def check_input_gradient(device, sizes=SIZES, n=328, k=200):
    grad = exact_quantized(ROWS, sum(sizes) + 3, n, is_small=True)
    stored = exact_quantized(SQUARES, len(sizes), n, k, is_small=True)
    expected = reference(values_of(grad), values_of(stored), sizes)
    weights = stored.to(device)
    pitch = -(-n // 16) * 16
    by_columns = weights.data.new_empty((len(sizes), k, pitch))[..., :n].mT.copy_(weights.data)
    for own, is_copied in ((weights, True), (QuantizedTensor(by_columns, weights.scale, SQUARES), False)):
        for mat_b in (own, list(own)):
            poison_free_memory(device)
            with raggedmm.record_launches() as launches:
                assert_same(grouped_mm(grad.to(device), mat_b, counts=sizes), expected)
            kernels = [each.kernel for each in launches]
            assert ("cast" in kernels) == (is_copied and "cpu" not in kernels)


def test_an_input_gradient_takes_square_blocks_as_they_are_stored(device):
    check_input_gradient(device)
    check_input_gradient(device, [2, 0, 5], n=77, k=131)
    slabs, stored = (
        exact_quantized(ROWS, 3, 40, 136, is_small=True),
        exact_quantized(SQUARES, 3, 136, 264, is_small=True),
    )
    expected = reference(values_of(slabs), values_of(stored), [40, 0, 7])
    assert_same(grouped_mm(slabs.to(device), stored.to(device), counts=[40, 0, 7], out_dtype=FP32), expected)


def wide_ranging(*shape):
    """With a block of zeros, tiny values, and a NaN."""
    values = (
        torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(2).exp() * torch.randn(shape[-1]).mul(2).exp()
    )
    values[..., 3], values[..., 4] = 0, 1e-9 * values[..., 4]
    values[..., -1, -1] = NAN
    return values


def assert_same_codes(actual, expected):
    scales = [each.scale for each in (actual, expected)]
    assert_same(*([bytes_of(each) for each in scales] if actual.format == "mxfp8" else scales))
    assert_same(bytes_of(actual.data), bytes_of(expected.data))


def check_columns(
    device, format, columns, dtype=BF16, layout="row", size_kind="offs", in_powers=False, sizes=SIZES
):
    x = wide_ranging(sum(sizes), columns)
    given = placed(torch.cat((x, torch.full((5, columns), NAN))), dtype, device, layout)
    poison_free_memory(device)
    found, ends = quantize_columns(
        given, format, **size_arguments(sizes, size_kind, device), power_of_two_scales=in_powers
    )
    padded_sizes = [-(-size // 128) * 128 for size in sizes]
    assert ends.tolist() == list(itertools.accumulate(padded_sizes))
    padded = torch.zeros(found.shape, dtype=BF16)
    for (start, end), (first, _) in zip(spans(sizes), spans(padded_sizes), strict=True):
        padded[first : first + end - start] = x[start:end]
    assert_same_codes(found, quantize(padded.mT, format, power_of_two_scales=in_powers))


@pytest.mark.parametrize("format", [ROWS, SQUARES])
def test_columns_are_those_of_the_padded_transpose(format, device):
    check_columns(device, format, 328)
    check_columns(device, format, 131, layout="padded row", size_kind="counts list", in_powers=True)
    check_columns(device, format, 77, FP32, "spread", "counts int64")
    check_columns(device, format, 16, layout="column", sizes=[3, 0, 130, 1] * 25)


def check_casts(device, shape, dtype=BF16, layout="row", is_list=False, in_powers=False):
    masters = placed(wide_ranging(*shape), dtype, device, layout)
    expected = quantize(masters.cpu().bfloat16(), SQUARES, power_of_two_scales=in_powers)
    for transposes in (False, True):
        poison_free_memory(device)
        scale, *codes = cast_weights(list(masters) if is_list else masters, transposes, in_powers)
        assert [each.stride(-1) == 1 for each in codes] == [True, False][: 1 + transposes]
        for each in codes:
            assert_same_codes(QuantizedTensor(each, scale, SQUARES), expected)


@pytest.mark.parametrize("layout", ["row", "column", "padded row", "misaligned"])
def test_a_weight_is_cast_to_the_same_codes_in_both_directions(layout, device):
    check_casts(device, (3, 328, 200), layout=layout)
    check_casts(device, (2, 131, 77), FP32, layout, is_list=True, in_powers=True)
    check_casts(device, (2, 136, 264), layout=layout, is_list=True)


@pytest.mark.parametrize("format", [ROWS, SQUARES, "fp8_row"])
def test_scales_that_are_powers_of_two_are_the_next_ones_up(format, device):
    x = wide_ranging(200, 328).nan_to_num().bfloat16()
    x[0], x[1] = 448, 450
    least, found = (quantize(x.to(device), format, power_of_two_scales=each) for each in (False, True))
    assert_same(found.scale, least.scale.cpu().double().log2().ceil().exp2())
    steps = values_of(QuantizedTensor(torch.ones_like(found.data), found.scale, format))
    assert_same(found.data.float(), (x / steps).to(E4M3).float())


def test_the_two_public_calls_give_a_weight_gradient_in_a_compiled_graph(device):
    def gradient(grad, x, counts):
        (a, ends), (b, _) = quantize_columns(grad, counts=counts), quantize_columns(x, SQUARES, counts=counts)
        return grouped_mm(a.mT, b, offs=ends, out_dtype=FP32)

    grad, x = 7 * exact(sum(SIZES), 40), 7 * exact(sum(SIZES), 72)
    operands = grad.to(device, BF16), x.to(device, BF16), torch.tensor(SIZES, device=device)
    for function in (gradient, torch.compile(gradient, fullgraph=True, backend="aot_eager")):
        assert_same(function(*operands), reference(grad.mT, x, SIZES))


@pytest.mark.gpu
def test_bad_offsets_of_columns_are_clamped_and_reported():
    x = torch.ones(200, 16, dtype=BF16, device="cuda")
    _, ends = quantize_columns(x, offs=torch.tensor([130, 20, 900], device="cuda"))
    assert ends.tolist() == [256, 256, 384]
    with pytest.raises(RuntimeError, match="offs"):
        raggedmm.raise_device_errors()


def test_bad_input(device):
    x = torch.ones(200, 32, dtype=BF16, device=device)
    rows, by_row, mx = (quantize(x, each) for each in (ROWS, "fp8_row", "mxfp8"))
    for call, message in [
        (lambda: quantize_columns(x), "offs and counts are both missing"),
        (lambda: quantize_columns(x, offs=[201]), r"offs\[0\] is 201, expected 0 to 200"),
        (lambda: quantize_columns(x, "mxfp4", offs=[200]), "format is 'mxfp4', expected 'fp8_1x128', "),
        (lambda: quantize_columns(x.half(), offs=[200]), "dtype torch.float16, expected 2 dimensions of"),
        (
            lambda: quantize(x, "mxfp8", power_of_two_scales=True),
            "powers of two for mxfp8, expected fp8_1x128",
        ),
        (lambda: grouped_mm(by_row, by_row.mT, offs=[32]), "unless both operands are 2-D and in fp8_1x128"),
        (lambda: grouped_mm(mx, rows.mT, offs=[32]), "mat_a is mxfp8 and mat_b is fp8_1x128"),
        (lambda: grouped_mm(rows, rows, offs=[32]), "blocks that do not run along the reduction"),
        (lambda: grouped_mm(rows, quantize(x[:32], SQUARES), offs=[32]), "or a 3-D mat_b in fp8_128x128"),
        (lambda: grouped_mm(rows, quantize(x[:, :16], ROWS).mT, offs=[16]), "a reduction of 16 elements"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
