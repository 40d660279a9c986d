"""The layer round an activation that only Python can compute. It rounds where the fused layer does."""

from typing import Any

import torch
from torch import Tensor

from raggedmm._bridge.checks import check_memory
from raggedmm._bridge.operators import require_one_device
from raggedmm._bridge.tuning import without_variant
from raggedmm._gemm.autograd import differentiable_product
from raggedmm._gemm.operands import is_quantized, items_of, shape_of, transposed
from raggedmm._gemm.product import sizes_of
from raggedmm._gemm.slots import Call
from raggedmm._moe.buffers import asked_buffer, refuse_overlaps
from raggedmm._moe.dispatch import combine, dispatch
from raggedmm._moe.passes import LAYER, WEIGHTS
from raggedmm._moe.reordering import in_stored_order
from raggedmm._moe.slabs import with_ids_for_slabs
from raggedmm._quant.formats import FORMATS


def unfused_layer(call: Call) -> Tensor:
    require_one_device(LAYER.named_tensors(call))
    _check_shapes(call)
    refuse_overlaps(call)
    call = with_ids_for_slabs(call)
    x, weight_on_input = call["x"], call["weight_on_input"]
    scales = call.get("activation_scales")
    experts, _, features = shape_of(call["down"])
    shared = {name: call.get(name) for name in ("offs", "counts", "activation_format")}
    shared["tuning"] = without_variant(call["tuning"])

    def project(rows: Tensor, name: str) -> Tensor:
        order = call.get(f"{name}_columns")  # Adapters keep the model's order.
        ordered = rows if order is None else in_stored_order(rows, order, shared)
        own = {"mat_a": ordered, "mat_b": transposed(call[name]), "bias": call[name + "_bias"], **shared}
        own |= {
            "cast_to": call.get("cast_to") if call.get("recipe") is None else x.dtype,
            "recipe": call.get("recipe"),
            "activation_scale": None if scales is None else scales[1 if name == "down" else 0],
            "grad_buffer": _buffer_of(call, name),
            "delay": call.get("delay"),
        }
        if call.get(f"{name}_a") is None:
            return differentiable_product(own)
        plain = shared | {"activation_format": None, "cast_to": x.dtype}
        narrow = differentiable_product({"mat_a": rows, "mat_b": call[f"{name}_a"].mT, **plain})
        update = {"mat_a": narrow * call[f"{name}_scale"], "mat_b": call[f"{name}_b"].mT, **plain}
        in_fp32 = {"out_dtype": torch.float32}
        return (differentiable_product(own | in_fp32) + differentiable_product(update | in_fp32)).to(x.dtype)

    def run_experts(rows: Tensor) -> Tensor:
        pre = project(rows, "gate_up")
        if call.get("up") is not None:
            pre = torch.cat((pre, project(rows, "up")), dim=1)
        activations = call["activation"](pre)
        _check_activations(activations, (pre.shape[0], features))
        return project(activations.to(x.dtype), "down")

    if "topk_ids" in call:
        weights = call["topk_weights"]
        limits = {name: call.get(name) for name in ("expert_map", "capacity")}
        rows, row_of_pair, shared["offs"] = dispatch(
            x, call["topk_ids"], weights if weight_on_input else None, experts, **limits
        )
        return _combine(call, run_experts(rows), row_of_pair, None if weight_on_input else weights)
    if call["row_weights"] is None:
        return _plus_addend(call, run_experts(x))
    for name in ("x", "row_weights", "offs", "counts"):
        if isinstance(call[name], Tensor):
            check_memory(name, call[name])
    scale = _weights_of_used_rows(call["row_weights"], x, sizes_of(call), call["offs"] is not None)
    return _plus_addend(
        call, run_experts((x * scale).to(x.dtype)) if weight_on_input else run_experts(x) * scale
    )


def _plus_addend(call: Call, sums: Tensor) -> Tensor:
    return (sums if call.get("addend") is None else sums + call["addend"]).to(call["x"].dtype)


