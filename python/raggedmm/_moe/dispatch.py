"""From tokens to rows that are sorted by expert, and back. Each way is the other's gradient."""

from typing import Any

import torch
from torch import Tensor

from raggedmm import _native
from raggedmm._bridge.operators import differentiates, refuse_second_derivative, register


def dispatch(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    experts: int,
    *,
    expert_map: Tensor | None = None,
    capacity: int | None = None,
    slab_rows: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, each scaled by its weight; the row of each pair; and where each expert's rows end.

    With `slab_rows`, each expert has that many rows, of which the unused ones are zero.
    """
    results: tuple[Tensor, Tensor, Tensor] = torch.ops.raggedmm.dispatch.default(
        x, topk_ids, topk_weights, experts, expert_map, capacity, slab_rows
    )
    return results


def combine(
    rows: Tensor, row_of_pair: Tensor, topk_weights: Tensor | None, *, in_slabs: bool = False
) -> Tensor:
    result: Tensor = torch.ops.raggedmm.combine.default(rows, row_of_pair, topk_weights, in_slabs)
    return result


def rows_within(pairs: int, capacity: int | None) -> int:
    rows: int = pairs if capacity is None else torch.sym_min(pairs, capacity)
    return rows


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, topk_ids: Tensor, weights: Tensor | None, *others: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, row_of_pair, offs = torch.ops.raggedmm.dispatch.default(x, topk_ids, weights, *others)
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weights, row_of_pair)
        return rows, row_of_pair, offs

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, weights, row_of_pair = ctx.saved_tensors
        needs_x, _, needs_weights, *others = ctx.needs_input_grad
        return (
            torch.ops.raggedmm.combine.default(grad, row_of_pair, weights, False) if needs_x else None,
            None,
            torch.ops.raggedmm.dot_pairs.default(x, grad, row_of_pair, weights.dtype)
            if needs_weights
            else None,
            *[None] * len(others),
        )


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, row_of_pair: Tensor, weights: Tensor | None, in_slabs: bool
    ) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, weights, row_of_pair)
        ctx.layout = rows.shape[0], in_slabs
        result: Tensor = torch.ops.raggedmm.combine.default(rows, row_of_pair, weights, in_slabs)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        rows, weights, row_of_pair = ctx.saved_tensors
        needs_rows, _, needs_weights, _ = ctx.needs_input_grad
        return (
            torch.ops.raggedmm.gather.default(grad, row_of_pair, weights, *ctx.layout)
            if needs_rows
            else None,
            None,
            torch.ops.raggedmm.dot_pairs.default(grad, rows, row_of_pair, weights.dtype)
            if needs_weights
            else None,
            None,
        )


differentiates("dispatch")(_Dispatch.apply)
differentiates("combine")(_Combine.apply)


def _call_of(tokens: Tensor, rows: Tensor, row_of_pair: Tensor, weights: Tensor | None) -> dict[str, Any]:
    return {"x": tokens, "rows": rows, "row_of_pair": row_of_pair, "topk_weights": weights}


def _new_rows(
    tokens: Tensor, row_of_pair: Tensor, weights: Tensor | None, count: int, in_slabs: bool
) -> Tensor:
    """Slabs have rows that belong to no pair, and that nothing else would write."""
    return (tokens.new_zeros if in_slabs else tokens.new_empty)((count, tokens.shape[1]))


def _gather(
    tokens: Tensor, row_of_pair: Tensor, weights: Tensor | None, count: int, in_slabs: bool
) -> Tensor:
    rows = _new_rows(tokens, row_of_pair, weights, count, in_slabs)
    _native.dispatch(_call_of(tokens, rows, row_of_pair, weights))
    return rows


def _new_dispatched(
    tokens: Tensor,
    topk_ids: Tensor,
    weights: Tensor | None,
    experts: int,
    expert_map: Tensor | None,
    capacity: int | None,
    slab_rows: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    row_of_pair = tokens.new_empty((tokens.shape[0], topk_ids.shape[1]), dtype=torch.int32)
    if slab_rows is None:
        rows = tokens.new_empty((rows_within(row_of_pair.numel(), capacity), tokens.shape[1]))
    else:
        rows = tokens.new_zeros((experts * slab_rows, tokens.shape[1]))
    return rows, row_of_pair, row_of_pair.new_empty(experts)


def _dispatch(
    tokens: Tensor, topk_ids: Tensor, weights: Tensor | None, *others: Any
) -> tuple[Tensor, Tensor, Tensor]:
    rows, row_of_pair, offs = _new_dispatched(tokens, topk_ids, weights, *others)
    _, expert_map, _, slab_rows = others
    sort = {"topk_ids": topk_ids, "offs": offs, "expert_map": expert_map, "slab_rows": slab_rows}
    _native.dispatch(_call_of(tokens, rows, row_of_pair, weights) | sort)
    return rows, row_of_pair, offs


def _new_tokens(rows: Tensor, row_of_pair: Tensor, *others: Any) -> Tensor:
    return rows.new_empty((row_of_pair.shape[0], rows.shape[1]))


def _combine(rows: Tensor, row_of_pair: Tensor, weights: Tensor | None, in_slabs: bool) -> Tensor:
    tokens = _new_tokens(rows, row_of_pair)
    _native.combine(_call_of(tokens, rows, row_of_pair, weights))
    return tokens


def _new_dots(tokens: Tensor, rows: Tensor, row_of_pair: Tensor, dtype: torch.dtype) -> Tensor:
    return row_of_pair.new_empty(row_of_pair.shape, dtype=dtype)


def _dot_pairs(tokens: Tensor, rows: Tensor, row_of_pair: Tensor, dtype: torch.dtype) -> Tensor:
    dots = _new_dots(tokens, rows, row_of_pair, dtype)
    _native.dot_pairs(_call_of(tokens, rows, row_of_pair, dots))
    return dots


register(
    "dispatch",
    "(Tensor tokens, Tensor topk_ids, Tensor? topk_weights, SymInt experts, Tensor? expert_map, "
    "SymInt? capacity, SymInt? slab_rows) -> (Tensor, Tensor, Tensor)",
    _dispatch,
    _new_dispatched,
)
register(
    "gather",
    "(Tensor tokens, Tensor row_of_pair, Tensor? weights, SymInt rows, bool in_slabs) -> Tensor",
    _gather,
    _new_rows,
)
register(
    "combine",
    "(Tensor rows, Tensor row_of_pair, Tensor? topk_weights, bool in_slabs) -> Tensor",
    _combine,
    _new_tokens,
)
register(
    "dot_pairs",
    "(Tensor tokens, Tensor rows, Tensor row_of_pair, ScalarType dtype) -> Tensor",
    _dot_pairs,
    _new_dots,
)
