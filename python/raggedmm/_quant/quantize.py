"""The public quantize."""

from typing import Literal

import torch
from torch import Tensor

from raggedmm._bridge.checks import check_extents, check_type
from raggedmm._bridge.operators import is_observed
from raggedmm._quant.checks import VALUE_DTYPES, checked_global_scale, frozen
from raggedmm._quant.conversions import quantize_parts
from raggedmm._quant.formats import Format, format_named
from raggedmm._quant.tensor import QuantizedTensor


def quantize(
    x: Tensor,
    format: str,
    *,
    rounding: Literal["up", "floor"] = "up",
    global_scale: Tensor | float | None = None,
    counts: Tensor | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    power_of_two_scales: bool = False,
) -> QuantizedTensor:
    """Quantizes each matrix of `x`, with blocks along its last dimension.

    The CPU and a GPU give the same bytes. A block of zeros stays zero. A block that holds a NaN or an
    infinity gets a scale of NaN, and so is all NaN. In "fp8_tensor", only that element is.

    It has no gradient. If `x` requires one, it warns, and a backward pass through the result raises.

    Args:
        x: [..., R, K], in BF16, FP16 or FP32.
        format: One of those of `QuantizedTensor`.
        rounding: Of MX scales: "up" never clips, and "floor" is the OCP rule.
        global_scale: For "nvfp4": a calibrated one, in place of each matrix's own.
        counts: For a [G, R, K] `x`: each matrix's valid rows. The others count as zeros.
        group_size: For "int4": 32, which is the default, 64, 128 or K. Its scales have the dtype of `x`.
        symmetric: For "int4": if False, each group gets a zero point.
        power_of_two_scales: For "fp8_1x128", "fp8_128x128" and "fp8_row": rounds the scales up to those.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has the wrong dtype, shape, device or value.
    """
    check_type("x", x, Tensor)
    facts = format_named("format", format)
    if x.dtype not in VALUE_DTYPES:
        raise ValueError(f"x has dtype {x.dtype}, expected bfloat16, float16 or float32")
    if x.dim() < 2 or (counts is not None and x.dim() != 3):
        expected = "2 or more dimensions" if counts is None else "3 dimensions with counts"
        raise ValueError(f"x has shape {list(x.shape)}, expected {expected}")
    check_extents("x", x)
    facts.check_width("x", tuple(x.shape))
    if rounding not in ("up", "floor"):
        raise ValueError(f"rounding is {rounding!r}, expected 'up' or 'floor'")
    if counts is not None:
        check_type("counts", counts, Tensor)
    given = checked_global_scale(global_scale, facts, x)
    tensors = [each for each in (x, counts, given) if each is not None]
    function = torch.ops.raggedmm.quantize.default if is_observed(tensors) else quantize_parts
    group_size = _checked_group_size(group_size, symmetric, facts, x.shape[-1])
    data, scale, *more = function(
        frozen("x", x),
        format,
        rounding == "floor",
        given,
        counts,
        group_size,
        not symmetric,
        bool(power_of_two_scales),
    )
    last = more[0] if more else given
    global_scale, zero_point = (last, None) if symmetric else (None, last)
    result = QuantizedTensor(data, scale, format, global_scale, zero_point=zero_point)
    if x.requires_grad and torch.is_grad_enabled():
        result._cuts_gradient = True
    return result


def _checked_group_size(given: int | None, symmetric: bool, facts: Format, columns: int) -> int:
    check_type("symmetric", symmetric, bool)
    if not facts.is_integer:
        if given is not None or not symmetric:
            name = "symmetric" if given is None else "group_size"
            raise ValueError(f"{name} is set for {facts.name}, expected that for int4 only")
        return 0
    size = facts.block_columns if given is None else given
    check_type("group_size", size, int)
    if size not in facts.group_sizes(columns):
        raise ValueError(
            f"group_size is {size}, expected one of {facts.group_sizes(columns)} for a K of {columns}"
        )
    return size
