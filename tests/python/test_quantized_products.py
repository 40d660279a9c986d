"""grouped_mm with quantized operands, on data whose sums are exact and whose scales all differ."""

import itertools
import re

import pytest
import raggedmm
import torch
from harness import PORTABLE_VARIANTS, QUANTIZED_VARIANTS, assert_same, exact, reference
from quantized_harness import (
    E4M3,
    E8M0,
    FORMATS,
    FP8_PAIRS,
    FP16_INTEGER_FORMATS,
    INTEGER_FORMATS,
    PAIRS,
    Integers,
    QuantizedProduct,
    exact_quantized,
    quantized_as,
    values_of,
)
from raggedmm import QuantizedTensor, Tuning, grouped_mm, quantize

BF16 = torch.bfloat16
EVERY_HEIGHT = (*[16 * steps - steps % 3 for steps in range(1, 17)], 0, 1, 700)
# What each family of kernels serves, and whether the weights are prepared.
SERVED = {
    "fp8": [(pair, False) for pair in FP8_PAIRS[:4]],
    "w8a16": [((None, format), False) for format in FORMATS[:5]],
    "w4a16": [((None, format), is_prepared) for format in FORMATS[5:] for is_prepared in (False, True)],
    "w4a8": [(("fp8_1x128", "mxfp4"), is_prepared) for is_prepared in (False, True)],
    "int4": [((None, format), index != 2) for index, format in enumerate(INTEGER_FORMATS)],
}
SERVED["quantized"] = [each for served in SERVED.values() for each in served]
SERVED["wxa16"] = [((None, "mxfp8"), False), *SERVED["w4a16"], *SERVED["int4"]]
SERVED["int4fp16"] = [((None, format), index == 0) for index, format in enumerate(FP16_INTEGER_FORMATS)]
SERVED |= {format: [((format, format), False)] for format in FORMATS[4:]}
FORCED = [
    pytest.param(variant, pair, is_prepared, id=f"{variant}-{pair}-{is_prepared}", marks=pytest.mark.gpu)
    for variant in QUANTIZED_VARIANTS + PORTABLE_VARIANTS
    if "activation" not in variant and variant.split("_")[1] in SERVED
    for pair, is_prepared in SERVED[variant.split("_")[1]]
]
every_pair = pytest.mark.parametrize("pair", PAIRS, ids=str)


@every_pair
def test_every_form(pair, device):
    for sizes, is_slabs, is_list in itertools.product(
        [(3, 0, 20, 1), (300, 129)], [False, True], [False, True]
    ):
        if not (is_slabs and is_list):
            QuantizedProduct(
                pair, sizes, is_slabs=is_slabs, is_list=is_list, is_prepared=len(sizes) == 2
            ).check(device)


@every_pair
def test_any_layout_and_no_padding_reaches_a_result(pair, device):
    for layout, is_prepared in itertools.product(["padded", "odd", "column"], [False, True]):
        QuantizedProduct(pair, (32, 160), n=160, k=160, layout=layout, is_prepared=is_prepared).check(device)
    QuantizedProduct(pair, layout="odd", is_list=True, size_kind="counts list").check(device)


@every_pair
def test_small_and_empty_shapes(pair, device):
    step = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32, Integers(): 32}.get(pair[1], 1)
    for n, k in [(1, step), (9, 129 * step if step == 1 else 3 * step), (8, 0), (0, 32)]:
        QuantizedProduct(pair, n=n, k=k, bias_dtype=BF16, is_prepared=True).check(device)
    for sizes, spare in [((0, 0), 0), ((0, 0), 300), ((), 3)]:
        QuantizedProduct(pair, sizes, n=8, k=32, spare=spare).check(device)


@every_pair
def test_every_way_to_store(pair, device):
    for out_dtype, out_layout, accumulate in [
        (BF16, "row", False),
        (BF16, "column", False),
        (BF16, "row", True),
        (torch.float32, "row", False),
        (torch.float32, "row", True),
    ]:
        fields = {"out_dtype": out_dtype, "out_layout": out_layout, "accumulate": accumulate}
        QuantizedProduct(pair, (130, 0, 200), k=160, bias_dtype=torch.float32, **fields).check(device)


