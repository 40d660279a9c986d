"""The public grouped_mm_list."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raggedmm._arguments import as_matrices, autocast, check_extents, check_out_dtype, variant_and_knobs
from raggedmm._autograd import differentiable_products
from raggedmm._tuning import Tuning


def grouped_mm_list(
    mats_a: Sequence[Tensor],
    mats_b: Sequence[Tensor],
    *,
    out_dtype: torch.dtype | None = None,
    tuning: Tuning | None = None,
) -> list[Tensor]:
    """Returns `[a @ b for a, b in zip(mats_a, mats_b)]`, from one GEMM kernel.

    Every product has its own sizes, which may be zero, and its own addresses and strides. All share one
    dtype and one device. On a GPU, a matrix that is not in the order of most of its list is copied first.

    Args:
        mats_a: Matrices [M_i, K_i], in BF16, FP16 or FP32.
        mats_b: Matrices [K_i, N_i].
        out_dtype: The operands' dtype, which is the default, or FP32.
        tuning: Overrides of the library's choices.
    """
    lefts, rights = as_matrices("mats_a", mats_a), as_matrices("mats_b", mats_b)
    if len(lefts) != len(rights):
        raise ValueError(f"mats_b has {len(rights)} tensors, expected {len(lefts)}, as many as mats_a")
    variant, knobs = variant_and_knobs(tuning)
    if not lefts:
        return []
    for index, (left, right) in enumerate(zip(lefts, rights, strict=True)):
        check_extents(f"mats_a[{index}]", left)
        check_extents(f"mats_b[{index}]", right)
    if torch._C._is_any_autocast_enabled():
        lefts, rights = [autocast(each) for each in lefts], [autocast(each) for each in rights]
    if out_dtype is not None:
        check_out_dtype(out_dtype, lefts[0].dtype)
    return differentiable_products(lefts, rights, variant, knobs, out_dtype)
