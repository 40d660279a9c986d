"""Scales in the 128x4 swizzle that block-scaled MMAs read, for kernels of your own."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from raggedmm import _native
from raggedmm._bridge.checks import as_sizes, check_operand
from raggedmm._bridge.loading import as_tensor_list, load_value_on_device, sizes_beside
from raggedmm._bridge.operators import register, require_one_device

# A name's position is its value in raggedmm.h.
_TRANSFORMS = (None, "mxfp8_rowwise", "mxfp8_columnwise", "nvfp4")


def swizzle_scales(scale: Tensor, *, offs: Tensor | Sequence[int] | None = None) -> Tensor:
    """Pads each matrix of one-byte scales with zeros to 128 rows by 4 columns, and swizzles it.

    Args:
        scale: [R, C], which gives a vector, or [G, R, C], which gives one for each matrix.
        offs: Where the groups of an [R, C] `scale` end. Group g then starts at block `start // 128 + g`, of
            `ceil(R / 128) + G - 1` blocks of 128 rows.
    """
    check_operand("scale", scale)
    ends = as_sizes("offs", offs)
    if isinstance(ends, list):
        ends = load_value_on_device(torch.tensor(ends, dtype=torch.int64), device=scale.device).view(
            torch.int64
        )
    require_one_device([("scale", [scale]), ("offs", [] if ends is None else [ends])])
    result: Tensor = torch.ops.raggedmm.swizzle_scales.default(scale, ends)
    return result


def transform_and_load_data_ptrs_on_device(
    transform: Literal["mxfp8_rowwise", "mxfp8_columnwise", "nvfp4"], tensors: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Swizzles matrices of one-byte scales, each of its own shape, into one buffer.

    It takes one launch for every 800 tensors, and a graph keeps the addresses that it captured.

    Args:
        transform: For "mxfp8_columnwise", the scales arrive transposed: [blocks, rows].
        tensors: uint8, or the format's own dtype for scales.

    Returns:
        Each matrix's address, as int64 on their device; and the buffer, as uint8, which you must keep alive.
    """
    if transform not in _TRANSFORMS[1:]:
        raise ValueError(f"transform is {transform!r}, expected one of {_TRANSFORMS[1:]}")
    return _native.transform_and_load(_TRANSFORMS.index(transform), {"tensors": as_tensor_list(tensors)})


def _new_swizzled(scale: Tensor, offs: Tensor | None) -> Tensor:
    *leading, rows, columns = scale.shape
    blocks = (rows + 127) // 128
    if offs is not None:
        blocks = blocks + offs.numel() - 1 if offs.numel() > 0 else 0
    return scale.new_empty((*leading, blocks * ((columns + 3) // 4) * 512))


def _swizzle_scales(scale: Tensor, offs: Tensor | None) -> Tensor:
    out = _new_swizzled(scale, offs)
    _native.swizzle_scales({"scale": scale, "offs": sizes_beside(scale, offs), "out": out.flatten()})
    return out


register("swizzle_scales", "(Tensor scale, Tensor? offs) -> Tensor", _swizzle_scales, _new_swizzled)
