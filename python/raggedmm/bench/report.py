"""Results as tables, as JSON and as a chart."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from raggedmm.bench.contenders import OURS
from raggedmm.bench.measure import Comparison, Result, Summary, summarise
from raggedmm.bench.workloads import LayerCase

COLOURS = (
    "#d1495b",
    "#30638e",
    "#8d99ae",
    "#00798c",
    "#7fc2c9",
    "#edae49",
    "#6a4c93",
    "#66a182",
    "#3d405b",
    "#b08968",
)


def new_console(*, stderr: bool = False) -> Console:
    """Users' names are printed as they are."""
    return Console(stderr=stderr, highlight=False, markup=False, emoji=False)


def print_tables(console: Console, results: Sequence[Result]) -> None:
    summaries = summarise(results)
    for summary in summaries:
        table = new_table(_title(summary), "Case", "Time, us", "TFLOP/s", "Of floor", "Best peer", "Ratio")
        for result in results:
            if (result.case.work, result.case.regime) == (summary.work, summary.regime):
                seconds = result.seconds[OURS]
                table.add_row(
                    result.case.name,
                    f"{seconds * 1e6:,.1f}",
                    f"{result.case.flops / seconds / 1e12:.3g}",
                    f"{result.share_of_floor():.0%}",
                    result.best_peer or "none",
                    _ratio(result.speedup),
                )
        console.print(table)

    table = new_table("Geometric means", "Work", "Cases", "Of floor", "Ratio to best peer", "Worst case")
    for summary in summaries:
        share = f"{summary.share_of_floor[OURS]:.0%}"
        table.add_row(
            _title(summary), str(summary.cases), share, _ratio(summary.speedup), _ratio(summary.worst_speedup)
        )
    console.print(table)
    _print_layer_tables(console, results)
    for peer, reason in sorted({skip for result in results for skip in result.skipped.items()}):
        console.print(f"{peer} sat out some cases: {reason}")


def _print_layer_tables(console: Console, results: Sequence[Result]) -> None:
    summaries = summarise([result for result in results if isinstance(result.case, LayerCase)])
    peers = list(
        dict.fromkeys(name for summary in summaries for name in summary.share_of_floor if name != OURS)
    )
    if peers:
        table = new_table("Ratio to each peer", "Work", *peers)
        for summary in summaries:
            shares = summary.share_of_floor
            table.add_row(
                _title(summary),
                *(_ratio(shares[OURS] / shares[peer] if peer in shares else None) for peer in peers),
            )
        console.print(table)
    steps = [result for result in results if result.kept_bytes]
    if steps:
        names = list(dict.fromkeys(name for step in steps for name in step.kept_bytes))
        table = new_table("Kept for backward, MiB", "Case", *names)
        for step in steps:
            kept = step.kept_bytes
            table.add_row(
                step.case.name,
                *(f"{kept[name] / 2**20:,.0f}" if name in kept else "-" for name in names),
            )
        console.print(table)


def print_comparisons(console: Console, title: str, comparisons: Sequence[Comparison]) -> None:
    table = new_table(title, "Case", "Time, us", "Peer", "Its time, us", "Ours / its")
    for comparison in (each for each in comparisons if each.seconds):
        ours = comparison.seconds[OURS]
        peers = [
            (name, f"{seconds * 1e6:,.1f}", f"{ours / seconds:.3f}")
            for name, seconds in comparison.seconds.items()
            if name != OURS
        ]
        for peer in peers or [("", "", "")]:
            table.add_row(comparison.name, f"{ours * 1e6:,.1f}", *peer)
    console.print(table)
    if peaks := [each for each in comparisons if each.peak_bytes]:
        table = new_table("Peak memory, MiB", "Case", *peaks[0].peak_bytes)
        for each in peaks:
            table.add_row(each.name, *(f"{size / 2**20:,.0f}" for size in each.peak_bytes.values()))
        console.print(table)


def write_comparisons(path: Path, setting: dict[str, Any], comparisons: Sequence[Comparison]) -> None:
    path.write_text(
        json.dumps(setting | {"comparisons": [dataclasses.asdict(each) for each in comparisons]}, indent=1)
        + "\n"
    )


def write_json(path: Path, setting: dict[str, Any], results: Sequence[Result]) -> None:
    cases = [
        dataclasses.asdict(result) | {"best_peer": result.best_peer, "speedup": result.speedup}
        for result in results
    ]
    summaries = [dataclasses.asdict(summary) for summary in summarise(results)]
    path.write_text(json.dumps(setting | {"summaries": summaries, "results": cases}, indent=1) + "\n")


def write_chart(path: Path, title: str, summaries: Sequence[Summary]) -> None:
    """Bars of each contender's share of the floor."""
    save_chart(path, lambda: _bars(title, summaries))


def save_chart(path: Path, draw: Callable[[], Any]) -> None:
    import matplotlib  # optional, and slow to import

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        draw().savefig(path, dpi=110)


def _bars(title: str, summaries: Sequence[Summary]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(2.0 * len(summaries), 6), 3.8), layout="constrained")
    axes = figure.subplots()
    names = list(dict.fromkeys(name for summary in summaries for name in summary.share_of_floor))
    width = 0.86 / len(names)
    for name, colour in zip(names, itertools.cycle(COLOURS), strict=False):
        places, shares = [], []
        for position, summary in enumerate(summaries):
            present = list(summary.share_of_floor)
            if name in present:
                places.append(position + (present.index(name) - (len(present) - 1) / 2) * width)
                shares.append(100 * summary.share_of_floor[name])
        axes.bar_label(axes.bar(places, shares, width, label=name, color=colour), fmt="%.0f", fontsize=8)
    axes.set_xticks(range(len(summaries)), [_title(summary) for summary in summaries])
    axes.set(title=title, ylabel="Share of the floor, % (higher is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=min(len(names), 5), frameon=False)
    return figure


def new_table(title: str, first: str, *others: str) -> Table:
    table = Table(
        Column(first, overflow="fold"),
        title=title,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for heading in others:
        table.add_column(heading, justify="right")
    return table


def _title(summary: Summary) -> str:
    return f"{summary.work.replace('_grad', ' gradient').replace('_', ' ').capitalize()}, {summary.regime}"


def _ratio(speedup: float | None) -> str:
    return "-" if speedup is None else f"{speedup:.3f}x"
