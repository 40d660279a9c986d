"""The `inspect` command: what a checkpoint's experts are, whether they load, and which kernels they get."""

import argparse
import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

import raggedmm
from raggedmm._bridge.library import abilities
from raggedmm._quant.checkpoint.config import Config
from raggedmm._quant.checkpoint.files import Files
from raggedmm._quant.checkpoint.layer import Projection, StoredLayer
from raggedmm._quant.checkpoint.matrix import Matrix, block_in_words
from raggedmm._quant.checkpoint.reading import features_of_rank, read_layer
from raggedmm._quant.checkpoint.survey import survey

SUMMARY = "Say which experts a checkpoint holds, whether they load, and which kernels they get."

_Facts = tuple[tuple[str, str], ...]
_MOST_RANKS = 64
_TOKENS = {"cpu": (1,), "cuda": (1, 16, 512, 8192)}
_LABEL_WIDTH, _WIDTH = 26, 110


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="a folder, an index or a .safetensors file")
    parser.add_argument(
        "--run",
        action="store_true",
        dest="runs_layers",
        help="also read every layer, run it on this machine, and say what was launched",
    )


def run(options: argparse.Namespace) -> int:
    if not options.path.exists():
        raise ValueError(f"PATH is {options.path}, expected a folder or a file that exists")
    alike: dict[_Facts, list[str]] = defaultdict(list)
    refusals: dict[str, list[tuple[str, str]]] = defaultdict(list)
    with Files(options.path) as files:
        config = Config.in_folder(files.folder)
        for prefix, layer in survey(files, config):
            try:
                if isinstance(layer, str):
                    raise ValueError(layer)
                launches = _launches(layer, config.top_k() or 1) if options.runs_layers else ()
                alike[(*_facts(layer, files), *launches)].append(prefix)
            except (ValueError, FileNotFoundError) as error:
                refusals[str(error).replace(prefix[:-1], "")].append((prefix, str(error)))

    method = f"quant_method {config.method}" if config.method else "no quantization_config"
    print(f"{options.path}: {config.model_type or 'no model_type'}, {method}")
    for facts, prefixes in alike.items():
        _print_layers(prefixes, (("Loads", "yes"), *facts))
    for refused in refusals.values():
        _print_layers([prefix for prefix, _ in refused], (("Loads", f"NO: {refused[0][1]}"),))
    loadable, others = (sum(map(len, each.values())) for each in (alike, refusals))
    scope = "" if options.runs_layers else ", by their names, shapes and config. --run reads them too"
    print(f"\n{loadable} of {loadable + others} layers load{scope}.")
    return 1 if refusals else 0


def _facts(layer: StoredLayer, files: Files) -> Iterator[tuple[str, str]]:
    keywords = dict(layer.activation_keywords)
    activation = keywords.pop("activation", "swiglu" if layer.naming.is_gated else "no gate")
    numbers = "".join(f", {name} {value:g}" for name, value in keywords.items())
    sizes = f"hidden size {layer.hidden}, intermediate size {layer.intermediate}"
    yield "Experts", f"{layer.experts}, {sizes}, {activation}{numbers}"
    names = ("Gate", "Up") if len(layer.first) == 2 else ("Gate and up" if layer.naming.is_gated else "Up",)
    labels = defaultdict(list)
    for name, projection in zip((*names, "Down"), (*layer.first, layer.down), strict=True):
        labels[_in_words(projection)].append(name)
    for words, own in labels.items():
        yield "Weights" if len(labels) == 1 else " and ".join(own).capitalize(), words
    yield "A layer's size", decimal(sum(files.view(name).nbytes for name in files.names_under(layer.prefix)))
    yield (
        "Ranks for shard=",
        ", ".join(str(each) for each in range(1, _MOST_RANKS + 1) if _splits(layer, each)),
    )
    yield from _kernels([each.matrix for each in (*layer.first, layer.down)])


