"""Reads a rank's share of a layer's experts into the keywords of the layer."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raggedmm._quant.checkpoint.decoding import Stack, scale_rows_of
from raggedmm._quant.checkpoint.layer import Projection, StoredLayer
from raggedmm._quant.checkpoint.matrix import width_multiple

_RELEASES = 16  # how often the files are unmapped while a projection is read
_PIECE = 128  # A matrix is read in pieces of some multiple of these rows, which cuts no block.


class _Band(NamedTuple):
    """The rows of a projection that are the gate's, or up's, or both."""

    projection: Projection
    height: int = 1  # its rows for each feature
    half: int = 0  # 1 for the lower half of its matrix

    def rows_of(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the codes, and those of the scales."""
        matrix = self.projection.matrix
        rows = (self.height * features[:, None] + torch.arange(self.height)).flatten()
        scale_rows = scale_rows_of(matrix, rows) + self.half * (matrix.scale_rows // 2)
        return rows + self.half * (matrix.rows // 2), scale_rows


def read_layer(layer: StoredLayer, shard: tuple[int, int], device: torch.device) -> dict[str, Any]:
    own = features_of_rank(layer, *shard)
    is_whole = len(own) == layer.intermediate
    # A slice of a reordered down must be one of whole groups. Gate and up then give the features in those.
    features = [
        torch.arange(own.start, own.stop) if is_whole or order is None else order[own.start : own.stop].long()
        for order in layer.down.orders
    ]
    bands = _bands_of(layer)
    groups = [bands] if _are_joinable(bands, len(own)) else [[each] for each in bands]
    first = [_read(each, features, range(layer.hidden), device) for each in groups]
    every_row = [torch.arange(layer.hidden)] * layer.experts
    down, down_bias = _read([_Band(layer.down)], every_row, own, device)

    weights, biases = (each[0] if len(each) == 1 else each for each in zip(*first, strict=True))
    loaded = {"gate_up": weights, "down": down, **layer.activation_keywords}
    if layer.naming.is_interleaved:
        loaded["gate_up_order"] = "interleaved"
    if layer.first[0].has_bias:
        loaded["gate_up_bias"] = biases
    if down_bias is not None:  # The ranks' results are summed, so only one may add it.
        loaded["down_bias"] = down_bias if shard[0] == 0 else down_bias.zero_()
    orders = [_orders_of(each[0].projection, device) for each in groups]
    down_order = _orders_of(layer.down, device) if is_whole else None
    if down_order is not None or any(each is not None for each in orders):
        loaded["column_order"] = (orders[0] if len(orders) == 1 else tuple(orders), down_order)
    return loaded


def features_of_rank(layer: StoredLayer, rank: int, ranks: int) -> range:
    size, left = divmod(layer.intermediate, ranks)
    where = (
        f"shard is {(rank, ranks)} and {layer.prefix[:-1]} has an intermediate size of {layer.intermediate}"
    )
    if left:
        raise ValueError(f"{where}, expected a number of ranks that divides it")
    down = layer.down.matrix
    multiples = [(layer.down, width_multiple(down.format, down.block))]
    for projection, multiple in multiples + [(each, each.matrix.block[0] or 1) for each in layer.first]:
        if ranks > 1 and size % multiple != 0:
            raise ValueError(
                f"{where}, expected slices that are multiples of {multiple}: one of {size} would cut "
                f"a block of {projection.places[0].name(projection.matrix.encoding.codes)}"
            )
    return range(rank * size, (rank + 1) * size)


def _bands_of(layer: StoredLayer) -> list[_Band]:
    if len(layer.first) == 2 or not layer.naming.is_gated:
        return [_Band(each) for each in layer.first]
    (both,) = layer.first
    side = both.matrix.block[0]
    shares_a_block = side > 1 and both.matrix.scale_rows % 2 == 1
    if layer.naming.is_interleaved or shares_a_block:
        return [_Band(both, height=2)]
    return [_Band(both), _Band(both, half=1)]


def _are_joinable(bands: list[_Band], features: int) -> bool:
    """One product is faster than two, but only if no scale changes."""
    gate, up = bands[0].projection, bands[-1].projection
    has_one_order = all(
        ours is theirs or (ours is not None and theirs is not None and ours.equal(theirs))
        for ours, theirs in zip(gate.orders, up.orders, strict=True)
    )
    is_alike = gate.matrix == up.matrix and gate.global_scales == up.global_scales and has_one_order
    return is_alike and features % (gate.matrix.block[0] or 1) == 0


def _read(
    bands: list[_Band], features: list[Tensor], columns: range, device: torch.device
) -> tuple[Any, Tensor | None]:
    """One stack, in which the bands lie one above the other; and its bias."""
    projection = bands[0].projection
    files, experts = projection.places[0].files, len(features)
    band_rows = bands[0].height * len(features[0])
    stack = Stack(projection.matrix, experts, len(bands) * band_rows, columns, device)
    bias = None
    if projection.has_bias:
        bias = torch.empty(stack.data.shape[:2], dtype=_bias_dtype(projection), device=device)
    # A slice of columns maps the pages of whole rows.
    releases = _RELEASES * projection.matrix.columns // len(columns)
    at_once = _PIECE * math.ceil(len(features[0]) * experts / (releases * _PIECE))
    for index in range(experts):
        start = 0
        for band, some in itertools.product(bands, features[index].split(at_once)):
            place, (rows, scale_rows) = band.projection.places[index], band.rows_of(some)
            stack.fill(index, start, place, rows, scale_rows, band.projection.orders[index])
            if bias is not None:
                bias[index, start : start + len(rows)] = place.stored("bias")[rows]
            start += len(rows)
            if index % max(experts // releases, 1) == 0:
                files.release()
    return stack.finished(projection.global_scales), bias


def _bias_dtype(projection: Projection) -> torch.dtype:
    """The layer takes the dtype of x, where the weights settle that, or else FP32."""
    matrix, stored = projection.matrix, projection.places[0].stored("bias").dtype
    of_x = {None: matrix.dtype, "int4": None}.get(matrix.format, torch.bfloat16)
    return stored if stored == of_x else torch.float32


def _orders_of(projection: Projection, device: torch.device) -> Tensor | None:
    if not projection.is_reordered:
        return None
    in_order = torch.arange(projection.matrix.columns, dtype=torch.int32)
    return torch.stack([in_order if each is None else each for each in projection.orders]).to(device)
