"""moe_experts as an experts implementation of Hugging Face Transformers."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raggedmm._bridge import torch_private
from raggedmm._moe.dispatch import combine, dispatch
from raggedmm._moe.layer import grouped_mlp, moe_experts
from raggedmm._moe.lora import LoRA
from raggedmm._quant.checks import block_scales_in_fp32
from raggedmm._quant.tensor import QuantizedTensor
from raggedmm.integrations.transformers.accumulation import buffer_keywords
from raggedmm.integrations.transformers.fingerprints import closure_of
from raggedmm.integrations.transformers.gates import gated_keywords, prepare_for_compile, ungated_keywords
from raggedmm.integrations.transformers.modules import projections_of
from raggedmm.integrations.transformers.options import (
    learn_options,
    refuse,
    refuse_unknown_options,
    refuse_unknown_tensors,
)
from raggedmm.integrations.transformers.quantized import as_stored, codes_of, orders_of

_ACTIVATION_FORMATS = {"fp8_128x128": "fp8_1x128", "fp8_row": "fp8_row"}
_BLOCK = 128


def _tensor_names(*suffixes: str) -> dict[bool, tuple[str, ...]]:
    """By whether the experts have a gate."""
    return {
        has_gate: tuple(name + suffix for name in (first, "down_proj") for suffix in ("", *suffixes))
        for has_gate, first in ((True, "gate_up_proj"), (False, "up_proj"))
    }


_WEIGHTS = _tensor_names()
_WEIGHTS_AND_BIASES = _tensor_names("_bias")
_WEIGHTS_AND_SCALES = _tensor_names("_scale_inv", "_activation_scale")


class Layer(NamedTuple):
    """An experts module as the arguments of `moe_experts`, and the dtype that it computes in."""

    dtype: torch.dtype
    gate_up: Any
    down: Any
    keywords: dict[str, Any]


def register_transformers() -> None:
    """Makes `experts_implementation="raggedmm"` valid in Transformers. Calling it again is harmless.

    `from_pretrained` then keeps such experts quantized, and PEFT's adapters on them run inside the layer.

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

    from raggedmm.integrations.peft import register_peft
    from raggedmm.integrations.transformers.quantizer import register_quantizer

    register_peft()
    register_quantizer()
    prepare_for_compile()
    learn_options(use_experts_implementation)
    ALL_EXPERTS_FUNCTIONS.register("raggedmm", _experts_forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("raggedmm", _fp8_experts_forward)


def is_for_fp8(dispatcher: Callable[..., Any]) -> bool | None:
    """Which of our two functions the `forward` of an experts class calls. None if it is neither."""
    chosen = closure_of(dispatcher).get("experts_interface", {}).get("raggedmm")
    return {_experts_forward: False, _fp8_experts_forward: True}.get(chosen)


def layer_of(experts: Any, is_fp8: bool, adapters: dict[str, LoRA]) -> Layer:
    layer = _fp8_layer(experts) if is_fp8 else _plain_layer(experts)
    refuse_unknown_options(experts)
    if (recipe := getattr(experts, "raggedmm_recipe", None)) is not None:
        layer.keywords["recipe"] = recipe
    for name, given in adapters.items():
        a, b, scale = given
        layer.keywords[name] = LoRA(fp32_unless(layer.dtype, a), fp32_unless(layer.dtype, b), scale)
    return layer


def product_dtype(tensor: Tensor) -> torch.dtype:
    if torch_private.is_autocasting() and torch.is_autocast_enabled(tensor.device.type):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def _experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **adapters: LoRA
) -> Tensor:
    return _run(experts, layer_of(experts, False, adapters), hidden_states, top_k_index, top_k_weights)


def _fp8_experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **adapters: LoRA
) -> Tensor:
    return _run(experts, layer_of(experts, True, adapters), hidden_states, top_k_index, top_k_weights)


def _plain_layer(experts: Any) -> Layer:
    has_gate = experts.has_gate
    refuse_unknown_tensors(experts, (_WEIGHTS_AND_BIASES if experts.has_bias else _WEIGHTS)[has_gate])
    gate_up, down = experts.gate_up_proj if has_gate else experts.up_proj, experts.down_proj
    if gate_up.dim() == 1 or down.dim() == 1:
        dtype, gate_up, down, keywords = _layer_of_codes(experts)
    else:
        if experts.is_transposed:
            gate_up, down = gate_up.mT, down.mT
        dtype, keywords = product_dtype(down), {}

    keywords.update(gated_keywords(experts) if has_gate else ungated_keywords(experts))
    keywords.update(buffer_keywords(experts))
    if experts.has_bias:
        gate_up_bias = experts.gate_up_proj_bias if has_gate else experts.up_proj_bias
        keywords["gate_up_bias"] = fp32_unless(dtype, gate_up_bias)
        keywords["down_bias"] = fp32_unless(dtype, experts.down_proj_bias)
    return Layer(dtype, gate_up, down, keywords)


def _layer_of_codes(experts: Any) -> Layer:
    """Either weight may yet be plain. Only INT4 takes FP16 rows."""
    names = projections_of(experts)
    codes = [codes_of(experts, name) for name in names]
    takes_fp16 = all(each.format == "int4" for parts in codes for each in parts)
    dtype = (
        torch.float16 if takes_fp16 and product_dtype(experts.down_proj) == torch.float16 else torch.bfloat16
    )
    gate_up, down = [
        _one_or_pair(parts) if parts else as_stored(experts, getattr(experts, name).to(dtype))
        for name, parts in zip(names, codes, strict=True)
    ]
    orders = [orders_of(experts, name) or [None] for name in names]
    is_reordered = any(each is not None for own in orders for each in own)
    keywords: dict[str, Any] = {}
    if is_reordered:
        keywords["column_order"] = tuple([_one_or_pair(own) for own in orders])
    if all(codes) and (activation_format := getattr(experts, "raggedmm_activation_format", None)):
        keywords["activation_format"] = activation_format
    return Layer(dtype, gate_up, down, keywords)


