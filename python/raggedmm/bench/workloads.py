"""What to measure: MoE layers with their group sizes, and the products that they give."""

import json
import re
import reprlib
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from raggedmm._quant.checkpoint.config import Config
from raggedmm._quant.checkpoint.files import Files
from raggedmm._quant.checkpoint.survey import survey
from raggedmm.bench.limits import require_room

REGIME_TOKENS = {"train": 8192, "batch": 512, "decode": 16}
WORKS = ("forward", "input_grad", "weight_grad")
LAYER_WORKS = ("layer_forward", "layer_step")
SINGLE = "single"  # one token: a regime of the whole layer only
# The last two only describe an entry.
_KEYS = ("layer", "regime", "hidden", "intermediate", "group_sizes", "top_k", "gated", "tokens", "experts")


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
    def extents(self) -> dict[str, int]:
        return {"rows": self.rows, "N": self.n, "K": self.k}

    @property
    def held_elements(self) -> int:
        return len(self.sizes) * self.n * self.k + self.rows * (self.n + self.k)

    @property
    def least_elements(self) -> int:
        """What must cross the memory bus. An empty group's weights need not, but its gradient must."""
        experts = sum(size > 0 or self.work == "weight_grad" for size in self.sizes)
        return experts * self.n * self.k + self.rows * (self.n + self.k)


@dataclass(frozen=True)
class LayerCase:
    """The whole experts layer: its forward pass, or a training step."""

    name: str
    regime: str
    work: str
    hidden: int
    intermediate: int
    sizes: tuple[int, ...]
    gated: bool
    top_k: int

    @property
    def is_step(self) -> bool:
        return self.work == "layer_step"

    @property
    def tokens(self) -> int:
        return sum(self.sizes) // self.top_k

    @property
    def up_width(self) -> int:
        return (2 if self.gated else 1) * self.intermediate

    @property
    def flops(self) -> int:
        return 2 * sum(self.sizes) * self._weights_read

    @property
    def least_elements(self) -> int:
        return sum(size > 0 for size in self.sizes) * self._weights_read

    @property
    def extents(self) -> dict[str, int]:
        return {"rows": sum(self.sizes), "hidden": self.hidden, "the width of gate_up": self.up_width}

    @property
    def held_elements(self) -> int:
        weights = len(self.sizes) * (self.up_width + self.intermediate) * self.hidden
        return weights + sum(self.sizes) * (self.hidden + self.intermediate)

    @property
    def _weights_read(self) -> int:
        """For one expert. A step counts as three forward passes."""
        return (3 if self.is_step else 1) * (self.up_width + self.intermediate) * self.hidden


@dataclass(frozen=True)
class Workload:
    layer: str
    regime: str
    hidden: int
    intermediate: int
    sizes: tuple[int, ...]
    gated: bool = True
    top_k: int = 1

    def with_one_token(self) -> "Workload":
        sizes = tuple(int(expert < self.top_k) for expert in range(len(self.sizes)))
        return replace(self, regime=SINGLE, sizes=sizes)

    def layer_case(self, work: str) -> LayerCase:
        return LayerCase(
            self.layer, self.regime, work, self.hidden, self.intermediate, self.sizes, self.gated, self.top_k
        )

    def cases(self, works: Sequence[str]) -> Iterator[Case]:
        up = (2 if self.gated else 1) * self.intermediate
        for work in works:
            yield Case(f"{self.layer} up", self.regime, work, up, self.hidden, self.sizes)
            yield Case(f"{self.layer} down", self.regime, work, self.hidden, self.intermediate, self.sizes)


def cases_of(
    workloads: Sequence[Workload],
    works: Sequence[str],
    regimes: Collection[str] | None,
    is_each_work_asked: bool,
) -> list[Case | LayerCase]:
    """In order of work. Unless each work was asked for, all but the forward ones run in `train` only."""
    singles = [each.with_one_token() for each in workloads if each.regime == "decode"]
    cases: list[Case | LayerCase] = []
    for work in sorted(set(works), key=(*WORKS, *LAYER_WORKS).index):
        chosen = [
            each
            for each in [*workloads, *(singles if work == "layer_forward" else ())]
            if (regimes is None or each.regime in regimes)
            and (is_each_work_asked or work.endswith("forward") or each.regime == "train")
        ]
        if work in WORKS:
            cases.extend(case for each in chosen for case in each.cases([work]))
        else:
            order = [each.regime for each in chosen]
            cases.extend(
                each.layer_case(work) for each in sorted(chosen, key=lambda each: order.index(each.regime))
            )
    return cases


