"""The layer of layer_harness with adapters, over quantized weights, or with buffers for its gradients."""

from dataclasses import dataclass

import raggedmm
import torch
from harness import assert_same, placed
from layer_harness import NAMES, Layer, assert_rows_close, differentiate

MATRICES = ("gate", "up", "down")
FACTORS = tuple(f"{name}_{factor}" for name in MATRICES for factor in "ab")
FROZEN = tuple(name for name in NAMES if name not in MATRICES)


@dataclass(frozen=True)
class Adapted(Layer):
    """Gate and up share an `a`, unless they are two tensors with an adapter each."""

    rank: int = 16
    scale: float = 1.5
    targets: tuple = ("gate_up", "down")  # or "gate" and "up" in place of the first
    factor_dtype: torch.dtype | None = None
    factor_layout: str = "row"  # or "peft"
    format: str | None = None
    is_prepared: bool = False

    def draw(self):
        values, grad = super().draw()
        generator = torch.Generator()

        def coarse(*shape, size):
            step = 2.0 ** round(torch.tensor(size).log2().item())
            return torch.randint(-2, 3, (self.experts, *shape), generator=generator).double() * step

        for name in (each for each in MATRICES if each in values):
            rows, columns = values[name].shape[1:]
            generator.manual_seed(MATRICES.index(name))
            if self.format:
                # Codes hold these as they are, and their scales differ from block to block.
                sizes = 2.0 ** torch.randint(-1, 2, (self.experts, rows, columns // 32), generator=generator)
                values[name] = coarse(rows, columns, size=columns**-0.5) * sizes.repeat_interleave(32, 2)
                values[name] = raggedmm.quantize(values[name].float(), self.format).dequantize(torch.float64)
            if name in self.targets or (name != "down" and "gate_up" in self.targets):
                values[f"{name}_b"] = coarse(rows, self.rank, size=self.rank**-0.5 / 2)
                if name != "up" or "up" in self.targets:
                    values[f"{name}_a"] = coarse(self.rank, columns, size=max(columns, 1) ** -0.5)
        return values, grad

    def tolerance(self):
        """The backward pass rounds its narrow rows too, before a sum whose terms may cancel."""
        return 3 * super().tolerance()

    def update(self, values, name, rows, expert):
        if f"{name}_b" not in values:
            return 0
        narrow = self.rounded(rows @ values.get(f"{name}_a", values.get("gate_a"))[expert].mT)
        return self.rounded(self.scale * narrow) @ values[f"{name}_b"][expert].mT

    def leaves(self, values, device):
        exact = dict.fromkeys(FACTORS, self.factor_dtype or self.dtype)
        exact |= dict.fromkeys(MATRICES, torch.float32) if self.format else {}
        return super().leaves(values, device) | {
            name: values[name].to(device, dtype) for name, dtype in exact.items() if name in values
        }

    def arguments(self, leaves):
        function, keywords = super().arguments(leaves)

        def laid_out(factor):
            if self.factor_layout == "peft":
                return factor.permute(1, 2, 0).contiguous().permute(2, 0, 1)
            return placed(factor, factor.dtype, factor.device, self.factor_layout)

        def adapter(name, b=None):
            if f"{name}_a" not in leaves:
                return None
            b = leaves[f"{name}_b"] if b is None else b
            return raggedmm.LoRA(laid_out(leaves[f"{name}_a"]), laid_out(b), self.scale)

        first = adapter("gate"), adapter("up")
        if "gate_up" in self.targets:
            halves = [leaves[name] for name in ("gate_b", "up_b") if name in leaves]
            joined = torch.cat(halves[::-1] if self.order == "up_first" else halves, 1)
            first = adapter(
                "gate", torch.stack(halves, 2).flatten(1, 2) if self.order == "interleaved" else joined
            )
        keywords |= {"gate_up_lora": None if first == (None, None) else first, "down_lora": adapter("down")}
        if self.format:
            keywords |= {name: each_tensor(self._quantized, keywords[name]) for name in ("gate_up", "down")}
        return function, keywords

    def _quantized(self, weights):
        codes = raggedmm.quantize(weights, self.format)
        return codes.prepare() if self.is_prepared else codes

    def run(self, device, wanted=None):
        return super().run(device, wanted or self._trained())

    def check(self, device, wanted=None):
        return super().check(device, wanted or self._trained())

    def _trained(self):
        return (*(FROZEN if self.format else NAMES), *FACTORS)


def each_tensor(function, *trees):
    """Over tensors that are stacked, in lists or in pairs."""
    if isinstance(trees[0], list | tuple):
        return type(trees[0])(each_tensor(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees)


def tensors_in(tree):
    found = []
    each_tensor(found.append, tree)
    return found


class Accumulation:
    """A layer's call with leaves of its own, and buffers that start with small integers."""

    def __init__(self, layer, device, dtype=None, layout="row"):
        values, grad = layer.values()
        self.layer, self.grad = layer, grad.to(device, layer.dtype)
        self.function, self.keywords = layer.arguments(layer.leaves(values, device))
        for name in ("x", "gate_up", "down"):
            self.keywords[name] = each_tensor(
                lambda each: each.detach().requires_grad_(), self.keywords[name]
            )
        self.weights = self.keywords["gate_up"], self.keywords["down"]
        generator = torch.Generator().manual_seed(2)
        self.starts = each_tensor(
            lambda each: torch.randint(-3, 4, each.shape, generator=generator).double() / 8, self.weights
        )
        self.buffers = each_tensor(
            lambda each: placed(each, dtype or layer.dtype, device, layout), self.starts
        )

    def forward(self, function=None, **keywords):
        return (function or self.function)(**self.keywords | {"grad_buffers": self.buffers} | keywords)

    def step(self, function=None, **keywords):
        self.forward(function, **keywords).backward(self.grad)

    def sums(self):
        """The weights' gradients in FP64, in their own form."""
        values, grad = self.layer.values()
        found = differentiate(self.layer.reference, values, grad, NAMES)
        keywords = self.layer.arguments(values | {name: found[name] for name in MATRICES if name in found})[1]
        return keywords["gate_up"], keywords["down"]

    def assert_added(self, times=1):
        def check(buffer, start, total, weights):
            assert weights.grad is None
            assert_rows_close(buffer, start + times * total, self.layer.tolerance() * max(times, 1) ** 0.5)
            untouched = (total == 0).all(-1)
            assert_same(buffer.cpu()[untouched], start[untouched])

        each_tensor(check, self.buffers, self.starts, self.sums(), self.weights)

    def assert_untouched(self):
        each_tensor(assert_same, self.buffers, self.starts)
