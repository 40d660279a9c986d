"""Sends a product straight to the library, or through its operator. Nothing here records gradients."""

from typing import Any

import torch
from torch import Tensor

from raggedmm import _native
from raggedmm._bridge.operators import is_observed, mark_changed, register
from raggedmm._gemm.operands import (
    Operand,
    cast,
    dtype_of_result,
    flatten,
    items_of,
    made_readable,
    shape_of,
    unflatten,
    with_byte_scales,
)
from raggedmm._gemm.recipe import with_fp8_operands
from raggedmm._gemm.slots import BUFFER, OPERAND, SIZES, TENSOR, TUNING, Call, Slots
from raggedmm._quant.conversions import quantize_parts
from raggedmm._quant.tensor import from_parts

PRODUCT = Slots(
    mat_a=OPERAND,
    mat_b=OPERAND,
    offs=SIZES,
    counts=SIZES,
    bias=TENSOR,
    out_dtype="ScalarType?",
    tuning=TUNING,
    # For the layer: quantizes mat_a first. The gradient passes as if that were exact.
    activation_format="str?",
    activation_scale=TENSOR,  # a calibrated global scale for that
    # For the layer too: FP32 operands are rounded to this, and mat_b's gradient is added to that.
    cast_to="ScalarType?",
    grad_buffer=BUFFER,
    recipe="int?",  # and the flags of its recipe
)


def product(call: Call) -> Tensor:
    if not is_observed(PRODUCT.split(call)[0]):
        return _computed(call)
    result: Tensor = torch.ops.raggedmm.grouped_mm.default(*PRODUCT.arguments(call))
    return result


def product_into(out: Operand, accumulate: bool, call: Call) -> None:
    if not is_observed(PRODUCT.split(call)[0] + items_of(out)):
        _computed_into(out, accumulate, call)
        return
    call = call | {name: with_byte_scales(call[name]) for name in ("mat_a", "mat_b")}
    torch.ops.raggedmm.grouped_mm_into.default(*PRODUCT.arguments(call), *flatten(out), accumulate)


def sizes_of(call: Call) -> Any:
    offs = call.get("offs")
    return call.get("counts") if offs is None else offs


def _new_result(call: Call) -> Tensor:
    """Whether the arguments fit each other is checked when it is filled."""
    a_shape, b_shape = shape_of(call["mat_a"]), shape_of(call["mat_b"])
    shape = [a_shape[-2], b_shape[-1]]
    if len(a_shape) == len(b_shape):
        sizes = sizes_of(call)
        groups = sizes.numel() if isinstance(sizes, Tensor) else len(sizes or ())
        groups = a_shape[0] if len(a_shape) == 3 else groups
        if type(groups) is int and groups > _native.MAX_GROUPS:
            raise ValueError(f"there are {groups} groups, expected at most {_native.MAX_GROUPS}")
        shape = [groups, *shape]
    dtype = call.get("out_dtype") or call.get("cast_to") or dtype_of_result(call["mat_a"])
    return flatten(call["mat_a"])[0][0].new_empty(shape, dtype=dtype)


def _computed(call: Call) -> Tensor:
    if call.get("recipe") is not None:
        call = with_fp8_operands(call)
    if dtype := call.get("cast_to"):
        call = call | {name: cast(call[name], dtype) for name in ("mat_a", "mat_b")}
    if not (call.get("activation_format") or call.get("tuning")) and (found := _native.try_grouped_mm(call)):
        return found[0]
    out = _new_result(call)
    if format := call.get("activation_format"):
        given = call.get("activation_scale")
        parts = quantize_parts(call["mat_a"], format, False, given, None)
        call = call | {"mat_a": from_parts([*parts, given], (format, False, False, False))}
    _launch(call | {"out": out})
    return out


def _computed_into(out: Operand, accumulate: bool, call: Call) -> None:
    _launch(call | {"out": out, "accumulate": accumulate})
    mark_changed(items_of(out))


def _launch(call: Call) -> None:
    if copies := _native.grouped_mm(call):
        mat_a, mat_b = call["mat_a"], call["mat_b"]
        if copies[0]:
            call["mat_a"] = made_readable(mat_a, column_major=len(shape_of(mat_b)) == 2)
        if copies[1]:
            call["mat_b"] = made_readable(mat_b, column_major=len(shape_of(mat_a)) == 3)
        refuse_further_copies(_native.grouped_mm(call))


def refuse_further_copies(copies: object) -> None:
    if copies:
        raise ValueError("an operand is too large for TMA even when dense, expected strides under 2^40 bytes")


def _mapped(info: Any, dimensions: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
    """For torch.vmap: a product for each index."""

    def select(value: Any, dimension: Any, index: int) -> Any:
        if isinstance(dimension, list | tuple):
            return [select(*each, index) for each in zip(value, dimension, strict=True)]
        return value if dimension is None else value.select(dimension, index)

    results = [
        torch.ops.raggedmm.grouped_mm.default(*select(arguments, dimensions, index))
        for index in range(info.batch_size)
    ]
    return torch.stack(results), 0


register(
    "grouped_mm",
    f"({PRODUCT.schema}) -> Tensor",
    lambda *arguments: _computed(PRODUCT.call(arguments)),
    lambda *arguments: _new_result(PRODUCT.call(arguments)),
    _mapped,
)
register(
    "grouped_mm_into",
    f"({PRODUCT.schema}, Tensor(a!)[] out, str out_form, bool accumulate) -> ()",
    lambda *arguments: _computed_into(unflatten(*arguments[-3:-1]), arguments[-1], PRODUCT.call(arguments)),
    lambda *arguments: None,
)
