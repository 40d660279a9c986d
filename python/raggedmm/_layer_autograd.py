"""The fused layer as PyTorch sees it: two operators, and the function that joins them for autograd."""

from typing import Any

import torch
from torch import Tensor

from raggedmm._autograd import needs_function, refuse_second_derivative
from raggedmm._layer_call import SETTINGS_SCHEMA, LayerCall, Settings
from raggedmm._operand import STACKED
from raggedmm._operators import differentiates, is_observed, register


def differentiable_layer(call: LayerCall) -> Tensor:
    if not needs_function(call.x, call.router_weights, *call.tensors):
        return _forward(call, False)[0]
    result: Tensor = _Layer.apply(call.settings, call.groups, call.x, call.router_weights, *call.tensors)
    return result


def _forward(call: LayerCall, keeps_preactivations: bool) -> list[Tensor]:
    if not is_observed(call.x, call.groups, call.router_weights, *call.tensors):
        return call.forward(keeps_preactivations)
    results: list[Tensor] = torch.ops.raggedmm.layer.default(keeps_preactivations, *_fields_of(call))
    return results


def _backward(call: LayerCall, grad: Tensor, preactivations: Tensor, wanted: list[bool]) -> list[Tensor]:
    if not is_observed(grad, preactivations, call.x, call.groups, call.router_weights, *call.tensors):
        return call.backward(grad, preactivations, wanted)
    gradients: list[Tensor] = torch.ops.raggedmm.layer_backward.default(
        grad, preactivations, wanted, *_fields_of(call)
    )
    return gradients


def _forward_and_save(ctx: Any, call: LayerCall) -> tuple[Tensor, Tensor]:
    out, preactivations = _forward(call, True)
    ctx.save_for_backward(preactivations, call.x, call.groups, call.router_weights, *call.tensors)
    ctx.settings = call.settings
    return out, preactivations


class _Layer(torch.autograd.Function):
    """It keeps only its inputs and the pre-activations. The backward pass sorts the pairs again."""

    @staticmethod
    def forward(
        ctx: Any,
        settings: Settings,
        groups: Tensor | None,
        x: Tensor,
        router_weights: Tensor | None,
        *tensors: Tensor,
    ) -> Tensor:
        return _forward_and_save(ctx, LayerCall(x, groups, router_weights, tensors, settings))[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        preactivations, x, groups, router_weights, *tensors = ctx.saved_tensors
        lengths = [STACKED, STACKED, *ctx.settings.lengths]
        wanted, start = [], 2
        for length in lengths:
            wanted.append(any(ctx.needs_input_grad[start : start + abs(length)]))
            start += abs(length)
        call = LayerCall(x, groups, router_weights, tensors, ctx.settings)
        found = iter(_backward(call, grad, preactivations, wanted))

        gradients: list[Tensor | None] = [None, None]
        for length, is_wanted in zip(lengths, wanted, strict=True):
            if not is_wanted:
                gradients.extend([None] * abs(length))
            else:
                gradients.extend([next(found)] if length == STACKED else next(found).unbind())
        frozen = len(ctx.needs_input_grad) - len(gradients)
        return *gradients, *[None] * frozen


class _LayerOperator(torch.autograd.Function):
    """As _Layer, but it returns the pre-activations too, as the operator does."""

    @staticmethod
    def forward(ctx: Any, settings: Settings, groups: Tensor | None, *inputs: Any) -> tuple[Tensor, Tensor]:
        out, preactivations = _forward_and_save(
            ctx, LayerCall(inputs[0], groups, inputs[1], inputs[2:], settings)
        )
        ctx.mark_non_differentiable(preactivations)
        ctx.set_materialize_grads(False)
        return out, preactivations

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        return (None,) * len(ctx.needs_input_grad) if grad is None else _Layer.backward(ctx, grad)


@differentiates("layer")
def _layer_operator(keeps_preactivations: bool, *fields: Any) -> list[Tensor]:
    call = _call_of(*fields)
    results = _LayerOperator.apply(call.settings, call.groups, call.x, call.router_weights, *call.tensors)
    return list(results if keeps_preactivations else results[:1])


def _fields_of(call: LayerCall) -> tuple[Any, ...]:
    return call.x, call.groups, call.router_weights, list(call.tensors), *call.settings


def _call_of(
    x: Tensor, groups: Tensor | None, router_weights: Tensor | None, tensors: list[Tensor], *settings: Any
) -> LayerCall:
    return LayerCall(x, groups, router_weights, tensors, Settings(*settings))


def _fake_layer(keeps_preactivations: bool, *fields: Any) -> list[Tensor]:
    call = _call_of(*fields)
    call.require_one_device()
    return call.new_results(keeps_preactivations)


_CALL_SCHEMA = f"Tensor x, Tensor? groups, Tensor? router_weights, Tensor[] tensors, {SETTINGS_SCHEMA}"

register(
    "layer",
    f"(bool keeps_preactivations, {_CALL_SCHEMA}) -> Tensor[]",
    lambda keeps_preactivations, *fields: _call_of(*fields).forward(keeps_preactivations),
    _fake_layer,
)
register(
    "layer_backward",
    f"(Tensor grad, Tensor preactivations, bool[] wanted, {_CALL_SCHEMA}) -> Tensor[]",
    lambda grad, preactivations, wanted, *fields: _call_of(*fields).backward(grad, preactivations, wanted),
    lambda grad, preactivations, wanted, *fields: _call_of(*fields).new_gradients(wanted),
)
