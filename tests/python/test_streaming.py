"""Hopper's kernels for groups of few rows: forced, against exact sums and against the other kernels' bits."""

import dataclasses

import pytest
import torch
from harness import STREAMING_VARIANTS, Product, assert_same, kernels_of
from layer_harness import Layer, assert_same_results, poison_free_memory
from quantized_harness import QuantizedProduct
from raggedmm import Tuning
from test_layer import ACTIVATIONS
from test_quantized_layer import QuantizedLayer
from test_quantized_products import SERVED
from test_variants import DTYPES

pytestmark = [pytest.mark.gpu, pytest.mark.sm90]

# With small groups and no limit on its SMs, a block takes one strip. Otherwise it takes two.
GRIDS = [((1, 0, 8, 9, 16, 17, 0, 3), None), ((1, 8, 0, 9, 16, 17, 24, 25, 32, 33, 70), 2)]
FORMS = [
    {"tokens": 1, "top_k": 3, "routing": "skewed"},
    {"tokens": 9, "order": "interleaved", "activation": "gpt_oss", "bias_dtype": torch.float32},
    {"tokens": 70, "order": "up_first", "bias_dtype": torch.float32},
    {"tokens": 20, "order": "two tensors", "size_kind": "counts"},
    {"tokens": 20, "activation": "gelu"},
]
SERVES = [
    (variant, *served)
    for variant in STREAMING_VARIANTS
    for served in SERVED.get(variant.split("_")[1], [(None, False)])
]
EXPANDED_ROWS = [
    (f"sm90_{name}_streaming", (format, format), False)
    for name, format in [("w8a16", "mxfp8"), ("w4a16", "mxfp4"), ("w4a16", "nvfp4")]
]
every_kind = pytest.mark.parametrize(("variant", "pair", "is_prepared"), SERVES, ids=str)


def check_products(variant, pair, is_prepared, device, depths):
    for (sizes, max_sms), is_slabs, k in zip(GRIDS * 2, (False, False, True, True), depths, strict=False):
        fields = {
            "n": 200,
            "k": k,
            "tuning": Tuning(variant=variant, max_sms=max_sms),
            "bias_dtype": torch.float32 if max_sms else None,
        }
        if pair is None:
            dtype = DTYPES[variant.split("_")[1]]
            Product("slabs" if is_slabs else "rows", sizes, spare=5, dtype=dtype, **fields).check(device)
        else:
            QuantizedProduct(
                pair,
                sizes,
                is_slabs=is_slabs,
                is_prepared=is_prepared,
                layout="padded" if max_sms else "odd",
                **fields,
            ).check(device)


def check_fusion(variant, pair, is_prepared, device, forms):
    """Beside another kernel's products and a separate activation, with and without gradients."""
    kind = variant.split("_")[1]
    suffix = "nt_single" if pair is None else "pair" if kind == "w4a8" else "single"
    other = Tuning(variant=f"sm90_{kind}_{suffix}", fuse_activation=False)
    for fields in forms:
        own = Tuning(variant=variant, max_sms=2 if fields["tokens"] > 20 else None)
        if pair is None:
            layer = Layer(dtype=DTYPES[kind], **fields)
            function, keywords = layer.arguments(layer.leaves(layer.values()[0], device))
        else:
            function, keywords = QuantizedLayer(
                pair=pair, is_prepared=is_prepared, **{"features": 160} | fields
            ).call(device)
        poison_free_memory(device)
        assert "activation" not in kernels_of(lambda: function(**keywords | {"tuning": own}))  # noqa: B023
        assert_same(function(**keywords | {"tuning": own}), function(**keywords | {"tuning": other}))
        x = keywords["x"].requires_grad_()
        outs = [
            function(**keywords | {"tuning": tuning})
            for tuning in (own, dataclasses.replace(other, max_sms=own.max_sms))
        ]
        assert_same_results(*({"out": out, "x": torch.autograd.grad(out.sum(), x)[0]} for out in outs))


@every_kind
def test_every_height_and_both_widths(variant, pair, is_prepared):
    check_products(variant, pair, is_prepared, "cuda", (288, 1312, 32, 2048))


@pytest.mark.parametrize(("variant", "pair", "is_prepared"), SERVES + EXPANDED_ROWS, ids=str)
def test_fusing_gives_the_bits_of_the_other_kernels(variant, pair, is_prepared):
    check_fusion(
        variant, pair, is_prepared, "cuda", [*FORMS, {"tokens": 40, "hidden": 2880, "features": 736}]
    )


@pytest.mark.parametrize(("variant", "pair", "is_prepared"), [SERVES[0], SERVES[2]], ids=str)
def test_every_activation(variant, pair, is_prepared):
    check_fusion(
        variant,
        pair,
        is_prepared,
        "cuda",
        [{"tokens": 9} | own for name, own in ACTIVATIONS.items() if name != "callable"],
    )


def test_a_tile_may_take_several_passes():
    Product("rows", [1, 2, 0, 9] * 60, n=7176, k=72, tuning=Tuning(variant="sm90_bf16_streaming")).check(
        "cuda"
    )
    QuantizedProduct(
        (None, "mxfp4"),
        (1, 2, 0, 9) * 60,
        n=7176,
        k=64,
        is_prepared=True,
        tuning=Tuning(variant="sm90_w4a16_streaming"),
    ).check("cuda")


@pytest.mark.parametrize(("variant", "pair", "is_prepared"), SERVES + EXPANDED_ROWS, ids=str)
def test_one_token_needs_no_sort_gather_or_activation(variant, pair, is_prepared):
    if pair is None:
        layer = Layer(1, routing="skewed", dtype=DTYPES[variant.split("_")[1]])
        function, keywords = layer.arguments(layer.leaves(layer.values()[0], "cuda"))
    else:
        function, keywords = QuantizedLayer(1, routing="skewed", pair=pair, is_prepared=is_prepared).call(
            "cuda"
        )
    rows = pair and pair[0]
    quantizes = [] if rows is None else ["quantize"]
    again = [] if rows == "fp8_1x128" else quantizes
    # NVFP4's global scale comes from the kernel before, so the second product cannot start early.
    second = "sm90_w4a16_single" if rows == "nvfp4" else variant
    assert kernels_of(lambda: function(**keywords)) == [*quantizes, variant, *again, second, "combine"]
