"""Recognises how one matrix is stored, from its tensors' names, dtypes and shapes, and checks the config."""

import math
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from raggedmm._quant.checkpoint.config import Config
from raggedmm._quant.checkpoint.files import Files
from raggedmm._quant.checkpoint.layouts import FLOATS, HOLDERS, Block, Encoding, Layouts
from raggedmm._quant.checkpoint.schemes import Scheme


class Place(NamedTuple):
    """Where the tensors of one matrix are."""

    files: Files
    stem: str
    omits_weight: bool = False
    expert: int | None = None  # in tensors that hold every expert
    is_transposed: bool = False

    def name(self, suffix: str) -> str:
        if not self.omits_weight:
            return self.stem + suffix
        return self.stem if suffix == "weight" else f"{self.stem}_{suffix.removeprefix('weight_')}"

    def has(self, suffix: str) -> bool:
        return bool(suffix) and self.name(suffix) in self.files

    def stored(self, suffix: str) -> Tensor:
        tensor = self.files.view(self.name(suffix))
        if self.expert is None:
            return tensor
        if tensor.dim() == 0 or self.expert >= len(tensor):
            self.refuse_shape(suffix, f"expert {self.expert} in it")
        return tensor[self.expert]

    def oriented(self, suffix: str, encoding: Encoding) -> Tensor:
        """With its rows along the matrix's."""
        tensor = self.stored(suffix)
        return tensor.mT if tensor.dim() == 2 and self.is_transposed != encoding.is_transposed else tensor

    def refuse_shape(self, suffix: str, expected: str | Sequence[int]) -> NoReturn:
        shape = list(self.files.view(self.name(suffix)).shape)
        if not isinstance(expected, str):
            expected = str([*shape[: self.expert is not None], *expected])
        raise ValueError(f"{self.name(suffix)} has shape {shape}, expected {expected}")

    def require_dtype(self, suffix: str, dtypes: Sequence[torch.dtype]) -> torch.dtype:
        dtype = self.files.view(self.name(suffix)).dtype
        if dtype not in dtypes:
            raise ValueError(
                f"{self.name(suffix)} has dtype {dtype}, expected {' or '.join(map(str, dtypes))}"
            )
        return dtype


class Matrix(NamedTuple):
    """All that the matrices of one projection have in common."""

    encoding: Encoding
    rows: int
    columns: int
    dtype: torch.dtype  # of its plain values, or else of its scales
    format: str | None = None
    block: Block = (1, 1)
    scale_rows: int = 0
    has_zero_point: bool = False  # that is stored
    is_symmetric: bool = False  # by the config

    @property
    def scale_columns(self) -> int:
        return blocks_along(self.columns, self.block[1])

    def suffixes(self) -> list[str]:
        """Of every tensor that it may have."""
        own = self.encoding
        names = own.codes, own.scale, own.global_scale, own.zero_point, own.group_index, own.shape
        return [each for each in names if each]


def blocks_along(extent: int, side: int) -> int:
    return math.ceil(extent / side) if side else 1


def encoding_at(place: Place, layouts: Layouts, config: Config) -> Encoding:
    """The nearest, whose checks then say what is amiss."""
    schemes = config.schemes_of(place.stem.removesuffix("."))

    def holds(suffix: str, dtypes: Sequence[torch.dtype]) -> bool:
        return place.has(suffix) and place.files.view(place.name(suffix)).dtype in dtypes

    def fit(own: Encoding) -> tuple[int, ...]:
        scale_dtypes = [dtype for each in HOLDERS.get(own.kind, {}).values() for dtype in each.scale_dtypes]
        return (
            place.has(own.codes),
            holds(own.codes, own.codes_dtypes),
            holds(own.scale, scale_dtypes),
            sum(1 if place.has(each) else -1 for each in (own.scale, own.global_scale) if each),
            any(_allows(each, own) for each in schemes),
        )

    return max(layouts.encodings, key=fit)


def describe(place: Place, encoding: Encoding, layouts: Layouts, config: Config, parts: int = 1) -> Matrix:
    """`parts` is 2 for gate above up, which may each have had their own scales."""
    scheme_list = _schemes_for(place, encoding, config) if encoding.kind else []
    rows, columns = shape_at(place, encoding)
    if not encoding.kind:
        return Matrix(encoding, rows, columns, place.require_dtype(encoding.codes, FLOATS))

    holders = HOLDERS[encoding.kind]
    stated = [each.block for each in scheme_list] or [layouts.block]
    blocks = [block for each in stated for block in ([each] if each else holders)]
    scale = place.oriented(encoding.scale, encoding)
    fitting = [(block, grid) for block in blocks if (grid := _grid_of(scale, rows, columns, block, parts))]
    if not fitting:
        _refuse_scales(place, encoding, (rows, columns), blocks, scheme_list, config)
    block, grid = fitting[0]
    if block not in holders:
        raise ValueError(
            f"{place.name(encoding.scale)} has {block_in_words(block)}, "
            f"expected {encoding.kind} with {' or '.join(map(block_in_words, holders))}"
        )
    format, scale_dtypes = holders[block]
    multiple = width_multiple(format, block)
    if not format.startswith("fp8") and columns % multiple != 0:
        place.refuse_shape(encoding.codes, f"a K that is a multiple of {multiple} for {format}")
    scheme = next((each for each in scheme_list if each.block in (block, None)), None)
    matrix = Matrix(
        encoding, rows, columns, place.require_dtype(encoding.scale, scale_dtypes), format, block, grid[0],
        has_zero_point=place.has(encoding.zero_point), is_symmetric=bool(scheme and scheme.is_symmetric),
    )  # fmt: skip
    if encoding.zero_point:
        _check_integer_parts(place, matrix, scheme)
    return matrix


