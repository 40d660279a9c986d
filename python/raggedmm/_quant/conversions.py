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

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        format: str,
        global_scale: Tensor | None = None,
        is_prepared: bool = False,
        is_transposed: bool = False,
    ) -> None:
        self.data, self.scale, self.format, self.global_scale = data, scale, format, global_scale
        self.is_prepared, self.is_transposed = is_prepared, is_transposed


_native.use_quantized_type(Codes)


def quantize_parts(
    x: Tensor, format: str, floors: bool, given: Tensor | None, counts: Tensor | None
) -> list[Tensor]:
    """The data, the scale, and a global scale unless that is given."""
    parts = _new_parts(x, format, floors, given, counts)
    data, scale, *found = parts
    _native.quantize(
        {
            "x": _merged(x, x.dim()),
            "data": _merged_codes(data, scale, format, found[0] if found else given, False),
            "counts": sizes_beside(x, counts),
            "floors_scales": floors,
            "has_global_scale": given is not None,
        }
    )
    return parts


def prepared(data: Tensor) -> Tensor:
    out = data.new_empty(data.shape)
    _native.prepare(_merged(data, data.dim()), _merged(out, data.dim()))
    return out


def _new_parts(
    x: Tensor, format: str, floors: bool, given: Tensor | None, counts: Tensor | None
) -> list[Tensor]:
    facts = FORMATS[format]
    parts = [
        x.new_empty((*x.shape[:-1], x.shape[-1] // facts.codes_in_byte()), dtype=facts.data_dtype()),
        x.new_empty(facts.scale_shape(tuple(x.shape)), dtype=facts.scale_dtype),
    ]
    if facts.has_global_scale and given is None:
        parts.append(x.new_empty(x.shape[:-2], dtype=torch.float32))
    return parts


def _new_values(
    data: Tensor,
    scale: Tensor,
    format: str,
    global_scale: Tensor | None,
    is_prepared: bool,
    dtype: torch.dtype,
) -> Tensor:
    return data.new_empty((*data.shape[:-1], data.shape[-1] * FORMATS[format].codes_in_byte()), dtype=dtype)


def _dequantize(
    data: Tensor,
    scale: Tensor,
    format: str,
    global_scale: Tensor | None,
    is_prepared: bool,
    dtype: torch.dtype,
) -> Tensor:
    values = _new_values(data, scale, format, global_scale, is_prepared, dtype)
    codes = _merged_codes(data, scale, format, global_scale, is_prepared)
    _native.dequantize({"x": _merged(values, data.dim()), "data": codes})
    return values


def _merged(tensor: Tensor, rank: int) -> Tensor:
    """With one dimension for all that come before the matrices of a tensor of `rank`."""
    if rank <= 3:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[: rank - 2]), *tensor.shape[rank - 2 :])


def _merged_codes(
    data: Tensor, scale: Tensor, format: str, global_scale: Tensor | None, is_prepared: bool
) -> Codes:
    if global_scale is not None and global_scale.dim() > 1:
        global_scale = global_scale.flatten()
    return Codes(_merged(data, data.dim()), _merged(scale, data.dim()), format, global_scale, is_prepared)


register(
    "quantize",
    "(Tensor x, str format, bool floors, Tensor? global_scale, Tensor? counts) -> Tensor[]",
    quantize_parts,
    _new_parts,
)
register(
    "dequantize",
    "(Tensor data, Tensor scale, str format, Tensor? global_scale, bool is_prepared, "
    "ScalarType dtype) -> Tensor",
    _dequantize,
    _new_values,
)
