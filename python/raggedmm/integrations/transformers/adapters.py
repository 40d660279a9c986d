"""Reads the adapters that PEFT's wrappers hold for an experts module."""

from types import MethodType
from typing import Any

import torch

from raggedmm._moe.lora import LoRA

# PEFT's class of wrapper, and the `forward` that register_peft gave it.
wrapper_forwards: dict[type, Any] = {}


def is_our_wrapper(module: Any) -> bool:
    own = wrapper_forwards.get(type(module))
    return own is not None and isinstance(module.forward, MethodType) and module.forward.__func__ is own


def adapter_keyword(wrapper: Any) -> dict[str, LoRA]:
    """The layer's keyword for its active adapters. It is empty if they are switched off or merged."""
    active = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if wrapper.disable_adapters or wrapper.merged or not active:
        return {}
    keyword = "down_lora" if wrapper.parameter_name == "down_proj" else "gate_up_lora"
    return {keyword: _joined([_adapter_of(wrapper, name) for name in active])}


def _adapter_of(wrapper: Any, name: str) -> LoRA:
    """An expert owns a block of A's rows, and every E-th column of B."""
    a, b, experts = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.num_experts
    return LoRA(
        a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1), wrapper.scaling[name]
    )


def _joined(adapters: list[LoRA]) -> LoRA:
    if len(adapters) == 1:
        return adapters[0]
    return LoRA(
        torch.cat([each.a for each in adapters], 1), torch.cat([each.b * each.scale for each in adapters], 2)
    )
