"""What the library says of itself and of its GPUs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from raggedmm import _native
from raggedmm._bridge.checks import as_device

version = _native.version


def variants() -> list[str]:
    """The names of the GPU kernels in this build. A CPU-only build has none."""
    return [each.name for each in abilities()]


class Abilities(NamedTuple):
    """What a variant declares that it can do."""

    name: str
    backend: str
    dtype: torch.dtype
    layouts: list[str]
    formats: list[tuple[str | None, str]]  # of the rows and the weights; empty for plain operands
    is_fused: bool
    streams: bool  # it may fuse or not, and takes no list and no FP32 result


def abilities() -> list[Abilities]:
    return [Abilities(*row) for row in _native.variants()]


def backend(device: torch.device | str | int) -> str:
    """Which kernels a device gets: "cpu", "sm90", "sm100" or "portable".

    Raises:
        RuntimeError: The GPU is too old or missing, or this build has no GPU kernels.
    """
    device = as_device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device}, expected the CPU or a CUDA GPU")
    if device.type == "cpu":
        return "cpu"
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return _native.backend(current if device.index is None else device.index)


class Launch(NamedTuple):
    kernel: str  # one of variants(), a step such as "sort", or "cpu" for a product there
    blocks: int


@contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Gives a list that, once the block ends, holds what raggedmm launched in it, in order.

    It hears every thread, as autograd has its own. A graph's launches count when captured, not when replayed.
    """
    launches: list[Launch] = []
    start = _native.start_recording()
    try:
        yield launches
    finally:
        launches.extend(Launch(*each) for each in _native.stop_recording(start))


def raise_device_errors() -> None:
    """Waits for every GPU that raggedmm has used, then raises and clears what its kernels found wrong.

    Raises:
        RuntimeError: Since the last check, a kernel clamped offsets or counts that did not fit, met an id
            outside `expert_map` or more pairs than `capacity`, or was given a global scale that is not
            positive and finite.
    """
    _native.raise_device_errors()
