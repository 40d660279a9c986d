"""The router: from logits, or from tokens and the router's weights, to each token's experts."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from raggedmm import _native
from raggedmm._bridge import torch_private
from raggedmm._bridge.operators import (
    differentiates,
    is_observed,
    needs_function,
    refuse_second_derivative,
    register,
)
from raggedmm._gemm.product import product
from raggedmm._gemm.slots import TENSOR, Call, Slots
from raggedmm._moe.arguments import as_count, check_tensor, refuse_dtensor

Score = Literal["softmax", "sigmoid", "sqrt_softplus"]

RULE = Slots(
    top_k="int",
    score="str",
    groups="int",
    top_groups="int",
    group_rank="int",
    normalize="bool",
    scale="float",
)
ROUTER = Slots(router=TENSOR, router_bias=TENSOR, choice_bias=TENSOR, logits_dtype="ScalarType?") | RULE
ROUTE = Slots(logits=TENSOR, x=TENSOR) | ROUTER
RESULTS = ("ids", "weights", "expert_counts", "logits")
_DIFFERENTIABLE = ("logits", "x", "router", "router_bias")


class Routing(NamedTuple):
    """Each token's experts, from best to worst.

    Attributes:
        ids: [T, k], int32.
        weights: [T, k], FP32. They have a gradient.
        counts: [E], int32: how many tokens chose each expert.
    """

    ids: Tensor
    weights: Tensor
    counts: Tensor


Routing.__module__ = "raggedmm"  # so that pickles do not depend on the package's layout
torch_private.register_named_tuple(Routing, serialized_type_name="raggedmm.Routing")


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: Score = "softmax",
    choice_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_rank: int = 2,
    normalize: bool = True,
    scale: float = 1.0,
) -> Routing:
    """Chooses each token's experts, in FP32. Every tie goes to the lower index, and NaN ranks first.

    Args:
        logits: [T, E], in BF16, FP16 or FP32.
        score: What turns logits into scores.
        choice_bias: [E]. It is added to the scores for the choice only, and gets no gradient.
        groups: Cuts the experts into this many groups of neighbours.
        top_groups: Only this many groups take part.
        group_rank: A group ranks by the sum of this many of its best members.
        normalize: Whether a token's weights are divided by their sum, plus 1e-20.
        scale: Multiplies the weights.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has the wrong dtype, shape, device or value.
    """
    call: Call = {
        "logits": logits,
        "choice_bias": choice_bias,
        "top_k": top_k,
        "score": score,
        "groups": groups,
        "top_groups": top_groups,
        "group_rank": group_rank,
        "normalize": normalize,
        "scale": scale,
    }
    check_route(call, "logits", 1)
    return Routing(*differentiable_route(call))


def check_route(call: Call, source: str, dimension: int) -> None:
    """What Python must know to allocate the results. `source` has an expert for each index of `dimension`."""
    for name, rank in ((source, 2), ("router_bias", 1), ("choice_bias", 1)):
        if name == source or call.get(name) is not None:
            check_tensor(name, call[name], rank)
            refuse_dtensor(name, call[name])
    experts = call[source].shape[dimension]
    if not 1 <= experts <= _native.MAX_ROUTED_EXPERTS:
        raise ValueError(
            f"{source} has shape {list(call[source].shape)}, "
            f"expected 1 to {_native.MAX_ROUTED_EXPERTS} experts"
        )
    for name in ("top_k", "groups", "top_groups", "group_rank"):
        call[name] = as_count(name, call[name])
    if call["top_k"] > experts:
        raise ValueError(f"top_k is {call['top_k']}, expected 1 to {experts}, the experts")
    if not isinstance(call["score"], str):
        raise TypeError(f"score is {type(call['score']).__name__}, expected a str")
    if not isinstance(call["scale"], int | float):
        raise TypeError(f"scale is {type(call['scale']).__name__}, expected a float")
    if not torch.compiler.is_compiling() and not math.isfinite(call["scale"]):
        raise ValueError(f"scale is {call['scale']}, expected a finite number")
    call["normalize"], call["scale"] = bool(call["normalize"]), float(call["scale"])
    if call["choice_bias"] is not None:
        call["choice_bias"] = call["choice_bias"].detach()


def differentiable_route(call: Call) -> list[Tensor]:
    """The RESULTS; the logits only if it has a router."""
    inputs = [call.get(name) for name in _DIFFERENTIABLE]
    return list(_Route.apply(call, *inputs)) if needs_function(inputs) else _route(call)


def new_results(call: Call) -> list[Tensor]:
    has_router = call.get("router") is not None
    first = call["x" if has_router else "logits"]
    tokens, experts = first.shape[0], call["router"].shape[0] if has_router else first.shape[1]
    return [
        first.new_empty((tokens, call["top_k"]), dtype=torch.int32),
        first.new_empty((tokens, call["top_k"]), dtype=torch.float32),
        first.new_empty(experts, dtype=torch.int32),
        *([first.new_empty((tokens, experts), dtype=call["logits_dtype"])] if has_router else []),
    ]


def _route(call: Call) -> list[Tensor]:
    if not is_observed(ROUTE.split(call)[0]):
        return _computed(call)
    results: list[Tensor] = torch.ops.raggedmm.route.default(*ROUTE.arguments(call))
    return results


def _computed(call: Call) -> list[Tensor]:
    results = new_results(call)
    _native.route(call | dict(zip(RESULTS, results, strict=False)))
    return results


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, logits: Any, x: Any, router: Any, bias: Any) -> tuple[Tensor, ...]:
        ids, weights, counts, *own_logits = _route(call)
        _, _, needs_x, needs_router, _ = ctx.needs_input_grad
        ctx.save_for_backward(
            ids, *(own_logits or [logits]), x if needs_router else None, router if needs_x else None
        )
        ctx.rule = RULE.arguments(call)
        ctx.dtypes = (logits if x is None else x).dtype, None if bias is None else bias.dtype
        ctx.mark_non_differentiable(ids, counts)
        ctx.set_materialize_grads(False)
        return ids, weights, counts, *own_logits

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        ids, logits, x, router = ctx.saved_tensors
        _, grad_weights, _, *terms = grads
        if grad_weights is not None:
            terms.append(torch.ops.raggedmm.route_backward.default(*ctx.rule, logits, ids, grad_weights))
        given = [each for each in terms if each is not None]
        if not given:
            return (None,) * 5
        grad = given[0] if len(given) == 1 else given[0] + given[1]
        rounded = grad.to(ctx.dtypes[0])
        _, needs_logits, needs_x, needs_router, needs_bias = ctx.needs_input_grad
        return (
            None,
            rounded if needs_logits else None,
            product({"mat_a": rounded[None], "mat_b": router[None]})[0] if needs_x else None,
            rounded.mT @ x if needs_router else None,
            grad.sum(0, dtype=torch.float32).to(ctx.dtypes[1]) if needs_bias else None,
        )


def _new_gradient(*arguments: Any) -> Tensor:
    gradient: Tensor = arguments[-3].new_empty(arguments[-3].shape, dtype=torch.float32)
    return gradient


def _gradient(*arguments: Any) -> Tensor:
    tensors = (*arguments[-3:], _new_gradient(*arguments))
    _native.route_backward(
        RULE.call(arguments)
        | dict(zip(("logits", "ids", "grad_weights", "grad_logits"), tensors, strict=True))
    )
    return tensors[-1]


differentiates("route")(lambda *arguments: differentiable_route(ROUTE.call(arguments)))
register(
    "route",
    f"({ROUTE.schema}) -> Tensor[]",
    lambda *arguments: _computed(ROUTE.call(arguments)),
    lambda *arguments: new_results(ROUTE.call(arguments)),
)
register(
    "route_backward",
    f"({RULE.schema}, Tensor logits, Tensor ids, Tensor grad) -> Tensor",
    _gradient,
    _new_gradient,
)
