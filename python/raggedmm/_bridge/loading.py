"""Host values to a device, in kernel arguments: no copy from host memory, so safe in a CUDA graph."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raggedmm import _native
from raggedmm._bridge.checks import LIST_TYPES, as_device, check_type
from raggedmm._bridge.operators import mark_changed


def load_value_on_device(data: Any, *, device: torch.device | str | int, out: Tensor | None = None) -> Tensor:
    """Returns the bytes of `data` as a uint8 vector on `device`.

    `data` may change or be freed as soon as this returns. A graph keeps the bytes that it captured.

    Args:
        data: A CPU tensor, or an object with the buffer protocol, such as bytes or a NumPy array.
        device: The CPU or a GPU.
        out: Receives the bytes: a contiguous uint8 vector of their length on `device`, at any alignment.
    """
    content, wanted = _bytes_of(data), as_device(device)
    if out is None:
        out = torch.empty(len(content), dtype=torch.uint8, device=wanted)
    else:
        check_type("out", out, Tensor)
        if out.device.type != wanted.type or wanted.index not in (None, out.device.index or 0):
            raise ValueError(f"out is on {out.device}, expected {wanted}, the value of device")
    _native.load_value(content, out)
    mark_changed([out])
    return out


def load_data_ptrs_on_device(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the tensors' addresses as an int64 vector on their device. Keep the tensors alive."""
    return _native.load_data_ptrs(as_tensor_list(tensors))


def as_tensor_list(tensors: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, list):
        if not isinstance(tensors, LIST_TYPES):
            raise TypeError(f"tensors is {type(tensors).__name__}, expected a list of Tensors")
        tensors = list(tensors)
    if not tensors:
        raise ValueError("tensors is empty, expected at least one, to tell the device")
    return tensors


def sizes_beside(rows: Tensor, sizes: Tensor | None) -> Tensor | None:
    """Brings group sizes from the CPU to the GPU of `rows`, for steps that cannot take them by value."""
    if sizes is None or not (sizes.is_cpu and rows.is_cuda):
        return sizes
    return load_value_on_device(sizes, device=rows.device).view(sizes.dtype).view(sizes.shape)


def _bytes_of(data: Any) -> bytes:
    if isinstance(data, Tensor):
        if not data.is_cpu:
            raise ValueError(f"data is on {data.device}, expected the CPU")
        _native.check_memory(data, "data")
        _check_length(data.nbytes)
        dense = data.detach().resolve_conj().resolve_neg().contiguous()
        return ctypes.string_at(dense.data_ptr(), dense.nbytes)
    try:
        buffer = memoryview(data)
    except TypeError:
        raise TypeError(f"data is {type(data).__name__}, expected bytes, a buffer or a CPU tensor") from None
    _check_length(buffer.nbytes)
    return data if isinstance(data, bytes) else buffer.tobytes()


def _check_length(length: int) -> None:
    if length > _native.MAX_EXTENT:
        raise ValueError(f"data has {length} bytes, expected at most {_native.MAX_EXTENT}")
