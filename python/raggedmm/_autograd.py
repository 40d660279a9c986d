"""The gradients of a grouped product, which are grouped products themselves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raggedmm._launch import Options, Sizes
from raggedmm._layouts import Stack, as_list, is_column_major
from raggedmm._operators import differentiates, tensor_or_list
from raggedmm._products import call_of, product, products


def differentiable_product(
    mat_a: Tensor,
    mat_b: Stack,
    sizes: Sizes,
    bias: Tensor | None,
    options: Options,
    out_dtype: torch.dtype | None,
) -> Tensor:
    mats_b = as_list(mat_b)
    if not needs_function(mat_a, bias, *mats_b):
        return product(mat_a, mat_b, sizes, bias, options, out_dtype)
    result: Tensor = _Product.apply(sizes, options, out_dtype, isinstance(mat_b, list), bias, mat_a, *mats_b)
    return result


def differentiable_products(
    mats_a: list[Tensor],
    mats_b: list[Tensor],
    variant: str | None,
    knobs: Sequence[int] | None,
    out_dtype: torch.dtype | None,
) -> list[Tensor]:
    if needs_function(*mats_a, *mats_b):
        return list(_Products.apply(variant, knobs, out_dtype, *mats_a, *mats_b))
    return products(mats_a, mats_b, variant, knobs, out_dtype) if mats_a else []


@differentiates("grouped_mm")
def _product_operator(out_dtype: torch.dtype | None, *fields: Any) -> Tensor:
    return differentiable_product(*call_of(fields), out_dtype)


differentiates("grouped_mm_list")(differentiable_products)


def needs_function(*tensors: Tensor | None) -> bool:
    """Dynamo is given the operator, which has the same gradient: a strict export would drop a Function's."""
    return needs_autograd(*tensors) and not torch.compiler.is_dynamo_compiling()


def needs_autograd(*tensors: Tensor | None) -> bool:
    # Forward-mode gradients are not offered. Through a Function they raise, rather than vanish.
    if torch.autograd.forward_ad._current_level >= 0:
        return True
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def refuse_second_derivative() -> None:
    """For a backward pass that autograd cannot see into, whose own gradient would silently be missing."""
    if torch.is_grad_enabled():
        raise RuntimeError("the experts layer has no second derivative, expected create_graph=False")


def refuse_gradient(result: Tensor) -> Tensor:
    """For the result of an operand that was quantized from a tensor that requires grad."""

    def refuse(*_: Tensor) -> None:
        raise RuntimeError(
            "quantize has no gradient, and an operand came from a tensor that requires grad, "
            "expected quantize(x.detach(), ...) if that is to stay frozen"
        )

    # Inference is right as it is, so only a backward pass raises. A compiled one cannot.
    if result.requires_grad and torch.compiler.is_compiling():
        refuse()
    elif result.requires_grad:
        result.register_hook(refuse)
    return result


