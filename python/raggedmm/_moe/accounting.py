"""Which operators hold products: for selective checkpointing, and for FlopCounterMode.

Group sizes are on the device, so every row counts as used.
"""

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from raggedmm._gemm.grouped_mm_list import PRODUCTS
from raggedmm._gemm.operands import shape_of
from raggedmm._gemm.product import PRODUCT
from raggedmm._gemm.slots import Call
from raggedmm._moe.block import BLOCK
from raggedmm._moe.dispatch import rows_within
from raggedmm._moe.passes import LAYER, SHARED, WEIGHTS, count_rows
from raggedmm._moe.route import ROUTE

_operators = torch.ops.raggedmm


def product_operators() -> list[Any]:
    """The operators whose results selective checkpointing should save, so as to repeat no product."""
    return [getattr(_operators, name).default for name in ("grouped_mm", "grouped_mm_list", "layer", "route")]


def _product_flops(*arguments: Any, **_: Any) -> int:
    call = PRODUCT.call(arguments)
    a_shape, b_shape = shape_of(call["mat_a"]), shape_of(call["mat_b"])
    return 2 * math.prod(a_shape if len(a_shape) == len(b_shape) else a_shape[-2:]) * b_shape[-1]


def _list_flops(*arguments: Any, **_: Any) -> int:
    call = PRODUCTS.call(arguments)
    return sum(2 * a.numel() * b.shape[1] for a, b in zip(call["mats_a"], call["mats_b"], strict=True))


def _matrix_flops(call: Call, names: list[str], rows: int | None = None) -> int:
    rows = count_rows(call) if rows is None else rows
    return sum(2 * rows * math.prod(shape_of(call[name])[1:]) for name in names if call[name] is not None)


def _with_adapter(*names: str) -> list[str]:
    return [name + part for name in names for part in ("", "_a", "_b")]


def _forward_flops(*arguments: Any, **_: Any) -> int:
    return _matrix_flops(LAYER.call(arguments), _with_adapter(*WEIGHTS))


def _flops_of_each_token(call: Call, names: tuple[str, ...]) -> int:
    return sum(
        2 * call["x"].shape[0] * math.prod(shape_of(call[name])) for name in names if call[name] is not None
    )


def _route_flops(*arguments: Any, **_: Any) -> int:
    return _flops_of_each_token(ROUTE.call(arguments), ("router",))


def _block_flops(*arguments: Any, **_: Any) -> int:
    call = BLOCK.call(arguments)
    rows = rows_within(call["x"].shape[0] * call["top_k"], call["capacity"])
    return _flops_of_each_token(call, ("router", "shared_gate", *SHARED)) + _matrix_flops(
        call, _with_adapter(*WEIGHTS), rows
    )


def _backward_flops(*arguments: Any, **_: Any) -> int:
    call, wanted = LAYER.call(arguments), set(arguments[-2].split())
    wanted |= {name for name in WEIGHTS if call[f"{name}_buffer"] is not None}
    # Those that a gradient passes through.
    passed = {f"{name}_b" for name in WEIGHTS if f"{name}_a" in wanted}
    if wanted - {*_with_adapter("down"), "down_bias", "activations"}:
        passed |= {*_with_adapter("down")}
    if "x" in wanted or (call["weight_on_input"] and wanted & {"topk_weights", "row_weights"}):
        passed |= {*_with_adapter("gate_up", "up")}
    return _matrix_flops(call, [*wanted.intersection(_with_adapter(*WEIGHTS)), *passed])


register_flop_formula([_operators.grouped_mm, _operators.grouped_mm_into], get_raw=True)(_product_flops)
register_flop_formula(_operators.grouped_mm_list, get_raw=True)(_list_flops)
register_flop_formula([_operators.layer, _operators.layer_into], get_raw=True)(_forward_flops)
register_flop_formula(_operators.route, get_raw=True)(_route_flops)
register_flop_formula([_operators.block, _operators.block_into], get_raw=True)(_block_flops)
register_flop_formula([_operators.layer_backward, _operators.layer_backward_into], get_raw=True)(
    _backward_flops
)
