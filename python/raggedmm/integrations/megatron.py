"""Megatron-Core's routed experts on raggedmm's fused layer. It needs no Transformer Engine.

Importing this raises ImportError if Megatron-Core is missing, or is a release that raggedmm does not know.
"""

import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raggedmm._bridge import torch_private
from raggedmm._gemm.buffers import DelayedGradients
from raggedmm._gemm.recipe import Recipe, check_is_recipe
from raggedmm._moe.layer import grouped_mlp
from raggedmm.integrations.releases import known_release

RELEASE = known_release("megatron-core", ("0.16.1", "0.21.0"))

from megatron.core.activations import squared_relu  # noqa: E402
from megatron.core.fusions.fused_bias_geglu import quick_gelu  # noqa: E402
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear  # noqa: E402
from megatron.core.transformer.mlp import MLPSubmodules  # noqa: E402
from megatron.core.transformer.moe.experts import SequentialMLP  # noqa: E402
from megatron.core.transformer.moe.moe_layer import MoESubmodules  # noqa: E402

# Each would change what the experts compute, or where their tensors lie.
_REFUSED_OPTIONS = (
    "fp8",
    "fp4",
    "use_kitchen",
    "quant_recipe",
    "activation_func_fp8_input_store",
    "moe_mlp_glu_interleave_size",
    "moe_single_grouped_weight",
    "moe_single_grouped_bias",
    "moe_virtual_expert_load_balance",
    "moe_megakernel_backend",
    "moe_ncclep_zero_copy",
    "moe_paged_stash",
)
_GATED = {(functional.silu, 0): "swiglu", (functional.gelu, 0): "geglu", (quick_gelu, 1): "gpt_oss"}
_UNGATED = {squared_relu: "relu2", functional.silu: "silu", functional.gelu: "gelu"}


def use_in(spec: Any, recipe: Recipe | None = None) -> Any:
    """Puts `Experts` into each MoE layer of a layer's or a block's spec, and returns that spec.

    With a `recipe` they train in FP8. The config's own `fp8`, which is Transformer Engine's, stays off.

    Raises:
        ValueError: It has no MoE layer.
    """
    layers = list(_moe_submodules_in(spec))
    if not layers:
        raise ValueError(
            f"spec is a {type(spec).__name__} with no MoE layer, expected one made with num_experts"
        )
    if recipe is not None:
        check_is_recipe(recipe)
    experts = Experts if recipe is None else type("Experts", (Experts,), {"recipe": recipe})
    for each in layers:
        each.experts = experts
    return spec


class Experts(SequentialMLP):  # type: ignore[misc]
    """For `MoESubmodules.experts`. It has SequentialMLP's parameters, and so its checkpoints.

    Under Megatron's DDP it adds to `main_grad` from the product itself, in `backward_dw` if the config
    delays weight gradients.
    """

    recipe: Recipe | None = None

    def __init__(self, num_local_experts: int, config: Any, **keywords: Any) -> None:
        _refuse_unknown(config)
        activation = _activation_of(config)
        # The linears only hold parameters, and would otherwise demand Apex.
        own = copy.copy(config)
        own.gradient_accumulation_fusion = own.use_te_activation_func = False
        linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*SequentialMLP")  # whose loop is what is deprecated
            super().__init__(num_local_experts, own, linears, **keywords)
        self.activation = activation
        self.delayed = DelayedGradients()
        self.reduce_hooks: list[Callable[[], None]] = []
        if config.delay_wgrad_compute:
            for linear in (*self._linears("linear_fc1"), *self._linears("linear_fc2")):
                linear.weight.skip_backward_post_hook = True

    def forward(self, rows: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        first, second = self._linears("linear_fc1"), self._linears("linear_fc2")
        if hasattr(first[0].weight, "__fsdp_param__"):
            raise ValueError("the experts are under Megatron-FSDP, expected Megatron's DDP")
        # DDP waits there for weights that it is still gathering.
        for linear in (*first, *second):
            torch_private.run_forward_pre_hooks(linear)
        gate_up, down = [each.weight for each in first], [each.weight for each in second]
        keywords = dict(self.activation)
        if self.config.add_bias_linear:
            keywords |= {
                "gate_up_bias": [each.bias for each in first],
                "down_bias": [each.bias for each in second],
            }
        if hasattr(down[0], "main_grad") or hasattr(gate_up[0], "main_grad"):
            keywords["grad_buffers"] = (
                functools.partial(_main_grads, gate_up),
                functools.partial(_main_grads, down),
            )
            # Unless DDP gave its hooks, it reduces as soon as the backward pass has been here.
            keywords["delay"] = self.delayed if self.reduce_hooks else None
        output = grouped_mlp(
            rows,
            gate_up,
            down,
            counts=tokens_per_expert,
            row_weights=probs if probs.dtype == rows.dtype else probs.float(),
            weight_on_input=self.config.moe_apply_probs_on_input,
            recipe=self.recipe,
            **keywords,
        )
        return output, None

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], None]) -> None:
        self.reduce_hooks.append(hook)

    def backward_dw(self) -> None:
        """For the oldest backward pass that waits."""
        self.delayed.run(min(len(self.delayed), 1))
        for linear in (*self._linears("linear_fc1"), *self._linears("linear_fc2")):
            if self.reduce_hooks and getattr(linear.weight, "grad_added_to_main_grad", False):
                _mark_added(linear.weight)
        for hook in self.reduce_hooks:
            hook()

    def _linears(self, name: str) -> list[Any]:
        return [getattr(each, name) for each in self.local_experts]