def routed(layer: Layer, regime: str, tokens: int, skew: float) -> Workload:
    """Seeded random routing. The logarithms of the experts' popularities have standard deviation `skew`."""
    extents = {"experts": layer.experts, "tokens": tokens, "rows": tokens * layer.top_k}
    require_room(f"the routing of {layer.name}", extents, 16 * tokens * layer.experts, torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    popularity = (skew * torch.randn(layer.experts, generator=generator, dtype=torch.float64)).softmax(0)
    chosen = torch.multinomial(popularity.expand(tokens, -1), layer.top_k, generator=generator)
    sizes = tuple(chosen.flatten().bincount(minlength=layer.experts).tolist())
    return Workload(layer.name, regime, layer.hidden, layer.intermediate, sizes, layer.gated, layer.top_k)


def layers_in_checkpoint(path: Path, note: Callable[[str], None]) -> tuple[Layer, ...]:
    """One for each shape that it has. `note` hears of layers that are left out."""
    shapes: dict[tuple[int, int, int, bool], None] = {}
    refusals = []
    with Files(path) as checkpoint:
        config = Config.in_folder(checkpoint.folder)
        for _, layer in survey(checkpoint, config):
            if isinstance(layer, str):
                refusals.append(layer)
            else:
                shapes[layer.experts, layer.hidden, layer.intermediate, layer.naming.is_gated] = None
    if not shapes:
        raise ValueError(refusals[0])
    if refusals:
        note(f"{len(refusals)} of the layers are left out, as they do not load: {refusals[0]}")
    top_k, fewest = config.top_k(), min(experts for experts, *_ in shapes)
    if top_k is None or not 1 <= top_k <= fewest:
        raise ValueError(
            f"{config.source}: num_experts_per_tok is {'missing' if top_k is None else top_k}, "
            f"expected 1 to {fewest}. --layer takes the sizes without a config"
        )
    name = _printable(config.model_type or "checkpoint")
    return tuple(
        Layer(f"{name} {number}" if len(shapes) > 1 else name, experts, top_k, hidden, inner, is_gated)
        for number, (experts, hidden, inner, is_gated) in enumerate(shapes, 1)
    )


def standard_workloads() -> list[Workload]:
    return _parse(
        (files("raggedmm.bench") / "workloads.json").read_bytes(), "workloads.json", lambda note: None
    )


def standard_cases(work: str, regime: str) -> list[Case]:
    return [case for each in standard_workloads() if each.regime == regime for case in each.cases([work])]


def read_workloads(path: Path, note: Callable[[str], None] = print) -> list[Workload]:
    """`note` hears of whatever in the file has no effect."""
    return _parse(path.read_bytes(), str(path), note)


def _parse(content: bytes, source: str, note: Callable[[str], None]) -> list[Workload]:
    try:
        entries = json.loads(content)
    except ValueError as error:
        raise ValueError(f"{source} is not JSON: {error}") from None
    except RecursionError:
        raise ValueError(f"{source} is nested too deeply, expected a list of workloads") from None
    if not isinstance(entries, list):
        raise ValueError(f"{source} holds a {type(entries).__name__}, expected a list of workloads")
    return [_workload(entry, f"{source}, entry {index}", note) for index, entry in enumerate(entries)]


def _workload(entry: object, where: str, note: Callable[[str], None]) -> Workload:
    if not isinstance(entry, dict):
        raise ValueError(f"{where} is {reprlib.repr(entry)}, expected an object")

    def field(name: str, is_valid: Any, expected: str) -> Any:
        if not is_valid(entry.get(name)):
            found = reprlib.repr(entry[name]) if name in entry else "missing"
            raise ValueError(f"{where}: {name} is {found}, expected {expected}")
        return entry.get(name)

    def is_text(value: object) -> bool:
        return isinstance(value, str)

    def is_width(value: object) -> bool:
        return type(value) is int and value > 0

    def are_sizes(value: object) -> bool:
        return isinstance(value, list) and all(type(n) is int and n >= 0 for n in value) and any(value)

    def is_whole_or_absent(value: object) -> bool:
        return value is None or re.fullmatch(r"-?\d+(\.0)?", str(value).strip()) is not None

    layer, regime = (
        field("layer", is_text, "a name"),
        field("regime", is_text, "a name, such as train").strip(),
    )
    workload = Workload(
        _printable(layer),
        regime.lower() if regime.lower() in (*REGIME_TOKENS, SINGLE) else _printable(regime),
        field("hidden", is_width, "a positive integer"),
        field("intermediate", is_width, "a positive integer"),
        tuple(field("group_sizes", are_sizes, "a list of row counts, not all zero")),
        field("gated", lambda value: isinstance(value, bool | None), "true or false") is not False,
    )
    if unknown := [key for key in entry if key not in _KEYS]:
        note(f"{where}: {unknown} mean nothing here, expected keys among {list(_KEYS)}")
    given = field("top_k", is_whole_or_absent, "a whole number")
    top_k = 1 if given is None else int(str(given).strip().removesuffix(".0"))
    if 0 < top_k <= len(workload.sizes) and sum(workload.sizes) % top_k == 0:
        return replace(workload, top_k=top_k)
    note(f"{where}: top_k is {top_k}, which does not fit group_sizes, so each row counts as a token")
    return workload


def _printable(name: str) -> str:
    """Control characters would act on a terminal, so they are spelled out."""
    return "".join(repr(each)[1:-1] if unicodedata.category(each) in ("Cc", "Cs") else each for each in name)
