"""Small problems, and what plain PyTorch makes of them."""

import itertools

import torch
from torch import Tensor

# Empty, tiny, unaligned, and taller than any tile.
SIZES = (3, 0, 300, 1, 70)
ENDS = tuple(itertools.accumulate(SIZES))
ROWS = ENDS[-1]
SPANS = tuple(slice(end - size, end) for size, end in zip(SIZES, ENDS, strict=True))


class MismatchError(Exception):
    """A result is wrong."""


def exact(*shape: int) -> Tensor:
    """Small whole numbers, whose sums are the same in any order."""
    return torch.randint(-3, 4, shape).float()


def by_rows(rows: Tensor, weights: Tensor) -> Tensor:
    """The forward form, for groups of SIZES."""
    return torch.cat([rows[span] @ own for span, own in zip(SPANS, weights, strict=True)])


def by_depth(left: Tensor, right: Tensor) -> Tensor:
    """The form of a weight gradient."""
    return torch.stack([left[:, span] @ right[span] for span in SPANS])


def layer(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    total = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        gate, up = (x @ first.mT).chunk(2, dim=1)
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        total = total + share * (torch.nn.functional.silu(gate) * up @ second.mT)
    return total


def require_close(what: str, actual: Tensor, expected: Tensor, tolerance: float = 0) -> None:
    """Element by element. The tolerance is a share of the largest expected value."""
    if actual.shape != expected.shape:
        raise MismatchError(f"{what} has shape {list(actual.shape)}, expected {list(expected.shape)}")
    found, wanted = actual.detach().cpu().double(), expected.detach().to(actual.dtype).double()
    is_wrong = ~((found - wanted).abs() <= tolerance * wanted.abs().max())
    if is_wrong.any():
        first = tuple(is_wrong.nonzero()[0].tolist())
        raise MismatchError(
            f"{what}: {int(is_wrong.sum())} of {found.numel()} elements are wrong; "
            f"{list(first)} is {found[first]:g}, expected {wanted[first]:g}"
        )
