"""The public quantize."""

from typing import Literal

import torch
from torch import Tensor

from raggedmm._bridge.checks import check_extents, check_type
from raggedmm._bridge.operators import is_observed
from raggedmm._quant.checks import VALUE_DTYPES, checked_global_scale, frozen
from raggedmm._quant.conversions import quantize_parts
from raggedmm._quant.formats import format_named
from raggedmm._quant.tensor import QuantizedTensor


def quantize(
    x: Tensor,
    format: str,
    *,
    rounding: Literal["up", "floor"] = "up",
    global_scale: Tensor | float | None = None,
    counts: Tensor | None = None,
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
    data, scale, *found = function(frozen("x", x), format, rounding == "floor", given, counts)
    result = QuantizedTensor(data, scale, format, found[0] if found else given)
    if x.requires_grad and torch.is_grad_enabled():
        result._cuts_gradient = True
    return result