def _combine(call: Call, rows: Tensor, row_of_pair: Tensor, weights: Tensor | None) -> Tensor:
    """Each addend becomes one more slot."""
    terms = [(call.get("shared_output"), call.get("shared_weights")), (call.get("addend"), None)]
    for values, scale in [(values, scale) for values, scale in terms if values is not None]:
        tokens, pairs = row_of_pair.shape[0], row_of_pair.numel()
        ones = rows.new_ones((tokens, row_of_pair.shape[1] + 1), dtype=torch.float32)
        own_rows = torch.arange(pairs, pairs + tokens, dtype=torch.int32, device=rows.device)
        rows = torch.cat((torch.nn.functional.pad(rows, (0, 0, 0, pairs - rows.shape[0])), values))
        row_of_pair = torch.cat((row_of_pair, own_rows[:, None]), dim=1)
        earlier = ones[:, 1:] if weights is None else weights.float()
        weights = torch.cat((earlier, ones[:, :1] if scale is None else scale[:, None]), dim=1)
    return combine(rows, row_of_pair, weights)


def _buffer_of(call: Call, name: str) -> Any:
    """Transposed, as the weights are."""
    own = {key: call.get(key) for key in (*WEIGHTS, f"{name}_buffer")}

    def ask() -> Any:
        buffer = asked_buffer(own, name)
        if callable(own[f"{name}_buffer"]):
            refuse_overlaps(own | {f"{name}_buffer": buffer})
        return None if buffer is None else transposed(buffer)

    return ask if callable(own[f"{name}_buffer"]) else ask()


def _weights_of_used_rows(row_weights: Tensor, x: Tensor, sizes: Any, cumulative: bool) -> Tensor:
    """[rows, 1] in FP32, and zero for the rows of no group, whose weights may be NaN."""
    if row_weights.shape != x.shape[:1]:
        raise ValueError(f"row_weights has shape {list(row_weights.shape)}, expected [{x.shape[0]}]")
    summands = sizes[-1:] if cumulative else sizes
    used_rows = summands.sum() if isinstance(summands, Tensor) else sum(summands)
    return torch.where(torch.arange(x.shape[0], device=x.device) < used_rows, row_weights.float(), 0)[:, None]


def _check_shapes(call: Call) -> None:
    x, experts = call["x"], shape_of(call["down"])[0]
    if is_quantized(x):
        raise ValueError("x is quantized, expected plain values for a callable activation")
    if call.get("capacity") is not None and "topk_ids" not in call and call.get("slab_rows") is None:
        raise ValueError(f"capacity is {call['capacity']}, expected none for rows that are sorted")
    for name in ("addend", "out"):
        if (own := call.get(name)) is not None and (own.shape, own.dtype) != (x.shape, x.dtype):
            raise ValueError(
                f"{name} has shape {list(own.shape)} and dtype {own.dtype}, "
                f"expected {list(x.shape)} and {x.dtype}"
            )
    for name in [name for name in WEIGHTS if call.get(name) is not None]:
        if is_quantized(call[name]) and x.dtype not in FORMATS[items_of(call[name])[0].format].row_dtypes():
            raise ValueError(
                f"x has dtype {x.dtype} and {name} is quantized, expected bfloat16, or for int4 float16"
            )
        shape = shape_of(call[name])
        if len(shape) != 3 or shape[1 if name == "down" else 2] != x.shape[1] or shape[0] != experts:
            sides = f"{x.shape[1]}, I" if name == "down" else f"any width, {x.shape[1]}"
            raise ValueError(
                f"{name} has shape {shape}, expected [{experts}, {sides}], with x of shape {list(x.shape)}"
            )


def _check_activations(activations: object, shape: tuple[int, int]) -> None:
    if not isinstance(activations, Tensor):
        raise TypeError(f"activation returned {type(activations).__name__}, expected a Tensor")
    if activations.shape != shape:
        raise ValueError(
            f"activation returned shape {list(activations.shape)}, expected {list(shape)} to match down"
        )
