"""How much scratch space a call needs."""

from collections.abc import Callable
from typing import Any

import torch

from raggedmm import _native
from raggedmm._gemm.operands import made_readable
from raggedmm._gemm.slots import Call
from raggedmm._moe.passes import SHARED, WEIGHTS, without_callables


def workspace_bytes(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> int:
    """The size of a `workspace` for `function(*arguments, **keywords)`, and for that call with fewer tokens.

    Args:
        function: `moe_experts`, `grouped_mlp` or `moe_block`.
        arguments, keywords: Those of the largest call. Only their shapes, dtypes and layouts count.
    """
    query = WorkspaceQuery()
    with torch.no_grad():
        function(*arguments, **keywords | {"workspace": query})
    if query.bytes is None:
        raise TypeError(f"function is {function!r}, expected moe_experts, grouped_mlp or moe_block")
    return query.bytes


class WorkspaceQuery:
    """Passed for a workspace, it has a call measured and not run."""

    bytes: int | None = None

    def answer(self, call: Call) -> None:
        call = without_callables(call)
        weights = {name: made_readable(call[name]) for name in WEIGHTS + SHARED if call.get(name) is not None}
        self.bytes = 0 if callable(call["activation"]) else _native.workspace_bytes(call | weights)
