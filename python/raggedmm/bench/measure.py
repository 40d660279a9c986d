"""Measures one case, and sums up many."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from raggedmm.bench import contenders
from raggedmm.bench.contenders import OURS
from raggedmm.bench.operands import Operands
from raggedmm.bench.timing import Rates, median_seconds
from raggedmm.bench.workloads import Case, LayerCase

_Case = TypeVar("_Case", Case, LayerCase)
_Operands = TypeVar("_Operands")
_Peer = TypeVar("_Peer")


class WrongResultError(Exception):
    """A result failed the check, so its time would mean nothing."""


@dataclass(frozen=True)
class Result:
    case: Case | LayerCase
    seconds: dict[str, float]  # by contender
    floor_seconds: float
    skipped: dict[str, str]  # peers that were not timed, with the reason
    kept_bytes: dict[str, int] = field(default_factory=dict)  # for the backward pass of a layer

    @property
    def best_peer(self) -> str | None:
        return min(
            (name for name in self.seconds if name != OURS), key=self.seconds.__getitem__, default=None
        )

    @property
    def speedup(self) -> float | None:
        return None if self.best_peer is None else self.seconds[self.best_peer] / self.seconds[OURS]

    def share_of_floor(self, contender: str = OURS) -> float:
        return self.floor_seconds / self.seconds[contender]


@dataclass(frozen=True)
class Summary:
    """Geometric means over the cases of one kind of work in one regime."""

    work: str
    regime: str
    cases: int
    share_of_floor: dict[str, float]  # of the contenders that ran every case
    speedup: float | None
    worst_speedup: float | None


@dataclass(frozen=True)
class Comparison:
    """Times that have no floor, such as host costs."""

    name: str
    seconds: dict[str, float]  # by contender
    peak_bytes: dict[str, int] = field(default_factory=dict)  # in place of those


def with_geometric_mean(label: str, comparisons: Iterable[Comparison]) -> Iterator[Comparison]:
    """Each of them, and then the mean of every contender that ran them all."""
    seen = []
    for each in comparisons:
        seen.append(each.seconds)
        yield each
        torch.cuda.empty_cache()  # the memory of finished graphs is not reused otherwise
    names = [name for name in seen[0] if all(name in each for each in seen)]
    yield Comparison(
        f"Geometric mean, {label}",
        {name: statistics.geometric_mean(each[name] for each in seen) for name in names},
    )


def compare_each(
    title: str, cases: list[_Case], seconds_of: Callable[[_Case], dict[str, float]]
) -> Iterator[Comparison]:
    """Cases of one regime, and their mean."""
    label = f"{title}, {cases[0].regime}"
    return with_geometric_mean(
        label, (Comparison(f"{case.name}, {label}", seconds_of(case)) for case in cases)
    )


def measure(case: Case, dtype: torch.dtype, device: torch.device, rates: Rates, rounds: int) -> Result:
    operands = Operands(case, dtype, device)
    ours = contenders.ours(operands)
    if not operands.is_right(ours.run()):
        raise WrongResultError(f"{case.name}, {case.regime}, {case.work}: raggedmm's result is wrong")
    peers, skipped = suitable_peers(
        contenders.peers(device), operands, lambda peer: operands.is_right(peer.unpad(peer.run()))
    )
    calls = {name: each.run for name, each in ({OURS: ours} | peers).items()}
    return Result(case, median_seconds(calls, device, rounds), floor_seconds(case, dtype, rates), skipped)


def suitable_peers(
    set_ups: Mapping[str, Callable[[_Operands], _Peer]],
    operands: _Operands,
    is_right: Callable[[_Peer], bool],
) -> tuple[dict[str, _Peer], dict[str, str]]:
    """The peers that compute a case rightly, and why each of the others is left out."""
    peers, skipped = {}, {}
    for name, set_up in set_ups.items():
        try:
            peer = set_up(operands)
            if is_right(peer):
                peers[name] = peer
            else:
                skipped[name] = "its result was wrong"
        except (contenders.UnsuitableError, RuntimeError) as refusal:
            skipped[name] = str(refusal).partition("\n")[0]
    return peers, skipped


def floor_seconds(case: Case | LayerCase, dtype: torch.dtype, rates: Rates) -> float:
    return max(
        case.flops / rates.flops_per_second, case.least_elements * dtype.itemsize / rates.bytes_per_second
    )


def summarise(results: Sequence[Result]) -> list[Summary]:
    kinds: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        kinds.setdefault((result.case.work, result.case.regime), []).append(result)
    return [_summary(work, regime, members) for (work, regime), members in kinds.items()]


def _summary(work: str, regime: str, results: list[Result]) -> Summary:
    shares = {
        name: statistics.geometric_mean(result.share_of_floor(name) for result in results)
        for name in results[0].seconds
        if all(name in result.seconds for result in results)
    }
    speedups = [result.speedup for result in results if result.speedup is not None]
    mean = statistics.geometric_mean(speedups) if speedups else None
    return Summary(work, regime, len(results), shares, mean, min(speedups, default=None))