def _one_or_pair(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)


def _fp8_layer(experts: Any) -> Layer:
    """Activations are quantized where the checkpoint asks for dynamic scales, and otherwise stay BF16."""
    has_gate = experts.has_gate
    refuse_unknown_tensors(experts, _WEIGHTS_AND_SCALES[has_gate])
    if experts.is_transposed or experts.activation_scheme not in ("dynamic", "static"):
        found = f"is_transposed={experts.is_transposed} and activation_scheme={experts.activation_scheme!r}"
        refuse(experts, found, "False, and 'dynamic' or 'static'")
    keywords = gated_keywords(experts) if has_gate else ungated_keywords(experts)
    first = _quantized_weights(experts, "gate_up_proj" if has_gate else "up_proj")
    (down,) = _quantized_weights(experts, "down_proj")
    is_narrow = len(first) == 2 and first[0].shape[1] < _BLOCK  # too much so to gain from FP8 tensor cores
    if experts.activation_scheme == "dynamic" and first[0].format == down.format and not is_narrow:
        keywords["activation_format"] = _ACTIVATION_FORMATS.get(down.format)
    gate_up = first if len(first) == 2 else first[0]
    return Layer(torch.bfloat16, gate_up, down, keywords)


def _run(experts: Any, layer: Layer, hidden_states: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Expert parallelism marks another rank's slot with the number of local experts: a skipped id."""
    dtype, gate_up, down, keywords = layer
    x, weights = cast(dtype, hidden_states), fp32_unless(dtype, weights)
    if not getattr(experts, "has_post_expert_norm", False):
        return cast(hidden_states.dtype, moe_experts(x, ids, weights, gate_up, down, **keywords))

    if not hasattr(experts, "_apply_post_expert_norm"):
        refuse(experts, "has_post_expert_norm=True", "a method _apply_post_expert_norm with it")
    rows, row_of_pair, ends = dispatch(x, ids, None, len(down))
    expert_of_row = torch.searchsorted(ends, torch.arange(len(rows), device=x.device), right=True)
    rows = experts._apply_post_expert_norm(
        grouped_mlp(rows, gate_up, down, offs=ends, **keywords), expert_of_row.clamp(max=len(down) - 1)
    )
    return cast(hidden_states.dtype, combine(cast(dtype, rows), row_of_pair, weights))


def _quantized_weights(experts: Any, name: str) -> tuple[QuantizedTensor, ...]:
    """One tensor, or else gate and up."""
    if torch_private.has_parametrization(experts, name):
        # An older PEFT adds an adapter to the codes, not the values, so even its forward pass is wrong.
        raise ValueError(
            f"{type(experts).__name__} has an adapter or another parametrization on the codes of {name}, "
            "expected none: it would get no gradient, and be scaled as they are. "
            "Upgrade PEFT, or load the experts dequantized"
        )
    # Transformers leaves these requiring grad, and trains them no more than we do.
    data, scale = getattr(experts, name).detach(), getattr(experts, f"{name}_scale_inv").detach()
    block = None if experts.block_size is None else tuple(experts.block_size)
    if scale.itemsize == 1 and data.dtype == torch.int8:
        return (QuantizedTensor(data.view(torch.uint8), scale, "mxfp4"),)
    if scale.itemsize == 1 and block == (1, 32):
        return (QuantizedTensor(data, scale, "mxfp8"),)
    if data.dtype != torch.float8_e4m3fn or block not in (None, (1, _BLOCK), (_BLOCK, _BLOCK)):
        raise ValueError(
            f"{name} is {data.dtype} with {scale.dtype} scales in blocks of {block}, expected FP8 with "
            "one scale for each tensor or in blocks of (128, 128) or (1, 128), "
            "or else MXFP8 or MXFP4 with E8M0 scales"
        )
    scale = block_scales_in_fp32(scale)
    rows, parts = data.shape[1], 2 if name == "gate_up_proj" else 1
    if block is None:
        if scale.shape[1:] not in ((1, 1), (parts, 1), (rows, 1)):
            refuse(
                experts, f"{name}_scale_inv of shape {list(scale.shape)}", "a scale for each matrix or row"
            )
        return (
            QuantizedTensor(data, scale[:, :, 0].repeat_interleave(rows // scale.shape[1], 1), "fp8_row"),
        )
    if block == (1, _BLOCK):
        return (QuantizedTensor(data, scale, "fp8_1x128"),)
    # Transformers joins the scales that gate and up had, so up's blocks start at its own first row.
    half = rows // 2
    if parts == 2 and half % _BLOCK != 0 and scale.shape[1] == 2 * (half // _BLOCK + 1):
        halves = zip(data.chunk(2, 1), scale.chunk(2, 1), strict=True)
        return tuple([QuantizedTensor(codes, scales, "fp8_128x128") for codes, scales in halves])
    return (QuantizedTensor(data, scale, "fp8_128x128"),)


def cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def fp32_unless(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == dtype else cast(torch.float32, tensor)
