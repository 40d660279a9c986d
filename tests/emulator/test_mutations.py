"""The emulator must catch a kernel that has one mistake in its source."""

import ctypes
import dataclasses
import os
import re
from contextlib import contextmanager

import pytest
import torch
from emulated import on_blackwell, on_hopper
from harness import Product
from layer_harness import Layer
from mutation import ROOT, compile_variant
from quantized_harness import FP8_PAIRS, QuantizedProduct
from raggedmm import Tuning
from test_calibrated_nvfp4 import check_fusion as check_calibrated_fusion
from test_kernels import check_block_scaled_fusion
from test_lists import check_problems
from test_mxfp8_recipe import check_weight_gradient as check_mxfp8_weight_gradient
from test_streaming import check_fusion
from training_harness import Adapted

pytestmark = pytest.mark.slow
LIBRARY = ctypes.CDLL(None)
COMPILER = [
    os.environ.get("CXX", "c++"),
    f"-I{ROOT}/tests/emulator",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-w",
    "-xc++",
]
SUBSTITUTE = """
#include "machine/control.hpp"
extern "C" [[gnu::visibility("default")]] void substitute(bool is_on) {
  const void* kernel = raggedmm::variant_kernel<RAGGEDMM_VARIANT>().function;
  emulator_substitute(RAGGEDMM_VARIANT, is_on ? kernel : nullptr);
}
"""
SEEDS = 6
MOST_SEEDS = 200  # the rarest race shows in one order of fifteen
WRONG = "not (close|equal)"
ISSUER = "kernels/gemm/sm100/issuer.cuh"
UNLOADER = "kernels/gemm/sm100/unloader.cuh"


def rows(tuning):
    Product("rows", [3, 0, 270, 1, 130], n=136, k=520, tuning=tuning).check("cpu")


def static_rows(tuning):
    rows(dataclasses.replace(tuning, schedule="static"))


def scaled(tuning):
    format = tuning.variant.split("_")[1]
    QuantizedProduct((format, format), (3, 0, 150), n=136, k=1312, layout="padded", tuning=tuning).check(
        "cpu"
    )


def quantizing_layer(tuning):
    check_fusion(tuning.variant, FP8_PAIRS[0], False, "cpu", [{"tokens": 3, "experts": 1}])


def layer(tuning):
    Layer(tokens=150, experts=2, features=136, bias_dtype=torch.float32, tuning=tuning).check("cpu")


def adapted_layer(tuning):
    Adapted(tokens=60, experts=2, hidden=136, tuning=tuning).check("cpu")


def expanded(tuning):
    QuantizedProduct((None, "mxfp4"), (3, 0, 150), n=136, k=416, tuning=tuning).check("cpu")


def accumulating(tuning):
    Product("depth", [70, 9], m=136, n=72, accumulate=True, out_layout="padded row", tuning=tuning).check(
        "cpu"
    )


def weight_gradient(tuning):
    Product("depth", [70, 9, 0, 0, 5], tuning=tuning).check("cpu")


def mxfp8_weight_gradient(tuning):
    check_mxfp8_weight_gradient("cpu", [128, 0, 256], tuning=tuning)


def calibrated_layer(tuning):
    check_calibrated_fusion("cpu", tuning, tokens=20)


def one_wide_problem_and_many_narrow(tuning):
    """The second strip then stores nothing, while its map's slot comes round again."""
    check_problems(
        [(16, 128, 64), *[(16, 8, 64)] * 12], "cpu", ("row",), ("column",), torch.bfloat16, tuning=tuning
    )


def blackwell(name, variant, *rest):
    return pytest.param(f"sm100_{variant}", *rest, id=name, marks=on_blackwell)


def hopper(name, variant, *rest):
    return pytest.param(f"sm90_{variant}", *rest, id=name, marks=on_hopper)


