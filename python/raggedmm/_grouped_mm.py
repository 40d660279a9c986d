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
from raggedmm._autograd import differentiable_product, needs_autograd, refuse_gradient
from raggedmm._launch import Options, Sizes, new_workspace
from raggedmm._layouts import Stack, as_list
from raggedmm._operand import Operand
from raggedmm._products import product_into
from raggedmm._quantized import QuantizedTensor, as_operand, is_quantized
from raggedmm._quantized_mm import differentiable_quantized_product, quantized_product_into
from raggedmm._tuning import Tuning


def grouped_mm(
    mat_a: Tensor | QuantizedTensor,
    mat_b: Tensor | Sequence[Tensor] | QuantizedTensor | Sequence[QuantizedTensor],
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

    In the first and last forms, mat_b may be a `QuantizedTensor`, stored as [G, N, K] and passed as `w.mT`.
    mat_a is then BF16, or quantized to match, and the result is BF16 or FP32.

    Args:
        mat_a: BF16, FP16 or FP32, with any strides.
        mat_b: Of the same dtype and device. In the first form it may be a list of G [K, N].
        offs: The groups' cumulative ends: int32, int64 or a list. A tensor on the CPU counts as a list.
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

    if bias is not None:
        check_type("bias", bias, Tensor)
    if offs is not None and counts is not None:
        raise ValueError("offs and counts are both given, expected one of them")
    if accumulate and out is None:
        raise ValueError("accumulate is True and out is None, expected a tensor to add to")
    cumulative = offs is not None
    sizes = as_sizes("offs", offs) if cumulative else as_sizes("counts", counts)
    options = Options(cumulative, *variant_and_knobs(tuning))
    if torch._C._is_any_autocast_enabled():
        mat_a = autocast(mat_a) if isinstance(mat_a, Tensor) else mat_a
        bias = None if bias is None else autocast(bias)
    if isinstance(mat_a, QuantizedTensor) or is_quantized(mat_b):
        return _quantized_mm(mat_a, mat_b, sizes, bias, options, out_dtype, out, bool(accumulate))

    check_operand("mat_a", mat_a)
    stack_b = as_stack("mat_b", mat_b)
    if torch._C._is_any_autocast_enabled():
        stack_b = [autocast(each) for each in stack_b] if isinstance(stack_b, list) else autocast(stack_b)
    if out_dtype is not None:
        check_out_dtype(out_dtype, mat_a.dtype)
    if out is None:
        return differentiable_product(mat_a, stack_b, sizes, bias, options, out_dtype)
    stack_out = _checked_out(out, out_dtype, mat_a, bias, *as_list(stack_b))
    product_into(stack_out, mat_a, stack_b, sizes, bias, options, bool(accumulate))
    return out


def _quantized_mm(
    mat_a: Tensor | QuantizedTensor,
    mat_b: Any,
    sizes: Sizes,
    bias: Tensor | None,
    options: Options,
    out_dtype: torch.dtype | None,
    out: Any,
    accumulate: bool,
) -> Any:
    if isinstance(mat_a, QuantizedTensor):
        a, rows = as_operand("mat_a", mat_a, is_transposed=False), mat_a.data
    else:
        check_operand("mat_a", mat_a)
        a, rows = Operand(mat_a), mat_a
    # The library refuses plain weights here, and lists the pairs that it takes.
    b = (
        as_operand("mat_b", mat_b, is_transposed=True)
        if is_quantized(mat_b)
        else Operand(as_stack("mat_b", mat_b))
    )
    if out_dtype is not None:
        check_out_dtype(out_dtype, torch.bfloat16)
    if out is None:
        result = differentiable_quantized_product(a, b, sizes, bias, options, out_dtype)
        return refuse_gradient(result) if a.cuts_gradient or b.cuts_gradient else result
    check_type("out", out, Tensor)
    _checked_out(out, out_dtype, rows, bias)
    quantized_product_into(out, a, b, sizes, bias, options, accumulate)
    return out


def _checked_out(
    out: Tensor | Sequence[Tensor], out_dtype: torch.dtype | None, *inputs: Tensor | None
) -> Stack:
    stack = as_stack("out", out)
    outs = as_list(stack)
    if out_dtype is not None and out_dtype != outs[0].dtype:
        raise ValueError(f"out_dtype is {out_dtype}, expected None or {outs[0].dtype}, the dtype of out")
    if needs_autograd(*inputs, *outs):
        raise ValueError(
            "out is given and an argument requires grad, expected torch.no_grad() or detached tensors"
        )
    return stack
