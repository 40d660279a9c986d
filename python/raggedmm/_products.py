"""Sends a plain product straight to the library, or through its operator. Nothing here records gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raggedmm import _native
from raggedmm._launch import Options, Sizes, launch, launch_list, new_result
from raggedmm._layouts import Stack, as_list
from raggedmm._operators import (
    is_observed,
    mark_changed,
    register,
    require_one_device,
    tensor_or_list,
    unless_by_value,
)

_Call = tuple[Tensor, Stack, Sizes, Tensor | None, Options]  # mat_a, mat_b, sizes, bias and options


def product(
    mat_a: Tensor,
    mat_b: Stack,
    sizes: Sizes,
    bias: Tensor | None,
    options: Options,
    out_dtype: torch.dtype | None,
) -> Tensor:
    if is_observed(mat_a, *as_list(mat_b), sizes, bias):
        fields = _fields_of(mat_a, mat_b, sizes, bias, options)
        observed: Tensor = torch.ops.raggedmm.grouped_mm.default(out_dtype, *fields)
        return observed
    out = new_result(mat_a, mat_b, sizes, out_dtype)
    launch(out, mat_a, mat_b, sizes, bias, options, False)
    return out


def product_into(
    out: Stack,
    mat_a: Tensor,
    mat_b: Stack,
    sizes: Sizes,
    bias: Tensor | None,
    options: Options,
    accumulate: bool,
) -> None:
    outs = as_list(out)
    if is_observed(mat_a, *as_list(mat_b), sizes, bias, *outs):
        fields = _fields_of(mat_a, mat_b, sizes, bias, options)
        torch.ops.raggedmm.grouped_mm_into.default(outs, isinstance(out, list), accumulate, *fields)
    else:
        launch(out, mat_a, mat_b, sizes, bias, options, accumulate)
        mark_changed(outs)


def products(
    mats_a: list[Tensor],
    mats_b: list[Tensor],
    variant: str | None,
    knobs: Sequence[int] | None,
    out_dtype: torch.dtype | None,
) -> list[Tensor]:
    if is_observed(*mats_a, *mats_b):
        observed: list[Tensor] = torch.ops.raggedmm.grouped_mm_list.default(
            mats_a, mats_b, variant, knobs, out_dtype
        )
        return observed
    dtype = out_dtype or mats_a[0].dtype
    outs = [
        _native.new_matrix(mats_a[0], a.shape[0], b.shape[1], dtype)
        for a, b in zip(mats_a, mats_b, strict=True)
    ]
    launch_list(mats_a, mats_b, outs, variant, knobs)
    return outs


_CALL_SCHEMA = (
    "Tensor mat_a, Tensor[] mats_b, bool b_is_list, Tensor? tensor_sizes, SymInt[]? listed_sizes, "
    "bool cumulative, Tensor? bias, str? variant, int[]? knobs"
)


def _fields_of(
    mat_a: Tensor, mat_b: Stack, sizes: Sizes, bias: Tensor | None, options: Options
) -> tuple[Any, ...]:
    cumulative, variant, knobs, _ = options
    return (
        mat_a,
        as_list(mat_b),
        isinstance(mat_b, list),
        *tensor_or_list(sizes),
        cumulative,
        bias,
        variant,
        knobs,
    )


def call_of(fields: tuple[Any, ...]) -> _Call:
    mat_a, mats_b, b_is_list, tensor_sizes, listed_sizes, cumulative, bias, variant, knobs = fields
    sizes = listed_sizes if tensor_sizes is None else tensor_sizes
    return mat_a, mats_b if b_is_list else mats_b[0], sizes, bias, Options(cumulative, variant, knobs)


def _require_one_device(call: _Call, outs: list[Tensor]) -> None:
    mat_a, mat_b, sizes, bias, _ = call
    tensor_sizes = unless_by_value(sizes, mat_a)
    require_one_device("mat_a", mat_a, mat_b=as_list(mat_b), sizes=[tensor_sizes], bias=[bias], out=outs)


def _grouped_mm(out_dtype: torch.dtype | None, *fields: Any) -> Tensor:
    call = call_of(fields)
    out = new_result(*call[:3], out_dtype)
    launch(out, *call, False)
    return out


def _fake_grouped_mm(out_dtype: torch.dtype | None, *fields: Any) -> Tensor:
    call = call_of(fields)
    _require_one_device(call, [])
    return new_result(*call[:3], out_dtype)


def _grouped_mm_into(outs: list[Tensor], out_is_list: bool, accumulate: bool, *fields: Any) -> None:
    launch(outs if out_is_list else outs[0], *call_of(fields), accumulate)
    mark_changed(outs)


def _fake_grouped_mm_into(outs: list[Tensor], out_is_list: bool, accumulate: bool, *fields: Any) -> None:
    _require_one_device(call_of(fields), outs)


def _new_results(mats_a: list[Tensor], mats_b: list[Tensor], dtype: torch.dtype | None) -> list[Tensor]:
    return [
        mats_a[0].new_empty((a.shape[0], b.shape[1]), dtype=dtype)
        for a, b in zip(mats_a, mats_b, strict=True)
    ]


def _grouped_mm_list(
    mats_a: list[Tensor],
    mats_b: list[Tensor],
    variant: str | None,
    knobs: list[int] | None,
    out_dtype: torch.dtype | None,
) -> list[Tensor]:
    outs = _new_results(mats_a, mats_b, out_dtype)
    launch_list(mats_a, mats_b, outs, variant, knobs)
    return outs


def _fake_grouped_mm_list(
    mats_a: list[Tensor],
    mats_b: list[Tensor],
    variant: str | None,
    knobs: list[int] | None,
    out_dtype: torch.dtype | None,
) -> list[Tensor]:
    require_one_device("mats_a[0]", mats_a[0], mats_a=mats_a, mats_b=mats_b)
    return _new_results(mats_a, mats_b, out_dtype)


register("grouped_mm", f"(ScalarType? out_dtype, {_CALL_SCHEMA}) -> Tensor", _grouped_mm, _fake_grouped_mm)
register(
    "grouped_mm_into",
    f"(Tensor(a!)[] outs, bool out_is_list, bool accumulate, {_CALL_SCHEMA}) -> ()",
    _grouped_mm_into,
    _fake_grouped_mm_into,
)
register(
    "grouped_mm_list",
    "(Tensor[] mats_a, Tensor[] mats_b, str? variant, int[]? knobs, ScalarType? out_dtype) -> Tensor[]",
    _grouped_mm_list,
    _fake_grouped_mm_list,
)
