"""The layer's table of slots, and its two passes: straight to the library, or through their operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raggedmm import _native
from raggedmm._bridge.layouts import is_column_major
from raggedmm._bridge.operators import is_observed, register
from raggedmm._gemm.operands import Operand, dequantized, items_of, made_readable, shape_of
from raggedmm._gemm.product import refuse_further_copies
from raggedmm._gemm.slots import OPERAND, SIZES, TENSOR, TUNING, Call, Slots

# Each has the name of its keyword, and of its field in the C structs. A gradient has its owner's.
LAYER = Slots(
    x=TENSOR,
    topk_ids=TENSOR,
    offs=SIZES,
    counts=SIZES,
    topk_weights=TENSOR,
    row_weights=TENSOR,
    gate_up=OPERAND,
    up=OPERAND,
    down=OPERAND,
    gate_up_bias=TENSOR,
    up_bias=TENSOR,
    down_bias=TENSOR,
    activation="str",
    activation_format="str?",
    gate_up_order="str",
    weight_on_input="bool",
    alpha="float?",
    limit="float?",
    tuning=TUNING,
)
WEIGHTS = ("gate_up", "up", "down")
BIASES = ("gate_up_bias", "up_bias", "down_bias")


def forward(call: Call, keeps_preactivations: bool) -> list[Tensor]:
    """The output, and then the pre-activations if they are kept."""
    if not is_observed(LAYER.split(call)[0]):
        return _forward(call, keeps_preactivations)
    results: list[Tensor] = torch.ops.raggedmm.layer.default(*LAYER.arguments(call), keeps_preactivations)
    return results


def backward(call: Call, grad: Tensor, preactivations: Tensor, wanted: list[str]) -> list[Tensor]:
    """The gradients of the slots that are `wanted`. A list's are stacked."""
    if not torch.compiler.is_compiling() and (
        found := _native.try_layer_backward(call | {"preactivations": preactivations}, grad, wanted)
    ):
        return found
    if not is_observed([*LAYER.split(call)[0], grad, preactivations]):
        return _backward(call, grad, preactivations, wanted)
    gradients: list[Tensor] = torch.ops.raggedmm.layer_backward.default(
        *LAYER.arguments(call), grad, preactivations, " ".join(wanted)
    )
    return gradients


def count_rows(call: Call) -> int:
    ids = call.get("topk_ids")
    rows: int = call["x"].shape[0] if ids is None else ids.numel()
    return rows


def _new_results(call: Call, keeps_preactivations: bool) -> list[Tensor]:
    x = call["x"]
    if not keeps_preactivations:
        return [x.new_empty(x.shape)]
    width = sum(shape_of(call[name])[-2] for name in ("gate_up", "up") if call.get(name) is not None)
    return [x.new_empty(x.shape), x.new_empty((count_rows(call), width))]


def _forward(call: Call, keeps_preactivations: bool) -> list[Tensor]:
    results = _new_results(call, keeps_preactivations)
    _launch(_native.layer, call | dict(zip(("out", "preactivations"), results, strict=False)))
    return results


def _new_gradient(owner: Operand) -> Tensor:
    """Weights' gradients get the weights' own layout, which spares autograd a copy."""
    first: Tensor = items_of(owner)[0]
    shape = shape_of(owner)
    if len(shape) == 3 and is_column_major(first):
        return first.new_empty((shape[0], shape[2], shape[1])).mT
    return first.new_empty(shape)


def _backward(call: Call, grad: Tensor, preactivations: Tensor, wanted: list[str]) -> list[Tensor]:
    gradients = {name: _new_gradient(call[name]) for name in wanted}
    weights = {name: dequantized(call.get(name)) for name in WEIGHTS}
    _launch(
        _native.layer_backward, call | weights | {"preactivations": preactivations}, gradients | {"out": grad}
    )
    return list(gradients.values())


def _launch(function: Callable[..., Any], call: Call, *others: Call) -> None:
    """Copies any weights that the GPU cannot read in place."""
    if copies := function(call, *others):
        for name, is_copied in zip(WEIGHTS, (copies[0], *copies), strict=True):
            if is_copied and call.get(name) is not None:
                call[name] = made_readable(call[name])
        refuse_further_copies(function(call, *others))


register(
    "layer",
    f"({LAYER.schema}, bool keeps_preactivations) -> Tensor[]",
    lambda *arguments: _forward(LAYER.call(arguments), arguments[-1]),
    lambda *arguments: _new_results(LAYER.call(arguments), arguments[-1]),
)
register(
    "layer_backward",
    f"({LAYER.schema}, Tensor grad, Tensor preactivations, str wanted) -> Tensor[]",
    lambda *arguments: _backward(LAYER.call(arguments), arguments[-3], arguments[-2], arguments[-1].split()),
    lambda *arguments: [_new_gradient(LAYER.call(arguments)[name]) for name in arguments[-1].split()],
)
