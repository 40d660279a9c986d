"""The block's sweep as tables, as JSON and as a chart."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from raggedmm.bench.block import BLOCK, LAYER, PEER, Point, inversions, mean_share
from raggedmm.bench.block_operands import FORMATS
from raggedmm.bench.report import COLOURS, new_table, save_chart

_FEW_TOKENS = 16


def print_tables(console: Console, points: Sequence[Point]) -> None:
    names, sizes = (
        list(dict.fromkeys(getattr(each, field) for each in points)) for field in ("name", "tokens")
    )
    at = {(each.format, each.tokens, each.name): each for each in points}
    table = new_table("Share of the floor: the layer, and the block", "Tokens", *FORMATS)
    for tokens in sizes:
        shares = [
            [f"{mean_share(points, work, format, tokens):.0%}" for work in (LAYER, BLOCK)]
            for format in FORMATS
        ]
        table.add_row(f"{tokens:,}", *map(", ".join, shares))
    console.print(table)

    def print_each(title: str, own_sizes: list[int], cell: Any) -> None:
        table = new_table(title, "Format, tokens", *names)
        for format in FORMATS:
            for tokens in own_sizes:
                table.add_row(f"{format}, {tokens:,}", *(cell(at[format, tokens, name]) for name in names))
        if own_sizes:
            console.print(table)

    print_each("The layer's time, us", sizes, lambda point: f"{point.seconds[LAYER] * 1e6:,.1f}")
    print_each(
        "The block's time beyond the layer and its own weights, us",
        [tokens for tokens in sizes if tokens <= _FEW_TOKENS],
        lambda point: f"{point.overhead * 1e6:.1f}",
    )
    print_each(
        f"The time of the {PEER}, over the block's",
        [tokens for tokens in sizes if tokens == 1],
        lambda point: f"{point.seconds[PEER] / point.seconds[BLOCK]:.2f}x",
    )
    notes = [
        f"{point.name}, {point.format}: the {work} takes {point.seconds[work] * 1e6:,.1f} us "
        f"for {point.tokens:,} tokens, and {larger.seconds[work] * 1e6:,.1f} for {larger.tokens:,}."
        for work, point, larger in inversions(points)
    ]
    console.print("\n".join(notes) or "No batch took longer than a larger one.")


def write_json(path: Path, setting: dict[str, Any], points: Sequence[Point]) -> None:
    path.write_text(
        json.dumps(setting | {"points": [dataclasses.asdict(each) for each in points]}, indent=1) + "\n"
    )


def write_chart(path: Path, title: str, points: Sequence[Point]) -> None:
    save_chart(path, lambda: _lines(title, points))


def _lines(title: str, points: Sequence[Point]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    sizes = sorted({each.tokens for each in points})
    for format, colour in zip(FORMATS, COLOURS, strict=False):
        for work, style in ((LAYER, ".-"), (BLOCK, ".--")):
            shares = [100 * mean_share(points, work, format, tokens) for tokens in sizes]
            axes.plot(sizes, shares, style, color=colour, label=f"{format} {work}")
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [f"{tokens:,}" for tokens in sizes], rotation=45)
    axes.set(title=title, xlabel="Tokens", ylabel="Share of the floor, % (higher is faster)", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    return figure
