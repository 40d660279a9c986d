"""The flags of `raggedmm bench`, and the run that they describe."""

import argparse
import dataclasses
import importlib.util
import itertools
import sys
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

import raggedmm
from raggedmm.bench import (
    alternatives,
    block,
    block_operands,
    block_report,
    contenders,
    fp8_training,
    host_cost,
    layer_contenders,
    limits,
    lists,
    quantized,
    report,
    training,
    vllm_race,
    workloads,
)
from raggedmm.bench.layer_measure import compare_fusions, measure_layer
from raggedmm.bench.measure import WrongResultError, measure, summarise
from raggedmm.bench.timing import Rates, measure_rates
from raggedmm.bench.workloads import (
    LAYER_WORKS,
    REGIME_TOKENS,
    SINGLE,
    WORKS,
    Case,
    Layer,
    LayerCase,
    Workload,
)

SUMMARY = "Check and time grouped products, or the experts layer, beside every peer that is installed."

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_COMPARISONS = {
    "host": ("Host cost of a call", host_cost.comparisons),
    "lists": ("GPU time with lists", lists.comparisons),
    "fusions": ("GPU time of the layer with each fusion", compare_fusions),
    "quantized": ("GPU time with quantized operands", quantized.comparisons),
    "training": ("Time of a step with buffers, adapters or quantized weights", training.comparisons),
    "fp8": ("Time of an FP8 training step, and of its products", fp8_training.comparisons),
    "vllm": ("GPU time of vLLM's layer, with the plug-in and without", vllm_race.comparisons),
    "forms": ("GPU time of the product's other forms", alternatives.compare_forms),
    "defaults": ("GPU time with each default overridden", alternatives.compare_defaults),
}
_MAX_ROUTED_EXPERTS = 2**24  # what torch.multinomial takes
_QUICK_LAYERS = ("deepseek-v3-ep8", "gpt-oss-20b", "qwen3-30b-a3b")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes = parser.add_argument_group("shapes (default: the standard suite, or one small layer on a CPU)")
    source = shapes.add_mutually_exclusive_group()
    source.add_argument(
        "--suite",
        choices=("standard", "other", "layer", "block", *_COMPARISONS),
        help="six real layers' products; six more; the first six whole; "
        "four served blocks at every batch size; or what the name says",
    )
    source.add_argument("--quick", action="store_true", help="three layers of the standard suite")
    source.add_argument("--workloads", type=Path, metavar="FILE", help="JSON: see docs/performance.md")
    source.add_argument(
        "--checkpoint", type=Path, metavar="PATH", help="the shapes of its layers, timed in --dtype"
    )
    source.add_argument(
        "--layer",
        type=_positive,
        nargs=4,
        metavar=("EXPERTS", "TOP_K", "HIDDEN", "INTERMEDIATE"),
        help="one gated layer",
    )
    source.add_argument(
        "--shape", type=_positive, nargs=2, metavar=("N", "K"), help="one product; needs --sizes"
    )
    shapes.add_argument("--sizes", type=int, nargs="+", metavar="ROWS", help="each group's rows, for --shape")
    shapes.add_argument(
        "--tokens",
        type=_positive,
        help="for --layer, --checkpoint or --suite other (default: 8192, 512 and 16), or --suite block",
    )
    shapes.add_argument("--skew", type=float, help="of their routing: 0 is uniform (default: 0.5)")
    parser.add_argument("--regime", choices=(*REGIME_TOKENS, SINGLE), action="append", help="keep only these")
    parser.add_argument(
        "--work",
        choices=(*WORKS, *LAYER_WORKS),
        action="append",
        help="default: forward, and gradients in train",
    )
    parser.add_argument("--dtype", choices=_DTYPES, default="bf16")
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: the GPU, if there is one")
    parser.add_argument("--rounds", type=_positive, help="timed turns for each (default: 15, or 3 on a CPU)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw a PNG or SVG; needs matplotlib")


def run(options: argparse.Namespace) -> int:
    console = report.new_console()
    device = _choose_device(options.device, console)
    _check_outputs(options)
    options.rounds = options.rounds or (15 if device.type == "cuda" else 3)
    setting = {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU",
        "dtype": options.dtype,
        "versions": {"raggedmm": raggedmm.__version__} | contenders.peer_versions(device),
    }
    try:
        runs = dict.fromkeys(_COMPARISONS, _run_comparisons) | {"block": _run_blocks}
        runs.get(options.suite, _run_products)(options, device, setting, console)
    except WrongResultError as error:
        console.print(f"raggedmm: error: {error}")
        return 1
    except (RuntimeError, MemoryError) as error:
        if not limits.is_out_of_memory(error):
            raise
        raise ValueError(f"{device} ran out of memory, expected smaller sizes") from None
    return 0


