"""The engines' layouts of INT4 experts: words of eight codes, as each producer packs them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raggedmm._quant.tensor import QuantizedTensor
from raggedmm.integrations.engines.layouts import Layout, UnsupportedError

_GROUP_SIZES = (32, 64, 128)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of each column in its word


def compressed(
    bits: int, group_size: int | None, is_symmetric: bool, order: str | None, *, is_transposed: bool
) -> Layout:
    if order not in (None, "weight", "static"):
        raise UnsupportedError("the weights' columns are reordered")
    names = ("weight_packed", "weight_scale", "weight_zero_point")[: 2 if is_symmetric else 3]
    return _layout(bits, group_size, names, functools.partial(_packed_along_rows, is_transposed))


def gptq(config: Any) -> Layout:
    if config.desc_act or not config.is_sym:
        raise UnsupportedError("the GPTQ weights are asymmetric, or their columns are reordered")
    read = functools.partial(_packed_along_rows, True)
    return _layout(config.weight_bits, config.group_size, ("qweight", "scales"), read)


def awq(config: Any) -> Layout:
    if not config.zero_point:
        raise UnsupportedError("the AWQ weights have no zero points")
    return _layout(config.weight_bits, config.group_size, ("qweight", "scales", "qzeros"), _awq)


def _layout(bits: int, group_size: int | None, names: tuple[str, ...], read: Callable[..., Any]) -> Layout:
    if bits != 4 or group_size not in _GROUP_SIZES:
        raise UnsupportedError(
            f"the weights have {bits} bits in groups of {group_size}, expected 4 in groups of {_GROUP_SIZES}"
        )
    return Layout("INT4", names, read, size_multiple=group_size, dtypes=(torch.bfloat16, torch.float16))


def _packed_along_rows(is_transposed: bool, *parts: Tensor) -> QuantizedTensor:
    words, scale, *zeros = [each.mT.contiguous() if is_transposed else each for each in parts]
    zero_point = _nibbles(zeros[0].mT).flatten(-2).mT.contiguous() if zeros else None
    return QuantizedTensor(words.view(torch.uint8), scale, "int4", zero_point=zero_point)


def _awq(words: Tensor, scale: Tensor, zeros: Tensor) -> QuantizedTensor:
    def unpacked(packed: Tensor) -> Tensor:
        return _nibbles(packed)[..., _AWQ_PLACES].flatten(-2).mT

    data = words.new_empty((len(words), scale.shape[2], words.shape[1] // 2), dtype=torch.uint8)
    for own, codes in zip(data, map(unpacked, words), strict=True):
        own.copy_(codes[:, ::2] | codes[:, 1::2] << 4)
    return QuantizedTensor(data, scale.mT.contiguous(), "int4", zero_point=unpacked(zeros).contiguous())


def _nibbles(words: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 15).to(torch.uint8)
