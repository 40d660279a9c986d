"""SGLang's fused experts on raggedmm. SGLang still makes, shards and loads the weights, and routes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner, register_moe_runner_core
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, resolve_moe_runner_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel
from sglang.srt.utils import is_cpu

from raggedmm.integrations.engines import int4_layouts, layouts, log_refusal
from raggedmm.integrations.engines.experts import EngineExperts, replace_methods
from raggedmm.integrations.engines.layouts import Layout, UnsupportedError

_RUNNER = "raggedmm"
# The others reorder the weights as they load, route by themselves, or take global ids.
_REPLACED_RUNNERS = ("triton", "marlin")
_PLAIN_ACTIVATIONS = {
    ("gelu", True): "geglu",
    ("gelu_tanh", True): "geglu_tanh",
    ("silu", False): "silu",
    ("gelu", False): "gelu",
    ("relu2", False): "relu2",
}


def _fp8(method: Any) -> Layout:
    if not method.quant_config.is_checkpoint_fp8_serialized or method.use_mxfp8 or method.dequant_fp4_to_fp8:
        raise UnsupportedError("the weights are MXFP8, or become FP8 as they load")
    if method.is_fp4_expert:
        return layouts.DEEPSEEK_MXFP4
    if not method.block_quant:
        return layouts.FP8_BY_TENSOR
    return layouts.block_fp8(method.weight_block_size, "weight_scale_inv")


def _compressed_int4(scheme: Any) -> Layout:
    if not scheme.sym:
        raise UnsupportedError("the INT4 weights have zero points")
    return int4_layouts.compressed(
        scheme.num_bits, scheme.group_size, True, scheme.actorder, is_transposed=True
    )


# By the name of SGLang's quantization method, or of its scheme where it has one.
_LAYOUTS: dict[str, Callable[[Any], Layout]] = {
    "UnquantizedFusedMoEMethod": lambda _: layouts.PLAIN,
    "Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": lambda _: layouts.FP8_BY_TENSOR,
    "CompressedTensorsW8A8Fp8MoE": lambda scheme: layouts.compressed_fp8(scheme.weight_quant),
    "Mxfp4MoEMethod": lambda _: layouts.MXFP4,
    "CompressedTensorsW4A16Mxfp4MoE": lambda _: layouts.PACKED_MXFP4,
    "ModelOptNvFp4FusedMoEMethod": lambda _: layouts.MODELOPT_NVFP4,
    "CompressedTensorsW4A16Nvfp4MoE": lambda _: layouts.PACKED_NVFP4,
    "CompressedTensorsWNA16MoE": _compressed_int4,
    "CompressedTensorsWNA16TritonMoE": _compressed_int4,
    "GPTQMarlinMoEScheme": lambda scheme: int4_layouts.gptq(scheme.quant_config),
}


@functools.cache
def install() -> None:
    register_moe_runner_core(_RUNNER, _Core)
    HookRegistry.register(f"{FusedMoE.__module__}.FusedMoE.__init__", _after_building, HookType.AFTER)


class _Core(DispatchMoeRunnerCore):  # type: ignore[misc]
    @property
    def runner_backend(self) -> Any:
        return resolve_moe_runner_backend(_RUNNER)

    def run_from_dispatch(self, dispatched: Any, layer: Any, config: Any, hooks: Any = None) -> Any:
        if dispatched.hidden_states_scale is not None or hooks is not None:
            raise ValueError(
                "the rows come quantized or with adapters, expected neither with RAGGEDMM_SGLANG=1"
            )
        weights, ids = dispatched.topk_output.topk_weights, dispatched.topk_output.topk_ids
        factor = config.routed_scaling_factor
        if factor not in (None, 1) and not layer.should_fuse_routed_scaling_factor_in_topk:
            weights = weights * factor
        x, padding = dispatched.hidden_states, layer.quant_method.hidden - dispatched.hidden_states.shape[1]
        if padding:  # for Marlin. The layer cuts it off again
            x = torch.nn.functional.pad(x, (0, padding))
        return StandardCombineInput(layer.quant_method.raggedmm_experts(layer, x, ids, weights))


class _Overrides:
    """Laid over SGLang's quantization method, which has already made the weights."""

    raggedmm_experts: EngineExperts
    runner: Any

    def process_weights_after_loading(self, layer: Any) -> None:
        expert_map = None
        if layer.num_local_experts < layer.num_experts:
            # The ids come already local. The map only tells what share of them to expect.
            places = torch.arange(layer.num_experts, device=next(layer.parameters()).device)
            expert_map = places.where(places < layer.num_local_experts, -1)
        self.raggedmm_experts.adopt(layer, expert_map)

    def restore_weights_before_loading(self, layer: Any) -> None:
        """SGLang's would undo a repacking that never happened."""

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        return self.runner.run(dispatch_output, layer)