MUTANTS = [
    blackwell(
        "a wrong scale id",
        "mxfp8_single",
        scaled,
        WRONG,
        [(ISSUER, "scale_id_bits(byte % kAtomColumns)", "scale_id_bits(byte % 2)")],
    ),
    blackwell(
        "swapped scale operands",
        "mxfp4_pair",
        scaled,
        WRONG,
        [
            (ISSUER, "mma.a_scales = of_strips_at", "mma.b_scales = of_strips_at"),
            (ISSUER, "mma.b_scales = of_rows_at", "mma.a_scales = of_rows_at"),
        ],
    ),
    blackwell(
        "too many bytes expected",
        "bf16_nt_single",
        rows,
        r"deadlock.* slot.full \(stage_ring",
        [("kernels/gemm/pipeline/loader.cuh", "full, loaded_bytes)", "full, loaded_bytes + 16)")],
    ),
    hopper(
        "too few bytes expected",
        "bf16_nt_single",
        rows,
        f"deadlock|{WRONG}",
        [
            (
                "kernels/gemm/pipeline/loader.cuh",
                "full, loaded_bytes)",
                "full, loaded_bytes - Config::kLeftBoxBytes)",
            )
        ],
    ),
    blackwell(
        "no wait for a free buffer of sums",
        "bf16_nt_single",
        rows,
        "nobody waited .* shared.sums_empty",
        [(ISSUER, "isa::wait(shared_.sums_empty", "isa::is_complete(shared_.sums_empty")],
    ),
    blackwell(
        "no wait for a free buffer of scales",
        "nvfp4_single",
        scaled,
        WRONG,
        [(ISSUER, "ring_.template wait_until_released<kScaleBuffers>();", "")],
    ),
    blackwell(
        "no wait for a load from tensor memory",
        "bf16_nt_single",
        rows,
        WRONG,
        [(UNLOADER, "isa::wait_for_tensor_load(sums);", "")],
    ),
    blackwell(
        "no wait for the second block's stage",
        "bf16_nt_pair",
        rows,
        f"deadlock|arrival too many|{WRONG}",
        [
            (
                "kernels/gemm/sm100/relay.cuh",
                "ring.wait(Config::stage_bytes(tile.rows))",
                "ring.wait(Config::stage_bytes(tile.rows), true)",
            )
        ],
    ),
    hopper(
        "a barrier that nobody waits for",
        "bf16_nt_single",
        static_rows,
        "nobody waited .* shared.tile_wanted",
        [("kernels/gemm/pipeline/loader.cuh", "params_.tile_counter == nullptr || ", "")],
    ),
    hopper(
        "no wait for a wgmma",
        "bf16_nt_single",
        rows,
        WRONG,
        [("kernels/gemm/sm90/mainloop.cuh", "isa::wgmma_wait<1>();", "isa::sync_warp();")],
    ),
    hopper(
        "no drain before a map is rewritten",
        "bf16_nt_single",
        one_wide_problem_and_many_narrow,
        "changed while a copy still uses it",
        [("kernels/gemm/sm90/consumer.cuh", "if (problem.out.list != nullptr) epilogue.drain();", "")],
    ),
    blackwell(
        "no drain before a map is rewritten",
        "bf16_nt_single",
        one_wide_problem_and_many_narrow,
        "changed while a copy still uses it",
        [(UNLOADER, "if (problem.out.list != nullptr) drain();", "")],
    ),
    hopper(
        "no acquire of a map",
        "bf16_nt_single",
        one_wide_problem_and_many_narrow,
        "not released and acquired",
        [("raggedmm/tensor_map.cuh", "isa::acquire_tensor_map(slot_);", "")],
    ),
    hopper(
        "no wait for the other blocks' maxima",
        "fp8_streaming",
        quantizing_layer,
        f"{WRONG}|nobody waited|exited",
        [("kernels/gemm/sm90/streaming/epilogue.cuh", "isa::wait(have_come, exchanges_.parity());", "")],
    ),
    blackwell(
        "a false commit predicate",
        "bf16_nt_pair",
        rows,
        "deadlock.* shared.sums_full",
        [(ISSUER, "sums_full[state_.slot()], issues)", "sums_full[state_.slot()], false)")],
    ),
    blackwell(
        "an MMA from every lane", "bf16_nt_single", rows, WRONG, [(ISSUER, "(mma, issues)", "(mma, true)")]
    ),
    blackwell(
        "old sums for an empty group",
        "bf16_wgrad_single",
        weight_gradient,
        WRONG,
        [(UNLOADER, "if (tile.depth > 0) load(", "load(")],
    ),
    blackwell(
        "a strip past the edge that is not handed over",
        "bf16_nn_gradient_pair",
        layer,
        "deadlock",
        [(UNLOADER, "Config::kEpilogueWarps == 0 && rest.column", "rest.column")],
    ),
    blackwell(
        "the gate's bias for up",
        "bf16_nt_activation_pair",
        layer,
        "AssertionError",
        [(UNLOADER, "problem.up_bias", "problem.bias")],
    ),
    blackwell(
        "no wait for the gatherers' copies",
        "bf16_nt_activation_single",
        layer,
        "AssertionError",
        [("kernels/gemm/pipeline/gatherer.cuh", "isa::arrive_after_thread_copies(", "isa::arrive(")],
    ),
    blackwell(
        "the first block's narrow rows in both",
        "bf16_nt_pair",
        adapted_layer,
        "AssertionError",
        [
            (
                "kernels/gemm/pipeline/loader.cuh",
                "kLowRankLeftMap), first_own_row(tile)",
                "kLowRankLeftMap), tile.first_row",
            )
        ],
    ),
    blackwell(
        "the other strip's old values",
        "bf16_wgrad_single",
        accumulating,
        WRONG,
        [
            (
                "kernels/gemm/sm100/old_values.cuh",
                "piece.row, piece.column);",
                "piece.row, tile.first_column);",
            )
        ],
    ),
    blackwell(
        "codes that are expanded before they land",
        "wxa16_single",
        expanded,
        WRONG,
        [("kernels/gemm/sm100/expander.cuh", "but<Config::kCodeStages - 1>", "but<Config::kCodeStages>")],
    ),
    blackwell(
        "a scale from half of its block",
        "mxfp8_activation_pair",
        check_block_scaled_fusion,
        WRONG,
        [
            (
                "kernels/gemm/sm100/quantizing_step.cuh",
                "<Config::kScaleBlock / kCount>",
                "<Config::kScaleBlock / kCount / 2>",
            )
        ],
    ),
    blackwell(
        "the first group's scales for every group",
        "mxfp8_wgrad_pair",
        mxfp8_weight_gradient,
        WRONG,
        [("kernels/gemm/sm100/scale_loader.cuh", "(first_column + share.line", "(share.line")],
    ),
    blackwell(
        "codes that ignore the global scale",
        "nvfp4_activation_pair",
        calibrated_layer,
        WRONG,
        [("kernels/gemm/sm100/quantizing_step.cuh", "Rounding::kDefault, global_)", "Rounding::kDefault)")],
    ),
]


