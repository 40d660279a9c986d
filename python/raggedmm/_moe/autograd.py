"""The fused layer in autograd's graph. It keeps only its inputs and the pre-activations."""

from typing import Any

import torch
from torch import Tensor

from raggedmm._bridge import torch_private
from raggedmm._bridge.operators import (
    differentiates,
    needs_autograd,
    needs_function,
    refuse_second_derivative,
)
from raggedmm._gemm.buffers import hold_buffers
from raggedmm._gemm.operands import unstacked
from raggedmm._gemm.slots import Call, join
from raggedmm._moe import passes
from raggedmm._moe.buffers import asked_buffer, delayed_backward, refuse_overlaps
from raggedmm._moe.passes import BUFFERS, LAYER, WEIGHTS

_ADDENDS = ("addend", "shared_output", "shared_weights")


def differentiable_layer(call: Call) -> Tensor:
    tensors = LAYER.split(call)[0]
    if (call.get("out") is not None or call.get("workspace") is not None) and not needs_autograd(tensors):
        return passes.forward_into(call, LAYER, passes.layer_into)
    call["workspace"] = None
    if not needs_function(tensors):
        return passes.forward(call, False)[0]
    return recorded_layer(call, None)[0]


def recorded_layer(call: Call, results: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
    """Gives the output and the pre-activations their place in the graph. None has them computed first."""
    if torch_private.is_transforming():
        raise RuntimeError("the experts layer has no gradient under torch.func, expected torch.autograd.grad")
    tensors, skeleton = LAYER.split(call)
    recorded: tuple[Tensor, Tensor] = _apply(*tensors, (call, skeleton, results))
    return recorded


@differentiates("layer")
def _layer_operator(*arguments: Any) -> list[Tensor]:
    keeps_preactivations = arguments[-1]
    return list(recorded_layer(LAYER.call(arguments), None)[: 1 + keeps_preactivations])


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        *tensors, (call, skeleton, results) = inputs
        out, preactivations = passes.forward(call, True) if results is None else results
        # The backward pass needs nothing of these, so their memory may go.
        ctx.dropped = ("addend", "casts") if call.get("backward_casts") else ("addend",)
        for name, place, _ in skeleton[1]:
            if name in ctx.dropped:
                tensors[place] = [None] * (place.stop - place.start)
        ctx.save_for_backward(preactivations, *tensors)
        ctx.skeleton = skeleton
        ctx.has_buffers = not call.keys().isdisjoint(BUFFERS)
        if ctx.has_buffers:
            hold_buffers(map(call.get, BUFFERS))
        ctx.in_fp32 = [name for name in WEIGHTS if _wants_fp32(call.get(name))]
        ctx.mark_non_differentiable(preactivations)
        ctx.set_materialize_grads(False)
        return out, preactivations

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        gradients: list[Tensor | None] = [None] * len(needs)
        if grad is None:
            return tuple(gradients)
        refuse_second_derivative()
        preactivations, *tensors = ctx.saved_tensors
        wanted = [each for each in ctx.skeleton[1] if True in needs[each[1]]]
        call, run = join(tensors, ctx.skeleton), passes.backward
        call |= {name: None for name in ctx.dropped if name in call}
        for name, place, form in [each for each in wanted if each[0] in _ADDENDS]:
            gradients[place] = [_addend_gradient(call, name, grad)]
            wanted.remove((name, place, form))
        if ctx.has_buffers:
            call |= {slot: asked_buffer(call, name) for name, slot in zip(WEIGHTS, BUFFERS, strict=True)}
            wanted = [each for each in wanted if call.get(f"{each[0]}_buffer") is None]
            if call.get("recipe") is not None:
                refuse_overlaps(call)
            if call.get("delay") is not None and any(call[slot] is not None for slot in BUFFERS):
                run = delayed_backward
        found = run(call, grad, preactivations, [each[0] for each in wanted], ctx.in_fp32)
        for (_name, place, form), gradient in zip(wanted, found, strict=True):
            gradients[place] = unstacked(gradient, needs[place]) if form == "list" else [gradient]
        return tuple(gradients)


def _addend_gradient(call: Call, name: str, grad: Tensor) -> Tensor:
    weights = call.get("shared_weights")
    if name == "addend" or weights is None:
        return grad
    if name == "shared_output":
        scaled: Tensor = (grad * weights[:, None]).to(grad.dtype)
        return scaled
    own_rows = torch.arange(len(grad), dtype=torch.int32, device=grad.device)[:, None]
    dots: Tensor = torch.ops.raggedmm.dot_pairs.default(grad, call["shared_output"], own_rows, torch.float32)
    return dots[:, 0]


def _wants_fp32(weights: Any) -> bool:
    """Whether they are 16-bit leaves that ask for FP32 gradients."""
    first = weights[0] if type(weights) is list else weights
    return (
        isinstance(first, Tensor)
        and first.is_leaf
        and getattr(first, "grad_dtype", None) is torch.float32 is not first.dtype
    )


_apply = torch_private.bare_apply(_Layer)
