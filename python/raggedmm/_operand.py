"""An operand that may be quantized or a list, and the flat form in which operators take it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from raggedmm._formats import FORMAT_OF_CODE
from raggedmm._layouts import Stack, as_list, readable_codes, readable_scales, readable_stack

NativeScales = tuple[int, int, Stack, Stack | None] | None  # the fields of raggedmm_scales

STACKED = -1


class Operand(NamedTuple):
    """A quantized one has its reduction last, as it is stored."""

    data: Stack
    scale: Stack | None = None
    global_scale: Stack | None = None
    format: int = 0  # as in raggedmm.h; zero for plain values
    is_prepared: int = 0
    cuts_gradient: bool = False  # see QuantizedTensor; operators do not carry it

    @property
    def scales(self) -> NativeScales:
        return None if self.scale is None else (self.format, self.is_prepared, self.scale, self.global_scale)

    def shape(self) -> list[int]:
        """That of its values. PyTorch 2.10 could not compile this as a property."""
        data = self.data
        shape = [len(data), *data[0].shape] if isinstance(data, list) else list(data.shape)
        return [*shape[:-1], shape[-1] * (FORMAT_OF_CODE[self.format].codes_in_byte if self.format else 1)]

    def readable(self) -> "Operand":
        """The same, with a copy of whatever the GPU cannot read in place."""
        if self.scale is None:
            return Operand(readable_stack(self.data))
        data = [readable_codes(each) for each in as_list(self.data)]
        scale = [readable_scales(each) for each in as_list(self.scale)]
        if isinstance(self.data, list):
            return Operand(data, scale, *self[2:])
        return Operand(data[0], scale[0], *self[2:])

    def dequantized(self) -> Stack:
        """In BF16, for a backward pass."""
        if self.scale is None:
            return self.data
        globals_ = None if self.global_scale is None else as_list(self.global_scale)
        values = [
            torch.ops.raggedmm.dequantize.default(
                data,
                scale,
                globals_[index] if globals_ else None,
                self.format,
                self.is_prepared,
                torch.bfloat16,
            )
            for index, (data, scale) in enumerate(zip(as_list(self.data), as_list(self.scale), strict=True))
        ]
        return values if isinstance(self.data, list) else values[0]


def flatten(stacks: Sequence[Stack | None]) -> tuple[list[Tensor], list[int]]:
    """The tensors, and a length for each stack: STACKED, that of its list, or zero if there is none."""
    tensors, lengths = [], []
    for each in stacks:
        if isinstance(each, list):
            tensors.extend(each)
            lengths.append(len(each))
        elif each is None:
            lengths.append(0)
        else:
            tensors.append(each)
            lengths.append(STACKED)
    return tensors, lengths


def unflatten(tensors: Sequence[Tensor], lengths: Sequence[int]) -> list[Stack | None]:
    stacks: list[Stack | None] = []
    start = 0
    for length in lengths:
        if length == STACKED:
            stacks.append(tensors[start])
        else:
            stacks.append(list(tensors[start : start + length]) if length else None)
        start += abs(length)
    return stacks


def flatten_operands(operands: Sequence[Operand | None]) -> tuple[list[Tensor], list[int]]:
    """The tensors, and five integers for each operand."""
    tensors, layout = [], []
    for each in operands:
        own, lengths = flatten((None,) * 3 if each is None else (each.data, each.scale, each.global_scale))
        tensors.extend(own)
        layout.extend([*lengths, 0, 0] if each is None else [*lengths, each.format, each.is_prepared])
    return tensors, layout


def unflatten_operands(tensors: Sequence[Tensor], layout: Sequence[int]) -> list[Operand | None]:
    operands: list[Operand | None] = []
    for start in range(0, len(layout), 5):
        lengths = layout[start : start + 3]
        data, scale, global_scale = unflatten(tensors, lengths)
        tensors = tensors[sum([abs(length) for length in lengths]) :]
        operands.append(
            None if data is None else Operand(data, scale, global_scale, layout[start + 3], layout[start + 4])
        )
    return operands