@pytest.mark.parametrize(("variant", "pair", "is_prepared"), FORCED)
def test_every_height_on_every_grid(variant, pair, is_prepared):
    for max_sms, schedule, fields in [
        (2, "static", {"k": 1184, "bias_dtype": QuantizedProduct(pair).dtype}),
        (2, "dynamic", {"k": 1824, "layout": "padded"}),  # aligned rows of scales come four words at a time
        (4, "dynamic", {"is_list": True, "k": 96}),
        (None, "dynamic", {"k": 512, "out_dtype": None if "tall" in variant else torch.float32}),
    ]:
        tuning = Tuning(variant=variant, max_sms=max_sms, schedule=schedule)
        QuantizedProduct(pair, EVERY_HEIGHT, n=328, is_prepared=is_prepared, tuning=tuning, **fields).check(
            "cuda"
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "pair", "is_prepared"), [each for each in FORCED if each.values[1][1] in FORMATS[1::5]]
)
def test_rare_races_between_tiles(variant, pair, is_prepared):
    sizes = tuple(torch.randint(300, (40,), generator=torch.Generator().manual_seed(0)).tolist())
    tuning = Tuning(variant=variant)
    QuantizedProduct(pair, sizes, n=520, k=672, is_prepared=is_prepared, tuning=tuning).check(
        "cuda", repeats=500
    )


