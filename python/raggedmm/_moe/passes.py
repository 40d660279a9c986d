"""The layer's table of slots, and its two passes: straight to the library, or through their operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raggedmm import _native
from raggedmm._bridge.layouts import is_column_major
from raggedmm._bridge.operators import is_observed, mark_changed, register
from raggedmm._gemm.operands import (
    Operand,
    cast,
    is_quantized,
    items_of,
    made_readable,
    shape_of,
    with_byte_scales,
)
from raggedmm._gemm.product import refuse_further_copies
from raggedmm._gemm.recipe import FP8_PREACTIVATIONS, MXFP8_RECIPE, formats_of, has_flag
from raggedmm._gemm.slots import BUFFER, OPERAND, SIZES, TENSOR, TUNING, Call, Slots
from raggedmm._moe.dispatch import rows_within
from raggedmm._quant.casts import MX, as_quantized, backward_parts, cast_weights

# Each has the name of its keyword, and of its field in the C structs. A gradient has its owner's.
LAYER = Slots(
    x=OPERAND,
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
    activation_scales=TENSOR,
    gate_up_order="str",
    weight_on_input="bool",
    alpha="float?",
    limit="float?",
    tuning=TUNING,
    addend=TENSOR,
    expert_map=TENSOR,
    capacity="SymInt?",
    slab_rows="SymInt?",
    # For the block: a shared expert's result, and what scales it.
    shared_output=TENSOR,
    shared_weights=TENSOR,
    # The parts of each LoRA, and of grad_buffers.
    gate_up_a=TENSOR,
    gate_up_b=TENSOR,
    gate_up_scale="float?",
    up_a=TENSOR,
    up_b=TENSOR,
    up_scale="float?",
    down_a=TENSOR,
    down_b=TENSOR,
    down_scale="float?",
    gate_up_buffer=BUFFER,
    up_buffer=BUFFER,
    down_buffer=BUFFER,
    # Under autocast: FP32 weights are rounded to this in each pass, so that no copy outlives one.
    cast_to="ScalarType?",
    # See recipe.py.
    recipe="int?",
    casts=OPERAND,
    backward_casts=OPERAND,
)
WEIGHTS = ("gate_up", "up", "down")
SHARED = ("shared_gate_up", "shared_up", "shared_down")  # the block's
BIASES = ("gate_up_bias", "up_bias", "down_bias")
BUFFERS = ("gate_up_buffer", "up_buffer", "down_buffer")
# No slots, but a backward pass gives them if they are wanted: the operands of the weights' gradients.
DELAYED = ("preactivations", "activations")
_BEYOND_THE_BINDING = (*BUFFERS, "cast_to", "casts")  # a backward pass with these needs Python
_ALIGNED_COLUMNS = 8


def forward(call: Call, keeps_preactivations: bool) -> list[Tensor]:
    """The output, and then the pre-activations if they are kept."""
    if not is_observed(LAYER.split(call)[0]):
        return _forward(call, keeps_preactivations)
    results: list[Tensor] = torch.ops.raggedmm.layer.default(*LAYER.arguments(call), keeps_preactivations)
    return results


def forward_into(call: Call, slots: Slots, operator: Any) -> Tensor:
    """For a call with the caller's `out` or `workspace`."""
    out, workspace = call.get("out"), call.get("workspace")
    out = new_out(call) if out is None else out
    if is_observed([*slots.split(call)[0], out, *([] if workspace is None else [workspace])]):
        call = call | {name: with_byte_scales(call.get(name)) for name in ("x", *WEIGHTS, *SHARED)}
        operator(*slots.arguments(call), out, workspace)
    else:
        run_into(call, out, workspace)
    return out


def run_into(call: Call, out: Tensor, workspace: Tensor | None) -> None:
    run_forward(call | {"out": out, "workspace": workspace})
    mark_changed([out])


def run_forward(call: Call) -> None:
    """The results are among its slots."""
    _launch(_native.layer, without_callables(call))


