"""The public grouped_mm_list, with its operator and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raggedmm import _native
from raggedmm._bridge import torch_private
from raggedmm._bridge.checks import as_matrices, check_extents, check_out_dtype
from raggedmm._bridge.layouts import readable_list
from raggedmm._bridge.operators import differentiates, is_observed, needs_function, register
from raggedmm._bridge.tuning import Tuning, plain_form, without_variant
from raggedmm._gemm.operands import under_autocast
from raggedmm._gemm.product import refuse_further_copies
from raggedmm._gemm.slots import OPERAND, TUNING, Call, Slots

PRODUCTS = Slots(mats_a=OPERAND, mats_b=OPERAND, out_dtype="ScalarType?", tuning=TUNING)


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
    plain_tuning = plain_form(tuning)
    if not lefts:
        return []
    for index, (left, right) in enumerate(zip(lefts, rights, strict=True)):
        check_extents(f"mats_a[{index}]", left)
        check_extents(f"mats_b[{index}]", right)
    if torch_private.is_autocasting():
        lefts, rights = under_autocast(lefts), under_autocast(rights)
    if out_dtype is not None:
        check_out_dtype(out_dtype, lefts[0].dtype)
    return _differentiable(
        {"mats_a": lefts, "mats_b": rights, "out_dtype": out_dtype, "tuning": plain_tuning}
    )


def _differentiable(call: Call) -> list[Tensor]:
    operands = call["mats_a"] + call["mats_b"]
    return list(_Products.apply(call, *operands)) if needs_function(operands) else _products(call)


def _products(call: Call) -> list[Tensor]:
    if not is_observed(call["mats_a"] + call["mats_b"]):
        return _computed(call)
    results: list[Tensor] = torch.ops.raggedmm.grouped_mm_list.default(*PRODUCTS.arguments(call))
    return results


def _new_results(call: Call) -> list[Tensor]:
    factors = zip(call["mats_a"], call["mats_b"], strict=True)
    return [a.new_empty((a.shape[0], b.shape[1]), dtype=call["out_dtype"]) for a, b in factors]


def _computed(call: Call) -> list[Tensor]:
    first, factors = call["mats_a"][0], zip(call["mats_a"], call["mats_b"], strict=True)
    outs = [_native.new_matrix(first, a.shape[0], b.shape[1], call["out_dtype"]) for a, b in factors]
    call = call | {"outs": outs}
    if copies := _native.grouped_mm_list(call):
        call |= {
            name: readable_list(call[name])
            for name, is_copied in zip(("mats_a", "mats_b"), copies, strict=True)
            if is_copied
        }
        refuse_further_copies(_native.grouped_mm_list(call))
    return outs


class _Products(torch.autograd.Function):
    """Its operands are all of mats_a, and then all of mats_b."""

    @staticmethod
    def forward(ctx: Any, call: Call, *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*operands)
        ctx.tuning = without_variant(call["tuning"])
        return tuple(_products(call))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        operands, needs, count = ctx.saved_tensors, ctx.needs_input_grad[1:], len(grads)
        cast = [grad.to(operands[0].dtype) for grad in grads]

        def multiply(factors: dict[int, tuple[Tensor, Tensor]]) -> dict[int, Tensor]:
            lefts, rights = [each[0] for each in factors.values()], [each[1] for each in factors.values()]
            call = {"mats_a": lefts, "mats_b": rights, "out_dtype": None, "tuning": ctx.tuning}
            return dict(zip(factors, _differentiable(call), strict=True)) if factors else {}

        found = multiply({i: (cast[i], operands[count + i].mT) for i in range(count) if needs[i]})
        found |= multiply({count + i: (operands[i].mT, cast[i]) for i in range(count) if needs[count + i]})
        return None, *[found.get(i) for i in range(2 * count)]


differentiates("grouped_mm_list")(lambda *arguments: _differentiable(PRODUCTS.call(arguments)))
register(
    "grouped_mm_list",
    f"({PRODUCTS.schema}) -> Tensor[]",
    lambda *arguments: _computed(PRODUCTS.call(arguments)),
    lambda *arguments: _new_results(PRODUCTS.call(arguments)),
)
