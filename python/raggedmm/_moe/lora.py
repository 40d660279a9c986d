"""Low-rank adapters, and their way into the layer's slots."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raggedmm._bridge import torch_private
from raggedmm._bridge.checks import autocast_unless_fp32, check_type
from raggedmm._gemm.operands import is_quantized, shape_of
from raggedmm._gemm.slots import Call
from raggedmm._native import MAX_LORA_RANK


class LoRA(NamedTuple):
    """A low-rank adapter: expert e computes `W @ x + scale * b[e] @ (a[e] @ x)`.

    Both factors may have any strides. FP32 ones are rounded to the dtype of x, and get FP32 gradients.

    Attributes:
        a: [E, r, in].
        b: [E, out, r], with its rows in the order of the weights'.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0


LoRA.__module__ = "raggedmm"  # so that pickles do not depend on the package's layout


def with_plain_adapters(call: Call, gate_up_lora: Any, down_lora: Any) -> Call | None:
    """The call with their slots, for the binding to check. None if they need Python."""
    whole = dict(call)
    for owner, lora in (("gate_up", gate_up_lora), ("down", down_lora)):
        if lora is None:
            continue
        if type(lora) is not LoRA or type(lora.scale) not in (int, float) or lora.a is None or "up" in call:
            return None
        whole[f"{owner}_a"], whole[f"{owner}_b"], whole[f"{owner}_scale"] = lora.a, lora.b, float(lora.scale)
    return whole


def separate_adapters(call: Call, gate_up_lora: Any, down_lora: Any) -> None:
    """Gives each part of each adapter its slot. The weights must have been checked."""
    if call.get("up") is None or gate_up_lora is None:
        _place(call, "gate_up", "gate_up_lora", gate_up_lora)
    elif isinstance(gate_up_lora, LoRA) or not isinstance(gate_up_lora, tuple | list):
        rows = shape_of(call["gate_up"])[1]
        a, b, scale = _checked(call, "gate_up", "gate_up_lora", gate_up_lora, rows + shape_of(call["up"])[1])
        _place(call, "gate_up", "gate_up_lora", LoRA(a, b[:, :rows], scale))
        _place(call, "up", "gate_up_lora", LoRA(a, b[:, rows:], scale))
    elif len(gate_up_lora) == 2:
        _place(call, "gate_up", "gate_up_lora[0]", gate_up_lora[0])
        _place(call, "up", "gate_up_lora[1]", gate_up_lora[1])
    else:
        raise ValueError(f"gate_up_lora has {len(gate_up_lora)} items, expected a LoRA, or a pair of them")
    _place(call, "down", "down_lora", down_lora)


def _place(call: Call, owner: str, name: str, lora: Any) -> None:
    if lora is not None:
        a, b, scale = _checked(call, owner, name, lora, shape_of(call[owner])[1])
        call[f"{owner}_a"], call[f"{owner}_b"], call[f"{owner}_scale"] = a, b, float(scale)


def _checked(call: Call, owner: str, name: str, lora: LoRA, rows: int) -> LoRA:
    check_type(name, lora, LoRA)
    check_type(f"{name}.a", lora.a, Tensor)
    check_type(f"{name}.b", lora.b, Tensor)
    if torch_private.is_autocasting():
        lora = LoRA(autocast_unless_fp32(lora.a), autocast_unless_fp32(lora.b), lora.scale)
    if not isinstance(lora.scale, int | float):
        raise TypeError(f"{name}.scale is {type(lora.scale).__name__}, expected a float")
    if not torch.compiler.is_compiling() and not math.isfinite(lora.scale):
        raise ValueError(f"{name}.scale is {lora.scale}, expected a finite number")
    experts, columns = shape_of(call[owner])[0], shape_of(call[owner])[-1]
    a_shape, b_shape = list(lora.a.shape), list(lora.b.shape)
    if len(a_shape) != 3 or a_shape[::2] != [experts, columns] or not 1 <= a_shape[1] <= MAX_LORA_RANK:
        raise ValueError(
            f"{name}.a has shape {a_shape}, expected [{experts}, r, {columns}], "
            f"with r from 1 to {MAX_LORA_RANK}"
        )
    if b_shape != [experts, rows, a_shape[1]]:
        raise ValueError(f"{name}.b has shape {b_shape}, expected {[experts, rows, a_shape[1]]}")
    dtype = torch.bfloat16 if is_quantized(call["x"]) else call["x"].dtype
    for part, factor in (("a", lora.a), ("b", lora.b)):
        if factor.dtype not in (dtype, torch.float32):
            raise ValueError(f"{name}.{part} has dtype {factor.dtype}, expected {dtype} or torch.float32")
    return lora
