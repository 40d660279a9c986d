"""Tensor subclasses that wrap others. They know PyTorch's own grouped product, and may not know ours."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from raggedmm._bridge import torch_private
from raggedmm._bridge.checks import PLAIN_TYPES
from raggedmm._gemm.product import product
from raggedmm._gemm.slots import Call


def wants_aten(call: Call) -> bool:
    """Whether an operand is such a subclass, in a call that PyTorch's operator can express."""
    mat_a, mat_b = call["mat_a"], call["mat_b"]
    return (
        (is_wrapper(mat_a) or is_wrapper(mat_b))
        and isinstance(mat_a, Tensor)
        and isinstance(mat_b, Tensor)
        and not isinstance(call.get("offs"), list)
        and call.get("counts") is None
        and call.get("bias") is None
        and call.get("cast_to") is None
        and (not torch.compiler.is_dynamo_compiling() or has_own_product(mat_a) or has_own_product(mat_b))
    )


def has_own_product(operand: Any) -> bool:
    """Such a wrapper may replace the whole product, gradients included, as torchao's do for FP8."""
    return is_wrapper(operand) and type(operand).__torch_function__ is not torch_private.no_torch_function


def through_aten(call: Call) -> Tensor:
    with nullcontext() if torch.compiler.is_dynamo_compiling() else _OwnKernels(call.get("tuning")):
        result: Tensor = torch_private.torch_grouped_mm(
            call["mat_a"], call["mat_b"], offs=call.get("offs"), out_dtype=call.get("out_dtype")
        )
    return result


def is_wrapper(operand: Any) -> bool:
    return (
        type(operand) not in PLAIN_TYPES
        and isinstance(operand, Tensor)
        and type(operand).__torch_dispatch__ is not Tensor.__torch_dispatch__
        and not isinstance(operand, torch_private.TRACING_TYPES)
    )


class _OwnKernels(torch_private.DispatchMode):  # type: ignore[misc]
    """Lets the subclass unwrap its tensors, and computes the product that it then asks for."""

    def __init__(self, tuning: Any) -> None:
        super().__init__()
        self.tuning = tuning

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(
            issubclass(each, Tensor) and each not in (*PLAIN_TYPES, *torch_private.TRACING_TYPES)
            for each in types
        ):
            return NotImplemented
        if operator is not torch_private.aten_grouped_mm:
            return operator(*args, **kwargs or {})
        names = ("mat_a", "mat_b", "offs", "bias", "out_dtype")
        return product(dict(zip(names, args, strict=False)) | {"tuning": self.tuning})
