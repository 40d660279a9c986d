"""The whole block: the router, the experts and a shared expert."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from raggedmm._bridge import torch_private
from raggedmm._bridge.checks import LIST_TYPES, check_type
from raggedmm._bridge.operators import differentiates, is_observed, needs_autograd, register
from raggedmm._gemm.operands import Operand, as_operand, guard_cut_gradients, is_quantized, under_autocast
from raggedmm._gemm.slots import OPERAND, TENSOR, Call, Slots
from raggedmm._moe import passes
from raggedmm._moe.arguments import (
    OneOrTwo,
    Weights,
    check,
    check_tensor,
    refuse_dtensor,
    refuse_gradients,
    separate_up,
)
from raggedmm._moe.layer import checked_layer, moe_experts, try_binding
from raggedmm._moe.passes import LAYER, SHARED, WEIGHTS
from raggedmm._moe.recipe import with_casts
from raggedmm._moe.route import (
    RESULTS,
    ROUTER,
    Routing,
    Score,
    check_route,
    differentiable_route,
    new_results,
)
from raggedmm._moe.workspace import WorkspaceQuery
from raggedmm._quant.checks import VALUE_DTYPES
from raggedmm._quant.tensor import QuantizedTensor, from_parts, traits_of

Matrix = Tensor | QuantizedTensor
Shared = tuple[Matrix | tuple[Matrix, Matrix], Matrix]

_OWN = ROUTER | Slots(shared_gate_up=OPERAND, shared_up=OPERAND, shared_down=OPERAND, shared_gate=TENSOR)
_FOUND = ("topk_ids", "topk_weights", "shared_output", "shared_weights")
BLOCK = (
    LAYER.without(*_FOUND, "offs", "counts", "row_weights", "slab_rows", "backward_casts") | _OWN
)  # an operator takes 64 arguments
_OWN_NAMES = tuple(name for name, _ in _OWN.kinds)
_LAYER_DEFAULTS = dict(moe_experts.__kwdefaults__ or {})
_TRAINING = ("gate_up_lora", "down_lora", "grad_buffers", "delay")
# What a shared expert takes from the others.
_COMMON = ("x", "activation", "alpha", "limit", "tuning")
_GATE_RULE = {
    "top_k": 1,
    "score": "sigmoid",
    "groups": 1,
    "top_groups": 1,
    "group_rank": 1,
    "normalize": False,
    "scale": 1.0,
}


@overload
def moe_block(
    x: Tensor,
    router: Tensor,
    gate_up: OneOrTwo,
    down: Weights,
    *,
    top_k: int,
    return_routing: Literal[False] = False,
    **keywords: Any,
) -> Tensor: ...
@overload
def moe_block(
    x: Tensor,
    router: Tensor,
    gate_up: OneOrTwo,
    down: Weights,
    *,
    top_k: int,
    return_routing: Literal[True],
    **keywords: Any,
) -> tuple[Tensor, Tensor, Routing]: ...
def moe_block(
    x: Tensor,
    router: Tensor,
    gate_up: OneOrTwo,
    down: Weights,
    *,
    top_k: int,
    router_bias: Tensor | None = None,
    logits_dtype: torch.dtype = torch.float32,
    shared: Shared | None = None,
    shared_gate: Tensor | None = None,
    score: Score = "softmax",
    choice_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_rank: int = 2,
    normalize: bool = True,
    scale: float = 1.0,
    return_routing: bool = False,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor, Routing]:
    """The router's product, `route`, `moe_experts` and a shared expert, with gradients: [T, H].

    A token's result has the same bits in any batch, with or without gradients. The exceptions are an
    `activation_format` of "fp8_tensor" or "nvfp4", whose scales span the batch. `activation_scales` fixes
    NVFP4's for the routed experts.

    Args:
        x: [T, H].
        router: [E, H], in the dtype of x. An FP32 one is multiplied in FP32, which is slower.
        router_bias: [E], added to the logits.
        logits_dtype: What the logits, and the shared gate's, are rounded to.
        shared: (gate_up [2S, H], down [H, S]) of an expert that takes every token. Its gate_up may be a pair
            (gate, up), and its weights may be quantized. It has the others' activation.
        shared_gate: [1, H]. The sigmoid of its product with a token scales the shared expert's output.
        return_routing: Returns (result, logits, Routing). The logits have a gradient too.
        keywords: Those of `moe_experts`. The rest are those of `route`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has the wrong dtype, shape, device or value.
    """
    call: Call = {
        **_LAYER_DEFAULTS,
        **keywords,
        "x": x,
        "router": router,
        "gate_up": gate_up,
        "down": down,
        "top_k": top_k,
        "router_bias": router_bias,
        "logits_dtype": logits_dtype,
        "shared_gate": shared_gate,
        "score": score,
        "choice_bias": choice_bias,
        "groups": groups,
        "top_groups": top_groups,
        "group_rank": group_rank,
        "normalize": normalize,
        "scale": scale,
    }
    for name in keywords:
        if name not in _LAYER_DEFAULTS:
            raise TypeError(f"{name} is given, expected only the keywords of route and of moe_experts")
    training: Any = tuple([call.pop(name) for name in _TRAINING])
    if isinstance(gate_up, LIST_TYPES):
        separate_up(call)
    if shared is not None:
        _separate_shared(call, shared)
    if not return_routing and router is not None and (served := try_binding(call, training)) is not None:
        return served
    check_tensor("x", x, 2)
    check(call, training)
    _check_own(call)
    out, *routed = _checked_block(call, return_routing)
    out = guard_cut_gradients(out, [call.get(name) for name in SHARED])
    return (out, routed[-1], Routing(*routed[:-1])) if return_routing else out


def _separate_shared(call: Call, shared: Any) -> None:
    if not isinstance(shared, LIST_TYPES) or len(shared) != 2:
        raise TypeError(f"shared is {type(shared).__name__}, expected a pair (gate_up, down)")
    first, call["shared_down"] = shared
    is_pair = isinstance(first, LIST_TYPES) and len(first) == 2
    call["shared_gate_up"], call["shared_up"] = first if is_pair else (first, None)
    for name in SHARED if is_pair else SHARED[::2]:
        if not isinstance(call[name], Tensor | QuantizedTensor):
            raise TypeError(
                f"{name.replace('_', ' ', 1)} is {type(call[name]).__name__}, "
                "expected a Tensor or a QuantizedTensor"
            )


def _check_own(call: Call) -> None:
    check_route(call, "router", 0)
    check_type("logits_dtype", call["logits_dtype"], torch.dtype)
    if call["logits_dtype"] not in VALUE_DTYPES:
        raise ValueError(f"logits_dtype is {call['logits_dtype']}, expected bfloat16, float16 or float32")
    for name in [name for name in SHARED if call.get(name) is not None]:
        refuse_dtensor(name.replace("_", " ", 1), call[name])
        if call["recipe"] is not None and is_quantized(call[name]):
            raise ValueError(
                f"recipe is given and {name.replace('_', ' ', 1)} is already quantized, expected masters"
            )
        call[name] = _as_stack(name.replace("_", " ", 1), call[name])
    if (gate := call["shared_gate"]) is not None:
        check_tensor("shared_gate", gate, 2)
        refuse_dtensor("shared_gate", gate)
        if call.get("shared_down") is None:
            raise ValueError("shared_gate is given without shared, expected both")
        if gate.shape[0] != 1:
            raise ValueError(f"shared_gate has shape {list(gate.shape)}, expected [1, {call['x'].shape[1]}]")
    if torch_private.is_autocasting():
        call |= {name: under_autocast(call.get(name)) for name in ("router", "shared_gate", *SHARED)}
    experts, expert_map = call["router"].shape[0], call["expert_map"]
    if expert_map is not None and len(expert_map) != experts:
        raise ValueError(
            f"expert_map has {len(expert_map)} entries, expected {experts}, one for each row of router"
        )
    if expert_map is None and len(call["down"]) != experts:
        raise ValueError(
            f"router has {experts} rows, expected {len(call['down'])}, one for each expert, or an expert_map"
        )
    if call["out"] is not None:
        refuse_gradients("out is given", _OWN.split(call)[0])


def _as_stack(name: str, matrix: Any) -> Operand:
    shape = list(as_operand(name, matrix).shape)
    if len(shape) == 3 and shape[0] == 1:
        return matrix
    if len(shape) != 2:
        raise ValueError(f"{name} has shape {shape}, expected 2 dimensions")
    if not is_quantized(matrix):
        return matrix[None]
    last = matrix.global_scale if matrix.zero_point is None else matrix.zero_point[None]
    return from_parts((matrix.data[None], matrix.scale[None], last), traits_of(matrix))


def _checked_block(call: Call, returns_routing: bool) -> list[Tensor]:
    """The output, and then the router's RESULTS if they are wanted."""
    tensors, dtype = BLOCK.split(call)[0], call["x"].dtype
    has_buffers = call["out"] is not None or call["workspace"] is not None
    is_mixed = any(each is not None and each.dtype != dtype for each in (call["router"], call["shared_gate"]))
    if (
        is_mixed
        or callable(call["activation"])
        or needs_autograd(tensors)
        or (has_buffers and returns_routing)
    ):
        return _in_steps(call)
    if isinstance(call["workspace"], WorkspaceQuery):
        return [checked_layer(call)]
    call = with_casts(call)
    if has_buffers:
        return [passes.forward_into(call, BLOCK, _block_into)]
    if not is_observed(tensors):
        return _computed(call, returns_routing)
    results: list[Tensor] = torch.ops.raggedmm.block.default(*BLOCK.arguments(call), returns_routing)
    return results


