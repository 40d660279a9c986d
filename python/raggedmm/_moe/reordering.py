"""Weights whose columns lie in another order for each expert, as GPTQ's activation order leaves them."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from raggedmm._bridge.checks import LIST_TYPES, check_memory, check_type
from raggedmm._bridge.operators import is_observed
from raggedmm._gemm.operands import is_quantized, shape_of
from raggedmm._gemm.product import product
from raggedmm._gemm.slots import Call

ColumnOrder = tuple[Tensor | tuple[Tensor | None, Tensor | None] | None, Tensor | None]

# No kernel gathers columns, so these layers run unfused, and PyTorch computes their activation.
_CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}
_CURVE_OF_GATE = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def separate_orders(call: Call) -> None:
    """Gives each checked weight its order, and makes the activation a callable."""
    orders = call["column_order"]
    if not isinstance(orders, LIST_TYPES) or len(orders) != 2:
        raise TypeError(f"column_order is {type(orders).__name__}, expected a pair: gate_up's and down's")
    if is_quantized(call["x"]):
        raise ValueError("x is quantized, expected plain values with a column_order")
    first, has_up = orders[0], call.get("up") is not None
    if isinstance(first, LIST_TYPES) and (len(first) != 2 or not has_up):
        raise ValueError(
            f"column_order[0] has {len(first)} items, expected a Tensor, or a pair if gate_up is one"
        )
    gate, up = first if isinstance(first, LIST_TYPES) else (first, first if has_up else None)
    for owner, name, order in (("gate_up", "[0]", gate), ("up", "[0]", up), ("down", "[1]", orders[1])):
        if order is not None:
            call[f"{owner}_columns"] = _checked(
                f"column_order{name}", order, shape_of(call[owner]), call["x"]
            )
    if isinstance(call["activation"], str):
        call["activation"], call["limit"] = _as_callable(call), None


def in_stored_order(rows: Tensor, order: Tensor, sizes: Call) -> Tensor:
    """Each row with its elements in the order of its expert's columns. `sizes` has `offs` or `counts`."""
    # A product takes every form of sizes, on the device, and gives zero for the rows of no expert.
    numbers = torch.arange(order.shape[0], dtype=torch.float32, device=rows.device).view(-1, 1, 1)
    ones = numbers.new_ones((rows.shape[0], 1))
    experts = product({"mat_a": ones, "mat_b": numbers, "offs": sizes["offs"], "counts": sizes["counts"]})
    return rows.gather(1, order.index_select(0, experts[:, 0].long()))


def _checked(name: str, order: Tensor, weights: list[int], x: Tensor) -> Tensor:
    check_type(name, order, Tensor)
    expected = [weights[0], weights[-1]]
    if list(order.shape) != expected or order.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{name} has shape {list(order.shape)} and dtype {order.dtype}, "
            f"expected {expected} and int32 or int64"
        )
    if order.device != x.device:
        raise ValueError(f"{name} is on {order.device}, expected {x.device}, where x is")
    check_memory(name, order)
    # To read one on a GPU would wait for it, so there it is only kept within the rows.
    is_readable = order.is_cpu and not torch.compiler.is_compiling() and not is_observed([order])
    if is_readable and (order.sort().values != torch.arange(expected[1], device="cpu")).any():
        raise ValueError(
            f"{name} repeats or lacks a column, expected 0 to {expected[1] - 1} once in each row"
        )
    return order.long().clamp(0, expected[1] - 1)


def _as_callable(call: Call) -> Callable[[Tensor], Tensor]:
    name, limit = call["activation"], call["limit"]
    if name not in _CURVES and name not in _CURVE_OF_GATE:
        raise ValueError(
            f"activation is {name!r} and column_order is given, "
            f"expected one of {(*_CURVE_OF_GATE, *_CURVES)}, or a callable"
        )
    if call["gate_up_order"] != "gate_first" or call["alpha"] is not None:
        raise ValueError("column_order is given, expected no gate_up_order or alpha with it, but a callable")
    if limit is not None and (name in _CURVES or not limit > 0):
        raise ValueError(f"limit is {limit}, expected a positive number, and none for an ungated activation")
    return functools.partial(_activate, name, limit)


def _activate(name: str, limit: float | None, preactivations: Tensor) -> Tensor:
    if name in _CURVES:
        return _CURVES[name](preactivations.float())
    gate, up = preactivations.float().chunk(2, 1)
    if limit is not None:  # Whether clamp passes a gradient at the limit itself depends on PyTorch's version.
        gate, up = (
            gate.where(~(gate > limit), limit),
            up.where(~(up.abs() > limit), limit * up.detach().sign()),
        )
    return _CURVES[_CURVE_OF_GATE[name]](gate) * up
