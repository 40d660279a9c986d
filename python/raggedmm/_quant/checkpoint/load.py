"""The public load_experts."""

import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from raggedmm._bridge.checks import as_device, check_type
from raggedmm._quant.checkpoint.config import Config
from raggedmm._quant.checkpoint.files import Files
from raggedmm._quant.checkpoint.layer import describe_layer
from raggedmm._quant.checkpoint.layouts import CONVENTIONS
from raggedmm._quant.checkpoint.reading import read_layer

Convention = Literal["auto", "block_fp8", "gpt_oss_mxfp4", "modelopt_nvfp4"]


def load_experts(
    path: str | Path,
    prefix: str,
    *,
    convention: Convention = "auto",
    experts: Sequence[int] | None = None,
    shard: tuple[int, int] | None = None,
    device: torch.device | str | int = "cpu",
) -> dict[str, Any]:
    """Loads one layer's experts as they are stored, as keywords: `moe_experts(x, ids, weights, **loaded)`.

    Args:
        path: A .safetensors file, the index of a sharded checkpoint, or a folder that holds either.
        prefix: What the tensors' names start with, such as "model.layers.3.mlp.experts".
        convention: "auto" reads config.json and the tensors' names. The others take one layout each, and
            read no config: "block_fp8", "gpt_oss_mxfp4" and "modelopt_nvfp4".
        experts: Those to load, for expert parallelism. The default is all.
        shard: (rank, ranks), for tensor parallelism. Each rank gets a slice of the intermediate size, and
            the ranks' results add up to the layer's.
        device: Where they go.

    Returns:
        `gate_up` and `down`; and the biases, orders and activation of a checkpoint that has its own.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A tensor is missing, unknown or at odds with the config, no format holds the weights, or
            the slice would cut a block. The message names the cause.
        FileNotFoundError: A file that is needed is missing.
        ImportError: The safetensors package is missing.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is {type(path).__name__}, expected a str or a Path")
    check_type("prefix", prefix, str)
    check_type("convention", convention, str)
    if convention not in CONVENTIONS:
        raise ValueError(f"convention is {convention!r}, expected one of {tuple(CONVENTIONS)}")
    wanted, share, place = _as_indices(experts), _as_shard(shard), as_device(device)
    # Models are often built with another default device, and the files are read on the CPU.
    with torch.device("cpu"), Files(Path(path)) as files:
        config = Config.in_folder(files.folder) if convention == "auto" else Config()
        layer = describe_layer(files, config, CONVENTIONS[convention], prefix.removesuffix(".") + ".", wanted)
        return read_layer(layer, share, place)


def _as_indices(experts: Sequence[int] | None) -> list[int] | None:
    if experts is None:
        return None
    try:
        indices = [operator.index(each) for each in experts]
    except TypeError:
        raise TypeError(
            f"experts is {experts!r}, expected a sequence of integers, such as range(4)"
        ) from None
    if not indices or min(indices) < 0:
        raise ValueError(f"experts is {experts!r}, expected one or more indices from 0 on")
    return indices


def _as_shard(shard: tuple[int, int] | None) -> tuple[int, int]:
    try:
        rank, ranks = map(operator.index, (0, 1) if shard is None else shard)
    except (TypeError, ValueError):
        raise TypeError(f"shard is {shard!r}, expected two integers, (rank, ranks)") from None
    if not 0 <= rank < ranks:
        raise ValueError(f"shard is {shard!r}, expected (rank, ranks), with a rank from 0 to ranks - 1")
    return rank, ranks
