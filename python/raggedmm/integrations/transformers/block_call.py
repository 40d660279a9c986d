"""Turns an MoE block of Transformers, as it is at this moment, into the arguments of `moe_block`."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from raggedmm import _native
from raggedmm._bridge import torch_private
from raggedmm._moe.lora import LoRA
from raggedmm.integrations.transformers import families
from raggedmm.integrations.transformers.adapters import adapter_keyword, is_our_wrapper
from raggedmm.integrations.transformers.experts import Layer, fp32_unless, is_for_fp8, layer_of, product_dtype
from raggedmm.integrations.transformers.families import Block, Router, SharedExpert
from raggedmm.integrations.transformers.fingerprints import fingerprint_of
from raggedmm.integrations.transformers.gates import keywords_of_activation
from raggedmm.integrations.transformers.modules import projections_of, runs_on_raggedmm
from raggedmm.integrations.transformers.recording import recorders_of

# Dynamo gives a buffer the type nn.Buffer.
_PLAIN_TYPES = (nn.Parameter, Tensor, nn.Buffer, *torch_private.TRACING_TYPES)
_Row = TypeVar("_Row", Block, Router, SharedExpert)


class NotFusable(Exception):
    """Says why one call of `moe_block` might not give what the block's own forward does."""


class BlockCall(NamedTuple):
    block: Block
    router: Router
    dtype: torch.dtype
    keywords: dict[str, Any]
    recorders: list[Any]  # the hooks on the router that wait for its logits


def block_call(block: Any, fingerprint: str, x: Tensor | None) -> BlockCall:
    """Without tokens, it assumes that they come in the model's dtype.

    Raises:
        NotFusable: The block must run its own forward.
    """
    row = _row_for(block, "the block", fingerprint, families.BLOCKS)
    if torch_private.has_global_hooks():
        raise NotFusable("every module has a hook")
    if row.jitter and block.training and getattr(block, row.jitter) > 0:
        raise NotFusable("it jitters its input in training")
    if row.second_result and recorders_of(block, 1 if row.second_result == "logits" else -1) is None:
        raise NotFusable("the block has a hook, which may read its second result")
    for name, code in row.calls:
        _require_code(getattr(block, name), name, code)

    layer = _experts_layer(block.experts)
    dtype = _dtype_of_tokens(block.experts, x)
    if dtype != layer.dtype:
        raise NotFusable(f"the router computes in {dtype} and the experts in {layer.dtype}")

    router = getattr(block, row.router)
    rule = _rule_of(block, row, router)
    recorders = recorders_of(router, rule.logits_at)
    if recorders is None:
        raise NotFusable(f"{row.router} has a hook")
    keywords = _product_keywords(router, row, rule, layer)
    keywords.update(_choice_keywords(block, row, router if row.routes_by is None else block, rule, layer))
    if row.shared:
        keywords["shared"] = _shared_weights(getattr(block, row.shared), row.shared, layer)
    if row.shared_gate:
        keywords["shared_gate"] = _weight_of(getattr(block, row.shared_gate), row.shared_gate, dtype)
    keywords.update(layer.keywords, gate_up=layer.gate_up, down=layer.down)
    return BlockCall(row, rule, dtype, keywords, recorders)


def _row_for(module: Any, name: str, fingerprint: str, table: dict[str, tuple[_Row, ...]]) -> _Row:
    if fingerprint not in table:
        raise NotFusable(unknown(name))
    found = ""
    for row in table[fingerprint]:
        unmet = [attribute for attribute, value in row.when if getattr(module, attribute) != value]
        if not unmet:
            return row
        found = found or f"{unmet[0]}={getattr(module, unmet[0])}"
    raise NotFusable(f"{name} has {found}")


def unknown(name: str) -> str:
    return f"{name} runs code that raggedmm does not know"


def _require_code(module: Any, name: str, fingerprint: str) -> None:
    if fingerprint_of(module) != fingerprint:
        raise NotFusable(unknown(name))
    _require_no_hook(module, name)


def _require_no_hook(module: Any, name: str) -> None:
    if torch_private.has_hooks(module):
        raise NotFusable(f"{name} has a hook")


def _plain(tensor: Any, name: str) -> Tensor:
    if type(tensor) not in _PLAIN_TYPES:
        raise NotFusable(f"{name} has a tensor that is sharded, or of another subclass")
    plain: Tensor = tensor
    return plain


def _number(module: Any, attribute: str) -> float:
    value = getattr(module, attribute) if attribute else 1.0
    if not isinstance(value, (int, float)):
        raise NotFusable(f"{attribute} is not a number")
    return value


def _experts_layer(outermost: Any) -> Layer:
    experts, wrappers = outermost, []
    while is_our_wrapper(experts):
        _require_no_hook(experts, "experts")
        wrappers.append(experts)
        experts = experts.base_layer
    if not wrappers and fingerprint_of(experts) == families.LLAMA4_EXPERTS:
        return _llama4_layer(experts)
    _require_code(experts, "experts", families.EXPERTS_DISPATCHER)
    is_fp8 = is_for_fp8(experts.forward.__func__)
    if is_fp8 is None or not runs_on_raggedmm(experts):
        raise NotFusable('experts_implementation is not "raggedmm"')
    if getattr(experts, "has_post_expert_norm", False):
        raise NotFusable("each expert is followed by a norm")
    projections = projections_of(experts)
    for name in projections:
        _plain(getattr(experts, name), "experts")
    adapters: dict[str, LoRA] = {}
    for wrapper in wrappers:
        adapter = adapter_keyword(wrapper) if wrapper.parameter_name in projections else {}
        if not adapter:
            raise NotFusable("experts has an adapter that PEFT applies, has merged or has switched off")
        adapters.update(adapter)
    return layer_of(experts, is_fp8, adapters)


