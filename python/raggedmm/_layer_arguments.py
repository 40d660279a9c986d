"""Python's own checks of the layer's arguments. The C library checks how they fit each other."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from raggedmm._arguments import as_stack, autocast, check_extents, check_memory, check_type
from raggedmm._layouts import Stack
from raggedmm._native import MAX_EXTENT
from raggedmm._operand import Operand
from raggedmm._quantized import QuantizedTensor, as_operand, is_quantized

Activation = Literal["swiglu", "gpt_oss", "geglu", "geglu_tanh", "relu2"] | Callable[[Tensor], Tensor]
GateUpOrder = Literal["gate_first", "up_first", "interleaved"]
PerExpert = Tensor | Sequence[Tensor]
Biases = PerExpert | tuple[PerExpert, PerExpert]
Weights = PerExpert | QuantizedTensor | Sequence[QuantizedTensor]
OneOrTwo = Weights | tuple[Weights, Weights]
Parameter = Stack | Operand | None  # an Operand if it is quantized

# A name's position is its value in raggedmm.h.
_ACTIVATIONS = ("swiglu", "gpt_oss", "geglu", "geglu_tanh", "relu2")
_ORDERS = ("gate_first", "up_first", "interleaved")
_LISTS = (list, tuple, torch.nn.ParameterList)


def check_tensor(name: str, tensor: Tensor, rank: int) -> None:
    if not isinstance(tensor, Tensor) or tensor.dim() != rank:
        check_type(name, tensor, Tensor)
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {rank} dimensions")
    check_extents(name, tensor)


def check_ids(topk_ids: Tensor) -> None:
    check_tensor("topk_ids", topk_ids, 2)
    if not torch.compiler.is_compiling() and type(topk_ids) is Tensor and topk_ids.numel() > MAX_EXTENT:
        raise ValueError(f"topk_ids has shape {list(topk_ids.shape)}, expected at most {MAX_EXTENT} elements")


def activation_options(
    activation: Activation, order: GateUpOrder, alpha: float | None, limit: float | None
) -> tuple[int, int, float, float]:
    """The four as raggedmm.h has them, where zero stands for a default."""
    if not isinstance(activation, str):
        if not callable(activation):
            raise TypeError(f"activation is {type(activation).__name__}, expected a str or a callable")
        if order != "gate_first" or alpha is not None or limit is not None:
            raise ValueError("activation is a callable, expected no gate_up_order, alpha or limit with one")
        return 0, 0, 0.0, 0.0
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, expected a callable or one of {_ACTIVATIONS}")
    if order not in _ORDERS:
        raise ValueError(f"gate_up_order is {order!r}, expected one of {_ORDERS}")
    return (
        _ACTIVATIONS.index(activation),
        _ORDERS.index(order),
        _positive("alpha", alpha),
        _positive("limit", limit),
    )


def as_parameters(
    gate_up: Any, down: Weights, gate_up_bias: Any, down_bias: PerExpert | None
) -> list[Parameter]:
    """gate_up, up, down, and then their biases."""
    if _is_pair(gate_up):
        biases = (None, None) if gate_up_bias is None else gate_up_bias
        if not isinstance(biases, _LISTS) or len(biases) != 2:
            raise ValueError(
                "gate_up is a pair (gate, up), expected gate_up_bias to be None or such a pair too"
            )
        firsts = [_as_weights("gate", gate_up[0]), _as_weights("up", gate_up[1])]
        first_biases = [_as_bias("gate_bias", biases[0]), _as_bias("up_bias", biases[1])]
        return [*firsts, _as_weights("down", down), *first_biases, _as_bias("down_bias", down_bias)]
    return [
        _as_weights("gate_up", gate_up),
        None,
        _as_weights("down", down),
        _as_bias("gate_up_bias", gate_up_bias),
        None,
        _as_bias("down_bias", down_bias),
    ]


def autocast_router_weights(weights: Tensor | None) -> Tensor | None:
    """FP32 ones lose nothing."""
    return weights if weights is None or weights.dtype == torch.float32 else autocast(weights)


def _is_pair(gate_up: Any) -> bool:
    """Two experts' matrices have two dimensions each, and so are not a pair."""
    if isinstance(gate_up, Tensor) or not isinstance(gate_up, _LISTS) or len(gate_up) != 2:
        return False
    first = gate_up[0]
    return isinstance(first, _LISTS) or (
        isinstance(first, Tensor | QuantizedTensor) and len(first.shape) == 3
    )


def _as_weights(name: str, weights: Any) -> Stack | Operand:
    if is_quantized(weights):
        return as_operand(name, weights, is_transposed=False)
    if not isinstance(weights, Tensor):
        return as_stack(name, weights)
    check_tensor(name, weights, 3)
    return weights


def _as_bias(name: str, bias: PerExpert | None) -> Tensor | None:
    """A list is stacked: biases are small."""
    if bias is None or isinstance(bias, Tensor):
        return bias
    if not isinstance(bias, _LISTS) or len(bias) == 0:
        raise TypeError(
            f"{name} is {type(bias).__name__}, expected a Tensor, or a list with one for each expert"
        )
    for index, each in enumerate(bias):
        check_tensor(f"{name}[{index}]", each, 1)
        check_memory(f"{name}[{index}]", each)
        if (each.shape, each.dtype, each.device) != (bias[0].shape, bias[0].dtype, bias[0].device):
            raise ValueError(
                f"{name}[{index}] differs from {name}[0], expected the same shape, dtype and device"
            )
    return torch.stack(list(bias))


def _positive(name: str, value: float | None) -> float:
    if value is None:
        return 0.0
    if not isinstance(value, int | float):
        raise TypeError(f"{name} is {type(value).__name__}, expected a float")
    if not value > 1e-30:  # anything smaller could round to FP32's zero, which stands for the default
        raise ValueError(f"{name} is {value}, expected a positive number")
    return float(value)