def _run_products(
    options: argparse.Namespace, device: torch.device, setting: dict[str, Any], console: Console
) -> None:
    cases, dtype = _cases(options, device), _DTYPES[options.dtype]
    for case in cases:
        limits.require_room(
            f"{case.name}, {case.regime}", case.extents, case.held_elements * dtype.itemsize, device
        )
    rates = measure_rates(dtype, device)
    subjects = []
    peers: dict[str, None] = {}
    if any(isinstance(case, Case) for case in cases):
        subjects.append("grouped products")
        peers |= dict.fromkeys(contenders.peers(device))
    if any(isinstance(case, LayerCase) for case in cases):
        subjects.append("experts layers")
        peers |= dict.fromkeys(layer_contenders.peers(device))
    title = f"{options.dtype.upper()} {' and '.join(subjects)} on {setting['device']}"
    console.print(
        f"{title}, beside {', '.join(peers) or 'no peer: install Transformers'}\n{_floor_in_words(rates)}"
    )
    results = []
    for case in track(cases, "Checking and timing", console=Console(stderr=True), transient=True):
        if isinstance(case, LayerCase):
            results.append(measure_layer(case, dtype, device, rates, options.rounds))
        else:
            results.append(measure(case, dtype, device, rates, options.rounds))
        torch.cuda.empty_cache()  # the memory of finished graphs is not reused otherwise
    report.print_tables(console, results)
    if options.json:
        report.write_json(options.json, setting | dataclasses.asdict(rates), results)
    if options.chart:
        report.write_chart(options.chart, title, summarise(results))


def _run_comparisons(
    options: argparse.Namespace, device: torch.device, setting: dict[str, Any], console: Console
) -> None:
    if any((options.chart, options.sizes, options.tokens, options.skew, options.regime, options.work)):
        raise ValueError(f"--suite {options.suite} has its own cases, and no chart")
    if device.type != "cuda":
        raise ValueError(f"--suite {options.suite} needs a GPU")
    title, measure_all = _COMPARISONS[options.suite]
    measured = measure_all(_DTYPES[options.dtype], device, options.rounds)
    comparisons = list(track(measured, "Timing", console=Console(stderr=True), transient=True))
    report.print_comparisons(console, f"{title}, on {setting['device']}", comparisons)
    if options.json:
        report.write_comparisons(options.json, setting, comparisons)


def _run_blocks(
    options: argparse.Namespace, device: torch.device, setting: dict[str, Any], console: Console
) -> None:
    if any((options.sizes, options.skew is not None, options.regime, options.work, options.dtype != "bf16")):
        raise ValueError(
            "--suite block has its own cases, in BF16, expected only --tokens to choose among them"
        )
    on_gpu = device.type == "cuda"
    blocks = block_operands.SERVED if on_gpu else (block_operands.SMALL,)
    sizes = (options.tokens,) if options.tokens else block.TOKENS[: None if on_gpu else 3]
    for layer in (each.layer for each in blocks):
        pairs = sizes[-1] * layer.top_k
        limits.require_room(layer.name, {"--tokens times top-k": pairs}, 2 * pairs * layer.hidden, device)
    rates = measure_rates(torch.bfloat16, device)
    title = f"MoE blocks on {setting['device']}"
    console.print(f"{title}\n{_floor_in_words(rates)}")
    measured = block.sweep(blocks, sizes, device, rates, options.rounds)
    points = list(track(measured, "Checking and timing", console=Console(stderr=True), transient=True))
    block_report.print_tables(console, points)
    if options.json:
        block_report.write_json(options.json, setting | dataclasses.asdict(rates), points)
    if options.chart:
        block_report.write_chart(options.chart, title, points)


