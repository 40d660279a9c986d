"""Refuses a benchmark that cannot fit, before anything is allocated for it."""

import os
from collections.abc import Mapping

import torch

from raggedmm._native import MAX_EXTENT


def require_room(name: str, extents: Mapping[str, int], least_bytes: int, device: torch.device) -> None:
    for side, extent in extents.items():
        if extent > MAX_EXTENT:
            raise ValueError(f"{name}: {side} is {extent}, expected at most {MAX_EXTENT}")
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if least_bytes > memory:
        raise ValueError(
            f"{name} needs {least_bytes / 2**30:,.0f} GiB or more, "
            f"expected sizes that fit in the {memory / 2**30:,.0f} GiB of {device}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has no type of its own for that on the CPU."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
