"""The operators between values and codes. Unlike the library, they take any number of dimensions."""

import math

import torch
from torch import Tensor

from raggedmm import _native
from raggedmm._bridge.loading import sizes_beside
from raggedmm._bridge.operators import register
from raggedmm._quant.formats import FORMATS


class Codes:
    """What the binding reads of a quantized operand. QuantizedTensor adds the checks and the methods."""

    # Whether it was quantized from a tensor that requires grad. A backward pass through it then raises.
    _cuts_gradient = False
    zero_point: Tensor | None = None

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        format: str,
        global_scale: Tensor | None = None,
        is_prepared: bool = False,
        zero_point: Tensor | None = None,
    ) -> None:
        self.data, self.scale, self.format, self.global_scale = data, scale, format, global_scale
        self.is_prepared, self.is_transposed, self.zero_point = is_prepared, False, zero_point


_native.use_quantized_type(Codes)


def quantize_parts(
    x: Tensor,
    format: str,
    floors: bool,
    given: Tensor | None,
    counts: Tensor | None,
    group_size: int = 0,
    has_zero_point: bool = False,
    power_of_two_scales: bool = False,
) -> list[Tensor]:
    """The data, the scale, and then a zero point, or a global scale that is not given."""
    parts = _new_parts(x, format, floors, given, counts, group_size, has_zero_point)
    data, scale, *more = parts
    found = more[0] if more else given
    global_scale, zero_point = (None, found) if has_zero_point else (found, None)
    _native.quantize(
        {
            "x": _merged(x, x.dim()),
            "data": _merged_codes(Codes(data, scale, format, global_scale, False, zero_point)),
            "counts": sizes_beside(x, counts),
            "floors_scales": floors,
            "has_global_scale": given is not None,
            "power_of_two_scales": power_of_two_scales,
        }
    )
    return parts


def prepared(data: Tensor, format: str) -> Tensor:
    out = data.new_empty(data.shape)
    _native.prepare(_merged(data, data.dim()), _merged(out, data.dim()), FORMATS[format].is_integer)
    return out


def _new_parts(
    x: Tensor,
    format: str,
    floors: bool,
    given: Tensor | None,
    counts: Tensor | None,
    group_size: int = 0,
    has_zero_point: bool = False,
    power_of_two_scales: bool = False,
) -> list[Tensor]:
    facts = FORMATS[format]
    if facts.is_integer:
        facts = facts._replace(block_columns=group_size, scale_dtype=x.dtype)
    parts = [
        x.new_empty((*x.shape[:-1], x.shape[-1] // facts.codes_in_byte()), dtype=facts.data_dtype()),
        x.new_empty(facts.scale_shape(tuple(x.shape)), dtype=facts.scale_dtype),
    ]
    if facts.has_global_scale and given is None:
        parts.append(x.new_empty(x.shape[:-2], dtype=torch.float32))
    if has_zero_point:
        parts.append(torch.empty_like(parts[1], dtype=torch.uint8))
    return parts


def _new_values(
    data: Tensor,
    scale: Tensor,
    format: str,
    global_scale: Tensor | None,
    is_prepared: bool,
    dtype: torch.dtype,
    zero_point: Tensor | None = None,
) -> Tensor:
    return data.new_empty((*data.shape[:-1], data.shape[-1] * FORMATS[format].codes_in_byte()), dtype=dtype)


def _dequantize(
    data: Tensor,
    scale: Tensor,
    format: str,
    global_scale: Tensor | None,
    is_prepared: bool,
    dtype: torch.dtype,
    zero_point: Tensor | None = None,
) -> Tensor:
    values = _new_values(data, scale, format, global_scale, is_prepared, dtype)
    codes = _merged_codes(Codes(data, scale, format, global_scale, is_prepared, zero_point))
    _native.dequantize({"x": _merged(values, data.dim()), "data": codes})
    return values


def _merged(tensor: Tensor, rank: int) -> Tensor:
    """With one dimension for all that come before the matrices of a tensor of `rank`."""
    if rank <= 3:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[: rank - 2]), *tensor.shape[rank - 2 :])


def _merged_codes(codes: Codes) -> Codes:
    rank = codes.data.dim()
    codes.data, codes.scale = _merged(codes.data, rank), _merged(codes.scale, rank)
    if codes.zero_point is not None:
        codes.zero_point = _merged(codes.zero_point, rank)
    if codes.global_scale is not None and codes.global_scale.dim() > 1:
        codes.global_scale = codes.global_scale.flatten()
    return codes


register(
    "quantize",
    "(Tensor x, str format, bool floors, Tensor? global_scale, Tensor? counts, "
    "SymInt group_size=0, bool has_zero_point=False, bool power_of_two_scales=False) -> Tensor[]",
    quantize_parts,
    _new_parts,
)
register(
    "dequantize",
    "(Tensor data, Tensor scale, str format, Tensor? global_scale, bool is_prepared, "
    "ScalarType dtype, Tensor? zero_point=None) -> Tensor",
    _dequantize,
    _new_values,
)