def _floor_in_words(rates: Rates) -> str:
    return (
        f"The floor is set by {rates.flops_per_second / 1e12:.3g} TFLOP/s dense "
        f"and {rates.bytes_per_second / 1e12:.3g} TB/s read.\n"
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _choose_device(wanted: str | None, console: Console) -> torch.device:
    if wanted == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        obstacle = "PyTorch finds no GPU"
    elif not raggedmm.variants():
        obstacle = "this raggedmm was built without nvcc"
    elif torch.cuda.get_device_capability() < (8, 0):
        obstacle = f"{torch.cuda.get_device_name()} is older than sm_80"
    else:
        return torch.device("cuda")
    if wanted == "cuda":
        raise ValueError(f"--device is cuda, but {obstacle}")
    console.print(f"Running on the CPU, because {obstacle}. The CPU back end is not tuned for speed.")
    return torch.device("cpu")


def _check_outputs(options: argparse.Namespace) -> None:
    """Fails now, rather than after the measurements."""
    for flag, path in (("--json", options.json), ("--chart", options.chart)):
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{flag} is {path}, expected a file in a folder that exists")
    paths = {f"--{name}": getattr(options, name) for name in ("workloads", "json", "chart")}
    for (first, one), (second, other) in itertools.combinations(paths.items(), 2):
        if one is not None and other is not None and _are_one_file(one, other):
            raise ValueError(f"{second} is {other}, expected another file than that of {first}")
    if options.chart is not None:
        if options.chart.suffix.lower() not in (".png", ".svg"):
            raise ValueError(f"--chart is {options.chart}, expected a name that ends in .png or .svg")
        if importlib.util.find_spec("matplotlib") is None:
            raise ValueError("--chart needs matplotlib: pip install 'raggedmm[chart]'")


def _are_one_file(one: Path, other: Path) -> bool:
    return one.samefile(other) if one.exists() and other.exists() else one.resolve() == other.resolve()


def _cases(options: argparse.Namespace, device: torch.device) -> list[Case | LayerCase]:
    if (options.shape is None) != (options.sizes is None):
        raise ValueError("--shape and --sizes go together")
    is_routed = options.layer or options.checkpoint or options.suite == "other"
    if (options.tokens or options.skew is not None) and not is_routed:
        raise ValueError("--tokens and --skew need --layer or --suite other, or --checkpoint")
    if options.shape is not None:
        if min(options.sizes) < 0 or not any(options.sizes):
            raise ValueError(f"--sizes is {options.sizes}, expected row counts that are not all zero")
        if set(options.work or ()) & set(LAYER_WORKS):
            raise ValueError("--shape is one product, expected --layer for the work of a whole layer")
        n, k = options.shape
        return [
            Case(f"N={n} K={k}", "custom", work, n, k, tuple(options.sizes)) for work in options.work or WORKS
        ]
    works = options.work or (LAYER_WORKS if options.suite == "layer" else WORKS)
    cases = workloads.cases_of(_workloads(options, device), works, options.regime, options.work is not None)
    if not cases:
        raise ValueError("no workload is left to run: check --regime and --workloads")
    return cases


def _workloads(options: argparse.Namespace, device: torch.device) -> list[Workload]:
    if options.workloads is not None:
        return workloads.read_workloads(options.workloads, lambda note: print(note, file=sys.stderr))
    if options.layer is not None:
        layers: tuple[Layer, ...] = (Layer("layer", *options.layer),)
        if layers[0].experts > _MAX_ROUTED_EXPERTS:
            raise ValueError(
                f"--layer has {layers[0].experts} EXPERTS, expected at most {_MAX_ROUTED_EXPERTS}"
            )
        if layers[0].top_k > layers[0].experts:
            raise ValueError(
                f"--layer has TOP_K {layers[0].top_k}, expected at most its {layers[0].experts} experts"
            )
    elif options.checkpoint is not None:
        layers = workloads.layers_in_checkpoint(options.checkpoint, lambda note: print(note, file=sys.stderr))
    elif options.suite == "other":
        layers = workloads.OTHER_LAYERS
    elif options.suite in (None, "layer") and device.type == "cpu":
        layers = (workloads.SMALL_LAYER,)
    else:
        return [
            each
            for each in workloads.standard_workloads()
            if not options.quick or each.layer in _QUICK_LAYERS
        ]
    regimes = REGIME_TOKENS if options.tokens is None else {f"{options.tokens} tokens": options.tokens}
    skew = 0.5 if options.skew is None else options.skew
    if not 0 <= skew <= 10:
        raise ValueError(f"--skew is {skew}, expected 0 to 10")
    return [
        workloads.routed(layer, regime, tokens, skew)
        for layer in layers
        for regime, tokens in regimes.items()
    ]