def bias_gradient(grad: Tensor, sizes: Sizes, options: Options, dtype: torch.dtype) -> Tensor:
    """The sum of each group's rows. For slabs, `sizes` counts the rows that are used."""
    if grad.dim() == 3:
        used = grad if sizes is None else torch.where(_used_rows(sizes, grad), grad, 0)
        return used.sum(1, dtype=torch.float32).to(dtype)
    # A row of ones sums them in a fixed order. Its stride is one that TMA can read.
    ones = grad.new_ones((grad.shape[0], 8))[:, :1].mT
    return differentiable_product(ones, grad, sizes, None, options, dtype).squeeze(1)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        sizes: Sizes,
        options: Options,
        out_dtype: torch.dtype | None,
        b_is_list: bool,
        bias: Tensor | None,
        mat_a: Tensor,
        *mats_b: Tensor,
    ) -> Tensor:
        tensor_sizes, ctx.listed_sizes = tensor_or_list(sizes)
        # Each operand is kept only for the other's gradient.
        ctx.save_for_backward(
            tensor_sizes,
            mat_a if any(each.requires_grad for each in mats_b) else None,
            *(mats_b if mat_a.requires_grad else ()),
        )
        ctx.options, ctx.b_is_list = options.for_gradients(), b_is_list
        ctx.dtype, ctx.bias_dtype = mat_a.dtype, None if bias is None else bias.dtype
        ctx.ranks = mat_a.dim(), 3 if b_is_list else mats_b[0].dim()
        ctx.column_major = is_column_major(mat_a), is_column_major(mats_b[0])
        return product(mat_a, list(mats_b) if b_is_list else mats_b[0], sizes, bias, options, out_dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sizes, mat_a, *mats_b = ctx.saved_tensors
        sizes = ctx.listed_sizes if sizes is None else sizes
        needs_bias, needs_a, *needs_each_b = ctx.needs_input_grad[4:]
        needs_b = any(needs_each_b)
        counts_slab_rows = ctx.ranks == (3, 3) and sizes is not None

        def multiply(left: Tensor, right: Stack, split: Sizes) -> Tensor:
            return differentiable_product(left, right, split, None, ctx.options, None)

        def multiply_in_layout(left: Tensor, right: Tensor, split: Sizes, column_major: bool) -> Tensor:
            # A gradient in its operand's own layout spares autograd a copy.
            return multiply(right.mT, left.mT, split).mT if column_major else multiply(left, right, split)

        grad_a = grad_bias = None
        grads_b: Sequence[Tensor | None] = [None] * len(needs_each_b)
        grad = grad.to(ctx.dtype)
        if needs_a and ctx.b_is_list:
            grad_a = multiply(grad, [each.mT for each in mats_b], sizes)
        elif needs_a:
            grad_a = multiply_in_layout(
                grad, mats_b[0].mT, sizes, ctx.column_major[0] and not counts_slab_rows
            )
        if needs_bias:
            rows = grad.mT if ctx.ranks == (3, 2) else grad
            grad_bias = bias_gradient(
                rows, None if ctx.ranks == (2, 2) else sizes, ctx.options, ctx.bias_dtype
            )
        if counts_slab_rows and needs_b:
            # This sum runs over the rows, and the unused ones may hold NaN.
            used = _used_rows(sizes, grad)
            grad, mat_a, sizes = torch.where(used, grad, 0), torch.where(used, mat_a, 0), None
        if needs_b:
            grad_b = multiply_in_layout(mat_a.mT, grad, sizes, ctx.column_major[1])
            grads_b = grad_b.unbind() if ctx.b_is_list else [grad_b]
        return *[None] * 4, grad_bias, grad_a, *grads_b


class _Products(torch.autograd.Function):
    """Its operands are all of mats_a, and then all of mats_b."""

    @staticmethod
    def forward(
        ctx: Any,
        variant: str | None,
        knobs: Sequence[int] | None,
        out_dtype: torch.dtype | None,
        *operands: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*operands)
        ctx.knobs = knobs
        count = len(operands) // 2
        return tuple(products(list(operands[:count]), list(operands[count:]), variant, knobs, out_dtype))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        operands, needs, count = ctx.saved_tensors, ctx.needs_input_grad[3:], len(grads)
        cast = [grad.to(operands[0].dtype) for grad in grads]

        def multiply(factors: dict[int, tuple[Tensor, Tensor]]) -> dict[int, Tensor]:
            lefts, rights = [pair[0] for pair in factors.values()], [pair[1] for pair in factors.values()]
            return dict(
                zip(factors, differentiable_products(lefts, rights, None, ctx.knobs, None), strict=True)
            )

        found = multiply({i: (cast[i], operands[count + i].mT) for i in range(count) if needs[i]})
        found.update(
            multiply({count + i: (operands[i].mT, cast[i]) for i in range(count) if needs[count + i]})
        )
        return None, None, None, *[found.get(i) for i in range(2 * count)]


def _used_rows(counts: Tensor | list[int], slabs: Tensor) -> Tensor:
    """A mask, [G, M, 1], of the rows within each slab's count."""
    # The product zeroes exactly the unused rows, and takes a list without a copy from the host.
    groups, rows, _ = slabs.shape
    left, right = (slabs.new_ones((groups, height, 1), dtype=torch.float32) for height in (rows, 1))
    return product(left, right, counts, None, Options(cumulative=False), None) != 0
