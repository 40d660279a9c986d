"""The gradients of a grouped product, which are grouped products themselves. Quantized operands get none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raggedmm._bridge import torch_private
from raggedmm._bridge.operators import differentiates, needs_function, refuse_second_derivative
from raggedmm._bridge.tuning import without_variant
from raggedmm._gemm.buffers import add_product, hold_buffers, now_or_later
from raggedmm._gemm.operands import (
    Operand,
    dtype_of_result,
    flatten,
    is_quantized,
    transposed,
    unflatten,
    unstacked,
)
from raggedmm._gemm.product import PRODUCT, product, sizes_of
from raggedmm._gemm.recipe import gradient_operands
from raggedmm._gemm.slots import Call
from raggedmm._gemm.subclasses import through_aten, wants_aten

_State = tuple[Call, str, Tensor | None]  # with the form of mat_b, and the result if that is known


def differentiable_product(call: Call) -> Tensor:
    if not needs_function(PRODUCT.split(call)[0]):
        return _product(call)
    if not torch_private.is_transforming():
        return recorded_product(call, None)
    parts, form = flatten(call["mat_b"])
    inputs = sizes_of(call), call.get("bias"), call["mat_a"], *parts
    result: Tensor = _TransformedProduct.apply(lambda: (call, form), *inputs)
    return result


def recorded_product(call: Call, result: Tensor | None) -> Tensor:
    """Gives a result its place in autograd's graph, after computing it if it is None."""
    parts, form = flatten(call["mat_b"])
    recorded: Tensor = _apply((call, form, result), sizes_of(call), call.get("bias"), call["mat_a"], *parts)
    return recorded


@differentiates("grouped_mm")
def _product_operator(*arguments: Any) -> Tensor:
    return differentiable_product(PRODUCT.call(arguments))


def _product(call: Call) -> Tensor:
    return through_aten(call) if wants_aten(call) else product(call)


class _Product(torch.autograd.Function):
    """Its inputs are the sizes, the bias, mat_a, and the tensors of mat_b."""

    @staticmethod
    def forward(ctx: Any, state: _State, sizes: Any, bias: Any, mat_a: Any, *parts: Tensor) -> Tensor:
        call, b_form, result = state
        needs, is_listed = ctx.needs_input_grad, type(sizes) is list
        if (buffer := call.get("grad_buffer")) is not None:
            hold_buffers([buffer])
        # Each operand is kept only for the other's gradient.
        ctx.save_for_backward(
            None if is_listed else sizes,
            mat_a if True in needs[4:] or buffer is not None else None,
            *(parts if needs[3] else ()),
        )
        ctx.facts = (
            "counts" if call.get("offs") is None else "offs",
            sizes[:] if is_listed else None,
            b_form,
            (mat_a if isinstance(mat_a, Tensor) else mat_a.data).stride(),
            parts[0].stride(),
            parts[0].dtype if parts[0].itemsize > 1 else dtype_of_result(mat_a),
            None if bias is None else bias.dtype,
            call.get("tuning"),
            call.get("cast_to"),
            buffer,
            call.get("delay"),
            call.get("recipe"),
        )
        return _product(call) if result is None else result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sizes, mat_a, *parts = ctx.saved_tensors
        (
            sizes_name,
            listed_sizes,
            b_form,
            a_strides,
            b_strides,
            dtype,
            bias_dtype,
            tuning,
            cast_to,
            buffer,
            delay,
            recipe,
        ) = ctx.facts
        if recipe is not None:
            refuse_second_derivative()
        sizes = listed_sizes if sizes is None else sizes
        _, _, needs_bias, needs_a, *needs_each_b = ctx.needs_input_grad
        b_is_list = b_form.startswith("list")
        ranks = len(a_strides), len(b_strides) + b_is_list
        counts_slab_rows = ranks == (3, 3) and sizes is not None
        shared = {sizes_name: sizes, "tuning": without_variant(tuning)}

        grad_a = grad_bias = None
        grads_b: Sequence[Tensor | None] = [None] * len(needs_each_b)
        grad = grad.to(cast_to or dtype)
        if needs_a:
            weights = transposed(unflatten(parts, b_form))
            own = shared if cast_to is None else shared | {"cast_to": cast_to, "recipe": recipe}
            must_be_right = b_is_list or recipe is not None or counts_slab_rows or is_quantized(weights)
            grad_a = _multiply(grad, weights, own, None if must_be_right else a_strides)
        if needs_bias:
            rows = grad.mT if ranks == (3, 2) else grad
            grad_bias = _bias_gradient(rows, {} if ranks == (2, 2) else shared, bias_dtype)
        if (buffer := buffer() if callable(buffer) else buffer) is not None:

            def add() -> None:
                right, left, own = gradient_operands(grad, mat_a, shared, recipe)
                add_product(buffer, left, right, own)

            now_or_later(delay, add, (mat_a, grad, sizes))
        elif any(needs_each_b):
            if counts_slab_rows:
                # This sum runs over the rows, and the unused ones may hold NaN.
                used = _used_rows(sizes, grad)
                grad, mat_a = torch.where(used, grad, 0), torch.where(used, mat_a, 0)
                shared[sizes_name] = None
            right, left, own = gradient_operands(grad, mat_a, shared, recipe)
            grad_b = _multiply(
                left.mT, right, own if cast_to is None else own | {"out_dtype": dtype}, b_strides
            )
            grads_b = unstacked(grad_b, needs_each_b) if b_is_list else [grad_b]
        return None, None, grad_bias, grad_a, *grads_b


