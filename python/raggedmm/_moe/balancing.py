"""Two ways to keep the experts evenly loaded, from what `route` returns."""

import torch
from torch import Tensor

from raggedmm._moe.arguments import check_tensor
from raggedmm._moe.route import Score


def balancing_loss(logits: Tensor, counts: Tensor, *, score: Score = "softmax") -> Tensor:
    """E * sum(f * P), where f is an expert's picks for each token, and P its mean share of the scores.

    It is top_k at balance, as in Transformers; Megatron's is this over top_k. Several layers' logits may be
    concatenated, and their counts added. Only the logits get a gradient.

    Args:
        logits: [T, E].
        counts: [E], from `route` on those logits.
    """
    check_tensor("logits", logits, 2)
    _check_counts(counts, logits.shape[1])
    tokens, experts = logits.shape
    return experts * (counts * _shares(logits.float(), score).sum(0)).sum() / max(tokens, 1) ** 2


def _shares(logits: Tensor, score: Score) -> Tensor:
    if score == "softmax":
        return logits.softmax(1)
    if score == "sigmoid":
        return torch.nn.functional.logsigmoid(logits).softmax(1)
    if score != "sqrt_softplus":
        raise ValueError(f"score is {score!r}, expected one of ('softmax', 'sigmoid', 'sqrt_softplus')")
    # The root has no finite slope at zero.
    scores = torch.nn.functional.softplus(logits).clamp_min(1e-30).sqrt()
    return scores / scores.sum(1, keepdim=True)


@torch.no_grad()
def update_choice_bias(
    choice_bias: Tensor, counts: Tensor, *, rate: float = 1e-3, centered: bool = False
) -> None:
    """Moves each expert's bias by `rate`, in place: up if its count is under the mean, and down if over.

    Args:
        choice_bias: [E], in FP32, as 16 bits would lose such small steps.
        counts: [E], summed over the whole batch and all ranks.
        centered: Whether the steps' mean is taken from each, as torchtitan does.
    """
    check_tensor("choice_bias", choice_bias, 1)
    if choice_bias.dtype != torch.float32:
        raise ValueError(f"choice_bias has dtype {choice_bias.dtype}, expected torch.float32")
    _check_counts(counts, len(choice_bias))
    exact = counts.double() if counts.is_floating_point() else counts.long()
    steps = (exact.sum() - exact * len(exact)).sign().float()
    choice_bias.add_(steps - steps.mean() if centered else steps, alpha=rate)


def _check_counts(counts: Tensor, experts: int) -> None:
    check_tensor("counts", counts, 1)
    if len(counts) != experts:
        raise ValueError(f"counts has shape {list(counts.shape)}, expected [{experts}], one for each expert")
