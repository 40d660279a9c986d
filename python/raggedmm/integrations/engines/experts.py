"""An engine's layer of experts on `moe_experts`. The weights stay in that layer's own parameters."""

import logging
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raggedmm._bridge.library import backend
from raggedmm._moe.layer import moe_experts
from raggedmm._quant.tensor import QuantizedTensor, Traits, from_parts, parts_of, traits_of
from raggedmm.integrations.engines import log_once
from raggedmm.integrations.engines.layouts import Layout, UnsupportedError

_PREFIXES = {"gate_up": "w13_", "down": "w2_"}


class EngineExperts:
    """Made while the engine builds a layer, so that a refusal leaves that layer whole.

    Raises:
        UnsupportedError: The layer must stay with the engine.
    """

    def __init__(
        self,
        engine: str,
        layout: Layout,
        keywords: dict[str, Any],
        *,
        hidden: int,
        intermediate: int,
        dtype: torch.dtype,
        device: torch.device,
        bias_name: str,
    ) -> None:
        kernels = _backend_of(device)
        if dtype not in layout.dtypes:
            expected = " or ".join(map(str, layout.dtypes))
            raise UnsupportedError(f"the model is {dtype}, expected {expected} with {layout.title} weights")
        if hidden % layout.size_multiple or intermediate % layout.size_multiple:
            raise UnsupportedError(
                f"a rank's hidden and intermediate sizes are {hidden} and {intermediate}, "
                f"expected multiples of {layout.size_multiple} with {layout.title} weights"
            )
        if keywords.get("gate_up_order") == "interleaved" and not layout.may_interleave:
            raise UnsupportedError(
                f"gate and up are interleaved, expected halves with {layout.title} weights"
            )
        self._layout, self._bias_name = layout, bias_name
        self._keywords: dict[str, Any] = keywords | {"activation_format": _activation_format(layout)}
        self._weights: dict[str, _Weights] = {}
        self._expert_map: Tensor | None = None
        log_once(engine, logging.INFO, f"runs {layout.title} experts on its {kernels} back end")

    def adopt(self, layer: torch.nn.Module, expert_map: Tensor | None) -> None:
        """After each loading. Every address that a captured graph may hold stays valid."""
        for keyword, prefix in _PREFIXES.items():
            names = [prefix + name for name in self._layout.names]
            self._weights.setdefault(keyword, _Weights(names)).adopt(layer, self._layout)
        if expert_map is not None:
            # The last place is for the id -1, which marks padding.
            padded = torch.cat([expert_map, expert_map.new_full((1,), -1)]).to(torch.int32)
            self._expert_map = padded if self._expert_map is None else self._expert_map.copy_(padded)

    def __call__(self, layer: torch.nn.Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        tensors = {}
        for keyword, prefix in _PREFIXES.items():
            own, bias = self._weights[keyword].of(layer), getattr(layer, prefix + self._bias_name, None)
            tensors[keyword] = own
            if bias is not None:
                tensors[f"{keyword}_bias"] = bias.data.chunk(2, 1) if isinstance(own, tuple) else bias.data
        if self._expert_map is not None:
            ids = ids.remainder(len(self._expert_map))
        return moe_experts(x, ids, weights, expert_map=self._expert_map, **tensors, **self._keywords)


def replace_methods(method: Any, overrides: type) -> None:
    """The class keeps its name, by which the engines' weight loaders know a layout."""
    own = type(method)
    members = {name: each for name, each in vars(overrides).items() if not name.startswith("__")}
    method.__class__ = type(own.__name__, (own,), members)


@dataclass(frozen=True)
class _View:
    """A part that lies in a parameter's memory. Engines move that memory, so it is found in each call."""

    name: str
    dtype: torch.dtype
    shape: torch.Size
    half: int | None

    def of(self, layer: torch.nn.Module) -> Tensor:
        whole: Tensor = getattr(layer, self.name).data.view(-1).view(self.dtype)
        if self.half is None:
            return whole.view(self.shape)
        return whole.view(self.shape[0], 2, *self.shape[1:])[:, self.half]


class _Weights:
    """One product's weights. Each part overwrites its parameter if it fits there, and is else kept here."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._matrices: list[tuple[list[_View | Tensor], Traits]] = []

    def adopt(self, layer: torch.nn.Module, layout: Layout) -> None:
        sources = [getattr(layer, name) for name in self._names]
        if sources[0].dim() == 2:  # nothing was loaded since the last time
            return
        read = layout.read(*[each.data for each in sources])
        if isinstance(read, Tensor):
            return
        matrices = [each.prepare() for each in (read if isinstance(read, tuple) else (read,))]
        if self._matrices and len(matrices) != len(self._matrices):
            raise ValueError(
                "new weights changed whether gate and up share a global scale: restart the engine"
            )
        is_converted = False
        for index, matrix in enumerate(matrices):
            if index == len(self._matrices):
                half = index if len(matrices) == 2 else None
                self._matrices.append((self._places(matrix, sources, half), traits_of(matrix)))
            for place, part in zip(self._matrices[index][0], parts_of(matrix), strict=True):
                target = place.of(layer) if isinstance(place, _View) else place
                if target.data_ptr() != part.data_ptr():
                    target.copy_(part)
                    is_converted = True
        if is_converted:
            # A loader that took these for a checkpoint's codes would be wrong. With this shape it fails.
            sources[0].data = sources[0].data.flatten(1)

    def of(self, layer: torch.nn.Module) -> Any:
        if not self._matrices:
            return getattr(layer, self._names[0]).data
        matrices = tuple(
            from_parts([each.of(layer) if isinstance(each, _View) else each for each in places], traits)
            for places, traits in self._matrices
        )
        return matrices if len(matrices) == 2 else matrices[0]

    def _places(
        self, matrix: QuantizedTensor, sources: list[Tensor], half: int | None
    ) -> list[_View | Tensor]:
        places: list[_View | Tensor] = []
        for name, source, part in zip(self._names, sources, parts_of(matrix), strict=False):
            has_dense_rows = part.dim() > 1 and part[0].is_contiguous()
            if has_dense_rows and source.nbytes == part.nbytes * (1 if half is None else 2):
                places.append(_View(name, part.dtype, part.shape, half))
            else:
                places.append(
                    torch.empty_strided(part.shape, part.stride(), dtype=part.dtype, device=part.device)
                )
        return places


def _activation_format(layout: Layout) -> str | None:
    if layout.title != "MXFP4":
        return layout.activation_format
    rows = os.environ.get("RAGGEDMM_MXFP4_ROWS") or "bf16"
    if rows not in ("bf16", "fp8"):
        raise ValueError(f"RAGGEDMM_MXFP4_ROWS is {rows!r}, expected bf16 or fp8")
    return "fp8_1x128" if rows == "fp8" else None


def _backend_of(device: torch.device) -> str:
    if torch.version.hip:
        raise UnsupportedError("PyTorch is built for ROCm, expected CUDA")
    try:
        return backend(device)
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(error) from None
