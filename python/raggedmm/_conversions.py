"""The operators between values and codes. Unlike the library, they take any number of dimensions."""

import math

import torch
from torch import Tensor

from raggedmm import _native
from raggedmm._formats import FORMAT_OF_CODE
from raggedmm._launch import new_workspace
from raggedmm._loading import sizes_beside
from raggedmm._operators import register


def quantize_parts(
    x: Tensor, code: int, floors: bool, given: Tensor | None, counts: Tensor | None
) -> list[Tensor]:
    """The data, the scale, and a global scale unless that is given."""
    parts = _new_parts(x, code, floors, given, counts)
    data, scale, *found = parts
    rank = x.dim()
    scales = code, 0, _merged(scale, rank), _merged_global(found[0] if found else given)
    _native.quantize(
        _merged(x, rank),
        _merged(data, rank),
        scales,
        sizes_beside(x, counts),
        floors,
        given is not None,
        new_workspace,
    )
    return parts


def prepared(data: Tensor) -> Tensor:
    out = data.new_empty(data.shape)
    _native.prepare(_merged(data, data.dim()), _merged(out, data.dim()))
    return out


def _new_parts(
    x: Tensor, code: int, floors: bool, given: Tensor | None, counts: Tensor | None
) -> list[Tensor]:
    facts = FORMAT_OF_CODE[code]
    parts = [
        x.new_empty((*x.shape[:-1], x.shape[-1] // facts.codes_in_byte), dtype=facts.data_dtype),
        x.new_empty(facts.scale_shape(tuple(x.shape)), dtype=facts.scale_dtypes[0]),
    ]
    if facts.name == "nvfp4" and given is None:
        parts.append(x.new_empty(x.shape[:-2], dtype=torch.float32))
    return parts


def _new_values(
    data: Tensor, scale: Tensor, global_scale: Tensor | None, code: int, is_prepared: int, dtype: torch.dtype
) -> Tensor:
    return data.new_empty(
        (*data.shape[:-1], data.shape[-1] * FORMAT_OF_CODE[code].codes_in_byte), dtype=dtype
    )


def _dequantize(
    data: Tensor, scale: Tensor, global_scale: Tensor | None, code: int, is_prepared: int, dtype: torch.dtype
) -> Tensor:
    values, rank = _new_values(data, scale, global_scale, code, is_prepared, dtype), data.dim()
    scales = code, is_prepared, _merged(scale, rank), _merged_global(global_scale)
    _native.dequantize(_merged(values, rank), _merged(data, rank), scales)
    return values


def _merged(tensor: Tensor, rank: int) -> Tensor:
    """With one dimension for all that come before the matrices of a tensor of `rank`."""
    if rank <= 3:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[: rank - 2]), *tensor.shape[rank - 2 :])


def _merged_global(scale: Tensor | None) -> Tensor | None:
    return scale if scale is None or scale.dim() <= 1 else scale.flatten()


register(
    "quantize",
    "(Tensor x, int format, bool floors, Tensor? global_scale, Tensor? counts) -> Tensor[]",
    quantize_parts,
    _new_parts,
)
register(
    "dequantize",
    "(Tensor data, Tensor scale, Tensor? global_scale, int format, int is_prepared, "
    "ScalarType dtype) -> Tensor",
    _dequantize,
    _new_values,
)
