"""grouped_mm with quantized weights: its operator, and the gradients that pass through them."""

from typing import Any

import torch
from torch import Tensor

from raggedmm import _native
from raggedmm._autograd import bias_gradient, differentiable_product, needs_function
from raggedmm._conversions import quantize_parts
from raggedmm._launch import Options, Sizes, new_workspace
from raggedmm._layouts import readable_codes, transposed
from raggedmm._operand import Operand, flatten_operands, unflatten_operands
from raggedmm._operators import (
    differentiates,
    is_observed,
    mark_changed,
    register,
    require_one_device,
    tensor_or_list,
    unless_by_value,
)


def differentiable_quantized_product(
    a: Operand, b: Operand, sizes: Sizes, bias: Tensor | None, options: Options, out_dtype: torch.dtype | None
) -> Tensor:
    assert isinstance(a.data, Tensor)
    if not needs_function(a.data, bias):
        return _product(a, b, sizes, bias, options, out_dtype)
    tensors, layout = flatten_operands([a, b])
    result: Tensor = _Product.apply(sizes, options, out_dtype, layout, bias, *tensors)
    return result


def quantized_product_into(
    out: Tensor, a: Operand, b: Operand, sizes: Sizes, bias: Tensor | None, options: Options, accumulate: bool
) -> None:
    tensors, layout = flatten_operands([a, b])
    if not is_observed(out, sizes, bias, *tensors):
        _launch(out, a, b, sizes, bias, options, accumulate)
        return
    # Inductor fails on an operator that changes one argument and has E8M0 in another.
    tensors = [each.view(torch.uint8) if each.dtype == torch.float8_e8m0fnu else each for each in tensors]
    torch.ops.raggedmm.quantized_mm_into.default(
        out, accumulate, tensors, layout, *tensor_or_list(sizes), bias, *options
    )


def _product(
    a: Operand, b: Operand, sizes: Sizes, bias: Tensor | None, options: Options, out_dtype: torch.dtype | None
) -> Tensor:
    tensors, layout = flatten_operands([a, b])
    if not is_observed(sizes, bias, *tensors):
        return _computed(a, b, sizes, bias, options, out_dtype)
    observed: Tensor = torch.ops.raggedmm.quantized_mm.default(
        out_dtype, tensors, layout, *tensor_or_list(sizes), bias, *options
    )
    return observed


class _Product(torch.autograd.Function):
    """Its tensors are those of `a`, and then those of `b`."""

    @staticmethod
    def forward(
        ctx: Any,
        sizes: Sizes,
        options: Options,
        out_dtype: torch.dtype | None,
        layout: list[int],
        bias: Tensor | None,
        *tensors: Tensor,
    ) -> Tensor:
        a, b = unflatten_operands(tensors, layout)
        assert a is not None
        assert b is not None
        weights, ctx.layout = flatten_operands([b])
        tensor_sizes, ctx.listed_sizes = tensor_or_list(sizes)
        ctx.save_for_backward(tensor_sizes, *weights)
        ctx.options, ctx.bias_dtype = options.for_gradients(), None if bias is None else bias.dtype
        return _product(a, b, sizes, bias, options, out_dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sizes, *weights = ctx.saved_tensors
        sizes = ctx.listed_sizes if sizes is None else sizes
        needs_bias, needs_a, *others = ctx.needs_input_grad[4:]
        grad = grad.to(torch.bfloat16)
        grad_a = grad_bias = None
        if needs_a:
            (b,) = unflatten_operands(weights, ctx.layout)
            assert b is not None
            grad_a = differentiable_product(grad, b.dequantized(), sizes, None, ctx.options, None)
        if needs_bias:
            grad_bias = bias_gradient(grad, sizes, ctx.options, ctx.bias_dtype)
        return None, None, None, None, grad_bias, grad_a, *[None] * len(others)


def _new_result(a: Operand, b: Operand, out_dtype: torch.dtype | None) -> Tensor:
    assert isinstance(a.data, Tensor)
    return a.data.new_empty((*a.data.shape[:-1], b.shape()[-2]), dtype=out_dtype or torch.bfloat16)


def _computed(
    a: Operand, b: Operand, sizes: Sizes, bias: Tensor | None, options: Options, out_dtype: torch.dtype | None
) -> Tensor:
    out = _new_result(a, b, out_dtype)
    if options.activation_format:
        assert isinstance(a.data, Tensor)
        data, scale, *found = quantize_parts(a.data, options.activation_format, False, None, None)
        a = Operand(data, scale, found[0] if found else None, options.activation_format)
    _launch(out, a, b, sizes, bias, options, False)
    return out


def _launch(
    out: Tensor, a: Operand, b: Operand, sizes: Sizes, bias: Tensor | None, options: Options, accumulate: bool
) -> None:
    rows = a.data
    assert isinstance(rows, Tensor)
    offs, counts = (sizes, None) if options.cumulative else (None, sizes)
    while copies := _native.grouped_mm(
        rows,
        transposed(b.data),
        out,
        offs,
        counts,
        bias,
        accumulate,
        options.variant,
        options.knobs,
        a.scales,
        b.scales,
        new_workspace,
    ):
        rows = readable_codes(rows) if copies[0] else rows
        b = b.readable() if copies[1] else b
    mark_changed([out])


_CALL_SCHEMA = (
    "Tensor[] tensors, int[] layout, Tensor? tensor_sizes, SymInt[]? listed_sizes, Tensor? bias, "
    "bool cumulative, str? variant, int[]? knobs, int activation_format"
)


def _call_of(fields: tuple[Any, ...]) -> tuple[Operand, Operand, Sizes, Tensor | None, Options]:
    tensors, layout, tensor_sizes, listed_sizes, bias, *options = fields
    a, b = unflatten_operands(tensors, layout)
    assert a is not None
    assert b is not None
    return a, b, listed_sizes if tensor_sizes is None else tensor_sizes, bias, Options(*options)


def _require_one_device(fields: tuple[Any, ...], out: Tensor | None) -> None:
    tensors, _, sizes, _, bias, *_ = fields
    rows = tensors[0]
    require_one_device(
        "mat_a", rows, operands=tensors, sizes=[unless_by_value(sizes, rows)], bias=[bias], out=[out]
    )


def _fake_product(out_dtype: torch.dtype | None, *fields: Any) -> Tensor:
    _require_one_device(fields, None)
    return _new_result(*_call_of(fields)[:2], out_dtype)


@differentiates("quantized_mm")
def _product_operator(out_dtype: torch.dtype | None, *fields: Any) -> Tensor:
    *_, sizes, bias, options = _call_of(fields)
    result: Tensor = _Product.apply(sizes, options, out_dtype, fields[1], bias, *fields[0])
    return result


register(
    "quantized_mm",
    f"(ScalarType? out_dtype, {_CALL_SCHEMA}) -> Tensor",
    lambda out_dtype, *fields: _computed(*_call_of(fields), out_dtype),
    _fake_product,
)
register(
    "quantized_mm_into",
    f"(Tensor(a!) out, bool accumulate, {_CALL_SCHEMA}) -> ()",
    lambda out, accumulate, *fields: _launch(out, *_call_of(fields), accumulate),
    lambda out, accumulate, *fields: _require_one_device(fields, out),
)
