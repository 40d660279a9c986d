"""Sends a product straight to the library, or through a PyTorch operator where something must see it.

The operators serve torch.compile, tracing, dispatch modes and tensor subclasses. They cost several
microseconds, which plain eager calls do not pay.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raggedmm._launch import Sizes, launch, new_result

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_SHARED_SCHEMA = (
    "Tensor mat_a, Tensor mat_b, Tensor? sizes, SymInt[]? listed_sizes, bool cumulative, Tensor? bias, "
    "str? variant, int[]? knobs"
)

_library = torch.library.Library("raggedmm", "DEF")
_library.define(f"grouped_mm({_SHARED_SCHEMA}, ScalarType? out_dtype) -> Tensor")
_library.define(f"grouped_mm_into(Tensor(a!) out, {_SHARED_SCHEMA}, bool accumulate) -> ()")


def product(
    mat_a: Tensor,
    mat_b: Tensor,
    sizes: Sizes,
    cumulative: bool,
    bias: Tensor | None,
    variant: str | None,
    knobs: Sequence[int] | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """The product in a new tensor, without autograd."""
    if _is_observed(mat_a, mat_b, sizes, bias):
        observed: Tensor = torch.ops.raggedmm.grouped_mm.default(
            mat_a, mat_b, *_tensor_or_list(sizes), cumulative, bias, variant, knobs, out_dtype
        )
        return observed
    out = new_result(mat_a, mat_b, sizes, out_dtype)
    launch(mat_a, mat_b, out, sizes, cumulative, bias, False, variant, knobs)
    return out


def product_into(
    out: Tensor,
    mat_a: Tensor,
    mat_b: Tensor,
    sizes: Sizes,
    cumulative: bool,
    bias: Tensor | None,
    variant: str | None,
    knobs: Sequence[int] | None,
    accumulate: bool,
) -> None:
    """The product written or added to `out`, without autograd."""
    if _is_observed(mat_a, mat_b, sizes, bias, out):
        torch.ops.raggedmm.grouped_mm_into.default(
            out, mat_a, mat_b, *_tensor_or_list(sizes), cumulative, bias, variant, knobs, accumulate
        )
    else:
        _grouped_mm_into(out, mat_a, mat_b, sizes, None, cumulative, bias, variant, knobs, accumulate)


def _is_observed(*arguments: Sizes) -> bool:
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        return True
    for argument in arguments:
        if argument is None or isinstance(argument, list):
            continue
        if type(argument) not in _PLAIN_TYPES or argument.is_meta or argument.is_neg():
            return True
    return False


def _tensor_or_list(sizes: Sizes) -> tuple[Tensor | None, list[int] | None]:
    return (None, sizes) if isinstance(sizes, list) else (sizes, None)


def _empty_product(
    mat_a: Tensor,
    mat_b: Tensor,
    sizes: Sizes,
    listed_sizes: list[int] | None,
    cumulative: bool,
    bias: Tensor | None,
    variant: str | None,
    knobs: Sequence[int] | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    return new_result(mat_a, mat_b, listed_sizes if sizes is None else sizes, out_dtype)


def _grouped_mm(*arguments: Any) -> Tensor:
    out = _empty_product(*arguments)
    overwriting: tuple[Any, ...] = (*arguments[:-1], False)
    _grouped_mm_into(out, *overwriting)
    return out


def _grouped_mm_into(
    out: Tensor,
    mat_a: Tensor,
    mat_b: Tensor,
    sizes: Sizes,
    listed_sizes: list[int] | None,
    cumulative: bool,
    bias: Tensor | None,
    variant: str | None,
    knobs: Sequence[int] | None,
    accumulate: bool,
) -> None:
    launch(
        mat_a,
        mat_b,
        out,
        listed_sizes if sizes is None else sizes,
        cumulative,
        bias,
        accumulate,
        variant,
        knobs,
    )
    # Autograd must learn that a tensor which it may have saved has changed.
    torch._C._increment_version((out,))


def _fake_grouped_mm(*arguments: Any) -> Tensor:
    _require_one_device(*arguments[:3], arguments[5])
    return _empty_product(*arguments)


def _fake_grouped_mm_into(out: Tensor, *arguments: Any) -> None:
    _require_one_device(*arguments[:3], arguments[5], out)


def _require_one_device(mat_a: Tensor, *others: Tensor | None) -> None:
    """One meta tensor is enough to bring a call here, where nothing would be computed."""
    for name, tensor in zip(("mat_b", "offs or counts", "bias", "out"), others, strict=False):
        if tensor is not None and tensor.device != mat_a.device:
            raise ValueError(f"{name} is on {tensor.device}, expected {mat_a.device}, where mat_a is")


for _backend in ("CPU", "CUDA"):
    _library.impl("grouped_mm", _grouped_mm, _backend)
    _library.impl("grouped_mm_into", _grouped_mm_into, _backend)
torch.library.register_fake("raggedmm::grouped_mm", _fake_grouped_mm, lib=_library)
torch.library.register_fake("raggedmm::grouped_mm_into", _fake_grouped_mm_into, lib=_library)