def _in_steps(call: Call) -> list[Tensor]:
    """The same bits, from calls that each have their own gradient."""
    routed = _route_by(call, call["router"], {name: call[name] for name, _ in ROUTER.kinds})
    layer = {name: value for name, value in call.items() if name not in _OWN_NAMES}
    if call["shared_gate"] is not None:
        layer["shared_weights"] = _route_by(call, call["shared_gate"], _GATE_RULE)[1][:, 0]
    if call.get("shared_down") is not None:
        try:
            layer["shared_output"] = checked_layer(_shared_call(call))
        except ValueError as error:
            raise ValueError(f"shared {error}") from None
    return [checked_layer(layer | {"topk_ids": routed[0], "topk_weights": routed[1]}), *routed]


def _route_by(call: Call, weights: Tensor, rule: Call) -> list[Tensor]:
    x = call["x"].float() if weights.dtype == torch.float32 else call["x"]
    return differentiable_route(rule | {"x": x, "router": weights, "logits_dtype": call["logits_dtype"]})


def _shared_call(call: Call) -> Call:
    own = _LAYER_DEFAULTS | {name: call[name] for name in _COMMON}
    own |= {name: call.get(shared) for name, shared in zip(WEIGHTS, SHARED, strict=True)}
    own |= {"offs": None, "counts": [call["x"].shape[0]], "row_weights": None, "up_bias": None}
    if own["up"] is None:
        own["gate_up_order"] = call["gate_up_order"]
    if is_quantized(own["down"]):
        own["activation_format"] = call["activation_format"]
    return own


def _new_results(call: Call, returns_routing: bool) -> list[Tensor]:
    return [passes.new_out(call), *(new_results(call) if returns_routing else [])]


def _computed(call: Call, returns_routing: bool) -> list[Tensor]:
    results = _new_results(call, returns_routing)
    passes.run_forward(call | dict(zip(("out", *RESULTS), results, strict=False)))
    return results


@differentiates("block")
def _block_operator(*arguments: Any) -> list[Tensor]:
    results = _in_steps(BLOCK.call(arguments) | {"out": None, "workspace": None})
    return results if arguments[-1] else results[:1]


register(
    "block",
    f"({BLOCK.schema}, bool returns_routing) -> Tensor[]",
    lambda *arguments: _computed(BLOCK.call(arguments), arguments[-1]),
    lambda *arguments: _new_results(BLOCK.call(arguments), arguments[-1]),
)
_block_into = register(
    "block_into",
    f"({BLOCK.schema}, {passes.INTO_SCHEMA}) -> ()",
    lambda *arguments: passes.run_into(BLOCK.call(arguments), *arguments[-2:]),
    lambda *arguments: None,
)