@every_pair
def test_a_row_has_the_same_bits_in_any_batch_with_any_kernel_and_prepared(pair, device):
    torch.manual_seed(0)
    x, weights = (
        torch.randn(300, 1184, dtype=BF16, device=device),
        quantized_as(torch.randn(1, 200, 1184, device=device), pair[1]),
    )
    a = x if pair[0] is None else quantize(x, pair[0])
    expected = grouped_mm(a, weights.mT, offs=[300], out_dtype=torch.float32)
    values = (a if pair[0] is None else a.dequantize(torch.float32)).double() @ weights.dequantize(
        BF16 if weights.format == "int4" else torch.float64
    )[0].double().mT
    assert (expected - values).abs().max() < 0.05
    assert_same(grouped_mm(a, weights.prepare().mT, offs=[300]), expected)
    assert_same(grouped_mm(a, weights.mT, offs=[7])[:7], expected[:7])
    others = "w4a16" if "fp4" in pair[1] else "w8a16"
    family = (
        "fp8"
        if pair in FP8_PAIRS
        else {"fp8_1x128": "w4a8"}.get(pair[0], "int4" if weights.format == "int4" else others)
    )
    is_portable_on_blackwell = pair[0] == "fp8_1x128" or weights.format in FORMATS[:4]
    prefix = {
        "sm100": "portable_quantized" if is_portable_on_blackwell else f"sm100_{pair[0] or 'wxa16'}",
        "portable": "portable_quantized",
    }.get(raggedmm.backend(device), f"sm90_{family}_")
    for variant in (
        each
        for each in QUANTIZED_VARIANTS + PORTABLE_VARIANTS
        if each.startswith(prefix) and "activation" not in each
    ):
        assert_same(grouped_mm(a, weights.mT, offs=[300], tuning=Tuning(variant=variant)), expected)


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize("format", FORMATS[4:])
def test_every_code_times_every_scale_expands_exactly(format, is_prepared, device):
    """Each group has one scale, and each column one code. A row of the identity picks an element."""
    width, block = (32, 16 if format == "nvfp4" else 32)
    codes = torch.arange(256, dtype=torch.uint8)[:, None].expand(
        256, -1, width // (2 if "fp4" in format else 1)
    )
    scale = torch.arange(256, dtype=torch.uint8)[:, None, None].expand(-1, 256, width // block).contiguous()
    stored = QuantizedTensor(
        codes.contiguous().view(torch.uint8 if "fp4" in format else E4M3),
        scale.view(E4M3 if format == "nvfp4" else E8M0),
        format,
        1.0 if format == "nvfp4" else None,
    )
    rows = torch.eye(width, dtype=BF16)[:2].expand(256, -1, -1)
    values = values_of(stored).to(BF16)
    weights = stored.to(device).prepare() if is_prepared else stored.to(device)
    actual = grouped_mm(rows.to(device), weights.mT).cpu()
    expected = rows.double() @ values.double().mT
    # The CPU's products are FP32, whose range is a little wider than BF16's at both ends.
    assert_same(actual.where(expected.isfinite(), 0), expected.where(expected.isfinite(), 0))
    assert not actual[values[..., :2].mT.isnan()].isfinite().any()


@every_pair
def test_a_nan_scale_stays_in_its_expert(pair, device):
    a, b = QuantizedProduct(pair, (128, 128), n=128, k=256, spare=0, is_slabs=True).operands()
    out = torch.zeros(128, 128, 2, dtype=BF16, device=device).permute(2, 0, 1)
    expected = grouped_mm(a.to(device), b.to(device).mT)[1]
    b.scale.view(torch.uint8)[0] = 0xFF
    grouped_mm(a.to(device), b.to(device).mT, out=out)
    assert out[0].isnan().all()
    assert_same(out[1], expected)


@pytest.mark.parametrize("scale", [0.75, 0.0, 1e-3, -3.0])
def test_fp32_scales_are_used_as_they_are(scale, device):
    a = QuantizedTensor(torch.ones(128, 512).to(E4M3), torch.ones(128, 4), "fp8_1x128").to(device)
    b = QuantizedTensor(torch.ones(1, 512, 512).to(E4M3), torch.full((1, 4, 4), scale), "fp8_128x128").to(
        device
    )
    for left in (a, a.dequantize()):
        assert_same(grouped_mm(left, b.mT, offs=[128]), torch.full((128, 512), 512 * scale))


@every_pair
def test_zero_blocks_give_zero(pair, device):
    x, weights = (
        torch.zeros(4, 256, dtype=BF16, device=device),
        quantized_as(torch.zeros(1, 8, 256, device=device), pair[1]),
    )
    assert not grouped_mm(quantize(x, pair[0]) if pair[0] else x, weights.mT, offs=[4]).any()


@pytest.mark.parametrize("pair", [FP8_PAIRS[0], ("nvfp4", "nvfp4")], ids=str)
def test_any_number_of_groups(pair, device):
    for groups in (1, 33, 65, 1025, 4097):
        sizes = tuple(group % 3 % 2 for group in range(groups))
        QuantizedProduct(pair, sizes, n=8, k=128, is_list=groups == 1025).check(device)


def test_nvfp4_rows_may_have_a_global_scale_for_each_group(device):
    a, b = QuantizedProduct(("nvfp4", "nvfp4"), (3, 4), spare=0).operands()
    each = QuantizedTensor(a.data, a.scale, "nvfp4", a.global_scale * torch.tensor([1.0, 0.5]))
    expected = reference(values_of(a), values_of(b).mT, (3, 4))
    expected[3:] /= 2
    assert_same(grouped_mm(each.to(device), b.to(device).mT, counts=[3, 4]), expected)


@pytest.mark.parametrize("is_slabs", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_gradients_reach_the_rows_and_the_bias(format, is_slabs, device):
    product = QuantizedProduct(
        (None, format), n=40, k=64, is_slabs=is_slabs, is_list=not is_slabs, is_prepared=True
    )
    a, b = product.operands()
    leaves = [a.nan_to_num().double().requires_grad_(), exact(4, 40).requires_grad_()]
    expected = reference(leaves[0], values_of(b).mT, product.sizes, leaves[1])
    grad = exact(*expected.shape)
    a, b, keywords = product.arguments(a, b, device)
    bias = leaves[1].detach().float().to(device).requires_grad_()
    actual = grouped_mm(a.requires_grad_(), b, bias=bias, **keywords)
    for found, wanted in zip(
        torch.autograd.grad(actual, (a, bias), grad.to(actual)),
        torch.autograd.grad(expected, leaves, grad),
        strict=True,
    ):
        assert_same(found, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("pair", [FP8_PAIRS[0], ("nvfp4", "nvfp4"), (None, "mxfp4")], ids=str)
def test_compile(pair, device):
    weights = exact_quantized(pair[1], 2, 40, 64).to(device).prepare()
    x = torch.randn(9, 64, dtype=BF16, device=device, requires_grad=pair[0] is None)

    def function(x, weights, offs):
        return grouped_mm(quantize(x, pair[0]) if pair[0] else x, weights.mT, offs=offs).relu()

    offs = torch.tensor([4, 8], device=device)
    actual, expected = (
        each(x, weights, offs) for each in (torch.compile(function, fullgraph=True), function)
    )
    assert_same(actual, expected)
    if x.requires_grad:
        assert_same(*[torch.autograd.grad(each.sum(), x)[0] for each in (actual, expected)])


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [FP8_PAIRS[0], FP8_PAIRS[-1], ("nvfp4", "nvfp4"), (None, "mxfp4")], ids=str)
def test_a_graph_replays_with_other_sizes_and_values(pair):
    weights = [each.mT for each in exact_quantized(pair[1], 3, 136, 160).to("cuda")]
    x, offs = (
        torch.zeros(400, 160, dtype=BF16, device="cuda"),
        torch.zeros(3, dtype=torch.int32, device="cuda"),
    )

    def call():
        return grouped_mm(quantize(x, pair[0]) if pair[0] else x, weights, offs=offs)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = call()
    for ends in ([1, 1, 400], [300, 333, 340]):
        x.normal_()
        offs.copy_(torch.tensor(ends))
        graph.replay()
        assert captured.any()
        assert_same(captured, call())


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_weights_are_read_where_they_are(format):
    """This K gives MX scales rows of 90 bytes, as in gpt-oss."""
    weights, x = (
        quantize(torch.randn(4, 512, 2880, device="cuda"), format),
        torch.ones(4, 2880, dtype=BF16, device="cuda"),
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    grouped_mm(x, weights.mT, counts=[1, 1, 1, 1])
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before < 8192


def test_bad_input_gets_a_message(device):
    x = torch.ones(4, 64, dtype=BF16, device=device)
    w = {format: quantize(x.expand(2, 4, 64), format) for format in FORMATS}
    square = quantize(x.new_ones(2, 64, 64), "mxfp8")
    accepted = (
        "expected bfloat16 by any format; float16 by int4; fp8_1x128 by fp8_128x128 or mxfp4; "
        "fp8_row by fp8_row or fp8_tensor"
    )
    for a, b, message in [
        (x, square, "mat_b has blocks that do not run along the reduction, expected them to: store it as"),
        (square[0].mT, square.mT, "mat_a has blocks that do not run along the reduction"),
        (
            quantize(x, "fp8_row"),
            w["fp8_128x128"].mT,
            f"mat_a is fp8_row and mat_b is fp8_128x128, {accepted}",
        ),
        (quantize(x, "mxfp4"), w["nvfp4"].mT, f"mat_a is mxfp4 and mat_b is nvfp4, {accepted}"),
        (
            quantize(x, "mxfp8"),
            x.new_ones(2, 64, 4),
            f"mat_a is mxfp8 and mat_b is not quantized, {accepted}",
        ),
        (x.half(), w["mxfp4"].mT, f"mat_a is float16 and mat_b is mxfp4, {accepted}"),
        (x[:, :32], w["mxfp4"].mT, "mat_b has a reduction of 64 elements, expected the 32 of mat_a"),
        (x, w["mxfp8"][0].mT, "expected 3 dimensions or a list"),
        (x, [w["mxfp8"][0].mT, w["mxfp4"][0].mT], "mat_b[1] differs from mat_b[0], expected one format"),
        (x, [w["mxfp8"][0].mT, square[0].mT], "mat_b[1] has shape [64, 64], expected [64, 4]"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            grouped_mm(a, b, offs=[1, 4])
    with pytest.raises(ValueError, match=re.escape("expected torch.bfloat16 or torch.float32")):
        grouped_mm(x, square.mT, offs=[1, 4], out_dtype=torch.float16)
    with pytest.raises(TypeError, match=re.escape("mat_b[1] is Tensor, expected a QuantizedTensor")):
        grouped_mm(x, [square[0].mT, x], offs=[1, 4])