def _main_grads(weights: list[Any]) -> list[Tensor] | None:
    if not torch_private.is_plain_backward() or not all(
        each.requires_grad and hasattr(each, "grad_added_to_main_grad") for each in weights
    ):
        return None
    for each in weights:
        _mark_added(each)
    return [each.main_grad for each in weights]


def _mark_added(weight: Any) -> None:
    """DDP's hook demands a gradient, which it then drops, or adds if it was promised zeros."""
    weight.grad_added_to_main_grad = True
    if weight.grad is None:
        weight.grad = _zero(weight.dtype, weight.device).expand(weight.shape)


@functools.cache
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


def _refuse_unknown(config: Any) -> None:
    for name in _REFUSED_OPTIONS:
        if value := getattr(config, name, None):
            raise ValueError(f"config.{name} is {value!r}, expected it to be off for raggedmm's experts")
    if (size := getattr(config, "expert_gtp_weight_remat_size", 1)) > 1:
        raise ValueError(f"config.expert_gtp_weight_remat_size is {size}, expected 1 for raggedmm's experts")


def _activation_of(config: Any) -> dict[str, Any]:
    function, offset, limit = (
        config.activation_func,
        config.glu_linear_offset,
        config.activation_func_clamp_value,
    )
    soft_limit = getattr(config, "activation_func_tanh_clamp_scale", None)
    if config.gated_linear_unit and soft_limit is not None and offset == 0:
        linear_limit = config.activation_func_tanh_clamp_scale_linear or math.inf
        return {"activation": "situ", "alpha": soft_limit, "limit": linear_limit}
    if config.gated_linear_unit and soft_limit is None and (name := _GATED.get((function, offset))):
        return {"activation": name, "limit": limit or (math.inf if name == "gpt_oss" else None)}
    if not config.gated_linear_unit and soft_limit is None and function in _UNGATED:
        return {"activation": _UNGATED[function]}
    raise ValueError(
        f"config.activation_func is {getattr(function, '__name__', function)}, with "
        f"gated_linear_unit={config.gated_linear_unit}, glu_linear_offset={offset} "
        f"and a tanh clamp of {soft_limit}, "
        "expected SwiGLU, GeGLU, gpt-oss's gate, SiTU-GLU, or ungated squared ReLU, SiLU or GELU"
    )


def _moe_submodules_in(spec: Any) -> Iterator[Any]:
    if isinstance(spec, MoESubmodules):
        yield spec
        return
    parts: list[Any] = []
    if isinstance(spec, functools.partial):
        parts = list(spec.keywords.values())
    elif isinstance(spec, list | tuple):
        parts = list(spec)
    elif dataclasses.is_dataclass(spec) and not isinstance(spec, type):
        parts = [getattr(spec, each.name) for each in dataclasses.fields(spec)]
    for part in parts:
        yield from _moe_submodules_in(part)
