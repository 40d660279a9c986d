"""Recognises and checks the experts of one layer, without reading their weights."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from raggedmm._quant.checkpoint.config import Config
from raggedmm._quant.checkpoint.decoding import column_order_at, global_scale_at
from raggedmm._quant.checkpoint.files import Files
from raggedmm._quant.checkpoint.layouts import CALIBRATION_SUFFIXES, FLOATS, Layouts, Naming
from raggedmm._quant.checkpoint.matrix import Matrix, Place, describe, encoding_at, shape_at


class Projection(NamedTuple):
    """Its lists have an item for each expert that is wanted."""

    matrix: Matrix
    places: list[Place]
    global_scales: list[float | None]
    orders: list[Tensor | None]
    has_bias: bool

    @property
    def is_reordered(self) -> bool:
        return any(each is not None for each in self.orders)


class StoredLayer(NamedTuple):
    prefix: str
    naming: Naming
    first: list[Projection]  # as Naming.first
    down: Projection
    activation_keywords: dict[str, Any]

    @property
    def experts(self) -> int:
        return len(self.down.places)

    @property
    def hidden(self) -> int:
        return self.down.matrix.rows

    @property
    def intermediate(self) -> int:
        return self.down.matrix.columns


def describe_layer(
    files: Files, config: Config, layouts: Layouts, prefix: str, experts: Sequence[int] | None = None
) -> StoredLayer:
    files.require_prefix(prefix)
    naming = naming_under(files, config, layouts, prefix)
    wanted = experts or range(_count_experts(files, config, layouts, prefix, naming))

    def places_of(stem: str) -> list[Place]:
        return [
            Place(files, prefix + stem.format(each), naming.omits_weight, each if naming.is_stacked else None)
            for each in wanted
        ]

    places = [places_of(stem) for stem in (*naming.first, naming.down)]
    is_fused = naming.is_gated and len(naming.first) == 1
    if is_fused and _is_transposed(places[0][0], places[1][0], layouts, config):
        places = [[each._replace(is_transposed=True) for each in own] for own in places]
    parts = 2 if is_fused and not naming.is_interleaved else 1
    first = [_projection(each, naming, layouts, config, parts) for each in places[:-1]]
    down = _projection(places[-1], naming, layouts, config, 1)
    keywords = config.activation_keywords(naming.activation, naming.is_gated)
    layer = StoredLayer(prefix, naming, first, down, keywords)
    _refuse_unknown(files, layer, None if experts is None else set(experts))
    _check_shapes(layer, 2 if is_fused else 1)
    _check_config(layer, config)
    return layer


def naming_under(files: Files, config: Config, layouts: Layouts, prefix: str) -> Naming:
    names = {re.sub(r"^\d+\.", "{}.", name.removeprefix(prefix)) for name in files.names_under(prefix)}

    def fit(naming: Naming) -> tuple[bool, int]:
        is_open = not (naming.model_types or naming.telltale)
        stems = (*naming.first, naming.down)
        found = sum(1 if any(name.startswith(stem) for name in names) else -1 for stem in stems)
        return is_open or config.model_type in naming.model_types or naming.telltale in names, found

    return max(layouts.namings, key=fit)


def _count_experts(files: Files, config: Config, layouts: Layouts, prefix: str, naming: Naming) -> int:
    if naming.is_stacked:
        place = Place(files, prefix + naming.first[0], naming.omits_weight)
        stacked = files.view(place.name(encoding_at(place, layouts, config).codes))
        count = max(len(stacked), 1) if stacked.dim() > 0 else 1
    else:
        files.require_every_name(prefix)
        numbers = {name.removeprefix(prefix).partition(".")[0] for name in files.names_under(prefix)}
        present = {int(each) for each in numbers if each.isdecimal()}
        count = next(each for each in range(len(present) + 1) if each not in present)
        if count < len(present):
            raise ValueError(f"{prefix}{count} is missing, expected every expert up to {max(present)}")
    stated = config.expert_counts()
    if count and stated and count not in stated:
        missing = f": expert {count} is missing" if count < min(stated) else ""
        raise ValueError(f"{prefix[:-1]} has {count} experts, expected {_as_stated(stated, config)}{missing}")
    return max(count, 1)


def _is_transposed(first: Place, down: Place, layouts: Layouts, config: Config) -> bool:
    """[H, 2I] and [I, H], as in Llama 4. No sizes fit both ways."""
    shapes = []
    for place in (first, down):
        encoding = encoding_at(place, layouts, config)
        if encoding.kind not in ("", "FP8"):
            return False
        shapes.append(shape_at(place, encoding))
    return shapes[0] == (shapes[1][1], 2 * shapes[1][0])


def _projection(
    places: list[Place], naming: Naming, layouts: Layouts, config: Config, parts: int
) -> Projection:
    encoding = encoding_at(places[0], layouts, config)
    matrix = describe(places[0], encoding, layouts, config, parts)
    has_bias = naming.has_biases and (places[0].has("bias") or naming.activation == "gpt_oss")
    # A stack's matrices are alike, so its last one shows only that all of them are there.
    others = [max(places, key=lambda each: each.expert or 0)] if naming.is_stacked else places[1:]
    for place in others:
        if shape_at(place, encoding) != (matrix.rows, matrix.columns):
            place.refuse_shape(encoding.codes, "a matrix of the same shape for every expert")
        own = describe(place, encoding, layouts, config, parts)
        for field, ours, theirs in zip(Matrix._fields, own, matrix, strict=True):
            if ours != theirs:
                raise ValueError(
                    f"{place.name(encoding.codes)} has {field} {ours}, expected {theirs} for every expert"
                )
    for place in (places[0], *others) if has_bias else ():
        place.require_dtype("bias", FLOATS)
        if place.stored("bias").shape != (matrix.rows,):
            place.refuse_shape("bias", [matrix.rows])
    global_scales = [global_scale_at(each, matrix) for each in places]
    return Projection(
        matrix, places, global_scales, [column_order_at(each, matrix) for each in places], has_bias
    )


def _refuse_unknown(files: Files, layer: StoredLayer, experts: Collection[int] | None) -> None:
    known = {layer.prefix + each for each in layer.naming.neighbours}
    for projection in (*layer.first, layer.down):
        suffixes = [*projection.matrix.suffixes(), *CALIBRATION_SUFFIXES, *["bias"] * projection.has_bias]
        known.update(place.name(each) for place in projection.places for each in suffixes)
    for name in files.names_under(layer.prefix):
        number = name.removeprefix(layer.prefix).partition(".")[0]
        if name not in known and not (experts and number.isdecimal() and int(number) not in experts):
            refuse_unread(name)


def refuse_unread(name: str) -> None:
    raise ValueError(
        f"{name} is there, expected none in this layout, "
        "as weights that were loaded without it could compute something else"
    )


def _check_shapes(layer: StoredLayer, height: int) -> None:
    down = layer.down.places[0].name(layer.down.matrix.encoding.codes)
    for projection in layer.first:
        matrix, place = projection.matrix, projection.places[0]
        if (matrix.rows, matrix.columns) != (height * layer.intermediate, layer.hidden):
            raise ValueError(
                f"{place.name(matrix.encoding.codes)} holds {matrix.rows} by {matrix.columns} values, "
                f"expected {height * layer.intermediate} by {layer.hidden}, to match {down}"
            )
        if projection.has_bias and not all(each.has_bias for each in layer.first):
            raise ValueError(
                f"{place.name('bias')} is there, expected a bias on both gate and up, or on neither"
            )


def _check_config(layer: StoredLayer, config: Config) -> None:
    for what, size, stated in (
        ("a hidden size", layer.hidden, config.hidden_sizes()),
        ("an intermediate size", layer.intermediate, config.intermediate_sizes()),
    ):
        if stated and size not in stated:
            raise ValueError(
                f"{layer.prefix[:-1]} has {what} of {size}, expected {_as_stated(stated, config)}"
            )
    # Producers pass over stacks without saying so. Elsewhere, these may be codes that have lost their scales.
    if layer.down.matrix.format is None and not layer.naming.is_stacked and config.quantizes_every_expert():
        raise ValueError(
            f"{layer.down.places[0].name('weight')} is plain {layer.down.matrix.dtype}, expected codes, "
            f"as {config.source} has quant_method={config.method!r} and excludes none"
        )


def _as_stated(values: set[int], config: Config) -> str:
    return f"{' or '.join(map(str, sorted(values)))}, as {config.source} says"
