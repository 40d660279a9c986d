"""Python's own checks of arguments, and autocast. The C library checks the rest."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from raggedmm._launch import Sizes
from raggedmm._layouts import Stack
from raggedmm._tuning import Tuning, knobs_of

_AUTOCAST_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_type(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{name} is {type(value).__name__}, expected a {expected.__name__}")


def check_operand(name: str, operand: Tensor) -> None:
    check_type(name, operand, Tensor)
    if not 2 <= operand.dim() <= 3:
        raise ValueError(f"{name} has {operand.dim()} dimensions, expected 2 or 3")


def as_sizes(name: str, sizes: Tensor | Sequence[int] | None) -> Sizes:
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


def as_matrices(name: str, matrices: object) -> list[Tensor]:
    if not isinstance(matrices, list | tuple | torch.nn.ParameterList):
        raise TypeError(f"{name} is {type(matrices).__name__}, expected a list of Tensors")
    for index, matrix in enumerate(matrices):
        if not isinstance(matrix, Tensor) or matrix.dim() != 2:
            check_type(f"{name}[{index}]", matrix, Tensor)
            raise ValueError(f"{name}[{index}] has {matrix.dim()} dimensions, expected 2")
    return list(matrices)


def as_stack(name: str, stack: object) -> Stack:
    if isinstance(stack, Tensor):
        check_operand(name, stack)
        return stack
    if not isinstance(stack, list | tuple | torch.nn.ParameterList):
        raise TypeError(f"{name} is {type(stack).__name__}, expected a Tensor or a list of Tensors")
    if len(stack) == 0:
        raise ValueError(f"{name} is an empty list, expected a tensor for each group")
    return as_matrices(name, stack)


def check_out_dtype(out_dtype: torch.dtype, dtype: torch.dtype) -> None:
    check_type("out_dtype", out_dtype, torch.dtype)
    if out_dtype not in (dtype, torch.float32):
        raise ValueError(f"out_dtype is {out_dtype}, expected {dtype} or torch.float32")


def variant_and_knobs(tuning: Tuning | None) -> tuple[str | None, list[int] | None]:
    if tuning is None:
        return None, None
    check_type("tuning", tuning, Tuning)
    return tuning.variant, knobs_of(tuning)
