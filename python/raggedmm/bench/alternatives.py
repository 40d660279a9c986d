"""raggedmm beside itself: in its other forms, and with each of its defaults overridden."""

import dataclasses
import functools
from collections.abc import Iterator

import torch

import raggedmm
from raggedmm import Tuning
from raggedmm.bench import contenders, workloads
from raggedmm.bench.contenders import OURS, Contender
from raggedmm.bench.measure import Comparison, WrongResultError, compare_each
from raggedmm.bench.operands import Operands
from raggedmm.bench.timing import median_seconds
from raggedmm.bench.workloads import REGIME_TOKENS, Case

_OVERRIDES = {
    "static schedule": Tuning(schedule="static"),
    "dynamic schedule": Tuning(schedule="dynamic"),
    "band of 16 tiles": Tuning(band=16),
    "no promotion": Tuning(l2_promotion_a=0, l2_promotion_b=0),
    "promotion of 128": Tuning(l2_promotion_a=128, l2_promotion_b=128),
    "promotion of 256": Tuning(l2_promotion_a=256, l2_promotion_b=256),
    "normal eviction": Tuning(eviction_b="normal", eviction_out="normal"),
    "weights evicted first": Tuning(eviction_b="first"),
}


def compare_forms(dtype: torch.dtype, device: torch.device, rounds: int) -> Iterator[Comparison]:
    for title, work, measure in (
        ("forward", "forward", forward_forms),
        ("equal groups", "forward", slab_forms),
        ("weight gradient", "weight_grad", gradient_forms),
    ):
        of_case = functools.partial(measure, dtype=dtype, device=device, rounds=rounds)
        yield from compare_each(title, workloads.standard_cases(work, "train"), of_case)


def compare_defaults(dtype: torch.dtype, device: torch.device, rounds: int) -> Iterator[Comparison]:
    of_case = functools.partial(overrides, dtype=dtype, device=device, rounds=rounds)
    for regime in REGIME_TOKENS:
        yield from compare_each("forward", workloads.standard_cases("forward", regime), of_case)


def forward_forms(case: Case, dtype: torch.dtype, device: torch.device, rounds: int) -> dict[str, float]:
    operands = Operands(case, dtype, device)
    x, w = operands.mat_a, operands.mat_b
    half_x, half_w = x.half(), w.half()
    bias = torch.randn(len(w), case.n, dtype=dtype, device=device)
    bias_of_row = bias.repeat_interleave(torch.tensor(case.sizes, device=device), dim=0)
    column_major = x.new_empty(operands.out_shape).mT
    multiply = functools.partial(raggedmm.grouped_mm, offs=operands.offs)
    forms = {
        "FP16": Contender(lambda: multiply(half_x, half_w)),
        "a bias": Contender(lambda: multiply(x, w, bias=bias), lambda out: out.float() - bias_of_row),
        "FP32 result": Contender(lambda: multiply(x, w, out_dtype=torch.float32)),
        "transposed": Contender(lambda: multiply(w.mT, x.mT), torch.t),
        "transposed, column-major out": Contender(lambda: multiply(w.mT, x.mT, out=column_major), torch.t),
    }
    return _beside_the_default(operands, forms, rounds)


def slab_forms(case: Case, dtype: torch.dtype, device: torch.device, rounds: int) -> dict[str, float]:
    groups = len(case.sizes)
    rows = max(case.rows // groups // 8, 1) * 8  # so that TMA can read a column-major slab
    operands = Operands(dataclasses.replace(case, sizes=(rows,) * groups), dtype, device)
    slabs = operands.mat_a.unflatten(0, (groups, rows))
    layouts = {"row-major slabs": slabs, "column-major slabs": slabs.mT.contiguous().mT}
    forms = {
        name: Contender(
            functools.partial(raggedmm.grouped_mm, each, operands.mat_b), lambda out: out.flatten(0, 1)
        )
        for name, each in layouts.items()
    }
    return _beside_the_default(operands, forms, rounds)


def gradient_forms(case: Case, dtype: torch.dtype, device: torch.device, rounds: int) -> dict[str, float]:
    operands = Operands(case, dtype, device)
    multiply = functools.partial(raggedmm.grouped_mm, operands.mat_a, operands.mat_b, offs=operands.offs)
    sums = operands.mat_a.new_zeros(operands.out_shape)
    wide_sums = sums.float()
    forms = {
        "FP32 result": Contender(lambda: multiply(out_dtype=torch.float32)),
        "accumulated in FP32": Contender(lambda: multiply(out=wide_sums, accumulate=True)),
        "accumulated in 16 bits": Contender(lambda: multiply(out=sums, accumulate=True)),
    }
    return _beside_the_default(operands, forms, rounds)


def overrides(case: Case, dtype: torch.dtype, device: torch.device, rounds: int) -> dict[str, float]:
    operands = Operands(case, dtype, device)
    family = f"{raggedmm.backend(device)}_{'bf16' if dtype == torch.bfloat16 else 'fp16'}_nt"
    variants = {name: Tuning(variant=name) for name in (f"{family}_single", f"{family}_pair")}
    tunings = {name: each for name, each in variants.items() if name in raggedmm.variants()} | _OVERRIDES
    multiply = functools.partial(raggedmm.grouped_mm, operands.mat_a, operands.mat_b, offs=operands.offs)
    forms = {name: Contender(functools.partial(multiply, tuning=each)) for name, each in tunings.items()}
    return _beside_the_default(operands, forms, rounds)


def _beside_the_default(operands: Operands, forms: dict[str, Contender], rounds: int) -> dict[str, float]:
    forms = {OURS: contenders.ours(operands)} | forms
    for name, form in forms.items():
        if not operands.is_right(form.unpad(form.run())):
            case = operands.case
            raise WrongResultError(f"{case.name}, {case.regime}, {name}: raggedmm's result is wrong")
    return median_seconds({name: form.run for name, form in forms.items()}, operands.offs.device, rounds)