def _llama4_layer(experts: Any) -> Layer:
    """They take no experts_implementation, so nothing else describes them."""
    _require_no_hook(experts, "experts")
    gate_up, down = _plain(experts.gate_up_proj, "experts"), _plain(experts.down_proj, "experts")
    keywords = keywords_of_activation(experts.act_fn, is_gated=True) | {"weight_on_input": True}
    if keywords["activation"] is None:
        raise NotFusable("experts has an activation that raggedmm does not fuse")
    return Layer(product_dtype(down), gate_up.mT, down.mT, keywords)


def _dtype_of_tokens(experts: Any, x: Tensor | None) -> torch.dtype:
    if x is not None:
        return product_dtype(_plain(x, "the input"))
    while is_our_wrapper(experts):
        experts = experts.base_layer
    return product_dtype(experts.down_proj) if experts.down_proj.itemsize > 1 else torch.bfloat16


def _rule_of(block: Any, row: Block, router: Any) -> Router:
    if row.routes_by is None:
        rule = _row_for(router, row.router, fingerprint_of(router), families.ROUTERS)
    else:
        method, code, rule = row.routes_by
        if fingerprint_of(block, method) != code:
            raise NotFusable(unknown(method))
        if fingerprint_of(router) != families.LINEAR:
            raise NotFusable(unknown(row.router))
        rule = rule._replace(bias="bias")
    for name, code in rule.calls:
        _require_code(getattr(router, name), name, code)
    return rule


def _product_keywords(router: Any, row: Block, rule: Router, layer: Layer) -> dict[str, Any]:
    if rule.linear:
        router = getattr(router, rule.linear)
        _require_code(router, rule.linear, families.LINEAR)
    weight = _plain(router.weight, row.router)
    bias = getattr(router, rule.bias or "bias") if rule.bias or rule.linear else None
    dtype = product_dtype(weight)
    is_autocast = torch_private.is_autocasting() and torch.is_autocast_enabled(weight.device.type)
    if is_autocast and rule.fp32 == "product_despite_autocast":
        raise NotFusable(f"{row.router} switches autocast off")
    if dtype not in (layer.dtype, torch.float32):
        raise NotFusable(f"{row.router} is {dtype} and the experts compute in {layer.dtype}")
    if weight.shape[0] != len(layer.down) or weight.shape[0] > _native.MAX_ROUTED_EXPERTS:
        raise NotFusable("the experts are spread over ranks, or too many")
    return {
        "router": weight,
        "router_bias": None if bias is None else fp32_unless(layer.dtype, _plain(bias, row.router)),
        "logits_dtype": torch.float32 if rule.fp32.startswith("product") and not is_autocast else dtype,
    }


def _choice_keywords(block: Any, row: Block, chooser: Any, rule: Router, layer: Layer) -> dict[str, Any]:
    keywords = {
        "top_k": chooser.top_k,
        "score": rule.score,
        "normalize": bool(
            getattr(chooser, rule.normalize) if isinstance(rule.normalize, str) else rule.normalize
        ),
        "scale": _number(chooser, rule.scale) * _number(block, row.scale) / _number(chooser, rule.divisor),
    }
    owner, name = (block, row.choice_bias) if rule.takes_choice_bias else (chooser, rule.choice_bias)
    if name:
        keywords["choice_bias"] = fp32_unless(layer.dtype, _plain(getattr(owner, name), name))
    elif rule.takes_choice_bias:
        raise NotFusable(f"{row.router} takes a bias that the block does not have")
    if rule.group_rank:
        groups, top_groups = chooser.num_group, chooser.topk_group
        if chooser.top_k > top_groups * (len(layer.down) // groups):
            raise NotFusable("top_k is more than the chosen groups have")
        keywords.update(groups=groups, top_groups=top_groups, group_rank=rule.group_rank)
    return keywords


def _shared_weights(mlp: Any, name: str, layer: Layer) -> tuple[Any, Tensor]:
    row = _row_for(mlp, name, fingerprint_of(mlp), families.SHARED_EXPERTS)
    _require_no_hook(mlp, name)
    own: dict[str, Any] = (
        keywords_of_activation(getattr(mlp, row.act_fn), row.is_gated)
        if row.act_fn
        else {"activation": "gpt_oss"}
    )
    own["alpha"] = _number(mlp, row.alpha) if row.alpha else None
    own["limit"] = _number(mlp, row.limit) if row.limit else None
    is_reordered = len(row.first) == 1 and layer.keywords.get("gate_up_order", "gate_first") != "gate_first"
    if is_reordered or any(layer.keywords.get(key) != value for key, value in own.items()):
        raise NotFusable(f"{name} and experts do not have one activation that raggedmm fuses")
    first = [_weight_of(getattr(mlp, each), f"{name}.{each}", layer.dtype) for each in row.first]
    down = _weight_of(mlp.down_proj, f"{name}.down_proj", layer.dtype)
    return tuple(first) if len(first) == 2 else first[0], down


def _weight_of(linear: Any, name: str, dtype: torch.dtype) -> Tensor:
    _require_code(linear, name, families.LINEAR)
    weight = _plain(linear.weight, name)
    if linear.bias is not None:
        raise NotFusable(f"{name} has a bias")
    if product_dtype(weight) != dtype:
        raise NotFusable(f"{name} is {weight.dtype} and the experts compute in {dtype}")
    return weight
