"""Which layouts the GPU reads in place, and copies of the operands that have another."""

import torch
from torch import Tensor

Stack = Tensor | list[Tensor]  # a list of matrices stands for a 3-D tensor


def as_list(stack: Stack) -> list[Tensor]:
    return stack if isinstance(stack, list) else [stack]


def transposed(stack: Stack) -> Stack:
    return [each.mT for each in stack] if isinstance(stack, list) else stack.mT


def readable_stack(stack: Stack) -> Stack:
    """The same weights, or a copy of them if the GPU cannot read them in place."""
    if isinstance(stack, list):
        return readable_list(stack)
    return stack if _is_readable(stack, is_column_major(stack)) else readable_copy(stack, column_major=False)


def readable_codes(matrix: Tensor) -> Tensor:
    """The same for an operand of a quantized product, which must be row-major."""
    return matrix if _is_readable(matrix, False) else _with_aligned_rows(matrix)


def readable_scales(scale: Tensor, alignment: int = 4) -> Tensor:
    """The one-byte scales of prepared weights need rows of whole words. Rows of 16 bytes are read fastest."""
    if scale.itemsize > 1 or _is_readable(scale, False, alignment):
        return scale
    return _with_aligned_rows(scale.view(torch.uint8)).view(scale.dtype)


def _is_readable(matrix: Tensor, column_major: bool, alignment: int = 16) -> bool:
    *pitches, step = (matrix.mT if column_major else matrix).stride()
    return (
        step == 1
        and all(0 < each < 2**39 and each * matrix.itemsize % alignment == 0 for each in pitches)
        and matrix.data_ptr() % alignment == 0
    )


def readable_list(matrices: list[Tensor]) -> list[Tensor]:
    """A list is read in one order: that of most of its elements. The other matrices are copied."""
    column_major = sum(each.numel() * (1 if is_column_major(each) else -1) for each in matrices) > 0
    return [
        each if _is_readable(each, column_major) else readable_copy(each, column_major=column_major)
        for each in matrices
    ]


def readable_copy(matrix: Tensor, *, column_major: bool) -> Tensor:
    """A copy that TMA can read: the same kernel then gives the same bits as for any other layout.

    The groups split one dimension of a 2-D operand, so `column_major` must make the other one contiguous.
    A 3-D operand keeps its own order.
    """
    if matrix.dim() == 3:
        column_major = is_column_major(matrix)
    return _with_aligned_rows(matrix.mT).mT if column_major else _with_aligned_rows(matrix)


def _with_aligned_rows(matrix: Tensor) -> Tensor:
    *outer, width = matrix.shape
    step = 16 // matrix.itemsize
    return matrix.new_empty((*outer, -(-width // step) * step))[..., :width].copy_(matrix.detach())


def is_column_major(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) != 1