def without_callables(call: Call) -> Call:
    """The call as the library takes it in a forward pass."""
    return (
        call
        | {name: None for name in BUFFERS if callable(call.get(name))}
        | _cast_weights(call, call.get("casts"))
    )


def new_out(call: Call) -> Tensor:
    x = call["x"]
    out: Tensor = x.data.new_empty(x.shape, dtype=torch.bfloat16) if is_quantized(x) else x.new_empty(x.shape)
    return out


def backward(
    call: Call, grad: Tensor, preactivations: Tensor, wanted: list[str], in_fp32: list[str]
) -> list[Tensor]:
    """The gradients of the slots that are `wanted`. A list's are stacked. It also adds to any buffers."""
    is_basic = not in_fp32 and call.keys().isdisjoint(_BEYOND_THE_BINDING)
    if (
        is_basic
        and not torch.compiler.is_compiling()
        and (found := _native.try_layer_backward(call | {"preactivations": preactivations}, grad, wanted))
    ):
        return found
    if not is_observed([*LAYER.split(call)[0], grad, preactivations]):
        return _backward(call, grad, preactivations, wanted, _new_gradients(call, wanted, in_fp32))
    if not _tensors_of_buffers(call):
        gradients: list[Tensor] = torch.ops.raggedmm.layer_backward.default(
            *LAYER.arguments(call), grad, preactivations, " ".join(wanted), " ".join(in_fp32)
        )
        return gradients
    # An operator that changes its arguments cannot return a list.
    gradients = _new_gradients(call, wanted, in_fp32)
    call = call | {name: with_byte_scales(call.get(name)) for name in WEIGHTS}
    torch.ops.raggedmm.layer_backward_into.default(
        *LAYER.arguments(call), grad, preactivations, " ".join(wanted), gradients
    )
    return gradients


def aligned(columns: int, step: int = _ALIGNED_COLUMNS) -> int:
    return (columns + step - 1) // step * step


def count_rows(call: Call) -> int:
    ids = call.get("topk_ids")
    return rows_within(call["x"].shape[0] if ids is None else ids.numel(), call.get("capacity"))


def _first_widths(call: Call) -> list[int]:
    return [shape_of(call[name])[-2] for name in ("gate_up", "up") if call.get(name) is not None]


