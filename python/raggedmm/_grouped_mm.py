"""The public grouped_mm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from raggedmm import _native
from raggedmm._arguments import (
    as_sizes,
    as_stack,
    autocast,
    check_operand,
    check_out_dtype,
    check_type,
    variant_and_knobs,
)
from raggedmm._autograd import differentiable_product, needs_autograd
from raggedmm._dispatch import as_list, product_into
from raggedmm._launch import new_workspace
from raggedmm._tuning import Tuning


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor | Sequence[Tensor],
    *,
    offs: Tensor | Sequence[int] | None = None,
    counts: Tensor | Sequence[int] | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | Sequence[Tensor] | None = None,
    accumulate: bool = False,
    tuning: Tuning | None = None,
) -> Any:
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
        mat_b: Of the same dtype and device. In the first form it may be a list of G [K, N].
        offs: The groups' cumulative ends: int32, int64 or a list.
        counts: The groups' sizes, in place of `offs`.
        bias: Added in FP32. It has the operands' dtype, or FP32.
        out_dtype: The operands' dtype, which is the default, or FP32.
        out: Receives the result, and is returned. In the second form it may be a list of G [M, N].
            Autograd does not record such a call.
        accumulate: Whether to add to `out` rather than overwrite it.
        tuning: Overrides of the library's choices.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has the wrong dtype, shape, device, strides or value. Nothing is written.
    """
    if out is None and out_dtype is None and tuning is None and not accumulate and not is_compiling():
        result = _native.try_plain_forward(mat_a, mat_b, offs, counts, bias, new_workspace)
        if result is not None:
            return result

    check_operand("mat_a", mat_a)
    stack_b = as_stack("mat_b", mat_b)
    if bias is not None:
        check_type("bias", bias, Tensor)
    if offs is not None and counts is not None:
        raise ValueError("offs and counts are both given, expected one of them")
    cumulative = offs is not None
    sizes = as_sizes("offs", offs) if cumulative else as_sizes("counts", counts)
    variant, knobs = variant_and_knobs(tuning)
    if torch._C._is_any_autocast_enabled():
        mat_a, bias = autocast(mat_a), None if bias is None else autocast(bias)
        stack_b = [autocast(each) for each in stack_b] if isinstance(stack_b, list) else autocast(stack_b)
    if out_dtype is not None:
        check_out_dtype(out_dtype, mat_a)

    if out is None:
        if accumulate:
            raise ValueError("accumulate is True and out is None, expected a tensor to add to")
        return differentiable_product(mat_a, stack_b, sizes, cumulative, bias, variant, knobs, out_dtype)

    stack_out = as_stack("out", out)
    outs = as_list(stack_out)
    if out_dtype is not None and out_dtype != outs[0].dtype:
        raise ValueError(f"out_dtype is {out_dtype}, expected None or {outs[0].dtype}, the dtype of out")
    if needs_autograd(mat_a, bias, *as_list(stack_b), *outs):
        raise ValueError(
            "out is given and an argument requires grad, expected torch.no_grad() or detached tensors"
        )
    product_into(stack_out, mat_a, stack_b, sizes, cumulative, bias, variant, knobs, bool(accumulate))
    return out
