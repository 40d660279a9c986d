"""vLLM's routed experts on raggedmm. vLLM still makes, shards and loads the weights, and routes."""

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import vllm
from torch import Tensor
from vllm import envs

from raggedmm.integrations.engines import int4_layouts, layouts, log_refusal
from raggedmm.integrations.engines.experts import EngineExperts, replace_methods
from raggedmm.integrations.engines.layouts import Layout, UnsupportedError

_LAYERS = "vllm.model_executor.layers"
_COMPRESSED = "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
# Where release 0.26 chooses its kernels.
_SELECTORS = (
    ("fused_moe.unquantized_fused_moe_method", "unquantized"),
    ("quantization.fp8", "fp8"),
    ("quantization.modelopt", "fp8"),
    ("quantization.modelopt", "nvfp4"),
    ("quantization.mxfp4", "mxfp4"),
    ("quantization.mxfp4", "deepseek_v4_mxfp4"),
    ("quantization.auto_awq", "wna16"),
    ("quantization.auto_gptq", "wna16"),
    (f"{_COMPRESSED}_w8a8_fp8", "fp8"),
    (f"{_COMPRESSED}_w4a4_nvfp4", "nvfp4"),
    (f"{_COMPRESSED}_wna16_marlin", "wna16"),
)
_PLAIN_ACTIVATIONS = {
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2_no_mul": "relu2",
}


def _is_oldest_release() -> bool:
    return bool(vllm.__version__.startswith("0.26."))


def _fp8(method: Any) -> Layout:
    if not method.block_quant:
        return layouts.FP8_BY_TENSOR
    return layouts.block_fp8(getattr(method, "moe_block_shape", method.weight_block_size), "weight_scale_inv")


def _compressed_int4(method: Any) -> Layout:
    weights = method.weight_quant
    return int4_layouts.compressed(
        weights.num_bits,
        weights.group_size,
        weights.symmetric,
        weights.actorder,
        is_transposed=_is_oldest_release(),
    )


# By the name of vLLM's quantization method.
_LAYOUTS: dict[str, Callable[[Any], Layout]] = {
    "UnquantizedFusedMoEMethod": lambda _: layouts.PLAIN,
    "Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": lambda _: layouts.FP8_BY_TENSOR,
    "CompressedTensorsW8A8Fp8MoEMethod": lambda method: layouts.compressed_fp8(method.weight_quant),
    "Mxfp4MoEMethod": lambda _: layouts.MXFP4,
    "GptOssMxfp4MoEMethod": lambda _: layouts.MXFP4,
    "PackedMxfp4MoEMethod": lambda _: layouts.PACKED_MXFP4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda _: layouts.PACKED_MXFP4,
    "ModelOptNvFp4FusedMoE": lambda _: layouts.MODELOPT_NVFP4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda _: layouts.PACKED_NVFP4,
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "CompressedTensorsWNA16MarlinMoEMethod": _compressed_int4,
    "AutoGPTQMoEMethod": lambda method: int4_layouts.gptq(method.quant_config),
    "AutoAWQMoEMethod": lambda method: int4_layouts.awq(method.quant_config),
}


@functools.cache
def install() -> None:
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    # vLLM keys its compiled graphs by these, and its own kernels pad what ours do not.
    envs.environment_variables["RAGGEDMM_VLLM"] = lambda: True
    engines_choice = RoutedExperts._get_quant_method

    def choose(layer: Any, *arguments: Any) -> Any:
        try:
            if type(layer) is not RoutedExperts:
                raise UnsupportedError(f"the model has experts of its own, {type(layer).__name__}")
            return _take_over(layer, lambda: engines_choice(layer, *arguments))
        except UnsupportedError as reason:
            log_refusal("vllm", reason)
        return engines_choice(layer, *arguments)

    RoutedExperts._get_quant_method = choose


