"""moe_experts as an experts implementation of Hugging Face Transformers."""

import inspect
from typing import Any

import torch
from torch import Tensor

from raggedmm._gates import gated_keywords, prepare_for_compile, ungated_keywords
from raggedmm._layer import moe_experts


def register_transformers() -> None:
    """Makes `experts_implementation="raggedmm"` valid in Transformers. Calling it again is harmless.

    Raises:
        ImportError: Transformers is missing, or too old.
    """
    advice = 'run pip install "transformers>=5.17"'
    try:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation
    except ImportError as error:
        raise ImportError(f"Transformers is missing, or has no experts interface: {advice}") from error
    if "has_gate" not in inspect.signature(use_experts_implementation).parameters:
        raise ImportError(f"This Transformers is too old to describe its experts' weights: {advice}")

    prepare_for_compile()
    ALL_EXPERTS_FUNCTIONS.register("raggedmm", _experts_forward)


def _experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    has_gate = experts.has_gate
    gate_up, down = experts.gate_up_proj if has_gate else experts.up_proj, experts.down_proj
    if experts.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    dtype = down.dtype
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(down.device.type):
        dtype = torch.get_autocast_dtype(down.device.type)

    keywords = gated_keywords(experts) if has_gate else ungated_keywords(experts)
    if experts.has_bias:
        gate_up_bias = experts.gate_up_proj_bias if has_gate else experts.up_proj_bias
        keywords["gate_up_bias"] = _fp32_unless(dtype, gate_up_bias)
        keywords["down_bias"] = _fp32_unless(dtype, experts.down_proj_bias)

    # Expert parallelism marks another rank's slot with the number of local experts, an id that is skipped.
    x = _cast(dtype, hidden_states)
    y = moe_experts(x, top_k_index, _fp32_unless(dtype, top_k_weights), gate_up, down, **keywords)
    return _cast(hidden_states.dtype, y)


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _fp32_unless(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == dtype else _cast(torch.float32, tensor)
