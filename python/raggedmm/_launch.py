"""Products in the C library, with the outputs, workspace and copies that it leaves to its caller."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from raggedmm import _native
from raggedmm._layouts import Stack, readable_copy, readable_list

Sizes = Tensor | list[int] | None

_native.use_tensor_type(Tensor)


class Options(NamedTuple):
    cumulative: bool  # whether the sizes are offs rather than counts
    variant: str | None = None
    knobs: Sequence[int] | None = None
    # With quantized weights: to quantize a plain mat_a first. The gradient passes as if that were exact.
    activation_format: int = 0

    def for_gradients(self) -> "Options":
        """Their layouts differ, so a forced variant would not suit them."""
        return Options(self.cumulative, None, self.knobs)


def new_result(mat_a: Tensor, mat_b: Stack, sizes: Sizes, dtype: torch.dtype | None) -> Tensor:
    """An uninitialised result. Whether the arguments fit each other is checked when it is filled."""
    a_shape = mat_a.shape
    b_shape = (len(mat_b), *mat_b[0].shape) if isinstance(mat_b, list) else mat_b.shape
    rows, columns = a_shape[-2], b_shape[-1]
    if len(a_shape) != len(b_shape):
        return mat_a.new_empty((rows, columns), dtype=dtype)
    if len(a_shape) == 3:
        groups = a_shape[0]
    else:
        groups = sizes.numel() if isinstance(sizes, Tensor) else len(sizes or ())
    if type(groups) is int and groups > _native.MAX_GROUPS:
        raise ValueError(f"there are {groups} groups, expected at most {_native.MAX_GROUPS}")
    return mat_a.new_empty((groups, rows, columns), dtype=dtype)


def new_workspace(like: Tensor, size: int) -> Tensor:
    return _native.new_vector(like, size, torch.uint8)


def launch(
    out: Stack,
    mat_a: Tensor,
    mat_b: Stack,
    sizes: Sizes,
    bias: Tensor | None,
    options: Options,
    accumulate: bool,
) -> None:
    """Computes the product into `out`, after copying any operand that the GPU cannot read in place."""
    cumulative, variant, knobs, _ = options
    offs, counts = (sizes, None) if cumulative else (None, sizes)
    while copies := _native.grouped_mm(
        mat_a, mat_b, out, offs, counts, bias, accumulate, variant, knobs, None, None, new_workspace
    ):
        if copies[0]:
            mat_a = readable_copy(mat_a, column_major=isinstance(mat_b, Tensor) and mat_b.dim() == 2)
        if copies[1] and isinstance(mat_b, list):
            mat_b = readable_list(mat_b)
        elif copies[1] and isinstance(mat_b, Tensor):
            mat_b = readable_copy(mat_b, column_major=mat_a.dim() == 3)


def launch_list(
    mats_a: list[Tensor],
    mats_b: list[Tensor],
    outs: list[Tensor],
    variant: str | None,
    knobs: Sequence[int] | None,
) -> None:
    while copies := _native.grouped_mm_list(mats_a, mats_b, outs, variant, knobs, new_workspace):
        mats_a = readable_list(mats_a) if copies[0] else mats_a
        mats_b = readable_list(mats_b) if copies[1] else mats_b