_apply = torch_private.bare_apply(_Product)


class _TransformedProduct(_Product):
    """The form that torch.func needs, which costs more. It would unwrap a call that it could look into."""

    generate_vmap_rule = True

    @staticmethod
    def forward(get_call: Any, sizes: Any, bias: Any, mat_a: Any, *parts: Tensor) -> Tensor:  # type: ignore[override]
        call, b_form = get_call()
        mat_b = unflatten(parts, b_form)
        sizes_name = "counts" if call.get("offs") is None else "offs"
        return product(call | {sizes_name: sizes, "bias": bias, "mat_a": mat_a, "mat_b": mat_b})

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        call, b_form = inputs[0]()
        _Product.forward(ctx, (call, b_form, output), *inputs[1:])


def _multiply(left: Operand, right: Operand, shared: Call, strides: tuple[int, ...] | None) -> Tensor:
    """A gradient in the order of its operand's `strides` spares autograd a copy."""
    if strides is not None and strides[-2] == 1 and strides[-1] != 1:
        return differentiable_product({"mat_a": right.mT, "mat_b": left.mT, **shared}).mT
    return differentiable_product({"mat_a": left, "mat_b": right, **shared})


def _bias_gradient(grad: Tensor, shared: Call, dtype: torch.dtype) -> Tensor:
    """The sum of each group's rows. For slabs, the sizes count the rows that are used."""
    if grad.dim() == 3:
        sizes = sizes_of(shared)
        used = grad if sizes is None else torch.where(_used_rows(sizes, grad), grad, 0)
        return used.sum(1, dtype=torch.float32).to(dtype)
    # A row of ones sums them in a fixed order. Its stride is one that TMA can read.
    ones = grad.new_ones((grad.shape[0], 8))[:, :1].mT
    return differentiable_product({"mat_a": ones, "mat_b": grad, "out_dtype": dtype, **shared}).squeeze(1)


def _used_rows(counts: Tensor | list[int], slabs: Tensor) -> Tensor:
    """A mask, [G, M, 1], of the rows within each slab's count."""
    # The product zeroes exactly the unused rows, and takes a list without a copy from the host.
    groups, rows, _ = slabs.shape
    left, right = (slabs.new_ones((groups, height, 1), dtype=torch.float32) for height in (rows, 1))
    return product({"mat_a": left, "mat_b": right, "counts": counts}) != 0
