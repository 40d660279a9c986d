"""The operands of FP8 training: weights in both directions, and transposed rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raggedmm import _native
from raggedmm._bridge.checks import as_sizes, check_extents, check_type
from raggedmm._bridge.operators import is_observed, register
from raggedmm._quant.checks import frozen
from raggedmm._quant.conversions import Codes
from raggedmm._quant.formats import FORMATS
from raggedmm._quant.tensor import QuantizedTensor, from_parts

ROWS, SQUARES, MX = "fp8_1x128", "fp8_128x128", "mxfp8"
MASTER_DTYPES = (torch.bfloat16, torch.float32)
_BLOCK = FORMATS[ROWS].block_columns


def quantize_columns(
    x: Tensor,
    format: str = ROWS,
    *,
    offs: Tensor | Sequence[int] | None = None,
    counts: Tensor | Sequence[int] | None = None,
    power_of_two_scales: bool = False,
) -> tuple[QuantizedTensor, Tensor]:
    """Quantizes an operand of a weight gradient, with blocks down its columns that never span two groups.

    Each group is padded with zeros to a multiple of 128. So with `a, ends = quantize_columns(dy, offs=offs)`
    and `b` likewise from x, `grouped_mm(a.mT, b, offs=ends)` is each group's `dy.T @ x`.

    Args:
        x: [R, C], in BF16; or in FP32, which is rounded to that first.
        format: "fp8_1x128", "fp8_128x128" or "mxfp8".
        offs: Where each group's rows end, as for `grouped_mm`.
        counts: How many each has, in place of `offs`.
        power_of_two_scales: Rounds FP32 scales up to those.

    Returns:
        The padded rows, [at most R + 127 G, C], and where each group ends among them, as int32.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has the wrong dtype, shape, device or value.
    """
    check_type("x", x, Tensor)
    if x.dim() != 2 or x.dtype not in MASTER_DTYPES:
        raise ValueError(
            f"x has shape {list(x.shape)} and dtype {x.dtype}, expected 2 dimensions of bfloat16 or float32"
        )
    check_extents("x", x)
    if format not in (ROWS, SQUARES, MX):
        raise ValueError(f"format is {format!r}, expected {ROWS!r}, {SQUARES!r} or {MX!r}")
    if (offs is None) == (counts is None):
        raise ValueError(
            f"offs and counts are both {'missing' if offs is None else 'given'}, expected one of them"
        )
    sizes = as_sizes("counts", counts) if offs is None else as_sizes("offs", offs)
    result, ends = columns_of(frozen("x", x), format, sizes, offs is not None, bool(power_of_two_scales))
    result._cuts_gradient = x.requires_grad and torch.is_grad_enabled()
    return result, ends


def columns_of(
    x: Tensor, format: str, sizes: Tensor | list[int] | None, are_offs: bool, power_of_two_scales: bool
) -> tuple[QuantizedTensor, Tensor]:
    given, listed = (sizes, None) if isinstance(sizes, Tensor) else (None, sizes)
    is_seen = is_observed([x] if given is None else [x, given])
    function = torch.ops.raggedmm.quantize_columns.default if is_seen else _quantize_columns
    *parts, ends = function(x.detach(), format, given, listed, are_offs, power_of_two_scales)
    return from_parts(parts, (format, False, True, False)), ends


def cast_weights(
    weights: Tensor | list[Tensor], transposes: bool, power_of_two_scales: bool, format: str = SQUARES
) -> list[Tensor]:
    """The scales, the codes, and if it `transposes` those in column-major order. A list's are stacked.

    In MXFP8 the last have blocks down their columns, and so are followed by scales of their own.
    """
    items = [each.detach() for each in (weights if isinstance(weights, list) else [weights])]
    function = torch.ops.raggedmm.cast_weights.default if is_observed(items) else _cast_weights
    parts: list[Tensor] = function(items, isinstance(weights, list), transposes, power_of_two_scales, format)
    return parts


def backward_parts(parts: list[Tensor]) -> list[Tensor]:
    """Of those, the scales and the codes for an input gradient."""
    scale, _, codes, *own_scale = parts
    return [own_scale[0] if own_scale else scale, codes]


def as_quantized(scale: Tensor, data: Tensor, format: str, is_backward: bool = False) -> QuantizedTensor:
    is_turned = is_backward and format == MX
    return from_parts((data.mT if is_turned else data, scale), (format, False, is_turned, False))


def _new_codes(like: Tensor, groups: int, rows: int, columns: int, *, is_column_major: bool) -> Tensor:
    """With lines that TMA can read."""
    lines, length = (columns, rows) if is_column_major else (rows, columns)
    pitch = (length + _native.TMA_ALIGNMENT - 1) // _native.TMA_ALIGNMENT * _native.TMA_ALIGNMENT
    strides = (lines * pitch, 1, pitch) if is_column_major else (lines * pitch, pitch, 1)
    return like.new_empty_strided((groups, rows, columns), strides, dtype=torch.float8_e4m3fn)


def _new_scales(like: Tensor, format: str, shape: tuple[int, ...]) -> Tensor:
    """E8M0 comes as bytes, which Inductor can handle, in rows of whole words, which a GPU loads fastest."""
    sides = FORMATS[format].scale_shape(shape)
    if format != MX:
        return like.new_empty(sides, dtype=torch.float32)
    return like.new_empty((*sides[:-1], (sides[-1] + 3) // 4 * 4), dtype=torch.uint8)[..., : sides[-1]]


def _new_casts(
    weights: list[Tensor], is_list: bool, transposes: bool, _: bool, format: str = SQUARES
) -> list[Tensor]:
    first = weights[0]
    groups, rows, columns = shape = (len(weights), *first.shape) if is_list else tuple(first.shape)
    orders = (False, True) if transposes else (False,)
    return [
        _new_scales(first, format, shape),
        *[_new_codes(first, *shape, is_column_major=each) for each in orders],
        *([_new_scales(first, format, (groups, columns, rows))] if transposes and format == MX else []),
    ]


def _cast_weights(
    weights: list[Tensor], is_list: bool, transposes: bool, power_of_two_scales: bool, format: str = SQUARES
) -> list[Tensor]:
    parts = _new_casts(weights, is_list, transposes, power_of_two_scales, format)
    _native.cast_weights(
        {
            "weights": weights if is_list else weights[0],
            "scale": parts[0],
            "data": parts[1],
            "transposed": parts[2].mT if transposes else None,
            "transposed_scale": parts[3] if len(parts) > 3 else None,
            "format": format,
            "power_of_two_scales": power_of_two_scales,
        }
    )
    return parts


def _new_columns(
    x: Tensor, format: str, sizes: Tensor | None, listed: list[int] | None, *_: bool
) -> list[Tensor]:
    groups = len(listed or ()) if sizes is None else sizes.numel()
    shape = x.shape[1], (x.shape[0] + (_BLOCK - 1) * groups) // _BLOCK * _BLOCK
    lines, blocks = FORMATS[format].scale_shape(shape)
    return [
        x.new_empty(shape, dtype=torch.float8_e4m3fn),
        # As a product reads them.
        _new_scales(x, format, shape)
        if format == MX
        else x.new_empty_strided((lines, blocks), (1, lines), dtype=torch.float32),
        x.new_empty(groups, dtype=torch.int32),
    ]


def _quantize_columns(
    x: Tensor,
    format: str,
    sizes: Tensor | None,
    listed: list[int] | None,
    are_offs: bool,
    power_of_two_scales: bool,
) -> list[Tensor]:
    data, scale, ends = _new_columns(x, format, sizes, listed)
    _native.quantize_columns(
        {
            "x": x,
            "offs" if are_offs else "counts": listed if sizes is None else sizes,
            "data": Codes(data, scale, format),
            "padded_offs": ends,
            "power_of_two_scales": power_of_two_scales,
        }
    )
    return [data, scale, ends]


register(
    "cast_weights",
    "(Tensor[] weights, bool is_list, bool transposes, bool power_of_two_scales, "
    f'str format="{SQUARES}") -> Tensor[]',
    _cast_weights,
    _new_casts,
)
register(
    "quantize_columns",
    "(Tensor x, str format, Tensor? counts, SymInt[]? listed, bool are_offs, bool power_of_two_scales)"
    " -> Tensor[]",
    _quantize_columns,
    _new_columns,
)
