"""Every kernel in the table, forced, on small grids and on the whole GPU."""

import dataclasses
import itertools

import pytest
import raggedmm
import torch
from harness import (
    ACROSS_VARIANTS,
    FUSED_VARIANTS,
    PLAIN_VARIANTS,
    PORTABLE_FUSED_VARIANTS,
    PORTABLE_VARIANTS,
    QUANTIZED_VARIANTS,
    STREAMING_VARIANTS,
    Product,
    assert_same,
    placed,
)
from raggedmm import Tuning

pytestmark = pytest.mark.gpu

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# For each layout in a variant's name: the forms that it serves, and how mat_a and mat_b lie.
OPERANDS = {
    "nt": (("rows", "slabs"), "padded row", "padded column"),
    "nn": (("rows", "slabs"), "padded row", "padded row"),
    "tn": (("slabs",), "padded column", "padded row"),
    "tt": (("slabs",), "padded column", "padded column"),
    "wgrad": (("depth",), "padded column", "padded row"),
}
EVERY_HEIGHT = [16 * steps - steps % 3 for steps in range(1, 17)] + [0, 1, 700]


def products_for(variant, sizes, **fields):
    _, dtype, layout, _ = variant.split("_")
    forms, a_layout, b_layout = OPERANDS[layout]
    fields = {
        "dtype": DTYPES[dtype],
        "a_layout": a_layout,
        "b_layout": b_layout,
        "tuning": Tuning(variant=variant),
    } | fields
    return [Product(form, sizes, **fields) for form in forms]


@pytest.mark.parametrize("grid", ["one cluster", "two clusters", "all"])
@pytest.mark.parametrize("variant", PLAIN_VARIANTS)
def test_every_height_on_every_grid(variant, grid):
    cluster = 2 if variant.endswith("pair") else 1
    max_sms = {"one cluster": cluster, "two clusters": 2 * cluster, "all": None}[grid]
    for schedule, out_dtype in [("static", None), ("dynamic", None), ("dynamic", torch.float32)]:
        tuning = Tuning(variant=variant, max_sms=max_sms, schedule=schedule)
        for product in products_for(
            variant, EVERY_HEIGHT, m=328, n=328, k=328, spare=9, tuning=tuning, out_dtype=out_dtype
        ):
            product.check("cuda")


@pytest.mark.parametrize("variant", PLAIN_VARIANTS)
def test_every_store_path(variant):
    paths = itertools.product(
        [(None, "padded row"), (torch.float32, "padded row"), (None, "spread")], [False, True]
    )
    for ((out_dtype, out_layout), accumulate), m in zip(paths, [60, 128, 184, 256, 8, 520], strict=True):
        fields = {"out_dtype": out_dtype, "out_layout": out_layout, "accumulate": accumulate}
        for product in products_for(
            variant, [130, 0, 256, 5], m=m, n=136, spare=9, bias_dtype=torch.float32, **fields
        ):
            product.check("cuda")


def check_contiguous_columns(variant, device, sizes):
    """Groups start at any element of a column, and the last strip ends within a warp's columns."""
    fields = {"n": 203, "k": 136, "spare": 9, "bias_dtype": torch.float32, "out_layout": "column"}
    for product in products_for(variant, sizes, **fields, tuning=Tuning(variant=variant, max_sms=2)):
        product.check(device)


@pytest.mark.parametrize("variant", [name for name in PLAIN_VARIANTS if "_n" in name])
def test_an_output_with_contiguous_columns(variant):
    check_contiguous_columns(variant, "cuda", EVERY_HEIGHT)


def check_accumulating_at_every_height(variant, device, sizes, **fields):
    """Without a bias, old values come through the ring of stages, but for FP32 ones after long sums."""
    paths = [
        (None, 328, 328, 9),
        (None, 136, 72, 9),
        (torch.float32, 328, 136, 9),
        (torch.float32, 264, 72, 8000),
    ]
    for out_dtype, m, n, spare in paths:
        own = {
            "m": m,
            "n": n,
            "k": 72,
            "spare": spare if "wgrad" in variant else 9,
            "out_dtype": out_dtype,
            "accumulate": True,
        } | fields
        products_for(variant, sizes, **own)[0].check(device)


