"""The layer's `grad_buffers`: their way into its slots, and the products that `delay` holds back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raggedmm._bridge.checks import LIST_TYPES, as_stack, check_type
from raggedmm._bridge.operators import is_observed, needs_autograd
from raggedmm._bridge.tuning import without_variant
from raggedmm._gemm.buffers import DelayedGradients, add_product, now_or_later
from raggedmm._gemm.dtensor import is_dtensor
from raggedmm._gemm.operands import Operand, is_quantized, items_of, shape_of
from raggedmm._gemm.recipe import gradient_operands
from raggedmm._gemm.slots import Call
from raggedmm._moe import passes
from raggedmm._moe.dispatch import dispatch
from raggedmm._moe.passes import BUFFERS, LAYER, WEIGHTS
from raggedmm._moe.slabs import with_ids_for_slabs

_NAMES = {
    False: ("grad_buffers[0]", "", "grad_buffers[1]"),
    True: ("grad_buffers[0][0]", "grad_buffers[0][1]", "grad_buffers[1]"),
}


def separate_buffers(call: Call, buffers: Any, delay: DelayedGradients | None) -> None:
    """Gives each buffer its slot. The weights must have been checked."""
    if delay is not None:
        check_type("delay", delay, DelayedGradients)
        if buffers is None:
            raise ValueError("delay is given without grad_buffers, expected buffers for it to add to")
        call["delay"] = delay
    if buffers is None:
        return
    first, down = _as_pair("grad_buffers", buffers, "(gate_up_buffer, down_buffer)")
    has_up = call.get("up") is not None
    gate, up = (
        _as_pair("grad_buffers[0]", first, "as gate_up is") if has_up and first is not None else (first, None)
    )
    for owner, slot, name, buffer in zip(WEIGHTS, BUFFERS, _NAMES[has_up], (gate, up, down), strict=True):
        if buffer is None:
            continue
        if is_quantized(call[owner]):
            raise ValueError(f"{name} is given, expected None, as {owner} is quantized and has no gradient")
        if torch.compiler.is_compiling() and (delay is not None or callable(buffer)):
            raise ValueError(f"{name} is delayed or is a callable, expected neither in a compiled graph")
        call[slot] = buffer if callable(buffer) else checked_buffer(call, owner, name, buffer)
        if not callable(buffer) and torch.is_grad_enabled() and not needs_autograd(LAYER.split(call)[0]):
            raise ValueError(
                f"{name} is given and nothing requires grad, so no backward pass would add to it: "
                f"expected {owner} to require grad"
            )


def _as_pair(name: str, value: Any, reason: str) -> Sequence[Any]:
    if not isinstance(value, LIST_TYPES):
        raise TypeError(f"{name} is {type(value).__name__}, expected a pair, {reason}")
    if len(value) != 2:
        raise ValueError(f"{name} has {len(value)} items, expected a pair, {reason}")
    return value[0], value[1]


def checked_buffer(call: Call, owner: str, name: str, buffer: Any) -> Operand:
    """But for its overlaps."""
    buffer, weights = as_stack(name, buffer), call[owner]
    if isinstance(buffer, list) != isinstance(weights, list):
        form = "a list" if isinstance(weights, list) else "one tensor"
        raise ValueError(f"{name} has another form than {owner}, expected {form}")
    if shape_of(buffer) != shape_of(weights):
        raise ValueError(f"{name} has shape {shape_of(buffer)}, expected {shape_of(weights)}, as {owner} has")
    first, dtype = items_of(weights)[0], items_of(buffer)[0].dtype
    for each in items_of(buffer):
        if is_dtensor(each):
            raise TypeError(f"{name} is a DTensor, expected a plain Tensor: pass its to_local()")
        if each.dtype != dtype or dtype not in (first.dtype, torch.float32):
            allowed = first.dtype if first.dtype == torch.float32 else f"{first.dtype} or torch.float32"
            raise ValueError(f"{name} has dtype {each.dtype}, expected {allowed} throughout")
        if (each.shape, each.device) != (first.shape, first.device):
            raise ValueError(
                f"{name} has a tensor of shape {list(each.shape)} on {each.device}, "
                f"expected {list(first.shape)} on {first.device}, as {owner} has"
            )
        if (
            any(size > 1 and stride == 0 for size, stride in zip(each.shape, each.stride(), strict=True))
            and each.numel() > 0
        ):
            raise ValueError(
                f"{name} has strides {list(each.stride())}, expected none under which elements overlap"
            )
        if each.requires_grad:
            raise ValueError(f"{name} requires grad, expected a buffer that autograd does not track")
    return buffer


def asked_buffer(call: Call, owner: str) -> Operand:
    """For a backward pass, which is when a callable gives its buffer, or None."""
    buffer = call.get(f"{owner}_buffer")
    if callable(buffer) and (buffer := buffer()) is not None:
        return checked_buffer(call, owner, f"the grad buffer of {owner}", buffer)
    return buffer


def refuse_overlaps(call: Call) -> None:
    """For buffers that the library will not see together with the weights. It goes by the bytes spanned."""
    buffers = [
        (name, items_of(call[name]))
        for name in BUFFERS
        if call.get(name) is not None and not callable(call[name])
    ]
    named = [*buffers, *LAYER.named_tensors(call)]
    if not buffers or is_observed([each for _, own in named for each in own]):
        return
    spans = sorted((*_span_of(each), name) for name, own in named for each in own if each.numel() > 0)
    reaches: dict[bool, tuple[int, str]] = {}  # the furthest so far of the buffers, and of the others
    for begin, end, name in spans:
        for is_buffer, (reach, other) in reaches.items():
            if begin < reach and (is_buffer or name in BUFFERS):
                raise ValueError(f"grad_buffers: {name} overlaps {other}, expected separate memory")
        reaches[name in BUFFERS] = max(reaches.get(name in BUFFERS, (0, "")), (end, name))


def _span_of(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def delayed_backward(
    call: Call, grad: Tensor, preactivations: Tensor, wanted: list[str], in_fp32: list[str]
) -> list[Tensor]:
    """It keeps the products' own operands, and gathers the tokens' rows again later."""
    refuse_overlaps(call)
    gate, up, down = (call.get(name) for name in BUFFERS)
    kept = [
        name
        for name, used in zip(
            passes.DELAYED, (gate is not None or up is not None, down is not None), strict=True
        )
        if used
    ]
    found = passes.backward(call | dict.fromkeys(BUFFERS), grad, preactivations, wanted + kept, in_fp32)
    operands = dict(zip(kept, found[len(wanted) :], strict=True))
    call = with_ids_for_slabs(call)
    x, ids, experts = call["x"], call.get("topk_ids"), shape_of(call["down"])[0]
    limits = {name: call.get(name) for name in ("expert_map", "capacity")}
    router = (
        call.get("topk_weights" if ids is not None else "row_weights") if call["weight_on_input"] else None
    )
    shared = {
        "offs": call.get("offs"),
        "counts": call.get("counts"),
        "tuning": without_variant(call["tuning"]),
    }

    def rows_of(tokens: Tensor, scale: Tensor | None) -> Tensor:
        if ids is None:
            return tokens if scale is None else (tokens * scale.float()[:, None]).to(tokens.dtype)
        rows, _, shared["offs"] = dispatch(tokens, ids, scale, experts, **limits)
        return rows

    def add(buffer: Operand, own_grad: Tensor, rows: Tensor) -> None:
        add_product(buffer, *gradient_operands(own_grad, rows, shared, call.get("recipe")))

    def add_products() -> None:
        if down is not None:
            add(down, rows_of(grad, None), operands["activations"])
        if (grad_pre := operands.get("preactivations")) is not None:
            rows = rows_of(x, router)
            if gate is not None:
                add(gate, grad_pre[:, : shape_of(gate)[1]], rows)
            if up is not None:
                add(up, grad_pre[:, passes.aligned(shape_of(up)[1]) :], rows)

    now_or_later(call["delay"], add_products, (x, grad, ids, router, limits["expert_map"], *shared.values()))
    return found[: len(wanted)]
