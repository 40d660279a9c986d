"""What to measure: MoE layers with their group sizes, and the products that they give."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

REGIME_TOKENS = {"train": 8192, "batch": 512, "decode": 16}
WORKS = ("forward", "input_grad", "weight_grad")


@dataclass(frozen=True)
class Layer:
    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    gated: bool = True


# Real layers that the standard workloads do not hold, to show that the choice of kernels carries over.
OTHER_LAYERS = (
    Layer("llama-4-scout", 16, 1, 5120, 8192),
    Layer("deepseek-v2-lite", 64, 6, 2048, 1408),
    Layer("qwen3-235b-a22b", 128, 8, 4096, 1536),
    Layer("nemotron-3-nano", 128, 6, 2688, 1856, gated=False),
    Layer("gpt-oss-120b", 128, 4, 2880, 2880),
    Layer("qwen3.5-35b-a3b", 256, 8, 2048, 512),
)
SMALL_LAYER = Layer("small", 8, 2, 256, 128)


@dataclass(frozen=True)
class Case:
    """One product. The weights are [G, n, k]; a forward pass takes [rows, k] to [rows, n]."""

    name: str
    regime: str
    work: str
    n: int
    k: int
    sizes: tuple[int, ...]

    @property
    def rows(self) -> int:
        return sum(self.sizes)

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.n * self.k

    @property
    def least_elements(self) -> int:
        """What must cross the memory bus. An empty group's weights need not, but its gradient must."""
        experts = sum(size > 0 or self.work == "weight_grad" for size in self.sizes)
        return experts * self.n * self.k + self.rows * (self.n + self.k)


@dataclass(frozen=True)
class Workload:
    layer: str
    regime: str
    hidden: int
    intermediate: int
    sizes: tuple[int, ...]
    gated: bool = True

    def cases(self, works: Sequence[str]) -> Iterator[Case]:
        up = (2 if self.gated else 1) * self.intermediate
        for work in works:
            yield Case(f"{self.layer} up", self.regime, work, up, self.hidden, self.sizes)
            yield Case(f"{self.layer} down", self.regime, work, self.hidden, self.intermediate, self.sizes)


def routed(layer: Layer, regime: str, tokens: int, skew: float) -> Workload:
    """Seeded random routing. The logarithms of the experts' popularities have standard deviation `skew`."""
    generator = torch.Generator().manual_seed(0)
    popularity = (skew * torch.randn(layer.experts, generator=generator, dtype=torch.float64)).softmax(0)
    chosen = torch.multinomial(popularity.expand(tokens, -1), layer.top_k, generator=generator)
    sizes = tuple(chosen.flatten().bincount(minlength=layer.experts).tolist())
    return Workload(layer.name, regime, layer.hidden, layer.intermediate, sizes, layer.gated)


def standard_workloads() -> list[Workload]:
    return _parse((files("raggedmm.bench") / "workloads.json").read_bytes(), "workloads.json")


def read_workloads(path: Path) -> list[Workload]:
    return _parse(path.read_bytes(), str(path))


def _parse(content: bytes, source: str) -> list[Workload]:
    try:
        entries = json.loads(content)
    except ValueError as error:
        raise ValueError(f"{source} is not JSON: {error}") from None
    if not isinstance(entries, list):
        raise ValueError(f"{source} holds a {type(entries).__name__}, expected a list of workloads")
    return [_workload(entry, f"{source}, entry {index}") for index, entry in enumerate(entries)]


def _workload(entry: object, where: str) -> Workload:
    if not isinstance(entry, dict):
        raise ValueError(f"{where} is {entry!r}, expected an object")

    def field(name: str, is_valid: Any, expected: str) -> Any:
        if not is_valid(entry.get(name)):
            found = repr(entry[name]) if name in entry else "missing"
            raise ValueError(f"{where}: {name} is {found}, expected {expected}")
        return entry[name]

    def is_text(value: object) -> bool:
        return isinstance(value, str)

    def is_width(value: object) -> bool:
        return type(value) is int and value > 0

    def are_sizes(value: object) -> bool:
        return isinstance(value, list) and all(type(n) is int and n >= 0 for n in value) and any(value)

    return Workload(
        field("layer", is_text, "a name"),
        field("regime", is_text, "a name, such as train").strip().lower(),
        field("hidden", is_width, "a positive integer"),
        field("intermediate", is_width, "a positive integer"),
        tuple(field("group_sizes", are_sizes, "a list of row counts, not all zero")),
    )
