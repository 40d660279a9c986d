"""Runs torchtitan's routed experts on raggedmm's fused layer.

Only their `forward` changes. Parameters, sharding and checkpoints stay torchtitan's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raggedmm._bridge import torch_private
from raggedmm._gemm.dtensor import is_dtensor
from raggedmm._gemm.recipe import Recipe, check_is_recipe
from raggedmm._gemm.subclasses import is_wrapper
from raggedmm._moe.layer import grouped_mlp
from raggedmm.integrations.releases import known_release

_recipe: Recipe | None = None


def enable(recipe: Recipe | None = None) -> None:
    """Call it before the model is built. Calling it again only sets the `recipe`, which trains them in FP8.

    Experts with a product of their own, such as quantized or LoRA ones, keep that.

    Raises:
        ImportError: torchtitan is missing, or is a release that raggedmm does not know.
    """
    global _recipe
    if recipe is not None:
        check_is_recipe(recipe)
    _RELEASES[known_release("torchtitan", _RELEASES)]()
    _recipe = recipe


def _replace_forward(owner: Any, own: Callable[..., Tensor], serves: Callable[[Any], bool]) -> None:
    stock = owner.forward

    @functools.wraps(stock)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return (own if serves(self) else stock)(self, *arguments, **keywords)

    owner.forward = forward


def _local(*tensors: Any) -> list[Tensor]:
    return [each.to_local() if is_dtensor(each) else each for each in tensors]


def _in_bf16(x: Tensor, gate_up: Any, down: Tensor, counts: Tensor, **keywords: Any) -> Tensor:
    """As torchtitan computes. Autocast spares FP32 weights a copy that would last until the backward pass."""
    with torch.autocast(x.device.type, torch.bfloat16, enabled=not x.dtype == down.dtype == torch.bfloat16):
        return grouped_mlp(x, gate_up, down, counts=counts, recipe=_recipe, **keywords).type_as(x)


def _gpt_oss(x: Tensor, counts: Tensor, limit: float, *parameters: Tensor) -> Tensor:
    gate_up, gate_up_bias, down, down_bias = _local(*parameters)
    keywords = {"activation": "gpt_oss", "gate_up_order": "interleaved", "limit": limit}
    return _in_bf16(x, gate_up, down, counts, gate_up_bias=gate_up_bias, down_bias=down_bias, **keywords)


def _is_whole(weights: Any) -> bool:
    """Under tensor parallelism, gpt-oss shares its last bias among the ranks in a way of its own."""
    return not is_dtensor(weights) or "tp" not in weights.device_mesh.mesh_dim_names


@functools.cache
def _enable_0_2() -> None:
    from torchtitan.models.gpt_oss.model.moe import GptOssGroupedExperts
    from torchtitan.models.moe.moe import GroupedExperts

    def forward(self: Any, x: Tensor, num_tokens_per_expert: Tensor) -> Tensor:
        gate, up, down = _local(self.w1, self.w3, self.w2)
        return _in_bf16(x, (gate, up), down, num_tokens_per_expert)

    def gpt_oss_forward(self: Any, x: Tensor, num_tokens_per_expert: Tensor) -> Tensor:
        parameters = self.mlp1_weight, self.mlp1_bias, self.mlp2_weight, self.mlp2_bias
        return _gpt_oss(x, num_tokens_per_expert, self.swiglu_limit, *parameters)

    def serves(self: Any, weights: Tensor) -> bool:
        # torchao's quantized training wraps the weights.
        return self.use_grouped_mm and not is_wrapper(_local(weights)[0])

    _replace_forward(GroupedExperts, forward, lambda self: serves(self, self.w1))
    _replace_forward(
        GptOssGroupedExperts,
        gpt_oss_forward,
        lambda self: serves(self, self.mlp1_weight) and _is_whole(self.mlp1_weight),
    )


@functools.cache
def _enable_0_3() -> None:
    from torchtitan.models.common.moe import GroupedExperts
    from torchtitan.models.gpt_oss.moe import GptOssGroupedExperts

    def forward(self: Any, x_RD: Tensor, num_tokens_per_expert_E: Tensor) -> Tensor:
        gate, up, down = _local(self.w1_EFD, self.w3_EFD, self.w2_EDF)
        return _in_bf16(x_RD, (gate, up), down, num_tokens_per_expert_E)

    def gpt_oss_forward(self: Any, x_RD: Tensor, num_tokens_per_expert_E: Tensor) -> Tensor:
        parameters = self.mlp1_weight_EGD, self.mlp1_bias_EG, self.mlp2_weight_EDF, self.mlp2_bias_ED
        return _gpt_oss(x_RD, num_tokens_per_expert_E, self.swiglu_limit, *parameters)

    def serves(self: Any, weights: Tensor) -> bool:
        return type(self)._grouped_mm is GroupedExperts._grouped_mm and not is_wrapper(_local(weights)[0])

    _replace_forward(GroupedExperts, forward, lambda self: serves(self, self.w1_EFD))
    _replace_forward(
        GptOssGroupedExperts,
        gpt_oss_forward,
        lambda self: serves(self, self.mlp1_weight_EGD) and _is_whole(self.mlp1_weight_EGD),
    )


@functools.cache
def _enable_0_4() -> None:
    import torch_remat as remat
    from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
    from torchtitan.models.common.activation import ClampedSwiGLU, SiTUGLU, SwiGLU
    from torchtitan.models.common.linear import GroupedLinear
    from torchtitan.models.common.moe.moe import RoutedExperts
    from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

    def keywords_of(activation: Any) -> dict[str, Any]:
        if type(activation) is SwiGLU:
            return {}
        if type(activation) is ClampedSwiGLU:
            return {"activation": "gpt_oss", "alpha": activation.alpha, "limit": activation.limit}
        if type(activation) is SiTUGLU:
            return {
                "activation": "situ",
                "alpha": activation.beta,
                "limit": activation.linear_beta or math.inf,
            }
        return {"activation": lambda pre: activation(pre.unflatten(1, (2, -1)))}

    def run_experts(self: Any, rows: Tensor, counts: Tensor) -> Tensor:
        keywords = keywords_of(self.activation_fn)
        for name, linear in (("gate_up_bias", self.w13), ("down_bias", self.w2)):
            if type(linear) is GptOssGroupedLinear:
                keywords[name] = linear.bias.flatten(1)
        return _in_bf16(rows, self.w13.weight.flatten(1, 2), self.w2.weight, counts, **keywords)

    def forward(
        self: Any,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,  # which the stock experts leave to the router too
    ) -> Tensor:
        rows, counts, way_back = self.token_dispatcher.dispatch(
            x_TD, topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E
        )
        # Selective checkpointing treats the whole layer as it would the first product.
        region = self.w13.remat_region_name("grouped_mm")
        recomputes = self.w13.remat_should_recompute("grouped_mm")
        with maybe_set_sparse_mesh():
            rows = remat.region(functools.partial(run_experts, self), region, recompute=recomputes)(
                rows, counts
            )
            if self.output_postprocess is not None:
                remat.recompute_needs_tensor(rows)
                rows = self.output_postprocess(rows)
        result: Tensor = self.token_dispatcher.combine(rows, way_back, x_TD)
        return result

    def is_plain(linear: Any) -> bool:
        """The fused layer never calls it."""
        sharding = linear._sharding_config
        redistributes = sharding is not None and (sharding.in_dst_shardings or sharding.out_dst_shardings)
        is_stock = type(linear) in (GroupedLinear, GptOssGroupedLinear)
        return is_stock and not redistributes and not torch_private.has_hooks(linear)

    _replace_forward(RoutedExperts, forward, lambda self: is_plain(self.w13) and is_plain(self.w2))


_RELEASES = {"0.2.2": _enable_0_2, "0.3.0": _enable_0_3, "0.4.0": _enable_0_4}
