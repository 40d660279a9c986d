"""Copies of the operands that the GPU cannot read in place."""

import torch
from torch import Tensor

from raggedmm._native import TMA_ALIGNMENT, is_tma_stride


def is_column_major(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) != 1


def readable(matrix: Tensor, *, column_major: bool = False) -> Tensor:
    """Itself, or a copy if TMA cannot read it in that order. The same kernel then gives the same bits."""
    if column_major:
        return readable(matrix.mT).mT
    *pitches, step = matrix.stride()
    is_aligned = matrix.data_ptr() % TMA_ALIGNMENT == 0
    if (
        step == 1
        and is_aligned
        and all(is_tma_stride(min(each * matrix.itemsize, 2**62)) for each in pitches)
    ):
        return matrix
    if matrix.dtype == torch.float8_e8m0fnu:  # which PyTorch cannot copy with strides
        return readable(matrix.view(torch.uint8)).view(matrix.dtype)
    *outer, width = matrix.shape
    step = TMA_ALIGNMENT // matrix.itemsize
    return matrix.new_empty((*outer, -(-width // step) * step))[..., :width].copy_(matrix.detach())


def readable_list(matrices: list[Tensor]) -> list[Tensor]:
    """A list is read in one order: that of most of its elements."""
    column_major = sum(each.numel() * (1 if is_column_major(each) else -1) for each in matrices) > 0
    return [readable(each, column_major=column_major) for each in matrices]
