"""The kernels of block-FP8 training. The emulated Blackwell takes the portable product."""

import pytest
from emulated import GPU, on_hopper
from raggedmm import BlockFP8, Tuning
from recipe_harness import Trained, check_against_products
from test_fp8_gradients import (
    FORMAT_PAIRS,
    FP32,
    ROWS,
    SQUARES,
    check_casts,
    check_columns,
    check_every_output,
    check_input_gradient,
    check_lists_of_outputs,
    check_nan_stays_in_its_group,
    check_weight_gradient,
)
from test_recipe import FORMS

CPU = "cpu"
VARIANT = "sm90_fp8_wgrad_pair" if GPU == "sm90" else "portable_quantized_short"
FEW_SMS = Tuning(variant=VARIANT, max_sms=2, schedule="static")


def test_the_weight_gradient():
    for formats, m in zip(FORMAT_PAIRS, [8, 136, 200, 72], strict=True):
        check_weight_gradient(CPU, formats, [0, 1, 127, 129, 600], m, 136, tuning=FEW_SMS)
    check_nan_stays_in_its_group(CPU, Tuning(variant=VARIANT, schedule="dynamic"))


@on_hopper
def test_the_weight_gradient_into_every_output():
    check_every_output(CPU, sizes=[130, 0, 5], n=200, tuning=FEW_SMS)
    check_lists_of_outputs(CPU, FEW_SMS, [20, 0, 1] * 3)


@on_hopper
def test_the_casts():
    check_columns(CPU, ROWS, 136, sizes=[3, 0, 130, 1] * 9)
    check_columns(CPU, SQUARES, 131, FP32, "spread", "counts list", True, [129, 0, 5])
    check_casts(CPU, (2, 131, 136), layout="padded row")
    check_casts(CPU, (2, 136, 72), layout="column", is_list=True)
    check_input_gradient(CPU, [40, 0, 5], n=136, k=131)


@pytest.mark.parametrize(
    "recipe",
    [BlockFP8(), BlockFP8(power_of_two_scales=True, fp8_preactivations=True)],
    ids=["default", "options"],
)
def test_a_step_has_the_bits_of_the_public_products(recipe):
    check_against_products(CPU, recipe, (0, 1, 129), hidden=72, features=128)


@on_hopper
@pytest.mark.parametrize("form", ["up first", "two tensors", "gpt-oss", "interleaved codes", "no gate"])
def test_the_fused_gradient_gives_the_bits_of_the_separate_kernels(form):
    Trained(**FORMS[form] | {"tokens": 40, "experts": 2, "hidden": 72}).check_with_and_without_fusion(CPU)
