"""Python's own checks of the layer's arguments. The C library checks how they fit each other."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor

from raggedmm._bridge import torch_private
from raggedmm._bridge.checks import (
    LIST_TYPES,
    as_sizes,
    autocast_unless_fp32,
    check_extents,
    check_memory,
    check_type,
)
from raggedmm._bridge.operators import needs_autograd
from raggedmm._bridge.tuning import plain_form
from raggedmm._gemm.buffers import DelayedGradients
from raggedmm._gemm.dtensor import is_dtensor
from raggedmm._gemm.operands import Operand, as_operand, is_in_fp32, is_quantized, under_autocast
from raggedmm._gemm.slots import Call
from raggedmm._moe.buffers import separate_buffers
from raggedmm._moe.lora import LoRA, separate_adapters
from raggedmm._moe.passes import BIASES, LAYER, WEIGHTS
from raggedmm._moe.recipe import check_recipe
from raggedmm._moe.reordering import separate_orders
from raggedmm._moe.workspace import WorkspaceQuery
from raggedmm._native import MAX_EXTENT
from raggedmm._quant.formats import FORMATS, format_named
from raggedmm._quant.tensor import QuantizedTensor

Activation = str | Callable[[Tensor], Tensor]
GateUpOrder = Literal["gate_first", "up_first", "interleaved"]
PerExpert = Tensor | Sequence[Tensor]
Biases = PerExpert | tuple[PerExpert, PerExpert]
Weights = PerExpert | QuantizedTensor | Sequence[QuantizedTensor]
OneOrTwo = Weights | tuple[Weights, Weights]
Adapters = LoRA | tuple[LoRA | None, LoRA | None]
Buffer = PerExpert | Callable[[], PerExpert | None] | None
Buffers = tuple[Buffer | tuple[Buffer, Buffer], Buffer]
# The keywords that have no slot of their own name: gate_up_lora, down_lora, grad_buffers and delay.
Training = tuple[Adapters | None, LoRA | None, Buffers | None, DelayedGradients | None]


def separate_up(call: Call) -> None:
    """Gives each half of a (gate, up) its own slot. Two experts' matrices have two dimensions, and stay."""
    gate_up = call["gate_up"]
    if len(gate_up) != 2:
        return
    first = gate_up[0]
    if not (
        len(first.shape) == 3
        if isinstance(first, Tensor | QuantizedTensor)
        else isinstance(first, LIST_TYPES)
    ):
        return
    biases = (None, None) if call["gate_up_bias"] is None else call["gate_up_bias"]
    if not isinstance(biases, LIST_TYPES) or len(biases) != 2:
        raise ValueError("gate_up is a pair (gate, up), expected gate_up_bias to be None or such a pair too")
    if gate_up[1] is None:
        raise TypeError("up is NoneType, expected a Tensor or a list of Tensors")
    call["gate_up"], call["up"] = first, gate_up[1]
    call["gate_up_bias"], call["up_bias"] = biases[0], biases[1]


def check(call: Call, training: Training) -> None:
    """What Python must know to be right. It leaves each value as the binding and the operators take it."""
    _check_x(call)
    if "topk_ids" in call:
        check_ids(call["topk_ids"])
    elif "router" not in call:
        call["offs"], call["counts"] = as_sizes("offs", call["offs"]), as_sizes("counts", call["counts"])
    router, rank = ("topk_weights", 2) if "topk_ids" in call else ("row_weights", 1)
    if call.get(router) is not None:
        check_tensor(router, call[router], rank)
    has_up = call.get("up") is not None
    for weights, bias in zip(WEIGHTS, BIASES, strict=True):
        if weights != "up" or has_up:
            name = "gate" if weights == "gate_up" and has_up else weights
            call[weights], call[bias] = _as_weights(name, call[weights]), _as_bias(name + "_bias", call[bias])
    _check_options(call)
    _check_extras(call)
    if call["activation_scales"] is not None:
        _check_activation_scales(call)
    if call["column_order"] is not None:
        separate_orders(call)
    if torch_private.is_autocasting():
        _autocast(call, router)
    if call["recipe"] is not None:
        check_recipe(call)
    separate_adapters(call, *training[:2])
    for name, tensors in LAYER.named_tensors(call):
        refuse_dtensor(name, tensors[0])
    separate_buffers(call, *training[2:])
    if is_quantized(call["x"]):
        refuse_gradients("x is quantized", LAYER.split(call)[0])
    if call["out"] is not None:
        refuse_gradients("out is given", [*LAYER.split(call)[0], call["out"]])


def refuse_gradients(reason: str, tensors: list[Tensor]) -> None:
    if needs_autograd(tensors):
        raise ValueError(
            f"{reason} and an argument requires grad, expected torch.no_grad() or detached tensors"
        )


def _check_x(call: Call) -> None:
    x = call["x"]
    if not isinstance(x, QuantizedTensor):
        check_tensor("x", x, 2)
    elif len(as_operand("x", x).shape) != 2:
        raise ValueError(f"x has shape {list(x.shape)}, expected 2 dimensions")


