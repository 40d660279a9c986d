"""Sends a product straight to the library, or through a PyTorch operator where something must see it.

The operators serve torch.compile, tracing, dispatch modes and tensor subclasses. They cost several
microseconds, which plain eager calls do not pay. Nothing here records gradients.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from raggedmm import _native, _operators
from raggedmm._launch import Sizes, Stack, launch, launch_list, new_result

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))


def product(
    mat_a: Tensor,
    mat_b: Stack,
    sizes: Sizes,
    cumulative: bool,
    bias: Tensor | None,
    variant: str | None,
    knobs: Sequence[int] | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    if is_observed(mat_a, *as_list(mat_b), sizes, bias):
        shared = _operators.pack(mat_a, mat_b, sizes, cumulative, bias, variant, knobs)
        observed: Tensor = torch.ops.raggedmm.grouped_mm.default(out_dtype, *shared)
        return observed
    out = new_result(mat_a, mat_b, sizes, out_dtype)
    launch(mat_a, mat_b, out, sizes, cumulative, bias, False, variant, knobs)
    return out


def product_into(
    out: Stack,
    mat_a: Tensor,
    mat_b: Stack,
    sizes: Sizes,
    cumulative: bool,
    bias: Tensor | None,
    variant: str | None,
    knobs: Sequence[int] | None,
    accumulate: bool,
) -> None:
    outs = as_list(out)
    if is_observed(mat_a, *as_list(mat_b), sizes, bias, *outs):
        shared = _operators.pack(mat_a, mat_b, sizes, cumulative, bias, variant, knobs)
        torch.ops.raggedmm.grouped_mm_into.default(outs, isinstance(out, list), accumulate, *shared)
    else:
        launch(mat_a, mat_b, out, sizes, cumulative, bias, accumulate, variant, knobs)
        _operators.mark_changed(outs)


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


def as_list(stack: Stack) -> list[Tensor]:
    return stack if isinstance(stack, list) else [stack]


def _is_traced() -> bool:
    """Whether something records or intercepts this thread's operations."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_observed(*arguments: Sizes) -> bool:
    if _is_traced():
        return True
    for argument in arguments:
        if argument is None or isinstance(argument, list):
            continue
        if type(argument) not in _PLAIN_TYPES or argument.is_meta or argument.is_neg():
            return True
    return False