def width_multiple(format: str | None, block: Block) -> int:
    """Where the columns can be cut."""
    return block[1] or (32 if format == "int4" else 1)


def shape_at(place: Place, encoding: Encoding) -> tuple[int, int]:
    dtype = place.require_dtype(encoding.codes, encoding.codes_dtypes)
    shape, stack = place.oriented(encoding.codes, encoding).shape, "" if place.expert is None else "E, "
    if encoding.has_blocks_of_bytes:
        if len(shape) != 3 or shape[2] != 16 or 0 in shape:
            place.refuse_shape(encoding.codes, f"[{stack}N, K / 32, 16]")
        return shape[0], 32 * shape[1]
    if len(shape) != 2 or 0 in shape:
        place.refuse_shape(encoding.codes, f"[{stack}N, K]")
    packed = 2 * dtype.itemsize if encoding.kind.endswith("4") else 1
    return (packed * shape[0], shape[1]) if encoding.packs_rows else (shape[0], packed * shape[1])


def _allows(scheme: Scheme, encoding: Encoding) -> bool:
    return scheme.producer in encoding.producers and scheme.kind == encoding.kind


def _schemes_for(place: Place, encoding: Encoding, config: Config) -> list[Scheme]:
    name = place.name(encoding.codes)
    schemes = config.schemes_of(place.stem.removesuffix("."))
    allowed = [each for each in schemes if _allows(each, encoding)]
    if schemes and all(each.kind is None for each in schemes):
        raise ValueError(
            f"{config.source} has {schemes[0].words} for {name}, expected a scheme that raggedmm has a "
            "format for: FP8, MXFP8, MXFP4, NVFP4, or INT4 as compressed-tensors, GPTQ or AWQ's gemm packs it"
        )
    if config.method and not allowed:
        place.require_dtype(encoding.codes, encoding.codes_dtypes)  # or else nothing is like it
        said = " or ".join(each.words for each in schemes) or "no quantized weights"
        raise ValueError(f"{name} looks like {encoding.name}, expected what {config.source} says: {said}")
    if encoding.needs_config and not config.method:
        raise ValueError(
            f"{name} is there and {config.source} has no quantization_config, expected one: "
            "only that tells GPTQ's versions and AWQ's apart"
        )
    return allowed


def _grid_of(scale: Tensor, rows: int, columns: int, block: Block, parts: int) -> tuple[int, int] | None:
    """The rows and columns of scales, if that block explains their shape."""
    across = blocks_along(columns, block[1])
    for down in (parts * blocks_along(rows // parts, block[0]), blocks_along(rows, block[0])):
        shapes: list[tuple[int, ...]] = [(down, across), (down, 1, across, 1)]
        shapes += [(down,), ()][: (across == 1) + (down * across == 1)]
        if tuple(scale.shape) in shapes:
            return down, across
    return None


def _refuse_scales(
    place: Place,
    encoding: Encoding,
    shape: tuple[int, int],
    blocks: list[Block],
    schemes: list[Scheme],
    config: Config,
) -> NoReturn:
    grid = [blocks_along(extent, side) for extent, side in zip(shape, blocks[0], strict=True)]
    try:
        place.refuse_shape(
            encoding.scale, grid[:: -1 if place.is_transposed != encoding.is_transposed else 1]
        )
    except ValueError as error:
        if schemes and schemes[0].block:
            reason = f"as {config.source} has {schemes[0].words}"
        else:
            reason = f"for {' or '.join(map(block_in_words, blocks))}"
        raise ValueError(f"{error}, {reason}") from None


def block_in_words(block: Block) -> str:
    return {(0, 0): "one scale", (1, 0): "a scale for each row"}.get(
        block, f"blocks of {block[0]} by {block[1]}"
    )


def _check_integer_parts(place: Place, matrix: Matrix, scheme: Scheme | None) -> None:
    encoding = matrix.encoding
    is_asymmetric = encoding.needs_config or (scheme is not None and scheme.is_symmetric is False)
    if matrix.has_zero_point or is_asymmetric:
        place.require_dtype(encoding.zero_point, encoding.codes_dtypes)
        expected = (blocks_along(matrix.rows, 8), matrix.scale_columns)
        if place.oriented(encoding.zero_point, encoding).shape != expected:
            place.refuse_shape(encoding.zero_point, expected[:: -1 if encoding.is_transposed else 1])
    if place.has(encoding.group_index):
        place.require_dtype(encoding.group_index, (torch.int32, torch.int64))
        if place.stored(encoding.group_index).shape != (matrix.columns,):
            place.refuse_shape(encoding.group_index, [matrix.columns])
    if encoding.shape and (stated := place.stored(encoding.shape).tolist()) != [matrix.rows, matrix.columns]:
        raise ValueError(
            f"{place.name(encoding.shape)} holds {stated}, "
            f"expected {[matrix.rows, matrix.columns]}, which is what its codes hold at 4 bits each"
        )
