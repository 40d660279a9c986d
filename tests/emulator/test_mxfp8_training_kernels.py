"""The kernels of MXFP8 training. The emulated Hopper expands its operands."""

import pytest
from emulated import GPU, on_blackwell, on_hopper, variants
from harness import kernels_of
from raggedmm import MXFP8, Tuning
from recipe_harness import BF16, FP32, MX, TrainedWithAdapters, check_against_products
from test_fp8_gradients import check_columns
from test_mxfp8_recipe import (
    FORMS,
    check_buffers,
    check_casts,
    check_every_weight_gradient,
    check_unpadded_groups_are_reported,
    trained,
)
from training_harness import Accumulation

CPU = "cpu"


@pytest.mark.parametrize("variant", variants("mxfp8_wgrad|quantized_short"))
def test_the_weight_gradient(variant):
    tuning = Tuning(variant=variant, max_sms=2, schedule="static" if "single" in variant else "dynamic")
    assert set(kernels_of(lambda: check_every_weight_gradient(CPU, tuning))) - {"write_bytes"} == {variant}


def test_groups_that_are_not_padded_are_reported():
    check_unpadded_groups_are_reported(CPU)


@on_hopper
def test_the_casts():
    check_columns(CPU, MX, 136, sizes=[3, 0, 130, 1] * 3)
    check_columns(CPU, MX, 77, FP32, "spread", "counts list", sizes=[129, 0, 5])
    check_casts(CPU, (2, 160, 96))
    check_casts(CPU, (2, 32, 160), FP32, "column", is_list=True)


def test_a_step_has_the_bits_of_the_public_products():
    check_against_products(CPU, MXFP8(), (0, 1, 129), hidden=96, features=64)


@pytest.mark.parametrize(
    "form", [pytest.param(each, marks=[] if each == "gpt-oss" else pytest.mark.slow) for each in FORMS]
)
def test_every_form(form):
    trained(**{"experts": 2} | FORMS[form]).check_with_and_without_fusion(CPU)


@pytest.mark.slow
def test_buffers_and_adapters():
    check_buffers(CPU, BF16, is_list=True)
    check_buffers(CPU, FP32, order="two tensors", layout="column")
    check_buffers(CPU, FP32, is_callable=True)
    TrainedWithAdapters(hidden=64, features=96, recipe=MXFP8()).check_with_and_without_fusion(CPU)


@on_blackwell
def test_all_six_products_are_block_scaled_on_blackwell():
    own = Accumulation(trained(tokens=100, experts=2), CPU)
    assert [each.removeprefix(f"{GPU}_") for each in kernels_of(own.step)] == [
        *("cast", "cast", "sort", "quantize", "mxfp8_activation_pair", "mxfp8_pair", "combine"),
        *("sort", "block_rows", "cast", "quantize", "mxfp8_single", "activation"),
        *("quantize", "cast", "cast", "mxfp8_wgrad_single"),
        *("cast", "mxfp8_wgrad_pair", "mxfp8_pair", "combine"),
    ]
