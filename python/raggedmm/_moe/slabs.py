"""Rows that come in slabs, [E, most rows, H], as all-to-all libraries deliver them."""

from typing import Any

import torch
from torch import Tensor

from raggedmm._gemm.operands import is_quantized, shape_of
from raggedmm._gemm.product import product
from raggedmm._gemm.slots import Call
from raggedmm._quant.formats import FORMATS
from raggedmm._quant.tensor import QuantizedTensor, from_parts, traits_of


def flatten_slabs(call: Call) -> None:
    """The library takes them as one matrix."""
    shape = list(call["x"].shape)
    if call["counts"] is None:
        raise ValueError(f"x has shape {shape} and offs is given, expected counts for slabs")
    for name, expected in (("row_weights", shape[:2]), ("addend", shape), ("out", shape)):
        if not isinstance(tensor := call[name], Tensor):
            continue
        if list(tensor.shape) != expected:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {expected}")
        if name == "out" and min(shape[:2]) > 1 and tensor.stride(0) != shape[1] * tensor.stride(1):
            raise ValueError(
                f"out has strides {list(tensor.stride())}, expected slabs with no gaps between them"
            )
        call[name] = tensor.flatten(0, 1)
    call["x"] = _flat_codes(call["x"]) if is_quantized(call["x"]) else call["x"].flatten(0, 1)
    call["slab_rows"] = shape[1] or None


def _flat_codes(x: QuantizedTensor) -> QuantizedTensor:
    if FORMATS[x.format].block_rows != 1 or (x.global_scale is not None and x.global_scale.numel() != 1):
        raise ValueError(f"x is {x.format} with a scale for each slab, expected scales for each row")
    return from_parts((x.data.flatten(0, 1), x.scale.flatten(0, 1), x.global_scale), traits_of(x))


def with_ids_for_slabs(call: Call) -> Call:
    """The same call with an id for each row, for the paths that Python runs."""
    if call.get("slab_rows") is None:
        return call
    x, experts, weights = call["x"], shape_of(call["down"])[0], call["row_weights"]
    if x.shape[0] != experts * call["slab_rows"]:
        raise ValueError(
            f"x has {x.shape[0] // call['slab_rows']} slabs, expected one for each of {experts} experts"
        )
    # The product checks the counts, and zeroes exactly the unused rows.
    ones = x.new_ones((experts, call["slab_rows"], 1), dtype=torch.float32)
    numbers = torch.arange(1, experts + 1, dtype=torch.float32, device=x.device).view(-1, 1, 1)
    ids = product({"mat_a": ones, "mat_b": numbers, "counts": call["counts"]}).int().view(-1, 1) - 1
    others: dict[str, Any] = dict.fromkeys(("counts", "row_weights", "slab_rows"))
    return call | others | {"topk_ids": ids, "topk_weights": None if weights is None else weights[:, None]}
