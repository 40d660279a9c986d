"""Checks of what raggedmm relies on beyond arithmetic. On Hopper, the first two are not documented."""

from collections.abc import Iterator

import torch

import raggedmm
from raggedmm.check import reference
from raggedmm.check.kernels import Check
from raggedmm.check.reference import ENDS, ROWS, SIZES, SPANS, MismatchError, exact, require_close

_BF16 = torch.bfloat16


def checks(backend: str) -> Iterator[Check]:
    yield "a store stops at its group's end", _stores_stop
    yield "a reduction reads zeros outside its group", _reductions_stop
    if backend != "cpu":
        yield "a graph replays with other sizes", _graph_replays
        yield "bad offsets are reported", _bad_offsets


def _stores_stop(device: torch.device) -> None:
    """Accumulating leaves a slab's spare rows alone, so any store into them shows."""
    a, b = exact(len(SIZES), 320, 64), exact(len(SIZES), 64, 136)
    is_used = torch.arange(320)[:, None] < torch.tensor(SIZES)[:, None, None]
    out = torch.full((len(SIZES), 320, 136), 7.0, device=device)
    raggedmm.grouped_mm(a.to(device, _BF16), b.to(device, _BF16), counts=SIZES, out=out, accumulate=True)
    require_close("out", out, 7 + (a @ b) * is_used)


def _reductions_stop(device: torch.device) -> None:
    a, b = exact(ROWS, 72), exact(ROWS, 136)
    for group, span in enumerate(SPANS):
        amid_nan = [
            torch.full_like(each, torch.nan).slice_scatter(each[span], 0, span.start, span.stop)
            for each in (a, b)
        ]
        result = raggedmm.grouped_mm(
            amid_nan[0].to(device, _BF16).mT, amid_nan[1].to(device, _BF16), offs=ENDS
        )
        require_close(f"group {group}", result[group], a[span].mT @ b[span])


def _graph_replays(device: torch.device) -> None:
    a, b = exact(ROWS, 64), exact(len(SIZES), 64, 136)
    operands = a.to(device, _BF16), b.to(device, _BF16)
    offs, graph = torch.zeros(len(SIZES), dtype=torch.int32, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph):
        result = raggedmm.grouped_mm(*operands, offs=offs)
    offs.copy_(torch.tensor(ENDS))
    graph.replay()
    require_close("the result", result, reference.by_rows(a, b))


def _bad_offsets(device: torch.device) -> None:
    a = torch.ones(8, 8, dtype=_BF16, device=device)
    raggedmm.grouped_mm(a, a[None], offs=torch.tensor([9], device=device))
    try:
        raggedmm.raise_device_errors()
    except RuntimeError as error:
        if "offs" in str(error):
            return
        raise
    raise MismatchError("an offset past the end raised nothing")
