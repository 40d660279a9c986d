"""Sends PEFT's adapters on experts into the layer, rather than into a merged copy of the weights.

`register_transformers` switches it on. The adapters stay PEFT's own, so they save and load as ever. Any
that is not on experts that run on raggedmm takes PEFT's own path.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raggedmm.integrations.transformers.adapters import adapter_keyword, wrapper_forwards
from raggedmm.integrations.transformers.modules import projections_of, runs_on_raggedmm
from raggedmm.integrations.transformers.quantized import codes_of, restore_values, shape_of_values

OLDEST_RELEASE = "0.20"


@functools.cache
def register_peft() -> None:
    """It does nothing if PEFT is missing, or is older than any release that is tested."""
    try:
        import peft
        from packaging.version import Version
        from peft.tuners.lora.layer import ParamWrapper
    except ImportError:
        return
    if Version(peft.__version__) < Version(OLDEST_RELEASE):
        return
    for name, own in (("forward", _forward), ("get_param", _get_param), ("merge", _merge)):
        setattr(ParamWrapper, name, _for_our_experts(own, getattr(ParamWrapper, name)))
    wrapper_forwards[ParamWrapper] = ParamWrapper.forward


def _for_our_experts(own: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(wrapper: Any, *arguments: Any, **keywords: Any) -> Any:
        experts = wrapper.get_base_layer()
        if runs_on_raggedmm(experts) and wrapper.parameter_name in projections_of(experts):
            return own(stock, wrapper, *arguments, **keywords)
        return stock(wrapper, *arguments, **keywords)

    return method


def _forward(stock: Callable[..., Any], wrapper: Any, *arguments: Any, **keywords: Any) -> Any:
    """Wrappers nest, one for each weight, and each hands its adapter inwards."""
    adapter = adapter_keyword(wrapper)
    if not adapter or keywords.get("adapter_names") is not None:
        return stock(wrapper, *arguments, **keywords)
    keywords.pop("adapter_names", None)
    return wrapper.base_layer(*arguments, **keywords | adapter)


def _get_param(stock: Callable[..., Tensor], wrapper: Any) -> Tensor:
    """PEFT takes an adapter's shape and dtype from this, so codes get a stand-in that takes no memory."""
    weights = stock(wrapper)
    shape = shape_of_values(wrapper.get_base_layer(), wrapper.parameter_name)
    if shape is None:
        return weights
    dtype = torch.bfloat16 if weights.itemsize == 1 else weights.dtype
    return torch.full((), torch.nan, dtype=dtype, device=weights.device).expand(shape)


def _merge(stock: Callable[..., Any], wrapper: Any, *arguments: Any, **keywords: Any) -> Any:
    """Quantizing the sum again would round most of an adapter away."""
    experts, name = wrapper.get_base_layer(), wrapper.parameter_name
    if codes_of(experts, name):
        restore_values(experts, name)
    elif shape_of_values(experts, name) is not None:
        raise ValueError(
            f"{type(experts).__name__}.{name} is quantized, expected values to merge an adapter into: "
            "save the adapter, and merge it into the model loaded with dequantize=True"
        )
    return stock(wrapper, *arguments, **keywords)
