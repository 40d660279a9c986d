"""GPU time with experts in separate tensors, and with problems of mixed shapes."""

import random
from collections.abc import Iterator

import torch
from torch import Tensor

import raggedmm
from raggedmm.bench import foreign, workloads
from raggedmm.bench.contenders import OURS
from raggedmm.bench.measure import Comparison, WrongResultError, compare_each
from raggedmm.bench.operands import Operands, is_within_rounding
from raggedmm.bench.timing import Call, median_seconds

_STACKED = "raggedmm, stacked"
_MIXED_PROBLEMS = 64


def comparisons(dtype: torch.dtype, device: torch.device, rounds: int) -> Iterator[Comparison]:
    for longest_side in (1024, 4096):
        yield _mixed_problems(longest_side, dtype, device, rounds)
    for work, regime in [
        *(("forward", regime) for regime in workloads.REGIME_TOKENS),
        ("weight_grad", "train"),
    ]:
        cases = workloads.standard_cases(work, regime)
        yield from compare_each(
            work, cases, lambda case: _listed_experts(Operands(case, dtype, device), rounds)
        )


def _listed_experts(operands: Operands, rounds: int) -> dict[str, float]:
    """A list of weights, or a list of their gradients, against the same in one tensor."""
    case, mat_a, mat_b, offs = operands.case, operands.mat_a, operands.mat_b, operands.offs
    out = mat_a.new_empty(operands.out_shape)
    listed_b = [each.clone() for each in mat_b] if case.work == "forward" else mat_b
    listed_out = out if case.work == "forward" else [torch.empty_like(each) for each in out]
    calls: dict[str, Call] = {
        OURS: lambda: raggedmm.grouped_mm(mat_a, listed_b, offs=offs, out=listed_out),
        _STACKED: lambda: raggedmm.grouped_mm(mat_a, mat_b, offs=offs, out=out),
    }
    calls[OURS]()
    if not operands.is_right(torch.stack(listed_out) if isinstance(listed_out, list) else listed_out):
        raise WrongResultError(
            f"{case.name}, {case.regime}, {case.work}: raggedmm's result with a list is wrong"
        )
    return median_seconds(calls, offs.device, rounds)


def _mixed_problems(longest_side: int, dtype: torch.dtype, device: torch.device, rounds: int) -> Comparison:
    """Any number of rows, and the other sizes in multiples of 8."""
    seeded = random.Random(0)
    mats_a, weights = [], []
    for _ in range(_MIXED_PROBLEMS):
        m, n, k = (seeded.randrange(64, longest_side + 1, step) for step in (1, 8, 8))
        mats_a.append(torch.randn(m, k, dtype=dtype, device=device))
        weights.append(torch.randn(n, k, dtype=dtype, device=device))
    mats_b = [weight.mT for weight in weights]
    outs = [a.new_empty(a.shape[0], b.shape[1]) for a, b in zip(mats_a, mats_b, strict=True)]

    def require_right(results: list[Tensor], whose: str) -> None:
        for a, b, result in zip(mats_a, mats_b, results, strict=True):
            if not is_within_rounding(result, a.float() @ b.float(), a.shape[1]):
                raise WrongResultError(f"mixed problems: {whose}'s result is wrong")

    calls: dict[str, Call] = {
        OURS: lambda: raggedmm.grouped_mm_list(mats_a, mats_b),
        "cuBLAS grouped": foreign.cublas_grouped(mats_a, weights, outs),
        "cuBLAS loop": lambda: [
            torch.mm(a, b, out=out) for a, b, out in zip(mats_a, mats_b, outs, strict=True)
        ],
    }
    require_right(outs, "cuBLAS grouped")
    require_right(raggedmm.grouped_mm_list(mats_a, mats_b), OURS)
    # The grouped call reads its sizes from host arrays, so it is timed without a graph.
    seconds = median_seconds(calls, device, rounds, eager={"cuBLAS grouped"})
    return Comparison(f"{_MIXED_PROBLEMS} mixed problems, sides to {longest_side}", seconds)
