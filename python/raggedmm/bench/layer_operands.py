"""A whole layer's random inputs, and the check of its results against FP32."""

import torch
from torch import Tensor
from torch.nn import functional

from raggedmm.bench.workloads import LayerCase


class LayerOperands:
    """`inputs` are x, the router weights, gate_up and down: all that has a gradient in a step."""

    def __init__(self, case: LayerCase, dtype: torch.dtype, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int, depth: int = 1) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device).normal_(
                std=depth**-0.5, generator=generator
            )

        self.case = case
        experts, hidden, intermediate = len(case.sizes), case.hidden, case.intermediate
        self.routings = [ids.to(device) for ids in _routings(case)]
        self.inputs = (
            normal(case.tokens, hidden),
            normal(case.tokens, case.top_k).softmax(1),
            normal(experts, case.up_width, hidden, depth=hidden),
            normal(experts, hidden, intermediate, depth=intermediate),
        )
        self.grad = normal(case.tokens, hidden) if case.is_step else None
        self._references = self._compute_references()
        for each in self.inputs:
            each.requires_grad_(case.is_step)

    def use_weights(self, gate_up: Tensor, down: Tensor) -> None:
        self.inputs = (*self.inputs[:2], gate_up, down)
        self._references = self._compute_references()

    def activate(self, pre: Tensor) -> Tensor:
        if not self.case.gated:
            return pre.relu().square()
        gate, up = pre.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def are_right(self, results: tuple[Tensor, ...], tolerance: float = 2**-5) -> bool:
        """Whether each row is near FP32's, for the first routing: the output, and a step's gradients."""
        return all(are_rows_near(*each, tolerance) for each in zip(results, self._references, strict=True))

    def are_right_in_fp8(self, results: tuple[Tensor, ...]) -> bool:
        """For a step, whose operands keep only 4 bits. A router's row is too short to judge alone."""
        return all(
            are_rows_near(result.flatten(), reference.flatten(), 2**-4)
            and (index == 2 or are_rows_near(result, reference, 2**-2))
            for index, (result, reference) in enumerate(zip(results, self._references, strict=True))
        )

    def _compute_references(self) -> list[Tensor]:
        x, weights, gate_up, down = self.inputs
        out, grad_x = torch.zeros((2, *x.shape), device=x.device)
        gradients = [torch.zeros_like(each) for each in self.inputs[1:]] if self.case.is_step else []
        pairs_by_expert = self.routings[0].flatten().argsort().split(self.case.sizes)
        for expert, pairs in enumerate(pairs_by_expert):
            if len(pairs) == 0:
                continue
            tokens = pairs // self.case.top_k
            own = (x[tokens], weights.view(-1)[pairs], gate_up[expert], down[expert])
            leaves = [each.float().requires_grad_(self.case.is_step) for each in own]
            rows = leaves[1][:, None] * (self.activate(leaves[0] @ leaves[2].mT) @ leaves[3].mT)
            out.index_add_(0, tokens, rows.detach())
            if self.grad is not None:
                found = torch.autograd.grad(rows, leaves, self.grad[tokens].float())
                grad_x.index_add_(0, tokens, found[0])
                gradients[0].view(-1)[pairs] = found[1].to(x.dtype)
                gradients[1][expert], gradients[2][expert] = found[2:]
        return [out, grad_x, *gradients] if self.case.is_step else [out]


def are_rows_near(result: Tensor, reference: Tensor, tolerance: float) -> bool:
    sizes = torch.linalg.vector_norm(reference.detach(), dim=-1, dtype=torch.float32)
    errors = torch.linalg.vector_norm(result.detach() - reference.detach(), dim=-1, dtype=torch.float32)
    return bool((errors <= tolerance * (sizes + sizes.mean() / 2)).all())


def _routings(case: LayerCase) -> list[Tensor]:
    """Ids with the case's group sizes. A single token moves through all experts, so L2 holds none."""
    ids = torch.repeat_interleave(torch.tensor(case.sizes)).view(case.top_k, case.tokens).mT
    ids = ids[torch.randperm(case.tokens, generator=torch.Generator().manual_seed(0))].contiguous()
    turns = len(case.sizes) // case.top_k if case.tokens == 1 else 1
    return [(ids + turn * case.top_k) % len(case.sizes) for turn in range(max(turns, 1))]
