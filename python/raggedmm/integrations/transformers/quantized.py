"""Experts whose weights are codes: those of a checkpoint, or those made after loading, for QLoRA."""

from typing import Any

import torch
from torch import Tensor, nn

from raggedmm._quant.formats import format_named
from raggedmm._quant.module import QuantizedWeights
from raggedmm._quant.quantize import quantize
from raggedmm._quant.tensor import QuantizedTensor
from raggedmm.integrations.transformers.modules import experts_in, projections_of


def quantize_experts(
    model: nn.Module, format: str = "mxfp4", *, activation_format: str | None = None, **options: Any
) -> None:
    """Replaces the weights of every expert by frozen codes. The experts then compute in BF16.

    Each weight keeps its name, as an empty parameter, so that PEFT can target it. One that was loaded in
    this format stays as it is. With "int4", the experts of an FP16 model compute in FP16.

    Args:
        activation_format: As in `moe_experts`.
        options: Those of `quantize`, such as `group_size`.

    Raises:
        ValueError: The model has no experts that run on raggedmm, or they do not suit the format. It is
            then left as it was.
    """
    facts = format_named("format", format)
    if (
        activation_format is not None
        and format not in format_named("activation_format", activation_format).weights
    ):
        raise ValueError(f"activation_format is {activation_format!r}, expected one that goes with {format}")
    targets = [
        (experts, name)
        for experts in experts_in(model)
        for name in projections_of(experts)
        if options or {each.format for each in codes_of(experts, name)} != {format}
    ]
    for experts, name in targets:
        weights, where = getattr(experts, name), f"{type(experts).__name__}.{name}"
        if codes_of(experts, name) or weights.itemsize == 1:
            raise ValueError(f"{where} is already quantized, expected BF16, FP16 or FP32 weights")
        if type(weights) is not nn.Parameter or weights.is_meta:
            raise ValueError(f"{where} is sharded, offloaded or parametrized, expected a plain parameter")
        facts.check_width(where, tuple(as_stored(experts, weights).shape))
        quantize(as_stored(experts, weights.detach())[:, :1], format, **options)  # checks the options
    for experts, name in targets:
        codes = quantize(as_stored(experts, getattr(experts, name).detach()), format, **options)
        hold_codes(experts, name, [codes], [None])
    for experts in experts_in(model):
        experts.raggedmm_activation_format = activation_format


def hold_codes(experts: Any, name: str, parts: list[QuantizedTensor], orders: list[Tensor | None]) -> None:
    """`parts` is one tensor, or gate and up. Each is [E, out, in], however the model lays out its weights."""
    holders = [QuantizedWeights(each.prepare()) for each in parts]
    for holder, order in zip(holders, orders, strict=True):
        holder.register_buffer("column_order", order)
    setattr(experts, f"quantized_{name}", holders[0] if len(holders) == 1 else nn.ModuleList(holders))
    empty = torch.empty(0, dtype=getattr(experts, name).dtype, device=parts[0].device)
    setattr(experts, name, nn.Parameter(empty, requires_grad=False))


def codes_of(experts: Any, name: str) -> list[QuantizedTensor]:
    """The parts that `hold_codes` was given. There are none if the weights are plain."""
    return [holder() for holder in _holders_of(experts, name)]


def orders_of(experts: Any, name: str) -> list[Tensor | None]:
    return [getattr(holder, "column_order", None) for holder in _holders_of(experts, name)]


def restore_values(experts: Any, name: str) -> None:
    """Gives a quantized weight back its ordinary form, frozen."""
    parts = [each.dequantize(getattr(experts, name).dtype) for each in codes_of(experts, name)]
    for index, order in enumerate(orders_of(experts, name)):
        if order is not None:
            parts[index] = parts[index].take_along_dim(order.argsort()[:, None], 2)
    if parts:
        values = as_stored(experts, parts[0] if len(parts) == 1 else torch.cat(parts, 1)).contiguous()
        setattr(experts, name, nn.Parameter(values, requires_grad=False))
        delattr(experts, f"quantized_{name}")


def shape_of_values(experts: Any, name: str) -> torch.Size | None:
    """As the model would lay them out, or None if the weights are not quantized."""
    weights = getattr(experts, name)
    if parts := codes_of(experts, name):
        count, rows, columns = parts[0].shape
        sides = len(parts) * rows, columns
        return torch.Size((count, *(sides[::-1] if experts.is_transposed else sides)))
    if weights.itemsize > 1:
        return None
    return torch.Size((*weights.shape[:2], weights.shape[2] * (2 if weights.dtype == torch.int8 else 1)))


def as_stored(experts: Any, weights: Tensor) -> Tensor:
    """From the model's layout to [E, out, in], or back."""
    return weights.mT if experts.is_transposed else weights


def _holders_of(experts: Any, name: str) -> list[Any]:
    holder = getattr(experts, f"quantized_{name}", None) if getattr(experts, name).dim() == 1 else None
    return [] if holder is None else list(holder) if isinstance(holder, nn.ModuleList) else [holder]
