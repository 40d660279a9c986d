"""moe_experts as an experts implementation of Hugging Face Transformers."""

import inspect
from typing import Any

import torch
from torch import Tensor

from raggedmm._gates import gated_keywords, prepare_for_compile, ungated_keywords
from raggedmm._layer import moe_experts
from raggedmm._quantized import QuantizedTensor

_ACTIVATION_FORMATS = {"fp8_128x128": "fp8_1x128", "fp8_row": "fp8_row"}


def register_transformers() -> None:
    """Makes `experts_implementation="raggedmm"` valid in Transformers. Calling it again is harmless.

    Raises:
        ImportError: Transformers is missing, or too old.
    """
    advice = 'run pip install "transformers>=5.17"'
    try:
        from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation
    except ImportError as error:
        raise ImportError(f"Transformers is missing, or has no experts interface: {advice}") from error
    if "has_gate" not in inspect.signature(use_experts_implementation).parameters:
        raise ImportError(f"This Transformers is too old to describe its experts' weights: {advice}")

    prepare_for_compile()
    ALL_EXPERTS_FUNCTIONS.register("raggedmm", _experts_forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("raggedmm", _fp8_experts_forward)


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


def _fp8_experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Activations are quantized where the checkpoint asks for dynamic scales, and otherwise stay BF16."""
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    keywords = gated_keywords(experts) if experts.has_gate else ungated_keywords(experts)
    gate_up, down = _quantized_weights(experts, first), _quantized_weights(experts, "down_proj")
    if experts.activation_scheme == "dynamic" and gate_up.format == down.format:
        keywords["activation_format"] = _ACTIVATION_FORMATS.get(down.format)
    x, weights = _cast(torch.bfloat16, hidden_states), _fp32_unless(torch.bfloat16, top_k_weights)
    return _cast(hidden_states.dtype, moe_experts(x, top_k_index, weights, gate_up, down, **keywords))


def _quantized_weights(experts: Any, name: str) -> QuantizedTensor:
    data, scale = getattr(experts, name), getattr(experts, f"{name}_scale_inv")
    block = None if experts.block_size is None else tuple(experts.block_size)
    if scale.itemsize == 1 and (data.dtype == torch.int8 or block == (1, 32)):
        is_packed = data.dtype == torch.int8
        return QuantizedTensor(
            data.view(torch.uint8) if is_packed else data, scale, "mxfp4" if is_packed else "mxfp8"
        )
    if data.dtype != torch.float8_e4m3fn or block not in (None, (1, 128), (128, 128)):
        raise ValueError(
            f"{name} is {data.dtype} with {scale.dtype} scales in blocks of {block}, expected FP8 with "
            "one scale for each tensor or in blocks of (128, 128) or (1, 128), "
            "or else MXFP8 or MXFP4 with E8M0 scales"
        )
    scale = _cast(torch.float32, scale.detach())
    if block is None:  # gate and up may have a scale each
        return QuantizedTensor(
            data, scale[:, :, 0].repeat_interleave(data.shape[1] // scale.shape[1], dim=1), "fp8_row"
        )
    if block == (1, 128):
        return QuantizedTensor(data, scale, "fp8_1x128")
    # Gate and up may have a square each, however small they are.
    if scale.shape[1] > (data.shape[1] + 127) // 128:
        return QuantizedTensor(
            data, scale.repeat_interleave(data.shape[1] // scale.shape[1], dim=1), "fp8_1x128"
        )
    return QuantizedTensor(data, scale, "fp8_128x128")


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _fp32_unless(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == dtype else _cast(torch.float32, tensor)
