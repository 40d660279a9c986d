"""The gradients of a grouped product, which are grouped products themselves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raggedmm._dispatch import product
from raggedmm._launch import Sizes, is_column_major


def differentiable_product(
    mat_a: Tensor,
    mat_b: Tensor,
    sizes: Sizes,
    cumulative: bool,
    bias: Tensor | None,
    variant: str | None,
    knobs: Sequence[int] | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    function = _Product.apply if needs_autograd(mat_a, mat_b, bias) else product
    return function(mat_a, mat_b, sizes, cumulative, bias, variant, knobs, out_dtype)


def needs_autograd(mat_a: Tensor, mat_b: Tensor, third: Tensor | None) -> bool:
    # Forward-mode gradients are not offered. Through the Function they raise, rather than vanish.
    if torch.autograd.forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and (
        mat_a.requires_grad or mat_b.requires_grad or (third is not None and third.requires_grad)
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        mat_a: Tensor,
        mat_b: Tensor,
        sizes: Sizes,
        cumulative: bool,
        bias: Tensor | None,
        variant: str | None,
        knobs: Sequence[int] | None,
        out_dtype: torch.dtype | None,
    ) -> Tensor:
        # Each operand is kept only for the other's gradient.
        ctx.save_for_backward(
            mat_a if ctx.needs_input_grad[1] else None,
            mat_b if ctx.needs_input_grad[0] else None,
            sizes if isinstance(sizes, Tensor) else None,
        )
        ctx.listed_sizes = sizes if isinstance(sizes, list) else None
        ctx.cumulative, ctx.knobs = cumulative, knobs
        ctx.dtype, ctx.bias_dtype = mat_a.dtype, None if bias is None else bias.dtype
        ctx.ranks = mat_a.dim(), mat_b.dim()
        ctx.column_major = is_column_major(mat_a), is_column_major(mat_b)
        return product(mat_a, mat_b, sizes, cumulative, bias, variant, knobs, out_dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mat_a, mat_b, sizes = ctx.saved_tensors
        sizes = ctx.listed_sizes if sizes is None else sizes
        needs_a, needs_b, _, _, needs_bias = ctx.needs_input_grad[:5]
        counts_slab_rows = ctx.ranks == (3, 3) and sizes is not None

        def multiply(left: Tensor, right: Tensor, split: Sizes, dtype: torch.dtype | None = None) -> Tensor:
            return differentiable_product(left, right, split, ctx.cumulative, None, None, ctx.knobs, dtype)

        def multiply_in_layout(left: Tensor, right: Tensor, split: Sizes, column_major: bool) -> Tensor:
            # A gradient in its operand's own layout spares autograd a copy.
            return multiply(right.mT, left.mT, split).mT if column_major else multiply(left, right, split)

        grad_a = grad_b = grad_bias = None
        grad = grad.to(ctx.dtype)
        if needs_a:
            grad_a = multiply_in_layout(grad, mat_b.mT, sizes, ctx.column_major[0] and not counts_slab_rows)
        if counts_slab_rows and (needs_b or needs_bias):
            # These sums run over the rows, and the unused ones may hold NaN.
            used = _used_rows(sizes, grad)
            grad, sizes = torch.where(used, grad, 0), None
            mat_a = torch.where(used, mat_a, 0) if needs_b else None
        if needs_b:
            grad_b = multiply_in_layout(mat_a.mT, grad, sizes, ctx.column_major[1])
        if needs_bias and grad.dim() == 3:
            grad_bias = grad.sum(1, dtype=torch.float32).to(ctx.bias_dtype)
        elif needs_bias:
            # A row of ones sums each group's rows in a fixed order. Its stride is one that TMA can read.
            rows = grad if ctx.ranks == (2, 3) else grad.mT
            ones = rows.new_ones((rows.shape[0], 8))[:, :1].mT
            grad_bias = multiply(ones, rows, sizes, ctx.bias_dtype).squeeze(1)
        return grad_a, grad_b, None, None, grad_bias, None, None, None


def _used_rows(counts: Tensor | list[int], slabs: Tensor) -> Tensor:
    """A mask, [G, M, 1], of the rows within each slab's count."""
    # The product zeroes exactly the unused rows, and takes a list without a copy from the host.
    groups, rows, _ = slabs.shape
    left, right = (slabs.new_ones((groups, height, 1), dtype=torch.float32) for height in (rows, 1))
    return product(left, right, counts, False, None, None, None, None) != 0
