"""Experts that were quantized after loading, for QLoRA."""

from typing import Any

import torch
from torch import Tensor, nn

from raggedmm._quant.formats import format_named
from raggedmm._quant.module import QuantizedWeights
from raggedmm._quant.quantize import quantize
from raggedmm._quant.tensor import QuantizedTensor
from raggedmm.integrations.transformers.modules import experts_in, projections_of


def quantize_experts(model: nn.Module, format: str = "mxfp4") -> None:
    """Replaces the weights of every expert by frozen codes. The experts then compute in BF16.

    Each weight keeps its name, as an empty parameter, so that PEFT can target it.

    Raises:
        ValueError: The model has no experts that run on raggedmm, or they do not suit the format. It is
            then left as it was.
    """
    facts = format_named("format", format)
    targets = [(experts, name) for experts in experts_in(model) for name in projections_of(experts)]
    for experts, name in targets:
        weights, where = getattr(experts, name), f"{type(experts).__name__}.{name}"
        if codes_of(experts, name) is not None or weights.itemsize == 1:
            raise ValueError(f"{where} is already quantized, expected BF16, FP16 or FP32 weights")
        if type(weights) is not nn.Parameter or weights.is_meta:
            raise ValueError(f"{where} is sharded, offloaded or parametrized, expected a plain parameter")
        facts.check_width(where, tuple(_as_stored(experts, weights).shape))
    for experts, name in targets:
        weights = getattr(experts, name).detach()
        setattr(
            experts,
            f"quantized_{name}",
            QuantizedWeights(quantize(_as_stored(experts, weights), format).prepare()),
        )
        setattr(experts, name, nn.Parameter(weights.new_empty(0), requires_grad=False))


def codes_of(experts: Any, name: str) -> QuantizedTensor | None:
    """As [E, out, in], however the model lays out its weights."""
    holder = getattr(experts, f"quantized_{name}", None) if getattr(experts, name).dim() == 1 else None
    codes: QuantizedTensor | None = None if holder is None else holder()
    return codes


def restore_values(experts: Any, name: str) -> None:
    """Gives a quantized weight back its ordinary form, frozen."""
    if (codes := codes_of(experts, name)) is not None:
        values = _as_stored(experts, codes.dequantize(getattr(experts, name).dtype)).contiguous()
        setattr(experts, name, nn.Parameter(values, requires_grad=False))
        delattr(experts, f"quantized_{name}")


def shape_of_values(experts: Any, name: str) -> torch.Size | None:
    """As the model would lay them out, or None if the weights are not quantized."""
    weights = getattr(experts, name)
    if (codes := codes_of(experts, name)) is not None:
        return codes.mT.shape if experts.is_transposed else codes.shape
    if weights.itemsize > 1:
        return None
    return torch.Size((*weights.shape[:2], weights.shape[2] * (2 if weights.dtype == torch.int8 else 1)))


def _as_stored(experts: Any, weights: Tensor) -> Tensor:
    return weights.mT if experts.is_transposed else weights
