"""vLLM's layer of experts with its own kernels, beside the same layer through the plug-in."""

import contextlib
import functools
import itertools
import json
import math
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from raggedmm.bench.contenders import OURS
from raggedmm.bench.layer_operands import are_rows_near
from raggedmm.bench.measure import Comparison, WrongResultError, with_geometric_mean
from raggedmm.bench.timing import Call, median_seconds
from raggedmm.bench.vllm_operands import FORMATS, Checkpoint, batch
from raggedmm.bench.workloads import Layer, standard_workloads
from raggedmm.integrations.engines import RELEASES
from raggedmm.integrations.releases import known_release

TOKENS = (1, 16, 512, 8192)
_TRIALS = 5

_Forward = Callable[[Tensor], Tensor]  # of the ids


def comparisons(dtype: torch.dtype, device: torch.device, rounds: int) -> Iterator[Comparison]:
    if dtype != torch.bfloat16:
        raise ValueError("--suite vllm has its own formats, expected --dtype bf16")
    try:
        known_release("vllm", RELEASES["vllm"])
    except ImportError as error:
        raise ValueError(f"--suite vllm needs vLLM, but {error}") from None
    from raggedmm.bench.vllm_layer import process_groups
    from raggedmm.integrations.engines.vllm import install

    install()
    with tempfile.TemporaryDirectory() as folder, process_groups(Path(folder), device):
        for format in FORMATS:
            of_layers = [list(race(each, format, TOKENS, device, rounds)) for each in standard_layers()]
            for tokens, cases in zip(TOKENS, zip(*of_layers, strict=True), strict=True):
                yield from with_geometric_mean(f"{format}, {tokens:,} tokens", cases)


def standard_layers() -> list[Layer]:
    return [
        Layer(each.layer, len(each.sizes), each.top_k, each.hidden, each.intermediate)
        for each in standard_workloads()
        if each.regime == "decode"
    ]


def race(
    layer: Layer, format: str, sizes: Sequence[int], device: torch.device, rounds: int, trials: int = _TRIALS
) -> Iterator[Comparison]:
    """The plug-in and vLLM's process groups must be there. Triton tries `trials` tilings beside its own."""
    checkpoint = Checkpoint(layer, format, device)
    ours, theirs = (_loaded(checkpoint, each, device) for each in ("auto", FORMATS[format].kernel))
    if not hasattr(ours.experts.quant_method, "raggedmm_experts"):
        raise ValueError(f"the plug-in left {layer.name} in {format} to vLLM: its log says why")
    for tokens in sizes:
        tilings = _tilings_near(layer, format, tokens)[:trials] if FORMATS[format].kernel == "triton" else []
        name = f"{layer.name}, {format}, {tokens:,} tokens"
        with theirs.running():
            seconds = _measure(name, checkpoint, ours.experts, theirs.experts, tokens, tilings, rounds)
        torch.cuda.empty_cache()  # the memory of finished graphs is not reused otherwise
        yield Comparison(name, seconds)


def _loaded(checkpoint: Checkpoint, kernel: str, device: torch.device) -> Any:
    from raggedmm.bench.vllm_layer import VllmLayer, new_config

    layer = checkpoint.layer
    loaded = VllmLayer(
        new_config(device, kernel),
        checkpoint.format.config,
        num_experts=layer.experts,
        top_k=layer.top_k,
        hidden_size=layer.hidden,
        intermediate_size=layer.intermediate,
    )
    loaded.load(checkpoint.tensors())
    loaded.finish_loading()
    return loaded


def _measure(
    name: str, checkpoint: Checkpoint, ours: Any, theirs: Any, tokens: int, tilings: list[Any], rounds: int
) -> dict[str, float]:
    from triton.runtime.errors import OutOfResources  # type: ignore[import-untyped]
    from vllm.model_executor.layers.fused_moe import override_config

    x, weights, routings = batch(checkpoint.layer, tokens, checkpoint.device)
    reference = checkpoint.reference(x, weights, routings[0])

    def is_right(forward: _Forward) -> bool:
        return are_rows_near(forward(routings[0]), reference, checkpoint.format.tolerance)

    def in_turn(forward: _Forward) -> Call:
        turns = itertools.cycle(routings)
        return lambda: forward(next(turns)) is None

    def tiled(tiling: Any, ids: Tensor) -> Any:
        with override_config(tiling and dict(tiling)):
            return theirs.forward_modular(x, weights, ids)

    forwards: dict[str, _Forward] = {OURS: functools.partial(ours.forward_modular, x, weights)}
    if not is_right(forwards[OURS]):
        raise WrongResultError(f"{name}: the layer is wrong")
    candidates = {}
    for index, tiling in enumerate([None, *tilings]):
        with contextlib.suppress(OutOfResources):
            if is_right(forward := functools.partial(tiled, tiling)):
                candidates[str(index)] = forward
            else:
                print(f"{name}: vLLM is wrong with {tiling or 'its own choice'}", file=sys.stderr)
    if "0" in candidates:
        forwards["vLLM"] = candidates["0"]
    if tilings and candidates:
        # The winner is timed anew, so that it gains nothing from a lucky turn.
        trial = median_seconds({key: in_turn(each) for key, each in candidates.items()}, x.device, 3)
        forwards["vLLM, tuned"] = candidates[min(trial, key=trial.__getitem__)]
    return median_seconds({key: in_turn(each) for key, each in forwards.items()}, x.device, rounds)


def _tilings_near(layer: Layer, format: str, tokens: int) -> list[dict[str, int]]:
    """Those that vLLM's tuner found on Hopper, for this format and batch size, nearest layer first."""
    suffix = "" if format == "BF16" else re.escape(",dtype=fp8_w8a8,block_shape=[128,128]")
    found = []
    for file in (files("vllm.model_executor.layers.fused_moe") / "configs").iterdir():
        if sizes := re.fullmatch(rf"E=(\d+),N=(\d+),device_name=NVIDIA_H[12]00\w*{suffix}\.json", file.name):
            ratios = int(sizes[1]) / layer.experts, int(sizes[2]) / layer.intermediate
            table = {int(key): each for key, each in json.loads(file.read_text()).items() if key.isdecimal()}
            nearest = min(table, key=lambda key: abs(key - tokens))
            found.append((sum(abs(math.log(each)) for each in ratios), file.name, table[nearest]))
    distinct = {json.dumps(tiling, sort_keys=True): tiling for *_, tiling in sorted(found)}
    return list(distinct.values())
