"""Adds the experts' gradients to their `.grad` from the product itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from raggedmm._bridge import torch_private
from raggedmm.integrations.transformers.modules import experts_in, projections_of


def accumulate_in_place(model: nn.Module, enabled: bool = True) -> None:
    """Makes a backward pass add to the experts' `.grad` directly, where they already have one.

    That spares gradient accumulation a copy of each gradient, and three passes over it. DDP and FSDP2 reduce
    the sum as they do without it. Wherever that could differ, autograd adds as usual: in a compiled graph,
    under `torch.autograd.grad`, for a weight that has hooks of its own, and for a `grad_dtype` other than
    the weight's own or FP32.

    Raises:
        ValueError: The model has no experts that run on raggedmm.
    """
    for experts in experts_in(model):
        experts.raggedmm_accumulates = bool(enabled)


def buffer_keywords(experts: Any) -> dict[str, Any]:
    if not getattr(experts, "raggedmm_accumulates", False) or torch.compiler.is_compiling():
        return {}
    weights = [getattr(experts, name) for name in projections_of(experts)]
    return {"grad_buffers": tuple(_gradient_of(each, experts.is_transposed) for each in weights)}


def _gradient_of(weights: Tensor, is_transposed: bool) -> Callable[[], Tensor | None] | None:
    """It is looked up in the backward pass, as zero_grad may come between the two."""
    if type(weights) is not nn.Parameter or not weights.requires_grad:
        return None

    def ask() -> Tensor | None:
        grad = weights.grad
        if (
            type(grad) is not Tensor
            or grad.layout != torch.strided
            or grad.dtype not in (weights.dtype, torch.float32)
            or grad.requires_grad
            or not torch_private.is_plain_backward()
            or torch_private.has_gradient_hooks(weights)
        ):
            return None
        return grad.mT if is_transposed else grad

    return ask
