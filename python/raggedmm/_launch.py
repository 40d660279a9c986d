"""Calls into the C library, with the outputs, workspace and copies that it leaves to its caller."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raggedmm import _native

Sizes = Tensor | list[int] | None

_native.use_tensor_type(Tensor)
version = _native.version


def variants() -> list[str]:
    """The names of the GPU kernels in this build. A CPU-only build has none."""
    return _native.variant_names()


def raise_device_errors() -> None:
    """Waits for every GPU that raggedmm has used, then raises and clears what its kernels found wrong.

    Raises:
        RuntimeError: Since the last check, a kernel clamped offsets or counts that did not fit.
    """
    _native.raise_device_errors()


def new_result(mat_a: Tensor, mat_b: Tensor, sizes: Sizes, dtype: torch.dtype | None) -> Tensor:
    """An uninitialised result. Whether the arguments fit each other is checked when it is filled."""
    a_shape, b_shape = mat_a.shape, mat_b.shape
    rows, columns = a_shape[-2], b_shape[-1]
    if len(a_shape) != len(b_shape):
        return mat_a.new_empty((rows, columns), dtype=dtype)
    if len(a_shape) == 3:
        groups = a_shape[0]
    else:
        groups = sizes.numel() if isinstance(sizes, Tensor) else len(sizes or ())
    return mat_a.new_empty((groups, rows, columns), dtype=dtype)


def launch(
    mat_a: Tensor,
    mat_b: Tensor,
    out: Tensor,
    sizes: Sizes,
    cumulative: bool,
    bias: Tensor | None,
    accumulate: bool,
    variant: str | None,
    knobs: Sequence[int] | None,
) -> None:
    """Computes the product into `out`. Most calls lack nothing, and go round the loop once."""
    offs, counts = (sizes, None) if cumulative else (None, sizes)
    workspace = None
    while lacks := _native.grouped_mm(
        mat_a, mat_b, out, offs, counts, bias, accumulate, variant, knobs, workspace
    ):
        copy_a, copy_b, workspace_bytes = lacks
        if copy_a:
            mat_a = _readable_copy(mat_a, column_major=mat_b.dim() == 2)
        if copy_b:
            mat_b = _readable_copy(mat_b, column_major=mat_a.dim() == 3)
        if workspace_bytes:
            workspace = out.new_empty(workspace_bytes // 4, dtype=torch.int32)


def _readable_copy(matrix: Tensor, *, column_major: bool) -> Tensor:
    """A copy that TMA can read: the same kernel then gives the same bits as for any other layout.

    The groups split one dimension of a 2-D operand, so `column_major` must make the other one contiguous.
    A 3-D operand keeps its own order.
    """
    if matrix.dim() == 3:
        column_major = is_column_major(matrix)
    source = matrix.mT if column_major else matrix
    *outer, width = source.shape
    copy = source.new_empty((*outer, -(-width // 8) * 8))[..., :width].copy_(source.detach())
    return copy.mT if column_major else copy


def is_column_major(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) != 1
