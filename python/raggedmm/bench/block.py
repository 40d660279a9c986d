"""The layer and the whole block in each served format, over a sweep of batch sizes."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import raggedmm
from raggedmm.bench.block_operands import FORMATS, Block, BlockWeights, pytorch_router
from raggedmm.bench.layer_operands import are_rows_near
from raggedmm.bench.measure import WrongResultError
from raggedmm.bench.timing import Call, Rates, median_seconds

TOKENS = tuple(2**power for power in range(16))
LAYER, BLOCK, PEER = "layer", "block", "layer behind a compiled router"
_CHECKED_TOKENS = 4


@dataclass(frozen=True)
class Point:
    name: str
    format: str
    tokens: int
    seconds: dict[str, float]
    floors: dict[str, float]  # of the layer and of the block
    added_seconds: float  # the block's further weights, at the full bandwidth

    def share_of_floor(self, work: str) -> float:
        return self.floors[work] / self.seconds[work]

    @property
    def overhead(self) -> float:
        """What the block takes beyond the layer and its own further weights."""
        return self.seconds[BLOCK] - self.seconds[LAYER] - self.added_seconds


def sweep(
    blocks: Sequence[Block], sizes: Sequence[int], device: torch.device, rates: Rates, rounds: int
) -> Iterator[Point]:
    for block in blocks:
        torch.compiler.reset()
        router = torch.compile(
            functools.partial(pytorch_router, block), fullgraph=True, disable=device.type == "cpu"
        )
        for format in FORMATS:
            weights = BlockWeights(block, format, device)
            for tokens in sizes:
                yield _measure(weights, format, tokens, router if tokens == 1 else None, rates, rounds)
                torch.cuda.empty_cache()  # the memory of finished graphs is not reused otherwise


def _measure(
    weights: BlockWeights, format: str, tokens: int, router: Any, rates: Rates, rounds: int
) -> Point:
    block, batches = weights.block, weights.batches(tokens)
    experts = {
        "gate_up": weights.experts[0],
        "down": weights.experts[1],
        "activation_format": weights.activation_format,
    }

    def whole(turn: int, **keywords: Any) -> Any:
        return raggedmm.moe_block(
            batches[turn], top_k=block.layer.top_k, **experts, **weights.added[turn], **block.rule, **keywords
        )

    routings = [whole(turn, return_routing=True)[2] for turn in range(len(batches))]
    forwards: dict[str, Callable[[int], Tensor]] = {
        LAYER: lambda turn: raggedmm.moe_experts(batches[turn], *routings[turn][:2], **experts),
        BLOCK: whole,
    }
    if router is not None:
        forwards[PEER] = _behind(router, weights, batches, experts)
    of_layer, of_block = weights.reference(batches[0][:_CHECKED_TOKENS], routings[0])
    for name, forward in forwards.items():
        tolerance = 2**-5 if weights.activation_format is None else 2**-3  # FP8 rows keep only 4 bits
        if not are_rows_near(
            forward(0)[:_CHECKED_TOKENS], of_layer if name == LAYER else of_block, tolerance
        ):
            raise WrongResultError(f"{block.layer.name}, {format}, {tokens} tokens: the {name} is wrong")

    def in_turn(forward: Callable[[int], Tensor]) -> Call:
        turns = itertools.cycle(range(len(batches)))
        return lambda: forward(next(turns)) is None

    seconds = median_seconds(
        {name: in_turn(each) for name, each in forwards.items()}, batches[0].device, rounds
    )
    active = statistics.mean(int(each.counts.count_nonzero()) for each in routings)
    floors = _floors(weights, tokens, active, rates)
    return Point(
        block.layer.name, format, tokens, seconds, floors, weights.added_bytes() / rates.bytes_per_second
    )


def _behind(
    router: Any, weights: BlockWeights, batches: list[Tensor], experts: dict[str, Any]
) -> Callable[[int], Tensor]:
    """What a caller would write without the block. The shared expert is a layer of one."""
    counts = torch.tensor([len(batches[0])], device=batches[0].device)
    shared = [[_stack_of_one(matrix) for matrix in each.get("shared", ())] for each in weights.added]

    def forward(turn: int) -> Tensor:
        x = batches[turn]
        ids, scores, gate = router(
            x, {name: each for name, each in weights.added[turn].items() if name != "shared"}
        )
        addend = None
        if shared[turn]:
            addend = raggedmm.grouped_mlp(
                x, *shared[turn], counts=counts, row_weights=gate, activation_format=weights.activation_format
            )
        return raggedmm.moe_experts(x, ids, scores, addend=addend, **experts)

    return forward


def _stack_of_one(matrix: Any) -> Any:
    if isinstance(matrix, Tensor):
        return matrix[None]
    return raggedmm.QuantizedTensor(
        matrix.data[None], matrix.scale[None], matrix.format, is_prepared=matrix.is_prepared
    )


def _floors(weights: BlockWeights, tokens: int, active: float, rates: Rates) -> dict[str, float]:
    block, layer = weights.block, weights.block.layer
    rate = rates.flops_per_second * (1 if weights.activation_format is None else 2)
    of_feature = 6 * tokens * layer.hidden / rate
    multiplying = of_feature * layer.top_k * layer.intermediate
    of_router = 2 * tokens * layer.experts * layer.hidden / rates.flops_per_second
    reading = active * weights.expert_bytes() / rates.bytes_per_second
    return {
        LAYER: max(multiplying, reading),
        BLOCK: max(
            multiplying + of_feature * block.shared_features + of_router,
            reading + weights.added_bytes() / rates.bytes_per_second,
        ),
    }


def mean_share(points: Sequence[Point], work: str, format: str, tokens: int) -> float:
    return statistics.geometric_mean(
        each.share_of_floor(work) for each in points if (each.format, each.tokens) == (format, tokens)
    )


def inversions(points: Sequence[Point]) -> Iterator[tuple[str, Point, Point]]:
    """Each batch that took longer than a larger one, with the work and the fastest such one."""
    for work, point in itertools.product((LAYER, BLOCK), points):
        larger = [
            each
            for each in points
            if (each.name, each.format) == (point.name, point.format) and each.tokens > point.tokens
        ]
        if faster := [each for each in larger if each.seconds[work] < point.seconds[work]]:
            yield work, point, min(faster, key=lambda each: each.seconds[work])