@contextmanager
def substituted(variant, folder, changes):
    mutant = ctypes.CDLL(compile_variant(COMPILER, variant, folder, changes, SUBSTITUTE))
    mutant.substitute(True)
    try:
        yield
    finally:
        mutant.substitute(False)


def failure(variant, case, seed):
    LIBRARY.emulator_seed(ctypes.c_uint64(seed))
    try:
        case(Tuning(variant=variant, max_sms=2 if variant.endswith("pair") else 1))
    except (AssertionError, RuntimeError) as error:
        return repr(error)
    return ""


@pytest.mark.parametrize(("variant", "case", "complaint", "changes"), MUTANTS)
def test_a_mutant_fails_where_the_kernel_passes(variant, case, complaint, changes, tmp_path):
    with substituted(variant, tmp_path, changes):
        catching = (each for each in range(MOST_SEEDS) if re.search(complaint, failure(variant, case, each)))
        seed = next(catching, None)
    assert seed is not None
    assert not any(failure(variant, case, each) for each in {seed, *range(SEEDS)})


@on_blackwell
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ((ISSUER, "renamed_since", ""), "exactly once"),
        ((ISSUER, "the warp that starts every MMA", ""), "exactly once"),
        ((ISSUER, "issues", "true"), "exactly once"),
        (("kernels/gemm/sm90/mainloop.cuh", "isa::wgmma_wait<1>();", ""), "no longer includes"),
    ],
    ids=["gone", "in a comment", "ambiguous", "not compiled"],
)
def test_a_change_that_would_not_take_effect_is_an_error(change, message, tmp_path):
    with pytest.raises(AssertionError, match=message):
        compile_variant([*COMPILER, "-E"], "sm100_bf16_nt_single", tmp_path, [change])


@on_blackwell
def test_a_mutant_without_a_change_passes(tmp_path):
    with substituted("sm100_nvfp4_pair", tmp_path, []):
        assert not any(failure("sm100_nvfp4_pair", scaled, seed) for seed in range(SEEDS))
