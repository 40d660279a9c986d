"""The served layers as whole blocks: their weights, batches of tokens, and a router in plain PyTorch."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import raggedmm
from raggedmm._quant.tensor import QuantizedTensor, parts_of
from raggedmm.bench.workloads import Layer

_POPULARITY = 0.5
_MOST_TURNS = 32

# Those of the weights and of the rows.
FORMATS = {"BF16": (None, None), "Block FP8": ("fp8_128x128", "fp8_1x128"), "MXFP4": ("mxfp4", None)}


@dataclass(frozen=True)
class Block:
    layer: Layer
    rule: dict[str, Any] = dataclasses.field(default_factory=dict)
    biases: tuple[str, ...] = ()
    shared_features: int = 0
    has_shared_gate: bool = False


SERVED = (
    Block(Layer("qwen3-30b-a3b", 128, 8, 2048, 768)),
    Block(Layer("gpt-oss-20b", 32, 4, 2880, 2880), biases=("router_bias",)),
    Block(Layer("qwen3-next-80b", 512, 10, 2048, 512), shared_features=512, has_shared_gate=True),
    Block(
        Layer("deepseek-v3-tp8", 256, 8, 7168, 256),
        {"score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5},
        ("choice_bias",),
        shared_features=256,
    ),
)
SMALL = Block(Layer("small", 8, 2, 128, 64), {"score": "sigmoid", "groups": 2}, ("choice_bias",), 32, True)


class BlockWeights:
    """`added` is what the block has beyond its experts, once for each turn, so that L2 never holds it."""

    def __init__(self, block: Block, format: str, device: torch.device) -> None:
        self.block, self._device = block, device
        self._format, self.activation_format = FORMATS[format]
        self._generator = torch.Generator(device).manual_seed(0)
        layer = block.layer
        self.experts = self._expert(layer.intermediate, layer.experts)
        self.router = self._normal(layer.experts, layer.hidden)
        self.added = [self._added() for _ in range(_MOST_TURNS)]

    def expert_bytes(self) -> int:
        return sum(map(_stored_bytes, self.experts)) // self.block.layer.experts

    def added_bytes(self) -> int:
        own = dict(self.added[0])
        return sum(map(_stored_bytes, [*own.pop("shared", ()), *own.values()]))

    def batches(self, tokens: int) -> list[Tensor]:
        """Tokens whose logits are Gumbel noise plus a popularity. Each batch goes on to the next experts."""
        layer, router = self.block.layer, self.router.float()
        inverse = torch.linalg.solve(router @ router.mT, router)
        popularity = _POPULARITY * self._normal(layer.experts, is_scaled=False)
        batches, first = [], 0
        for _ in range(min(max(4 * layer.experts // (tokens * layer.top_k), 2), _MOST_TURNS)):
            logits = (
                popularity
                - router.new_empty(tokens, layer.experts).exponential_(generator=self._generator).log()
            )
            is_idle = torch.ones_like(popularity, dtype=torch.int32).index_fill_(
                0, logits.topk(layer.top_k).indices.flatten(), 0
            )
            logits = logits[:, is_idle.argsort(stable=True)].roll(first, 1)
            first += layer.experts - int(is_idle.sum())
            noise = self._normal(tokens, layer.hidden, is_scaled=False).float()
            # Lowered, so that a sigmoid does not saturate.
            batches.append((noise + (logits - 4 - noise @ router.mT) @ inverse).bfloat16())
        return batches

    def reference(self, x: Tensor, routing: raggedmm.Routing) -> tuple[Tensor, Tensor]:
        """The layer's result and the block's, in FP32."""
        rows = x.float()
        layer = torch.stack(
            [
                sum(
                    (
                        weight * _mlp(row, *(each[expert] for each in self.experts))
                        for expert, weight in zip(ids, weights, strict=True)
                    ),
                    0 * row,
                )
                for row, ids, weights in zip(
                    rows, routing.ids.tolist(), routing.weights.tolist(), strict=False
                )
            ]
        )
        added = self.added[0]
        if "shared" not in added:
            return layer, layer
        gate = (rows @ added["shared_gate"].float().mT).sigmoid() if "shared_gate" in added else 1
        return layer, layer + gate * _mlp(rows, *added["shared"])

    def _added(self) -> dict[str, Any]:
        block, layer = self.block, self.block.layer
        added: dict[str, Any] = {name: self.router.new_zeros(layer.experts) for name in block.biases}
        added["router"] = self.router.clone()
        if block.shared_features:
            added["shared"] = self._expert(block.shared_features)
        if block.has_shared_gate:
            added["shared_gate"] = self._normal(1, layer.hidden)
        return added

    def _expert(self, features: int, *count: int) -> tuple[Any, ...]:
        hidden = self.block.layer.hidden
        both = self._normal(*count, 2 * features, hidden), self._normal(*count, hidden, features)
        return (
            both
            if self._format is None
            else tuple(raggedmm.quantize(each, self._format).prepare() for each in both)
        )

    def _normal(self, *shape: int, is_scaled: bool = True) -> Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        return values.normal_(std=shape[-1] ** -0.5 if is_scaled else 1, generator=self._generator)


def pytorch_router(block: Block, x: Tensor, added: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor | None]:
    """The ids, their weights and any shared gate, as a model's own code finds them."""
    rule = block.rule
    logits = functional.linear(x, added["router"], added.get("router_bias")).float()
    scores = logits.sigmoid() if rule.get("score") == "sigmoid" else logits.softmax(1)
    ranks = scores + added["choice_bias"] if "choice_bias" in added else scores
    if "groups" in rule:
        by_group = ranks.unflatten(1, (rule["groups"], -1))
        chosen = by_group.topk(2).values.sum(2).topk(rule.get("top_groups", 1)).indices
        is_dropped = by_group.new_ones(by_group.shape[:2], dtype=torch.bool).scatter(1, chosen, False)
        ranks = by_group.masked_fill(is_dropped[:, :, None], -torch.inf).flatten(1)
    ids = ranks.topk(block.layer.top_k).indices
    weights = scores.gather(1, ids)
    gate = (
        functional.linear(x, added["shared_gate"]).float().sigmoid()[:, 0] if "shared_gate" in added else None
    )
    return ids, rule.get("scale", 1.0) * weights / weights.sum(1, keepdim=True), gate


def _stored_bytes(weights: Tensor | QuantizedTensor) -> int:
    return weights.nbytes if isinstance(weights, Tensor) else sum(part.nbytes for part in parts_of(weights))


def _mlp(rows: Tensor, gate_up: Any, down: Any) -> Tensor:
    first, second = (
        each.float() if isinstance(each, Tensor) else each.dequantize(torch.float32)
        for each in (gate_up, down)
    )
    gate, up = (rows @ first.mT).chunk(2, dim=-1)
    return functional.silu(gate) * up @ second.mT
