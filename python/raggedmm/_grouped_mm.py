"""The public grouped_mm: Python's own checks, and autocast. The C library checks the rest."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from raggedmm._autograd import differentiable_product, needs_autograd
from raggedmm._dispatch import product_into
from raggedmm._launch import Sizes
from raggedmm._tuning import Tuning, knobs_of

_AUTOCAST_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | Sequence[int] | None = None,
    counts: Tensor | Sequence[int] | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
    tuning: Tuning | None = None,
) -> Tensor:
    """Multiplies groups of matrices, as `torch.nn.functional.grouped_mm` does, for any group sizes.

    ==========  ==========  ====================================  ==========  ======
    mat_a       mat_b       The groups split                      Result      bias
    ==========  ==========  ====================================  ==========  ======
    [M, K]      [G, K, N]   the rows of mat_a                     [M, N]      [G, N]
    [M, K]      [K, N]      the reduction                         [G, M, N]   [G, N]
    [G, M, K]   [K, N]      the columns of mat_b                  [M, N]      [G, M]
    [G, M, K]   [G, K, N]   nothing; counts may limit the rows    [G, M, N]   [G, N]
    ==========  ==========  ====================================  ==========  ======

    Rows that belong to no group are zero. On a GPU the call only enqueues kernels; offsets there that
    decrease or leave the tensor are clamped, and `raise_device_errors` reports them.

    Args:
        mat_a: BF16, FP16 or FP32, with any strides.
        mat_b: Of the same dtype and device.
        offs: The groups' cumulative ends: int32, int64 or a list.
        counts: The groups' sizes, in place of `offs`.
        bias: Added in FP32. It has the operands' dtype, or FP32.
        out_dtype: The operands' dtype, which is the default, or FP32.
        out: Receives the result. Autograd does not record such a call.
        accumulate: Whether to add to `out` rather than overwrite it.
        tuning: Overrides of the library's choices.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has the wrong dtype, shape, device, strides or value. Nothing is written.
    """
    _check_operand("mat_a", mat_a)
    _check_operand("mat_b", mat_b)
    if bias is not None:
        _check_type("bias", bias, Tensor)
    if offs is not None and counts is not None:
        raise ValueError("offs and counts are both given, expected one of them")
    cumulative = offs is not None
    sizes = _as_sizes("offs", offs) if cumulative else _as_sizes("counts", counts)
    variant = knobs = None
    if tuning is not None:
        _check_type("tuning", tuning, Tuning)
        variant, knobs = tuning.variant, knobs_of(tuning)
    if torch._C._is_any_autocast_enabled():
        mat_a, mat_b = _autocast(mat_a), _autocast(mat_b)
        bias = None if bias is None else _autocast(bias)
    if out_dtype is not None:
        _check_type("out_dtype", out_dtype, torch.dtype)
        if out_dtype not in (mat_a.dtype, torch.float32):
            raise ValueError(f"out_dtype is {out_dtype}, expected {mat_a.dtype} or torch.float32")

    if out is None:
        if accumulate:
            raise ValueError("accumulate is True and out is None, expected a tensor to add to")
        return differentiable_product(mat_a, mat_b, sizes, cumulative, bias, variant, knobs, out_dtype)

    _check_type("out", out, Tensor)
    if out_dtype is not None and out_dtype != out.dtype:
        raise ValueError(f"out_dtype is {out_dtype}, expected None or {out.dtype}, the dtype of out")
    if needs_autograd(mat_a, mat_b, bias) or needs_autograd(out, out, None):
        raise ValueError(
            "out is given and an argument requires grad, expected torch.no_grad() or detached tensors"
        )
    product_into(out, mat_a, mat_b, sizes, cumulative, bias, variant, knobs, bool(accumulate))
    return out


def _check_type(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{name} is {type(value).__name__}, expected a {expected.__name__}")


def _check_operand(name: str, operand: Tensor) -> None:
    _check_type(name, operand, Tensor)
    if not 2 <= operand.dim() <= 3:
        raise ValueError(f"{name} has {operand.dim()} dimensions, expected 2 or 3")


def _as_sizes(name: str, sizes: Tensor | Sequence[int] | None) -> Sizes:
    if sizes is None or isinstance(sizes, Tensor):
        return sizes
    if not isinstance(sizes, list | tuple):
        raise TypeError(f"{name} is {type(sizes).__name__}, expected a Tensor or a list of integers")
    for index, size in enumerate(sizes):
        if not isinstance(size, int) and not hasattr(size, "__index__"):
            raise TypeError(f"{name}[{index}] is {size!r}, expected an integer")
    return [size if isinstance(size, int) else operator.index(size) for size in sizes]


def _autocast(tensor: Tensor) -> Tensor:
    device_type = tensor.device.type
    if tensor.dtype in _AUTOCAST_DTYPES and not tensor.is_meta and torch.is_autocast_enabled(device_type):
        return tensor.to(torch.get_autocast_dtype(device_type))
    return tensor
