"""Calls into the C library, with the outputs, workspace and copies that it leaves to its caller."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raggedmm import _native

Sizes = Tensor | list[int] | None
Stack = Tensor | list[Tensor]  # a list of matrices stands for a 3-D tensor
NativeScales = tuple[int, int, Stack, Stack | None] | None  # the fields of raggedmm_scales

_native.use_tensor_type(Tensor)
version = _native.version


def variants() -> list[str]:
    """The names of the GPU kernels in this build. A CPU-only build has none."""
    return _native.variant_names()


def backend(device: torch.device | str | int) -> str:
    """Which kernels a device gets: "cpu", "sm90", "sm100" or "portable".

    Raises:
        RuntimeError: The GPU is too old or missing, or this build has no GPU kernels.
    """
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device}, expected the CPU or a CUDA GPU")
    if device.type == "cpu":
        return "cpu"
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return _native.backend(current if device.index is None else device.index)


def raise_device_errors() -> None:
    """Waits for every GPU that raggedmm has used, then raises and clears what its kernels found wrong.

    Raises:
        RuntimeError: Since the last check, a kernel clamped offsets or counts that did not fit.
    """
    _native.raise_device_errors()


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
    return mat_a.new_empty((groups, rows, columns), dtype=dtype)


def new_workspace(like: Tensor, size: int) -> Tensor:
    return _native.new_vector(like, size, torch.uint8)


def launch(
    mat_a: Tensor,
    mat_b: Stack,
    out: Stack,
    sizes: Sizes,
    cumulative: bool,
    bias: Tensor | None,
    accumulate: bool,
    variant: str | None,
    knobs: Sequence[int] | None,
) -> None:
    """Computes the product into `out`, after copying any operand that the GPU cannot read in place."""
    offs, counts = (sizes, None) if cumulative else (None, sizes)
    while copies := _native.grouped_mm(
        mat_a, mat_b, out, offs, counts, bias, accumulate, variant, knobs, None, None, new_workspace
    ):
        if copies[0]:
            mat_a = _readable_copy(mat_a, column_major=isinstance(mat_b, Tensor) and mat_b.dim() == 2)
        if copies[1] and isinstance(mat_b, list):
            mat_b = _readable_list(mat_b)
        elif copies[1] and isinstance(mat_b, Tensor):
            mat_b = _readable_copy(mat_b, column_major=mat_a.dim() == 3)


def launch_list(
    mats_a: list[Tensor],
    mats_b: list[Tensor],
    outs: list[Tensor],
    variant: str | None,
    knobs: Sequence[int] | None,
) -> None:
    while copies := _native.grouped_mm_list(mats_a, mats_b, outs, variant, knobs, new_workspace):
        mats_a = _readable_list(mats_a) if copies[0] else mats_a
        mats_b = _readable_list(mats_b) if copies[1] else mats_b


def readable_stack(stack: Stack) -> Stack:
    """The same weights, or a copy of them if the GPU cannot read them in place."""
    if isinstance(stack, list):
        return _readable_list(stack)
    return stack if _is_readable(stack, is_column_major(stack)) else _readable_copy(stack, column_major=False)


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


def _readable_list(matrices: list[Tensor]) -> list[Tensor]:
    """A list is read in one order: that of most of its elements. The other matrices are copied."""
    column_major = sum(each.numel() * (1 if is_column_major(each) else -1) for each in matrices) > 0
    return [
        each if _is_readable(each, column_major) else _readable_copy(each, column_major=column_major)
        for each in matrices
    ]


def _readable_copy(matrix: Tensor, *, column_major: bool) -> Tensor:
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
