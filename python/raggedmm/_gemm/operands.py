"""An operand: a Tensor or a QuantizedTensor, or a list of either that stands for a 3-D one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raggedmm._bridge.checks import as_stack, autocast, check_type
from raggedmm._bridge.layouts import is_column_major, readable, readable_list
from raggedmm._quant.formats import FORMATS
from raggedmm._quant.tensor import QuantizedTensor, from_parts, parts_of, readable_codes, traits_of

Operand = Any


def items_of(operand: Operand) -> list[Any]:
    return operand if isinstance(operand, list) else [operand]


def is_quantized(operand: Operand) -> bool:
    if isinstance(operand, list | tuple):
        return len(operand) > 0 and isinstance(operand[0], QuantizedTensor)
    return isinstance(operand, QuantizedTensor)


def dtype_of_result(rows: Operand) -> torch.dtype:
    return torch.bfloat16 if is_quantized(rows) else items_of(rows)[0].dtype


def shape_of(operand: Operand) -> list[int]:
    return [len(operand), *operand[0].shape] if isinstance(operand, list) else list(operand.shape)


def transposed(operand: Operand) -> Operand:
    return [each.mT for each in operand] if isinstance(operand, list) else operand.mT


def unstacked(gradient: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    """For a list: views, unless they would keep the gradients of its frozen matrices alive."""
    if False not in needs:
        return list(gradient.unbind())
    return [gradient[index].clone() if is_needed else None for index, is_needed in enumerate(needs)]


def under_autocast(operand: Operand) -> Operand:
    if isinstance(operand, list):
        return [under_autocast(each) for each in operand]
    return autocast(operand) if isinstance(operand, Tensor) else operand


def is_in_fp32(operand: Operand) -> bool:
    return all(isinstance(each, Tensor) and each.dtype == torch.float32 for each in items_of(operand))


def cast(operand: Operand, dtype: torch.dtype) -> Operand:
    """FP32 master weights, in the dtype that they are multiplied in. Any other operand stays."""
    if not is_in_fp32(operand):
        return operand
    return [each.to(dtype) for each in operand] if isinstance(operand, list) else operand.to(dtype)


def with_byte_scales(operand: Operand) -> Operand:
    """Inductor fails on an operator that changes one argument and has E8M0 in another."""
    parts, form = flatten(operand)
    return unflatten(
        [each.view(torch.uint8) if each.dtype == torch.float8_e8m0fnu else each for each in parts], form
    )


def made_readable(operand: Operand, *, column_major: bool = False) -> Operand:
    """The groups split one dimension of a 2-D operand, so `column_major` must make the other contiguous."""
    if is_quantized(operand):
        copies = [readable_codes(each) for each in items_of(operand)]
        return copies if isinstance(operand, list) else copies[0]
    if isinstance(operand, list):
        return readable_list(operand)
    return readable(operand, column_major=is_column_major(operand) if operand.dim() == 3 else column_major)


def flatten(operand: Operand) -> tuple[list[Tensor], str]:
    """Its tensors, and its form: words that tell how they make it up."""
    if isinstance(operand, Tensor):
        return [operand], "tensor"
    if operand is None:
        return [], "none"
    form = "list" if isinstance(operand, list) else "tensor"
    if not is_quantized(operand):
        return operand, form
    items = items_of(operand)
    format, is_prepared, is_transposed, _ = traits_of(items[0])
    form += " " + format + (" prepared" if is_prepared else "") + (" transposed" if is_transposed else "")
    form += "" if items[0].zero_point is None else " asymmetric"
    return [part for each in items for part in parts_of(each)], form


def unflatten(tensors: Sequence[Tensor], form: str) -> Operand:
    if form == "tensor":
        return tensors[0]
    if form == "none":
        return None
    kind, *words = form.split()
    if not words:
        return list(tensors)
    traits = words[0], "prepared" in words, "transposed" in words, False
    step = 3 if FORMATS[words[0]].has_global_scale or "asymmetric" in words else 2
    items = [from_parts(tensors[start : start + step], traits) for start in range(0, len(tensors), step)]
    return items if kind == "list" else items[0]


def as_operand(name: str, value: Any, *, is_transposed: bool = False) -> Operand:
    """Checks a user's. `is_transposed` says that the reduction comes before the last dimension."""
    if not is_quantized(value):
        return as_stack(name, value)
    tensors = [value] if isinstance(value, QuantizedTensor) else list(value)
    first = tensors[0]
    for index, each in enumerate(tensors):
        where = name if each is value else f"{name}[{index}]"
        check_type(where, each, QuantizedTensor)
        if each.is_transposed != is_transposed:
            advice = "store it as [..., N, K], and pass w.mT" if is_transposed else "pass it without .mT"
            raise ValueError(
                f"{where} has blocks that do not run along the reduction, expected them to: {advice}"
            )
        if not 2 <= each.data.dim() <= (3 if each is value else 2):
            raise ValueError(
                f"{where} has {each.data.dim()} dimensions, expected {'2 or 3' if each is value else 2}"
            )
        if (each.format, each.is_prepared) != (first.format, first.is_prepared):
            raise ValueError(f"{where} differs from {name}[0], expected one format, and all prepared or none")
        if (each.zero_point is None) != (first.zero_point is None):
            raise ValueError(f"{where} differs from {name}[0], expected zero points for all or for none")
    return value if first is value else tensors


def guard_cut_gradients(result: Tensor, operands: list[Operand]) -> Tensor:
    """Makes a backward pass raise if an operand was quantized from a tensor that requires grad."""
    items = [each for operand in operands if is_quantized(operand) for each in items_of(operand)]
    if not any(each._cuts_gradient for each in items) or not result.requires_grad:
        return result
    # Inference is right as it is, so only a backward pass raises. A compiled one cannot.
    if torch.compiler.is_compiling():
        _refuse_gradient()
    result.register_hook(_refuse_gradient)
    return result


def _refuse_gradient(*_: Tensor) -> None:
    raise RuntimeError(
        "quantize has no gradient, and an operand came from a tensor that requires grad, "
        "expected quantize(x.detach(), ...) if that is to stay frozen"
    )
