"""grouped_mm with quantized weights: its operator, and the gradients that pass through them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raggedmm import _native
from raggedmm._autograd import bias_gradient, differentiable_product, needs_autograd
from raggedmm._launch import Options, Sizes, new_workspace
from raggedmm._layouts import readable_codes, transposed
from raggedmm._operand import Operand, flatten_operands, unflatten_operands
from raggedmm._operators import is_observed, mark_changed, register, require_one_device, tensor_or_list


def differentiable_quantized_product(
    a: Operand, b: Operand, sizes: Sizes, bias: Tensor | None, options: Options, out_dtype: torch.dtype | None
) -> Tensor:
    assert isinstance(a.data, Tensor)
    if not needs_autograd(a.data, bias):
        return _product(a, b, sizes, bias, options, out_dtype)
    tensors, layout = flatten_operands([a, b])
    result: Tensor = _Product.apply(sizes, options, out_dtype, layout, bias, *tensors)
    return result


def quantized_product_into(
    out: Tensor, a: Operand, b: Operand, sizes: Sizes, bias: Tensor | None, options: Options, accumulate: bool
) -> None:
    tensors, layout = flatten_operands([a, b])
    either = tensor_or_list(sizes)
    function: Any = _launch
    if is_observed(out, sizes, bias, *tensors):
        # Inductor fails on an operator that changes one argument and has E8M0 in another.
        tensors = [each.view(torch.uint8) if each.dtype == torch.float8_e8m0fnu else each for each in tensors]
        function = torch.ops.raggedmm.quantized_mm_into.default
    function(
        out, tensors, layout, *either, options.cumulative, bias, accumulate, options.variant, options.knobs
    )


def _product(
    a: Operand, b: Operand, sizes: Sizes, bias: Tensor | None, options: Options, out_dtype: torch.dtype | None
) -> Tensor:
    rows = a.data
    assert isinstance(rows, Tensor)
    if options.activation_format:
        data, scale, *found = torch.ops.raggedmm.quantize.default(
            rows, options.activation_format, False, None, None
        )
        a = Operand(data, scale, found[0] if found else None, options.activation_format)
    out = rows.new_empty((*rows.shape[:-1], b.shape()[-2]), dtype=out_dtype or torch.bfloat16)
    quantized_product_into(out, a, b, sizes, bias, options, False)
    return out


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


def _launch(
    out: Tensor,
    tensors: list[Tensor],
    layout: list[int],
    tensor_sizes: Tensor | None,
    listed_sizes: list[int] | None,
    cumulative: bool,
    bias: Tensor | None,
    accumulate: bool,
    variant: str | None,
    knobs: Sequence[int] | None,
) -> None:
    a, b = unflatten_operands(tensors, layout)
    assert a is not None
    assert b is not None
    rows = a.data
    assert isinstance(rows, Tensor)
    sizes = listed_sizes if tensor_sizes is None else tensor_sizes
    offs, counts = (sizes, None) if cumulative else (None, sizes)
    while copies := _native.grouped_mm(
        rows,
        transposed(b.data),
        out,
        offs,
        counts,
        bias,
        accumulate,
        variant,
        knobs,
        a.scales,
        b.scales,
        new_workspace,
    ):
        rows = readable_codes(rows) if copies[0] else rows
        b = b.readable() if copies[1] else b
    mark_changed([out])


def _fake_launch(
    out: Tensor, tensors: list[Tensor], layout: list[int], sizes: Tensor | None, *others: Any
) -> None:
    require_one_device("mat_a", tensors[0], operands=tensors, sizes=[sizes], bias=[others[2]], out=[out])


register(
    "quantized_mm_into",
    "(Tensor(a!) out, Tensor[] tensors, int[] layout, Tensor? tensor_sizes, SymInt[]? listed_sizes, "
    "bool cumulative, Tensor? bias, bool accumulate, str? variant, int[]? knobs) -> ()",
    _launch,
    _fake_launch,
)