def _after_building(_: None, layer: Any, *arguments: Any, **keywords: Any) -> None:
    try:
        _take_over(layer)
    except UnsupportedError as reason:
        log_refusal("sglang", reason)


def _take_over(layer: Any) -> None:
    method, config = layer.quant_method, layer.moe_runner_config
    _refuse_unknown(layer)
    described = layer.scheme or method
    name = type(described).__name__
    if name not in _LAYOUTS:
        raise UnsupportedError(f"the weights are for {name}")
    keywords = _activation_of(config) | {"weight_on_input": config.apply_router_weight_on_input}
    # gpt-oss gives each rank whole blocks, and that method has made room for them.
    sized = method if name == "Mxfp4MoEMethod" else layer
    method.raggedmm_experts = EngineExperts(
        "sglang",
        _LAYOUTS[name](described),
        keywords,
        hidden=sized.hidden_size,
        intermediate=sized.intermediate_size_per_partition,
        dtype=layer.params_dtype,
        device=next(layer.parameters()).device,
        bias_name="weight_bias",
    )
    method.hidden = sized.hidden_size
    replace_methods(method, _Overrides)
    # Models look at these before they take a shortcut into SGLang's kernels.
    layer.runner_backend = config.runner_backend = resolve_moe_runner_backend(_RUNNER)
    layer.runner = method.runner = MoeRunner(layer.runner_backend, config)


def _refuse_unknown(layer: Any) -> None:
    config, moe, lora = layer.moe_runner_config, get_exec().moe, get_lora()
    runner, exchange = getattr(layer.runner_backend, "value", None), get_moe_a2a_backend()
    reasons = {
        f"--moe-a2a-backend is {exchange.value}": not exchange.is_none(),
        f"the model has experts of its own, {type(layer).__name__}": type(layer) is not FusedMoE,
        f"the runner is {runner}, expected triton or marlin": runner not in _REPLACED_RUNNERS,
        "SGLang's CPU engine is on": is_cpu(),
        "LoRA is on": lora.enable_lora or lora.lora_paths,
        "expert load balancing is on": moe.enable_eplb,
        "the experts' weights travel between ranks": get_parallel().dwdp_size > 1,
        "the experts are paged or on the host": type(layer.quant_method).__name__ == "KTEPWrapperMethod"
        or moe.enable_paged_experts,
        "the model wants each expert's output apart": config.no_combine or config.no_combine_rows,
        "the model gathers the activations across ranks": config.use_tp_all_gather_activation,
        "the router's weights scale inputs that have a bias": (
            config.apply_router_weight_on_input and layer.with_bias
        ),
    }
    for reason, holds in reasons.items():
        if holds:
            raise UnsupportedError(reason)


def _activation_of(config: Any) -> dict[str, Any]:
    kind, alpha, limit = (config.activation, config.is_gated), config.gemm1_alpha, config.gemm1_clamp_limit
    if kind == ("silu", True) and alpha and limit and config.gemm1_beta in (None, 1):
        order = "interleaved" if config.gate_up_interleaved else "gate_first"
        return {"activation": "gpt_oss", "alpha": alpha, "limit": limit, "gate_up_order": order}
    if not config.gemm1_beta:
        if kind == ("silu", True) and alpha is None:
            if limit is not None:
                return {"activation": "swiglustep", "limit": limit}
            return {"activation": "swiglu", "limit": config.swiglu_limit}
        if kind == ("situ", True):
            return {"activation": "situ", "alpha": alpha, "limit": limit or math.inf}
        if kind in _PLAIN_ACTIVATIONS and (alpha, limit, config.swiglu_limit) == (None, None, None):
            return {"activation": _PLAIN_ACTIVATIONS[kind]}
    raise UnsupportedError(
        f"the activation is {config.activation}, with is_gated={config.is_gated}, alpha {alpha}, "
        f"beta {config.gemm1_beta} and limit {limit or config.swiglu_limit}"
    )