def _new_results(call: Call, keeps_preactivations: bool) -> list[Tensor]:
    x = call["x"]
    if not keeps_preactivations:
        return [new_out(call)]
    width = sum(_first_widths(call))
    if has_flag(call.get("recipe"), FP8_PREACTIVATIONS):  # codes and scales, as raggedmm.h has them
        row_bytes = aligned(aligned(width, 16) + aligned(width, 128) // 128 * 4, 32)
        return [new_out(call), x.new_empty((count_rows(call), row_bytes), dtype=torch.uint8)]
    if ranks := [call[f"{name}_a"].shape[1] for name in WEIGHTS if call.get(f"{name}_a") is not None]:
        width = aligned(sum([aligned(each) for each in (width, *ranks)]), 64)  # whole lines of the cache
    return [x.new_empty(x.shape), x.new_empty((count_rows(call), width))]


def _forward(call: Call, keeps_preactivations: bool) -> list[Tensor]:
    results = _new_results(call, keeps_preactivations)
    run_forward(call | dict(zip(("out", "preactivations"), results, strict=False)))
    return results


def _tensors_of_buffers(call: Call) -> list[Tensor]:
    return [each for name in BUFFERS if call.get(name) is not None for each in items_of(call[name])]


def _cast_weights(call: Call, casts: list[Tensor] | None, is_backward: bool = False) -> Call:
    if casts is not None:
        names = [name for name in WEIGHTS if call.get(name) is not None]
        format = formats_of(call["recipe"])[1]
        return {
            name: as_quantized(casts[2 * i], casts[2 * i + 1], format, is_backward)
            for i, name in enumerate(names)
        }
    dtype = call.get("cast_to")
    return {name: cast(call.get(name), dtype) for name in WEIGHTS} if dtype else {}


def _backward_casts(call: Call) -> list[Tensor] | None:
    """A graph that was traced without gradients has made none. Square blocks serve both directions."""
    if call.get("backward_casts") or not has_flag(call.get("recipe"), MXFP8_RECIPE):
        return call.get("backward_casts") or call.get("casts")
    masters = [call[name] for name in WEIGHTS if call.get(name) is not None]
    return [part for each in masters for part in backward_parts(cast_weights(each, True, False, MX))]


def _new_gradient(owner: Operand, dtype: torch.dtype | None) -> Tensor:
    """Weights' gradients get the weights' own layout, which spares autograd a copy."""
    first: Tensor = items_of(owner)[0]
    shape = shape_of(owner)
    if len(shape) == 3 and is_column_major(first):
        return first.new_empty((shape[0], shape[2], shape[1]), dtype=dtype).mT
    return first.new_empty(shape, dtype=dtype)


def _new_delayed(call: Call, name: str) -> Tensor:
    *earlier, last = [shape_of(call["down"])[2]] if name == "activations" else _first_widths(call)
    width = sum([aligned(each) for each in earlier]) + last
    rows: Tensor = call["x"].new_empty((count_rows(call), aligned(width)))
    return rows[:, :width]


def _new_gradients(call: Call, wanted: list[str], in_fp32: list[str]) -> list[Tensor]:
    return [
        _new_delayed(call, name)
        if name in DELAYED
        else _new_gradient(call[name], torch.float32 if name in in_fp32 else None)
        for name in wanted
    ]


def _backward(
    call: Call, grad: Tensor, preactivations: Tensor, wanted: list[str], gradients: list[Tensor]
) -> list[Tensor]:
    call = (
        call
        | _cast_weights(call, _backward_casts(call), is_backward=True)
        | {"preactivations": preactivations}
    )
    _launch(_native.layer_backward, call, dict(zip(wanted, gradients, strict=True), out=grad))
    mark_changed(_tensors_of_buffers(call))
    return gradients


def _backward_operator(*arguments: Any, is_fake: bool = False) -> list[Tensor]:
    call, (grad, preactivations, wanted, in_fp32) = LAYER.call(arguments), arguments[-4:]
    gradients = _new_gradients(call, wanted.split(), in_fp32.split())
    return gradients if is_fake else _backward(call, grad, preactivations, wanted.split(), gradients)


def _backward_into_operator(*arguments: Any) -> None:
    grad, preactivations, wanted, gradients = arguments[-4:]
    _backward(LAYER.call(arguments), grad, preactivations, wanted.split(), gradients)


def _launch(function: Callable[..., Any], call: Call, *others: Call) -> None:
    """Copies any weights that the GPU cannot read in place."""
    if copies := function(call, *others):
        for name, is_copied in zip(WEIGHTS + SHARED, (copies[0], *copies) * 2, strict=True):
            if is_copied and call.get(name) is not None:
                call[name] = made_readable(call[name])
        refuse_further_copies(function(call, *others))


register(
    "layer",
    f"({LAYER.schema}, bool keeps_preactivations) -> Tensor[]",
    lambda *arguments: _forward(LAYER.call(arguments), arguments[-1]),
    lambda *arguments: _new_results(LAYER.call(arguments), arguments[-1]),
)
INTO_SCHEMA = "Tensor(a!) out, Tensor(b!)? workspace"
layer_into = register(
    "layer_into",
    f"({LAYER.schema}, {INTO_SCHEMA}) -> ()",
    lambda *arguments: run_into(LAYER.call(arguments), *arguments[-2:]),
    lambda *arguments: None,
)
_BACKWARD_SCHEMA = "Tensor grad, Tensor preactivations, str wanted"
register(
    "layer_backward",
    f"({LAYER.schema}, {_BACKWARD_SCHEMA}, str in_fp32) -> Tensor[]",
    _backward_operator,
    lambda *arguments: _backward_operator(*arguments, is_fake=True),
)
register(
    "layer_backward_into",
    f"({LAYER.schema_that_changes_buffers()}, {_BACKWARD_SCHEMA}, Tensor(a!)[] gradients) -> ()",
    _backward_into_operator,
    lambda *arguments: None,
)
