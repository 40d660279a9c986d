"""Adding weights' gradients to the caller's buffers, at once or later."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from raggedmm._bridge import torch_private
from raggedmm._bridge.layouts import is_column_major
from raggedmm._gemm.operands import Operand, items_of, transposed
from raggedmm._gemm.product import product_into
from raggedmm._gemm.slots import Call


class DelayedGradients:
    """Holds back the products that add to `grad_buffers`, so that a pipeline can run them in its gaps.

    Pass it to any number of layers as `delay`. Its length is the number of backward passes that wait.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[Callable[[], None], list[tuple[Tensor, int]]]] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def run(self, count: int | None = None) -> None:
        """Enqueues the oldest `count` on the current stream, or else all.

        Raises:
            RuntimeError: A tensor that one reads has been changed in place since its backward pass.
        """
        if count is not None and not 0 <= count <= len(self):
            raise ValueError(f"count is {count}, expected 0 to {len(self)}, the number that wait")
        for _ in range(len(self) if count is None else count):
            work, versions = self._waiting.popleft()
            for tensor, version in versions:
                if torch_private.version_of(tensor) != version:
                    raise RuntimeError(
                        f"a tensor of shape {list(tensor.shape)} was changed in place after the backward "
                        "pass, expected the layer's inputs and its output's gradient to stay until run()"
                    )
            with torch.no_grad():
                work()


DelayedGradients.__module__ = "raggedmm"


def hold_buffers(buffers: Iterable[Any]) -> None:
    """For a forward pass. An eager one keeps them in its context, and a compiled one must be told to."""
    for tensor in (each for buffer in buffers if buffer is not None for each in items_of(buffer)):
        if isinstance(tensor, torch_private.TRACING_TYPES):
            torch_private.keep_out_of_saved_tensors(tensor)


def now_or_later(delay: DelayedGradients | None, work: Callable[[], None], read: Iterable[Any]) -> None:
    if delay is None:
        work()
    else:
        tensors = [each for each in read if isinstance(each, Tensor) and not each.is_inference()]
        delay._waiting.append((work, [(each, torch_private.version_of(each)) for each in tensors]))


def add_product(buffer: Operand, left: Operand, right: Operand, shared: Call) -> None:
    """buffer += left.T @ right, over each group's rows, in the order that stores fastest."""
    if is_column_major(items_of(buffer)[0]):
        buffer, left, right = transposed(buffer), right, left
    product_into(buffer, True, {"mat_a": left.mT, "mat_b": right, **shared})
