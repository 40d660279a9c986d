"""The PyTorch operators, with their real and their fake kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raggedmm._launch import Sizes, Stack, launch, launch_list, new_result


class _Shared(NamedTuple):
    """What both forms of grouped_mm take. A schema has no unions, so each of those is two arguments."""

    mat_a: Tensor
    mats_b: list[Tensor]
    b_is_list: bool
    tensor_sizes: Tensor | None
    listed_sizes: list[int] | None
    cumulative: bool
    bias: Tensor | None
    variant: str | None
    knobs: Sequence[int] | None

    @property
    def mat_b(self) -> Stack:
        return self.mats_b if self.b_is_list else self.mats_b[0]

    @property
    def sizes(self) -> Sizes:
        return self.listed_sizes if self.tensor_sizes is None else self.tensor_sizes

    def launch(self, out: Stack, accumulate: bool) -> None:
        launch(
            self.mat_a,
            self.mat_b,
            out,
            self.sizes,
            self.cumulative,
            self.bias,
            accumulate,
            self.variant,
            self.knobs,
        )

    def require_one_device(self, outs: list[Tensor]) -> None:
        require_one_device(
            "mat_a", self.mat_a, mat_b=self.mats_b, sizes=[self.tensor_sizes], bias=[self.bias], out=outs
        )


_SHARED_SCHEMA = (
    "Tensor mat_a, Tensor[] mats_b, bool b_is_list, Tensor? tensor_sizes, SymInt[]? listed_sizes, "
    "bool cumulative, Tensor? bias, str? variant, int[]? knobs"
)


def pack(
    mat_a: Tensor,
    mat_b: Stack,
    sizes: Sizes,
    cumulative: bool,
    bias: Tensor | None,
    variant: str | None,
    knobs: Sequence[int] | None,
) -> tuple[Any, ...]:
    """The fields of _Shared."""
    weights = (mat_b, True) if isinstance(mat_b, list) else ([mat_b], False)
    either = (None, sizes) if isinstance(sizes, list) else (sizes, None)
    return mat_a, *weights, *either, cumulative, bias, variant, knobs


def _new_results(mats_a: list[Tensor], mats_b: list[Tensor], dtype: torch.dtype | None) -> list[Tensor]:
    return [
        mats_a[0].new_empty((a.shape[0], b.shape[1]), dtype=dtype)
        for a, b in zip(mats_a, mats_b, strict=True)
    ]


def mark_changed(outs: list[Tensor]) -> None:
    """Autograd must learn that a tensor which it may have saved has changed."""
    torch._C._increment_version(outs)


def require_one_device(first_name: str, first: Tensor, **others: Sequence[Tensor | None]) -> None:
    """One meta tensor is enough to bring a call to a fake kernel, where nothing would be computed."""
    for name, tensors in others.items():
        for index, tensor in enumerate(tensors):
            if tensor is not None and tensor.device != first.device:
                where = f"{name}[{index}]" if len(tensors) > 1 else name
                raise ValueError(
                    f"{where} is on {tensor.device}, expected {first.device}, where {first_name} is"
                )


def _grouped_mm(out_dtype: torch.dtype | None, *fields: Any) -> Tensor:
    shared = _Shared(*fields)
    out = new_result(shared.mat_a, shared.mat_b, shared.sizes, out_dtype)
    shared.launch(out, False)
    return out


def _fake_grouped_mm(out_dtype: torch.dtype | None, *fields: Any) -> Tensor:
    shared = _Shared(*fields)
    shared.require_one_device([])
    return new_result(shared.mat_a, shared.mat_b, shared.sizes, out_dtype)


def _grouped_mm_into(outs: list[Tensor], out_is_list: bool, accumulate: bool, *fields: Any) -> None:
    _Shared(*fields).launch(outs if out_is_list else outs[0], accumulate)
    mark_changed(outs)


def _fake_grouped_mm_into(outs: list[Tensor], out_is_list: bool, accumulate: bool, *fields: Any) -> None:
    _Shared(*fields).require_one_device(outs)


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


_library = torch.library.Library("raggedmm", "DEF")


def register(name: str, schema: str, real: Any, fake: Any) -> None:
    _library.define(name + schema)
    for backend in ("CPU", "CUDA"):
        _library.impl(name, real, backend)
    torch.library.register_fake(f"raggedmm::{name}", fake, lib=_library)


register("grouped_mm", f"(ScalarType? out_dtype, {_SHARED_SCHEMA}) -> Tensor", _grouped_mm, _fake_grouped_mm)
register(
    "grouped_mm_into",
    f"(Tensor(a!)[] outs, bool out_is_list, bool accumulate, {_SHARED_SCHEMA}) -> ()",
    _grouped_mm_into,
    _fake_grouped_mm_into,
)
register(
    "grouped_mm_list",
    "(Tensor[] mats_a, Tensor[] mats_b, str? variant, int[]? knobs, ScalarType? out_dtype) -> Tensor[]",
    _grouped_mm_list,
    _fake_grouped_mm_list,
)
