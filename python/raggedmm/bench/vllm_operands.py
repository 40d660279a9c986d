"""Random experts as checkpoints that vLLM loads, batches for them, and their result in FP32."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import raggedmm
from raggedmm.bench.workloads import Layer

_POPULARITY = 0.5
_BLOCK = 128


@dataclass(frozen=True)
class Format:
    kernel: str  # vLLM's
    config: dict[str, Any] | None
    quantize: Callable[[Tensor], Any]
    tensors: Callable[[Any], dict[str, Tensor]]  # of one matrix, by name
    tolerance: float = 2**-5


def _compressed(format: str, type: str, group_size: int, strategy: str = "group") -> dict[str, Any]:
    weights = {"num_bits": 4, "type": type, "strategy": strategy, "group_size": group_size, "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": []}


FORMATS = {
    "BF16": Format("triton", None, lambda values: values, lambda own: {"weight": own}),
    "Block FP8": Format(
        "triton",
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [_BLOCK, _BLOCK]},
        lambda values: raggedmm.quantize(values, "fp8_128x128"),
        lambda own: {"weight": own.data, "weight_scale_inv": own.scale},
        tolerance=2**-3,  # FP8 rows keep only 4 bits
    ),
    "MXFP4": Format(
        "marlin",
        _compressed("mxfp4-pack-quantized", "float", 32),
        lambda values: raggedmm.quantize(values, "mxfp4"),
        lambda own: {"weight_packed": own.data, "weight_scale": own.scale.view(torch.uint8)},
    ),
    "NVFP4": Format(
        "marlin",
        _compressed("nvfp4-pack-quantized", "float", 16, "tensor_group"),
        lambda values: raggedmm.quantize(values, "nvfp4"),
        lambda own: {
            "weight_packed": own.data,
            "weight_scale": own.scale,
            "weight_global_scale": own.global_scale.reciprocal().reshape(()),
        },
    ),
    "INT4": Format(
        "marlin",
        _compressed("pack-quantized", "int", _BLOCK),
        lambda values: raggedmm.quantize(values, "int4", group_size=_BLOCK),
        lambda own: {"weight_packed": own.data.view(torch.int32), "weight_scale": own.scale},
    ),
}


class Checkpoint:
    """Quantized sizes are rounded up to multiples of 128, which vLLM's kernels need."""

    def __init__(self, layer: Layer, format: str, device: torch.device) -> None:
        self.format, self.device = FORMATS[format], device
        hidden, intermediate = (
            size + -size % _BLOCK * (self.format.config is not None)
            for size in (layer.hidden, layer.intermediate)
        )
        self.layer = dataclasses.replace(layer, hidden=hidden, intermediate=intermediate)
        generator = torch.Generator(device).manual_seed(0)
        self._gate_up, self._down = (
            self.format.quantize(
                torch.empty(layer.experts, rows, depth, dtype=torch.bfloat16, device=device).normal_(
                    std=depth**-0.5, generator=generator
                )
            )
            for rows, depth in ((2 * intermediate, hidden), (hidden, intermediate))
        )

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for expert in range(self.layer.experts):
            for name, both in self.format.tensors(self._gate_up[expert]).items():
                halves = both.chunk(2) if both.dim() else (both, both)
                yield f"{expert}.gate_proj.{name}", halves[0]
                yield f"{expert}.up_proj.{name}", halves[1]
            for name, tensor in self.format.tensors(self._down[expert]).items():
                yield f"{expert}.down_proj.{name}", tensor

    def reference(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        result = torch.zeros_like(x, dtype=torch.float32)
        counts = ids.flatten().bincount().tolist()
        for expert, pairs in enumerate(ids.flatten().argsort().split(counts)):
            if len(pairs) == 0:
                continue
            first, second = (
                each.float() if isinstance(each, Tensor) else each.dequantize(torch.float32)
                for each in (self._gate_up[expert], self._down[expert])
            )
            tokens = pairs // ids.shape[1]
            gate, up = (x[tokens].float() @ first.mT).chunk(2, dim=1)
            result.index_add_(
                0, tokens, weights.view(-1, 1)[pairs] * (functional.silu(gate) * up @ second.mT)
            )
        return result


def batch(layer: Layer, tokens: int, device: torch.device) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Rows, router weights, and ids for successive calls. These walk the experts, so L2 holds none."""
    generator = torch.Generator(device).manual_seed(1)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, generator=generator)

    popularity = (_POPULARITY * normal(layer.experts)).softmax(0)
    ids = torch.multinomial(popularity.expand(tokens, -1), layer.top_k, generator=generator)
    if tokens == 1:
        ids = torch.arange(layer.top_k, device=device)[None]
    routings = [((ids + first) % layer.experts).int() for first in range(0, layer.experts, layer.top_k)]
    return normal(tokens, layer.hidden).bfloat16(), normal(tokens, layer.top_k).softmax(1), routings
