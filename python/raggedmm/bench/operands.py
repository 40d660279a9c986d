"""A case's random operands, and the check of a result against them."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from raggedmm.bench.workloads import Case


class Operands:
    """`mat_a`, `mat_b` and `offs`, laid out as a training step would have them."""

    def __init__(self, case: Case, dtype: torch.dtype, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=dtype, device=device, generator=generator)

        self.case = case
        self.ends = list(itertools.accumulate(case.sizes))
        self.offs = torch.tensor(self.ends, dtype=torch.int32, device=device)
        groups = len(case.sizes)
        self.out_shape: tuple[int, ...]
        if case.work == "forward":
            self.mat_a, self.mat_b = normal(case.rows, case.k), normal(groups, case.n, case.k).mT
            self.out_shape = (case.rows, case.n)
        elif case.work == "input_grad":
            self.mat_a, self.mat_b = normal(case.rows, case.n), normal(groups, case.n, case.k)
            self.out_shape = (case.rows, case.k)
        else:
            self.mat_a, self.mat_b = normal(case.rows, case.n).mT, normal(case.rows, case.k)
            self.out_shape = (groups, case.n, case.k)
        self._reference = self.mat_a.new_empty(self.out_shape, dtype=torch.float32)
        for left, right, product in self.groups(self._reference):
            torch.mm(left.float(), right.float(), out=product)

    def groups(self, out: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each group's two factors, and its part of `out`."""
        for group, (start, end) in enumerate(itertools.pairwise([0, *self.ends])):
            if self.case.work == "weight_grad":
                yield self.mat_a[:, start:end], self.mat_b[start:end], out[group]
            elif end > start:
                yield self.mat_a[start:end], self.mat_b[group], out[start:end]

    def expect(self, rows: Tensor, weights_of: Callable[[int], Tensor]) -> None:
        """Checks a forward case's results against other values from now on, such as dequantized ones."""
        for group, (start, end) in enumerate(itertools.pairwise([0, *self.ends])):
            if end > start:
                torch.mm(rows[start:end].float(), weights_of(group), out=self._reference[start:end])

    def expect_sums(self, grads: Sequence[Tensor], rows: Sequence[Tensor]) -> None:
        """The same for a weight gradient, from each group's FP32 operands."""
        for grad, own, product in zip(grads, rows, self._reference, strict=True):
            torch.mm(grad.mT, own, out=product)

    def is_right(self, result: Tensor) -> bool:
        depth = max(self.case.sizes) if self.case.work == "weight_grad" else self.mat_a.shape[1]
        return is_within_rounding(result, self._reference, depth)


def is_within_rounding(result: Tensor, reference: Tensor, depth: int) -> bool:
    """Whether every element is near the FP32 product of normal values: within 1% of a typical one."""
    allowed = reference.abs().add_(depth**0.5).mul_(2**-7)
    return bool(((result - reference).abs_() <= allowed).all())
