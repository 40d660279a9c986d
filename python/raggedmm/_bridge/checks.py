"""Python's own checks of arguments, and autocast. The C library checks the rest."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from raggedmm import _native
from raggedmm._bridge.operators import is_observed
from raggedmm._native import MAX_EXTENT

PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
LIST_TYPES = (list, tuple, torch.nn.ParameterList)
_AUTOCAST_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_type(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{name} is {type(value).__name__}, expected a {expected.__name__}")


def check_extents(name: str, tensor: Tensor) -> None:
    """The library checks this too, but only once its results have been allocated."""
    if type(tensor) not in PLAIN_TYPES or is_compiling() or 0 < tensor.numel() <= MAX_EXTENT:
        return
    if max(tensor.shape) > MAX_EXTENT:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected sizes from 0 to {MAX_EXTENT}")


def check_memory(name: str, tensor: Tensor | None) -> None:
    """For a tensor that PyTorch reads before the library does. Some of its kernels crash on freed storage."""
    if tensor is not None and not is_observed([tensor]):
        _native.check_memory(tensor, name)


def as_device(device: torch.device | str | int) -> torch.device:
    if not isinstance(device, torch.device | str | int):
        raise TypeError(f"device is {type(device).__name__}, expected a torch.device, a str or an int")
    try:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        raise ValueError(f"device is {device!r}, expected one such as 'cpu' or 'cuda:0'") from None


def check_operand(name: str, operand: Tensor) -> None:
    check_type(name, operand, Tensor)
    if not 2 <= operand.dim() <= 3:
        raise ValueError(f"{name} has {operand.dim()} dimensions, expected 2 or 3")
    check_extents(name, operand)


def as_sizes(name: str, sizes: Tensor | Sequence[int] | None) -> Tensor | list[int] | None:
    if sizes is None or isinstance(sizes, Tensor):
        return sizes
    if not isinstance(sizes, list | tuple):
        raise TypeError(f"{name} is {type(sizes).__name__}, expected a Tensor or a list of integers")
    for index, size in enumerate(sizes):
        if not isinstance(size, int) and not hasattr(size, "__index__"):
            raise TypeError(f"{name}[{index}] is {size!r}, expected an integer")
    return [size if isinstance(size, int) else operator.index(size) for size in sizes]


def autocast(tensor: Tensor) -> Tensor:
    device_type = tensor.device.type
    if tensor.dtype in _AUTOCAST_DTYPES and not tensor.is_meta and torch.is_autocast_enabled(device_type):
        return tensor.to(torch.get_autocast_dtype(device_type))
    return tensor


def autocast_unless_fp32(tensor: Any) -> Any:
    """For what the library takes in FP32 beside any dtype, and for None."""
    return tensor if tensor is None or tensor.dtype == torch.float32 else autocast(tensor)


def as_matrices(name: str, matrices: object) -> list[Tensor]:
    if not isinstance(matrices, LIST_TYPES):
        raise TypeError(f"{name} is {type(matrices).__name__}, expected a list of Tensors")
    for index, matrix in enumerate(matrices):
        if not isinstance(matrix, Tensor) or matrix.dim() != 2:
            check_type(f"{name}[{index}]", matrix, Tensor)
            raise ValueError(f"{name}[{index}] has {matrix.dim()} dimensions, expected 2")
    return list(matrices)


def as_stack(name: str, stack: object) -> Tensor | list[Tensor]:
    if isinstance(stack, Tensor):
        check_operand(name, stack)
        return stack
    if not isinstance(stack, LIST_TYPES):
        raise TypeError(f"{name} is {type(stack).__name__}, expected a Tensor or a list of Tensors")
    if len(stack) == 0:
        raise ValueError(f"{name} is an empty list, expected a tensor for each group")
    matrices = as_matrices(name, stack)
    check_extents(f"{name}[0]", matrices[0])  # the results take their shapes from it
    return matrices


def check_out_dtype(out_dtype: torch.dtype, dtype: torch.dtype) -> None:
    check_type("out_dtype", out_dtype, torch.dtype)
    if out_dtype not in (dtype, torch.float32):
        raise ValueError(f"out_dtype is {out_dtype}, expected {dtype} or torch.float32")