def _check_extras(call: Call) -> None:
    """What engines ask for."""
    for name, rank in (("addend", 2), ("out", 2), ("expert_map", 1)):
        if call.get(name) is not None:
            check_tensor(name, call[name], rank)
            refuse_dtensor(name, call[name])
    if call["workspace"] is not None and not isinstance(call["workspace"], WorkspaceQuery):
        check_type("workspace", call["workspace"], Tensor)
    if (expert_map := call.get("expert_map")) is not None:
        if expert_map.dtype == torch.int64:  # an entry that is out of range must stay so
            expert_map = expert_map.clamp(-2, 2**31 - 1).int()
        call["expert_map"] = expert_map.contiguous()
    if call["capacity"] is not None:
        call["capacity"] = as_count("capacity", call["capacity"])


def _check_activation_scales(call: Call) -> None:
    """The unfused layer takes them apart, so the library may never see them whole."""
    scales = call["activation_scales"]
    check_type("activation_scales", scales, Tensor)
    format = call["x"].format if is_quantized(call["x"]) else call["activation_format"]
    if format is None or not FORMATS[format].has_global_scale:
        raise ValueError(f"activation_scales is given and activation_format is {format!r}, expected 'nvfp4'")
    if scales.shape != (2,) or scales.dtype != torch.float32:
        raise ValueError(
            f"activation_scales has shape {list(scales.shape)} and dtype {scales.dtype}, "
            "expected [2] and torch.float32"
        )
    if scales.requires_grad:
        raise ValueError("activation_scales requires grad, expected constants: they get no gradient")


def as_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {type(value).__name__}, expected an int")
    count: Any = value if isinstance(value, int | torch.SymInt) else operator.index(value)
    if not 1 <= count <= MAX_EXTENT:
        raise ValueError(f"{name} is {count}, expected 1 to {MAX_EXTENT}")
    return cast(int, count)


def _autocast(call: Call, router: str) -> None:
    """FP32 weights stay as they are, so that they get their gradients unrounded."""
    for name in ("x", "addend", *BIASES):
        call[name] = under_autocast(call.get(name))
    call[router] = autocast_unless_fp32(call.get(router))
    x = call["x"]
    is_cast = (
        isinstance(x, Tensor)
        and not x.is_meta
        and torch.is_autocast_enabled(x.device.type)
        and x.dtype != torch.float32
    )
    for name in WEIGHTS:
        if is_cast and is_in_fp32(call.get(name)) and x.dtype == torch.get_autocast_dtype(x.device.type):
            call["cast_to"] = x.dtype
        else:
            call[name] = under_autocast(call.get(name))


def refuse_dtensor(name: str, tensor: object) -> None:
    if is_dtensor(tensor):
        raise TypeError(
            f"{name} is a DTensor, expected a plain Tensor: pass {name}.to_local() for this rank's shard, "
            f"or {name}.full_tensor() for all of it. Gradients pass through both"
        )


def check_tensor(name: str, tensor: Tensor, rank: int) -> None:
    if not isinstance(tensor, Tensor) or tensor.dim() != rank:
        check_type(name, tensor, Tensor)
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {rank} dimensions")
    check_extents(name, tensor)


def check_ids(topk_ids: Tensor) -> None:
    check_tensor("topk_ids", topk_ids, 2)
    if not torch.compiler.is_compiling() and type(topk_ids) is Tensor and topk_ids.numel() > MAX_EXTENT:
        raise ValueError(f"topk_ids has shape {list(topk_ids.shape)}, expected at most {MAX_EXTENT} elements")


def _check_options(call: Call) -> None:
    """Their types. The binding knows their values."""
    activation = call["activation"]
    if not isinstance(activation, str):
        if not callable(activation):
            raise TypeError(f"activation is {type(activation).__name__}, expected a str or a callable")
        if call["gate_up_order"] != "gate_first" or call["alpha"] is not None or call["limit"] is not None:
            raise ValueError("activation is a callable, expected no gate_up_order, alpha or limit with one")
    if not isinstance(call["gate_up_order"], str):
        raise ValueError(f"gate_up_order is {call['gate_up_order']!r}, expected a str")
    for name in ("alpha", "limit"):
        if call[name] is not None and not isinstance(call[name], int | float):
            raise TypeError(f"{name} is {type(call[name]).__name__}, expected a float")
    if call["activation_format"] is not None:
        format_named("activation_format", call["activation_format"])
    call["weight_on_input"] = bool(call["weight_on_input"])
    call["tuning"] = plain_form(call["tuning"])


def _as_weights(name: str, weights: Any) -> Operand:
    if not isinstance(weights, Tensor):
        return as_operand(name, weights)
    check_tensor(name, weights, 3)
    return weights


def _as_bias(name: str, bias: PerExpert | None) -> Tensor | None:
    """A list is stacked: biases are small."""
    if bias is None or isinstance(bias, Tensor):
        return bias
    if not isinstance(bias, LIST_TYPES) or len(bias) == 0:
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
