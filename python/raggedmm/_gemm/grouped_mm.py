"""The public grouped_mm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from raggedmm import _native
from raggedmm._bridge import torch_private
from raggedmm._bridge.checks import as_sizes, as_stack, check_operand, check_out_dtype, check_type
from raggedmm._bridge.operators import needs_autograd
from raggedmm._bridge.tuning import Tuning, plain_form
from raggedmm._gemm.autograd import differentiable_product, recorded_product
from raggedmm._gemm.dtensor import is_dtensor, sharded_product
from raggedmm._gemm.operands import (
    as_operand,
    dtype_of_result,
    guard_cut_gradients,
    is_quantized,
    items_of,
    under_autocast,
)
from raggedmm._gemm.product import PRODUCT, product_into
from raggedmm._gemm.slots import Call
from raggedmm._gemm.subclasses import has_own_product, through_aten, wants_aten
from raggedmm._quant.casts import SQUARES
from raggedmm._quant.tensor import QuantizedTensor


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
    mat_a is then BF16, or quantized to match, and the result is BF16 or FP32. Beside "fp8_1x128" rows, an
    "fp8_128x128" mat_b may also be passed untransposed. In the second form both may be in those two formats,
    with blocks along the reduction: see `quantize_columns`.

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
    call = {
        "mat_a": mat_a,
        "mat_b": mat_b,
        "offs": offs,
        "counts": counts,
        "bias": bias,
        "out_dtype": out_dtype,
        "tuning": tuning,
    }
    # The binding serves a call that needs nothing of Python, and leaves any other untouched.
    if out is None and not accumulate and not is_compiling() and (found := _native.try_grouped_mm(call)):
        result, needs_gradient = found
        return recorded_product(call, result) if needs_gradient else result

    _check(call)
    if out is not None:
        product_into(_checked_out(out, call), bool(accumulate), call)
        return out
    if accumulate:
        raise ValueError("accumulate is True and out is None, expected a tensor to add to")
    if any(is_dtensor(each) for each in call.values()):
        return sharded_product(call, differentiable_product)
    if (has_own_product(mat_a) or has_own_product(mat_b)) and wants_aten(call):
        return through_aten(call)
    return guard_cut_gradients(differentiable_product(call), [call["mat_a"], call["mat_b"]])


def _check(call: Call) -> None:
    """What Python must know to be right. It leaves each value as the binding and the operator take it."""
    if call["bias"] is not None:
        check_type("bias", call["bias"], Tensor)
    if call["offs"] is not None and call["counts"] is not None:
        raise ValueError("offs and counts are both given, expected one of them")
    call["offs"], call["counts"] = as_sizes("offs", call["offs"]), as_sizes("counts", call["counts"])
    call["tuning"] = plain_form(call["tuning"])
    if isinstance(call["mat_a"], QuantizedTensor):
        as_operand("mat_a", call["mat_a"])
    else:
        check_operand("mat_a", call["mat_a"])
    call["mat_b"] = as_operand("mat_b", call["mat_b"], is_transposed=not _is_input_gradient(call))
    if torch_private.is_autocasting():
        for name in ("mat_a", "mat_b", "bias"):
            call[name] = under_autocast(call[name])
    if call["out_dtype"] is not None:
        check_out_dtype(call["out_dtype"], dtype_of_result(call["mat_a"]))


def _is_input_gradient(call: Call) -> bool:
    """Square blocks lie along both dimensions, so FP8 rows also take such weights as they are stored."""
    if not (is_quantized(call["mat_a"]) and is_quantized(call["mat_b"])):
        return False
    first = call["mat_b"] if isinstance(call["mat_b"], QuantizedTensor) else call["mat_b"][0]
    return bool(first.format == SQUARES and not first.is_transposed)


def _checked_out(out: Tensor | Sequence[Tensor], call: Call) -> Tensor | list[Tensor]:
    stack = as_stack("out", out)
    outs, out_dtype = items_of(stack), call["out_dtype"]
    if out_dtype is not None and out_dtype != outs[0].dtype:
        raise ValueError(f"out_dtype is {out_dtype}, expected None or {outs[0].dtype}, the dtype of out")
    tensors = PRODUCT.split(call)[0] + outs
    if any(is_dtensor(each) for each in tensors):
        raise TypeError("out is given with a DTensor, expected no out, or each tensor's to_local()")
    if needs_autograd(tensors):
        raise ValueError(
            "out is given and an argument requires grad, expected torch.no_grad() or detached tensors"
        )
    return stack
