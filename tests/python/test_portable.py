"""The portable kernels, forced. With RAGGEDMM_BACKEND=portable, every other test runs on them too."""

import dataclasses
import itertools

import pytest
import raggedmm
import torch
from harness import PORTABLE_FUSED_VARIANTS, PORTABLE_VARIANTS, Product, assert_same, fusing, run_python
from layer_harness import Layer, assert_same_results
from raggedmm import Tuning
from test_variants import DTYPES, EVERY_HEIGHT, OPERANDS

on_gpu = pytest.mark.gpu
every_variant = pytest.mark.parametrize(
    "variant", [each for each in PORTABLE_VARIANTS if each.split("_")[1] in ("bf16", "fp16")]
)


def products_for(variant, sizes, max_sms=None, **fields):
    _, dtype, height = variant.split("_")
    tuning = Tuning(variant=variant, max_sms=max_sms)
    return [
        Product(
            form, sizes, dtype=DTYPES[dtype], a_layout=a_layout, b_layout=b_layout, tuning=tuning, **fields
        )
        for name, (forms, a_layout, b_layout) in OPERANDS.items()
        for form in forms
        if height == "tall" or name in ("nt", "nn")
    ]


@on_gpu
@pytest.mark.parametrize(("max_sms", "side"), [(1, 328), (None, 203), (3, 1)])
@every_variant
def test_every_height_and_layout(variant, max_sms, side):
    for product in products_for(variant, EVERY_HEIGHT, max_sms, m=side + 2, n=side, k=side, spare=9):
        product.check("cuda")


@on_gpu
@every_variant
def test_every_way_to_store(variant):
    for out_dtype, out_layout, accumulate in itertools.product(
        [None, torch.float32], ["padded row", "misaligned", "column"], [False, True]
    ):
        fields = {"out_dtype": out_dtype, "out_layout": out_layout, "accumulate": accumulate}
        for product in products_for(
            variant, [130, 0, 5], m=72, n=136, spare=9, bias_dtype=torch.float32, **fields
        ):
            product.check("cuda")


def check_fusion(variant, device, tokens):
    _, dtype, _, _ = variant.split("_")
    for fields in (
        {"bias_dtype": torch.float32, "features": 200},
        {"order": "interleaved", "layout": "column", "activation": "gpt_oss", "bias_dtype": torch.float32},
        {"order": "two tensors", "layout": "column", "is_list": True, "features": 72},
        {"activation": "relu2", "size_kind": "counts", "features": 136},
    ):
        layer = Layer(tokens=tokens, experts=3, dtype=DTYPES[dtype], **fields)
        with fusing():
            unfused = Tuning(variant=f"portable_{dtype}_tall", fuse_activation=False)
            expected = dataclasses.replace(layer, tuning=unfused).run(device)
        fused = dataclasses.replace(layer, tuning=Tuning(variant=variant, max_sms=2))
        assert_same_results(fused.run(device), expected)


@on_gpu
@pytest.mark.parametrize("variant", PORTABLE_FUSED_VARIANTS)
def test_a_fused_kernel_gives_the_bits_of_the_unfused_path(variant):
    check_fusion(variant, "cuda", 700)


@on_gpu
def test_both_heights_give_the_same_bits():
    """On random data, where the order of summing shows."""
    a, b = (
        torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in [(280, 1000), (3, 1000, 200)]
    )
    short, tall = (
        raggedmm.grouped_mm(
            a, b, counts=[3, 200, 77], out_dtype=torch.float32, tuning=Tuning(variant=variant)
        )
        for variant in ("portable_bf16_short", "portable_bf16_tall")
    )
    assert_same(short, tall)


@on_gpu
@pytest.mark.parametrize(
    "fields", [{}, {"tokens": 1}, {"tokens": 700, "is_list": True, "layout": "column"}], ids=str
)
def test_the_layer(fields):
    dataclasses.replace(Layer(**fields), tuning=Tuning(variant="portable_bf16_tall")).check("cuda")


@on_gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "answer"), [("portable", "portable"), ("fast", "RAGGEDMM_BACKEND is 'fast'")]
)
def test_the_environment_chooses_the_back_end(value, answer):
    code = f"""
import os, raggedmm
os.environ["RAGGEDMM_BACKEND"] = "{value}"
try:
    print(raggedmm.backend("cuda"))
except ValueError as error:
    print(error)
"""
    assert run_python(code).startswith(answer)


def test_backend_names_what_it_cannot_serve():
    assert raggedmm.backend("cpu") == "cpu"
    with pytest.raises(RuntimeError, match="cuda:100 cannot be used"):
        raggedmm.backend(100)
    with pytest.raises(ValueError, match="device is meta, expected the CPU or a CUDA GPU"):
        raggedmm.backend("meta")
