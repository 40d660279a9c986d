"""The experts layer, with its experts sharded over a process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raggedmm._bridge import torch_private
from raggedmm._bridge.checks import autocast, autocast_unless_fp32
from raggedmm._bridge.operators import refuse_second_derivative
from raggedmm._moe.arguments import (
    OneOrTwo,
    Weights,
    as_count,
    check_ids,
    check_tensor,
    refuse_dtensor,
)
from raggedmm._moe.dispatch import combine, dispatch
from raggedmm._moe.layer import grouped_mlp, moe_experts
from raggedmm._quant.checks import VALUE_DTYPES
from raggedmm._quant.tensor import QuantizedTensor


def sharded_moe_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    gate_up: OneOrTwo,
    down: Weights,
    *,
    group: "dist.ProcessGroup | None" = None,
    weight_on_input: bool = False,
    capacity: int | None = None,
    **keywords: Any,
) -> Tensor:
    """`moe_experts` for this rank's tokens, where each rank holds an equal share of the experts, in order.

    Every rank of the group must make the call, and its backward pass, even with no tokens. Without a
    `capacity` it waits once for the device, to read how many rows travel.

    Args:
        topk_ids: Among the experts of all ranks.
        gate_up, down: This rank's experts.
        group: By default, all ranks.
        capacity: The most pairs that a rank sends to any one, and the same on all. That many rows always
            travel, so the call reads nothing on the host, and runs in a graph. On a GPU, more pairs make
            their tokens NaN, and `raise_device_errors` reports that.
        keywords: Those of `moe_experts` that concern the experts. Biases are this rank's too.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has the wrong dtype, shape, device or value, or the ranks disagree about `x`.
    """
    _check(x, topk_ids, topk_weights, down, keywords)
    if torch_private.is_autocasting():
        x, topk_weights = autocast(x), autocast_unless_fp32(topk_weights)
    ranks, own_experts = dist.get_world_size(group), len(down)
    input_weights, output_weights = (topk_weights, None) if weight_on_input else (None, topk_weights)
    if capacity is not None:
        slab_rows = as_count("capacity", capacity)
        owners = torch.where(topk_ids >= 0, topk_ids // own_experts, -1)
        rows, row_of_pair, _ = dispatch(x, owners, input_weights, ranks, slab_rows=slab_rows)
        ids = _ids_of_rows(topk_ids % own_experts, row_of_pair, len(rows))
        results = moe_experts(_Swap.apply(rows, group), _swapped(ids, group), None, gate_up, down, **keywords)
        return combine(_Swap.apply(results, group), row_of_pair, output_weights, in_slabs=True)

    rows, row_of_pair, ends = dispatch(x, topk_ids, input_weights, ranks * own_experts)
    counts, sent, received = _exchange_counts(
        rows, ends.diff(prepend=ends.new_zeros(1)).view(ranks, -1), group
    )
    arrived = _Exchange.apply(rows, sent, received, sum(received), group)

    # They arrive rank by rank, and are needed expert by expert.
    experts = torch.arange(own_experts, device=x.device).repeat(ranks)
    expert_of_row = experts.repeat_interleave(counts.flatten(), output_size=len(arrived))
    by_expert, place, offs = dispatch(arrived, expert_of_row[:, None], None, own_experts)
    results = combine(grouped_mlp(by_expert, gate_up, down, offs=offs, **keywords), place, None)

    return combine(_Exchange.apply(results, received, sent, len(rows), group), row_of_pair, output_weights)


def _check(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor | None, down: Weights, keywords: dict[str, Any]
) -> None:
    check_tensor("x", x, 2)
    check_ids(topk_ids)
    if topk_weights is not None:
        check_tensor("topk_weights", topk_weights, 2)
        if topk_weights.shape != topk_ids.shape:
            raise ValueError(
                f"topk_weights has shape {list(topk_weights.shape)}, expected {list(topk_ids.shape)}"
            )
    if not isinstance(down, Tensor | QuantizedTensor | list | tuple | torch.nn.ParameterList):
        raise TypeError(f"down is {type(down).__name__}, expected a Tensor, a QuantizedTensor or a list")
    refuse_dtensor("down", down)
    if len(down) == 0:
        raise ValueError("down has no experts, expected one or more on each rank")
    if unknown := keywords.keys() & {
        "offs",
        "counts",
        "row_weights",
        "out",
        "workspace",
        "addend",
        "expert_map",
    }:
        raise TypeError(
            f"{min(unknown)} is given, expected only the keywords of moe_experts that concern the experts"
        )
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError("there is no process group, expected torch.distributed.init_process_group first")


def _ids_of_rows(ids: Tensor, row_of_pair: Tensor, rows: int) -> Tensor:
    """[rows, 1], with -1 for the unused ones. Pairs that have no row all go to one that is cut off."""
    places = torch.where(row_of_pair >= 0, row_of_pair, rows).flatten().long()
    return row_of_pair.new_full((rows + 1,), -1).scatter(0, places, ids.flatten().int())[:rows, None]


def _swapped(rows: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """Each rank gets an equal share of the rows."""
    result = rows.new_empty(rows.shape)
    dist.all_to_all_single(result, rows.contiguous(), group=group)
    return result


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _swapped(rows, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _swapped(grad, ctx.group), None


def _exchange_counts(
    rows: Tensor, counts: Tensor, group: "dist.ProcessGroup | None"
) -> tuple[Tensor, list[int], list[int]]:
    """Returns each rank's count for each of this rank's experts; and the rows to, and from, each rank."""
    # Ranks that differ in these would exchange nonsense, or wait for each other in the backward pass.
    facts = [rows.shape[1], VALUE_DTYPES.index(rows.dtype), int(rows.requires_grad)]
    outgoing = torch.cat((counts, *[counts.new_full((len(counts), 1), each) for each in facts]), dim=1)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    to_each, from_each = torch.stack((outgoing, incoming)).tolist()
    experts = counts.shape[1]
    for rank, theirs in enumerate(from_each):
        if theirs[experts:] != facts:
            raise ValueError(
                f"x on rank {rank} has {_in_words(theirs[experts:])}, expected {_in_words(facts)}"
            )
    sent, received = ([sum(each[:experts]) for each in lists] for lists in (to_each, from_each))
    return incoming[:, :experts], sent, received


def _in_words(facts: list[int]) -> str:
    return f"width {facts[0]}, dtype {VALUE_DTYPES[facts[1]]} and {'a' if facts[2] else 'no'} gradient"


def _all_to_all(
    rows: Tensor, sent: list[int], received: list[int], capacity: int, group: "dist.ProcessGroup | None"
) -> Tensor:
    """The result has `capacity` rows. Those that nothing fills stand for skipped ids."""
    result = rows.new_empty((capacity, rows.shape[1]))
    result[sum(received) :].zero_()
    dist.all_to_all_single(result[: sum(received)], rows[: sum(sent)].contiguous(), received, sent, group)
    return result


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], capacity: int, group: Any
    ) -> Tensor:
        ctx.way_back = (received, sent, len(rows), group)
        return _all_to_all(rows, sent, received, capacity, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        return _all_to_all(grad, *ctx.way_back), None, None, None, None