def _in_words(projection: Projection) -> str:
    matrix = projection.matrix
    if matrix.format is None:
        words = [str(matrix.dtype).removeprefix("torch.")]
    else:
        words = [f"{matrix.format}, from {matrix.encoding.name} with {block_in_words(matrix.block)}"]
    extras = {
        "zero points": matrix.has_zero_point and not matrix.is_symmetric,
        "biases": projection.has_bias,
        "reordered columns, which run unfused": projection.is_reordered,
    }
    return ", ".join(words + [name for name, is_there in extras.items() if is_there])


def _splits(layer: StoredLayer, ranks: int) -> bool:
    try:
        features_of_rank(layer, 0, ranks)
    except ValueError:
        return False
    return True


def _kernels(matrices: list[Matrix]) -> Iterator[tuple[str, str]]:
    """Those that declare a product by such weights, for each back end and kind of rows."""
    formats = {each.format for each in matrices}
    dtypes = {each.dtype for each in matrices if each.format is None}
    found = defaultdict(list)
    for variant in (each for each in abilities() if "nt" in each.layouts):
        own = str(variant.dtype).removeprefix("torch.")
        kinds = [rows or own for rows, weights in variant.formats if weights in formats]
        for rows in dict.fromkeys([own] if not variant.formats and variant.dtype in dtypes else kinds):
            found[variant.backend, rows].append(variant.name)
    for (backend, rows), names in sorted(found.items()):
        yield f"{backend}, {rows} rows", ", ".join(names)
    if not abilities():
        yield "Kernels", "only the CPU's: this raggedmm was built without nvcc"


def _launches(layer: StoredLayer, top_k: int) -> list[tuple[str, str]]:
    device = torch.device("cuda" if torch.cuda.is_available() and raggedmm.variants() else "cpu")
    loaded = {name: _prepared(value) for name, value in read_layer(layer, (0, 1), device).items()}
    if not layer.naming.is_gated:
        loaded.setdefault("activation", "silu")
    plain = [each.matrix.dtype for each in (*layer.first, layer.down) if each.matrix.format is None]
    facts = []
    for tokens in _TOKENS[device.type]:
        x = torch.zeros(tokens, layer.hidden, dtype=plain[0] if plain else torch.bfloat16, device=device)
        ids = torch.arange(tokens * top_k, device=device).view(tokens, top_k) % layer.experts
        with raggedmm.record_launches() as launches:
            raggedmm.moe_experts(x, ids, None, **loaded)
        label = f"Ran {tokens} token{'s' * (tokens > 1)} on {raggedmm.backend(device)}"
        facts.append((label, ", ".join(each.kernel for each in launches)))
    return facts


def _prepared(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_prepared, value))
    return value.prepare() if isinstance(value, raggedmm.QuantizedTensor) else value


def _print_layers(prefixes: list[str], facts: _Facts) -> None:
    print(f"\n{_abridged(prefixes)}")
    for label, words in facts:
        start = f"  {label + ':':{_LABEL_WIDTH}} "
        wrapper = textwrap.TextWrapper(
            _WIDTH, start, " " * len(start), break_long_words=False, break_on_hyphens=False
        )
        print(wrapper.fill(words))


def _abridged(prefixes: list[str]) -> str:
    """Such as model.layers.{0-3,7}.mlp.experts."""
    numbers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for prefix in prefixes:
        before, *rest = re.split(r"(?<=\.)(\d+)(?=\.)", prefix, maxsplit=1)
        numbers[before, rest[1] if rest else ""] += map(int, rest[:1])
    lines = []
    for (before, after), own in numbers.items():
        runs = [[number for _, number in run] for _, run in itertools.groupby(enumerate(own), _offset)]
        listed = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
        lines.append((before + (f"{{{listed}}}" if len(own) > 1 else listed) + after)[:-1])
    return "\n".join(lines)


def _offset(numbered: tuple[int, int]) -> int:
    """It is the same throughout a run of consecutive numbers."""
    return numbered[1] - numbered[0]
