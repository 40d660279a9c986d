"""Times contenders in turn, so that they share the card's clock and temperature."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

Call = Callable[[], object]

_SECONDS_PER_TURN = 4e-3
_MAX_CALLS_PER_TURN = 200


def median_seconds(
    calls: Mapping[str, Call], device: torch.device, rounds: int, eager: Collection[str] = ()
) -> dict[str, float]:
    """The median time of one call of each. A GPU's turn takes about 4 ms, in a graph unless in `eager`."""
    names = list(calls)
    turns = {
        name: _prepare_turn(call, device, _repeat if name in eager else _capture)
        for name, call in calls.items()
    }
    # The order rotates, and its direction alternates, so that none always follows the same neighbour.
    order = [
        names[(start + step * (-1) ** start) % len(names)]
        for start in range(rounds + 1)
        for step in range(len(names))
    ]
    durations = _durations([turns[name].run for name in order], device)
    timed = list(zip(order, durations, strict=True))[len(names) :]  # the first round warms up
    return {
        name: statistics.median(seconds for other, seconds in timed if other == name) / turns[name].calls
        for name in names
    }


@dataclass(frozen=True)
class Rates:
    """What this device reaches on its easiest work. Together they give a case's floor."""

    flops_per_second: float
    bytes_per_second: float


def measure_rates(dtype: torch.dtype, device: torch.device) -> Rates:
    """A large dense product, sustained, and a sum over a buffer far larger than the cache."""
    on_gpu = device.type == "cuda"
    side, buffer_bytes, rounds = (8192, 2**31, 150) if on_gpu else (512, 2**27, 3)
    left, right = torch.randn((2, side, side), dtype=dtype, device=device)
    dense = median_seconds({"dense": lambda: left @ right.mT}, device, rounds)["dense"]
    buffer = torch.randn(buffer_bytes // 4, device=device)
    read = median_seconds({"read": buffer.sum}, device, min(rounds, 20))["read"]
    return Rates(2 * side**3 / dense, buffer_bytes / read)


@dataclass(frozen=True)
class _Turn:
    run: Call
    calls: int


def _prepare_turn(call: Call, device: torch.device, batch: Callable[[Call, int], Call]) -> _Turn:
    if device.type != "cuda":
        return _Turn(call, 1)
    single = batch(call, 1)
    seconds = min(_durations([single] * 3, device))
    calls = min(max(round(_SECONDS_PER_TURN / seconds), 1), _MAX_CALLS_PER_TURN)
    return _Turn(single if calls == 1 else batch(call, calls), calls)


def _repeat(call: Call, count: int) -> Call:
    return lambda: [call() for _ in range(count)]


def _capture(call: Call, count: int) -> Call:
    graph = torch.cuda.CUDAGraph()
    stream = _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()  # cuBLAS sets itself up for each stream, and must do so outside a capture
        graph.capture_begin()
        try:
            for _ in range(count):
                call()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _durations(calls: Sequence[Call], device: torch.device) -> list[float]:
    """Runs the calls back to back, and returns the seconds that each took."""
    if device.type != "cuda":
        marks = [time.perf_counter()]
        for call in calls:
            call()
            marks.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(marks)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(calls) + 1)]
    events[0].record()
    for call, event in zip(calls, events[1:], strict=True):
        call()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)]