@pytest.mark.parametrize("max_sms", [2, None])
@pytest.mark.parametrize("variant", PLAIN_VARIANTS)
def test_accumulating_at_every_height(variant, max_sms):
    tuning = Tuning(variant=variant, max_sms=max_sms)
    check_accumulating_at_every_height(variant, "cuda", EVERY_HEIGHT, tuning=tuning)


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_a_16_bit_sum_is_rounded_once_on_every_path(dtype):
    torch.manual_seed(0)
    a, b, old = (
        torch.randn(shape, device="cuda").to(dtype) for shape in [(900, 520), (900, 392), (3, 520, 392)]
    )
    sizes = [300, 0, 600]
    expected = raggedmm.grouped_mm(a.mT, b, counts=sizes, out_dtype=torch.float32) + old
    for layout in ("row", "column", "spread"):
        out = placed(old, dtype, "cuda", layout)
        assert_same(raggedmm.grouped_mm(a.mT, b, counts=sizes, out=out, accumulate=True), expected)


@pytest.mark.parametrize("max_sms", [1, 2, None])
@pytest.mark.parametrize("form", ["rows", "depth", "slabs"])
def test_the_fp32_variant(form, max_sms):
    tuning = Tuning(variant="portable_fp32", max_sms=max_sms)
    Product(form, [1, 0, 130], m=70, n=70, k=35, spare=3, dtype=torch.float32, tuning=tuning).check("cuda")


def test_no_variant_escapes_these_tests():
    assert set(raggedmm.variants()) == {
        *PLAIN_VARIANTS,
        *FUSED_VARIANTS,
        *QUANTIZED_VARIANTS,
        *ACROSS_VARIANTS,
        *STREAMING_VARIANTS,
        *PORTABLE_VARIANTS,
        *PORTABLE_FUSED_VARIANTS,
        "portable_fp32",
        "sm90_fp8_wgrad_pair",  # in test_fp8_gradients.py
        "sm100_mxfp8_wgrad_single",  # these two in test_mxfp8_recipe.py
        "sm100_mxfp8_wgrad_pair",
    }


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", ["slabs", "depth"])
@pytest.mark.sm90
def test_all_variants_give_the_same_bits(form, dtype):
    """On random data, where the order of summing shows."""
    sizes = [3, 200, 77]
    values = [
        torch.randn_like(operand) for operand in Product(form, sizes, m=200, n=200, k=1000).values()[:2]
    ]
    results = []
    for variant in (name for name in PLAIN_VARIANTS if f"{raggedmm.backend('cuda')}_{dtype}" in name):
        for product in (each for each in products_for(variant, sizes) if each.form == form):
            a, b, keywords = product.arguments((*values, None), "cuda")
            results.append(raggedmm.grouped_mm(a, b, out_dtype=torch.float32, **keywords))
            assert_same(raggedmm.grouped_mm(a, b, **keywords), results[0])
    assert len(results) >= 2
    for result in results[1:]:
        assert_same(result, results[0])


@pytest.mark.parametrize(
    "tuning",
    [Tuning(l2_promotion_a=size, l2_promotion_b=256 - size // 64 % 2 * 256) for size in (0, 64, 128, 256)]
    + [Tuning(eviction_a=hint, eviction_b=hint, eviction_out=hint) for hint in ("normal", "first", "last")],
)
def test_cache_hints_change_no_result(tuning):
    product = Product("rows", [100, 300], n=264, k=264, tuning=tuning)
    product.check("cuda")
    dataclasses.replace(product, form="columns").check("cuda")


@pytest.mark.sm90
def test_a_variant_for_other_operands_is_refused():
    a, b = (placed(values, torch.bfloat16, "cuda", "row") for values in Product("rows", [4]).values()[:2])
    with pytest.raises(
        ValueError, match=r"tuning.variant is 'sm90_fp16_nn_single', expected sm90_bf16_nn_single or"
    ):
        raggedmm.grouped_mm(a, b, offs=[4], tuning=Tuning(variant="sm90_fp16_nn_single"))
    with pytest.raises(ValueError, match=r"tuning.max_sms is 1, expected at least 2"):
        raggedmm.grouped_mm(a, b, offs=[4], tuning=Tuning(variant="sm90_bf16_nn_pair", max_sms=1))
