"""Measures one case of the whole layer: beside its peers, or beside itself with fewer fusions."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from raggedmm import Tuning
from raggedmm.bench import layer_contenders, workloads
from raggedmm.bench.contenders import OURS
from raggedmm.bench.layer_contenders import Forward
from raggedmm.bench.layer_operands import LayerOperands
from raggedmm.bench.measure import (
    Comparison,
    Result,
    WrongResultError,
    floor_seconds,
    suitable_peers,
    with_geometric_mean,
)
from raggedmm.bench.timing import Call, Rates, median_seconds
from raggedmm.bench.workloads import LayerCase

_FUSIONS = {
    "gather fused": Tuning(fuse_gather=True),
    "gather apart": Tuning(fuse_gather=False),
    "nothing fused": Tuning(fuse_activation=False),
}


def measure_layer(
    case: LayerCase, dtype: torch.dtype, device: torch.device, rates: Rates, rounds: int
) -> Result:
    operands = LayerOperands(case, dtype, device)
    torch.compiler.reset()  # each case is compiled for its own shapes
    forwards = {OURS: _checked(operands, layer_contenders.ours(operands))}
    peers, skipped = suitable_peers(
        layer_contenders.peers(device),
        operands,
        lambda forward: operands.are_right(_results(operands, forward, 0)),
    )
    forwards |= peers
    kept = (
        {name: _kept_bytes(each) for name, each in forwards.items()}
        if case.is_step and device.type == "cuda"
        else {}
    )
    return Result(
        case, layer_seconds(operands, forwards, rounds), floor_seconds(case, dtype, rates), skipped, kept
    )


def compare_fusions(dtype: torch.dtype, device: torch.device, rounds: int) -> Iterator[Comparison]:
    def compare(case: object) -> Comparison:
        assert isinstance(case, LayerCase)
        operands = LayerOperands(case, dtype, device)
        tunings = {OURS: None, **_FUSIONS}
        forwards = {
            name: _checked(operands, layer_contenders.ours(operands, tuning))
            for name, tuning in tunings.items()
        }
        return Comparison(
            f"{case.name}, {case.regime}, {case.work}", layer_seconds(operands, forwards, rounds)
        )

    cases = workloads.cases_of(workloads.standard_workloads(), workloads.LAYER_WORKS, None, False)
    for (work, regime), members in itertools.groupby(cases, lambda case: (case.work, case.regime)):
        yield from with_geometric_mean(f"{regime}, {work}", map(compare, members))


def _results(operands: LayerOperands, forward: Forward, turn: int) -> tuple[Tensor, ...]:
    out = forward(turn)
    if operands.grad is None:
        return (out,)
    return out, *torch.autograd.grad(out, operands.inputs, operands.grad)


def _checked(operands: LayerOperands, forward: Forward) -> Forward:
    if not operands.are_right(_results(operands, forward, 0)):
        case = operands.case
        raise WrongResultError(f"{case.name}, {case.regime}, {case.work}: raggedmm's result is wrong")
    return forward


def layer_seconds(operands: LayerOperands, forwards: dict[str, Forward], rounds: int) -> dict[str, float]:
    def timed(forward: Forward) -> Call:
        turns = itertools.cycle(range(len(operands.routings)))

        def call() -> None:
            _results(operands, forward, next(turns))

        return call

    calls = {name: timed(forward) for name, forward in forwards.items()}
    eager = calls if operands.case.is_step else layer_contenders.ALWAYS_EAGER
    return median_seconds(calls, operands.inputs[0].device, rounds, eager)


def _kept_bytes(forward: Forward) -> int:
    """What a forward pass leaves allocated for the backward one."""
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = forward(0)
    return int(torch.cuda.memory_stats()["requested_bytes.all.current"] - before - out.nbytes)