class _Overrides:
    """Laid over vLLM's quantization method, of which only the making of the weights remains."""

    raggedmm_experts: EngineExperts
    sizes: tuple[int, int]

    is_monolithic = skip_forward_padding = has_unpadded_output = False
    supports_eplb = supports_pre_processed_weights = accepts_quantized_input = False

    def maybe_roundup_sizes(self, *_: Any) -> tuple[int, int]:
        return self.sizes

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        self.raggedmm_experts.adopt(layer, layer.expert_map)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        """The rest is the shared expert, which vLLM's runner computes itself."""
        return self.raggedmm_experts(layer, x, topk_ids, topk_weights)


def _take_over(layer: Any, make_method: Callable[[], Any]) -> Any:
    config = layer.moe_config
    _refuse_unknown(config)
    keywords = _activation_of(config) | {"weight_on_input": layer.apply_router_weight_on_input}
    try:
        with _no_kernel_chosen():
            method = make_method()
    except AssertionError:
        raise UnsupportedError("vLLM lays out these weights only for a kernel of its own") from None
    name = type(method).__name__
    if name not in _LAYOUTS or not type(method).__module__.startswith(_LAYERS):
        raise UnsupportedError(f"the weights are for {name}")
    hidden, intermediate = config.hidden_dim, config.intermediate_size_per_partition
    if name == "GptOssMxfp4MoEMethod" and config.activation.value == "swigluoai":
        # That model gives each rank whole blocks.
        intermediate += -intermediate % 32
    method.raggedmm_experts = EngineExperts(
        "vllm",
        _LAYOUTS[name](method),
        keywords,
        hidden=hidden,
        intermediate=intermediate,
        dtype=config.in_dtype,
        device=torch.device(config.device),
        bias_name="bias",
    )
    method.sizes = hidden, intermediate
    method.experts_cls = None  # by which models know that no shortcut into vLLM's kernels is open
    replace_methods(method, _Overrides)
    return method


@contextlib.contextmanager
def _no_kernel_chosen() -> Iterator[None]:
    """vLLM raises if it has no kernel itself, as for most formats in its batch-invariant mode."""
    with contextlib.ExitStack() as stack:
        if _is_oldest_release():
            for module_name, kind in _SELECTORS:
                module = importlib.import_module(f"{_LAYERS}.{module_name}")
                stack.enter_context(
                    mock.patch.object(module, f"select_{kind}_moe_backend", return_value=(None, None))
                )
        else:
            from vllm.model_executor.layers.quantization.online import requantization

            stack.enter_context(requantization.skip_checkpoint_backend_selection())
        yield


def _refuse_unknown(config: Any) -> None:
    parallel = config.moe_parallel_config
    reasons = {
        f"--moe-backend is {config.moe_backend}": config.moe_backend != "auto",
        "LoRA is on": config.is_lora_enabled,
        "expert load balancing is on": parallel.enable_eplb,
        "tokens travel between ranks, by data, context or sequence parallelism": (
            max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1
            or parallel.all2all_backend == "passthrough"
        ),
    }
    for reason, holds in reasons.items():
        if holds:
            raise UnsupportedError(reason)


def _activation_of(config: Any) -> dict[str, Any]:
    name, limit = config.activation.value, config.swiglu_limit
    alpha, offset = config.swiglu_alpha, config.swiglu_beta
    if name == "swigluoai" and alpha in (None, 1.702) and offset in (None, 1) and limit in (None, 7):
        return {"activation": "gpt_oss", "gate_up_order": "interleaved"}
    if name == "swigluoai_uninterleave" and offset == 1 and limit:
        return {"activation": "gpt_oss", "alpha": alpha or 1.0, "limit": limit}
    if alpha in (None, 1) and not offset:
        if name in ("silu", "swiglustep"):
            return {"activation": "swiglu" if name == "silu" else name, "limit": limit}
        if name == "situ" and limit is None and config.activation_situ_beta:
            of_up = config.activation_situ_linear_beta or 0
            return {
                "activation": name,
                "alpha": config.activation_situ_beta,
                "limit": of_up if of_up > 0 else math.inf,
            }
        if name in _PLAIN_ACTIVATIONS and limit is None:
            return {"activation": _PLAIN_ACTIVATIONS[name]}
    raise UnsupportedError(f"the activation is {name}, with alpha {alpha}, beta {offset} and limit {limit}")
