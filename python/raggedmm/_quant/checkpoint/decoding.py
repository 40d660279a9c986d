"""Reads some rows and columns of a stored matrix, as a QuantizedTensor lays them out."""

import torch
from torch import Tensor

from raggedmm._quant.checkpoint.layouts import E4M3, E8M0
from raggedmm._quant.checkpoint.matrix import Matrix, Place, blocks_along
from raggedmm._quant.checks import block_scales_in_fp32
from raggedmm._quant.tensor import QuantizedTensor

_ROWS_AT_ONCE = 128  # Unpacking takes many times the bytes that it gives.
_MIDDLE = 8  # the zero point of symmetric INT4


def global_scale_at(place: Place, matrix: Matrix) -> float | None:
    suffix = matrix.encoding.global_scale
    if not suffix:
        return None
    if place.stored(suffix).numel() != 1:
        place.refuse_shape(suffix, "a scalar")
    place.require_dtype(suffix, (torch.float32, torch.bfloat16, torch.float16))
    value = float(place.stored(suffix))
    if not 2.0**-127 <= value <= 2.0**127:
        raise ValueError(f"{place.name(suffix)} holds {value}, expected a positive number that is finite")
    return 1 / value if matrix.encoding.global_scale_divides else value


def column_order_at(place: Place, matrix: Matrix) -> Tensor | None:
    """The columns, group by group. None if that is how they lie."""
    suffix = matrix.encoding.group_index
    if not place.has(suffix):
        return None
    groups = place.stored(suffix).int()
    size = matrix.block[1] or matrix.columns
    in_order = torch.arange(matrix.columns, dtype=torch.int32) // size
    if groups.equal(in_order):
        return None
    sorted_groups, order = groups.sort(stable=True)
    if not sorted_groups.equal(in_order):
        raise ValueError(
            f"{place.name(suffix)} has groups of other sizes or numbers, "
            f"expected {size} columns in each of the groups 0 to {matrix.scale_columns - 1}"
        )
    return order.int()


class Stack:
    """Matrices that are being filled. They are the result itself, so nothing is held twice."""

    def __init__(self, matrix: Matrix, count: int, rows: int, columns: range, device: torch.device) -> None:
        self.matrix, self.columns = matrix, columns
        self.scale = self.zero_point = None
        if matrix.format is None:
            self.data = torch.empty((count, rows, len(columns)), dtype=matrix.dtype, device=device)
            return
        self.codes_in_byte = 1 if matrix.encoding.kind == "FP8" else 2
        width = len(columns) // self.codes_in_byte
        self.data = torch.empty((count, rows, width), dtype=torch.uint8, device=device)
        grid = count, blocks_along(rows, matrix.block[0] or 1), blocks_along(len(columns), matrix.block[1])
        dtype = torch.uint8 if matrix.dtype.itemsize == 1 else matrix.dtype
        self.scale = self.data.new_empty(grid, dtype=torch.float32 if _is_fp8(matrix) else dtype)
        if matrix.has_zero_point and not matrix.is_symmetric:
            self.zero_point = self.data.new_empty(grid)

    def fill(
        self, index: int, start: int, place: Place, rows: Tensor, scale_rows: Tensor, order: Tensor | None
    ) -> None:
        """Those `rows` go to matrix `index`, from its row `start` on. `order` permutes the stored columns."""
        matrix, columns = self.matrix, self.columns
        codes = place.oriented(matrix.encoding.codes, matrix.encoding)
        codes = codes.flatten(1) if matrix.encoding.has_blocks_of_bytes else codes
        codes = codes.view(torch.uint8) if codes.itemsize == 1 else codes
        targets = self.data[index, start : start + len(rows)].split(_ROWS_AT_ONCE)
        for target, some in zip(targets, rows.split(_ROWS_AT_ONCE), strict=True):
            target.copy_(self._codes(codes, some, order))
        if self.scale is None:
            return
        first, side = start // (matrix.block[0] or 1), matrix.block[1]
        groups = slice(columns.start // side, blocks_along(columns.stop, side)) if side else slice(None)
        scale = place.oriented(matrix.encoding.scale, matrix.encoding)
        scale = scale.view(torch.uint8) if scale.itemsize == 1 else scale
        scale = scale.reshape(matrix.scale_rows, -1)[:, groups].index_select(0, scale_rows)
        self.scale[index, first : first + len(scale)] = (
            block_scales_in_fp32(scale) if _is_fp8(matrix) else scale
        )
        if matrix.has_zero_point:
            zero_point = _zero_points(place, matrix, rows, groups)
            if self.zero_point is not None:
                self.zero_point[index, start : start + len(rows)] = zero_point

    def finished(self, global_scales: list[float | None]) -> Tensor | QuantizedTensor:
        format, data, scale = self.matrix.format, self.data, self.scale
        if format is None or scale is None:
            return data
        if format == "int4":
            return QuantizedTensor(data, scale, format, zero_point=self.zero_point)
        if format == "nvfp4":
            global_scale = torch.tensor(global_scales, dtype=torch.float32, device="cpu").to(data.device)
            return QuantizedTensor(data, scale.view(E4M3), format, global_scale)
        scale = scale.view(E8M0) if self.matrix.dtype == E8M0 and not _is_fp8(self.matrix) else scale
        scale = scale[..., 0] if format == "fp8_row" else scale
        return QuantizedTensor(data.view(E4M3) if self.codes_in_byte == 1 else data, scale, format)

    def _codes(self, codes: Tensor, rows: Tensor, order: Tensor | None) -> Tensor:
        encoding, start, stop = self.matrix.encoding, self.columns.start, self.columns.stop
        if not encoding.kind:
            return codes[:, start:stop].index_select(0, rows)
        if encoding.packs_rows:
            return _paired(_nibbles_of_rows(codes[:, start:stop], rows, encoding.places))
        if order is None:
            packed = self.codes_in_byte * codes.itemsize
            return codes[:, start // packed : stop // packed].index_select(0, rows).view(torch.uint8)
        wanted = order[start:stop]
        pairs = codes.index_select(0, rows).view(torch.uint8).index_select(1, wanted // 2)
        return _paired(pairs >> (wanted % 2 * 4).to(torch.uint8) & 15)


def _is_fp8(matrix: Matrix) -> bool:
    """Whether it is one of the formats whose scales are FP32."""
    return str(matrix.format).startswith("fp8")


def _zero_points(place: Place, matrix: Matrix, rows: Tensor, groups: slice) -> Tensor:
    encoding = matrix.encoding
    words = place.oriented(encoding.zero_point, encoding)[:, groups] + encoding.zero_word_offset
    zero_point = _nibbles_of_rows(words, rows, encoding.places) + encoding.zero_point_offset
    if matrix.is_symmetric and (zero_point != _MIDDLE).any():
        raise ValueError(
            f"{place.name(encoding.zero_point)} holds {zero_point[zero_point != _MIDDLE][0]}, "
            f"expected zero points of {_MIDDLE}, as the config says that the weights are symmetric"
        )
    return zero_point


def _nibbles_of_rows(words: Tensor, rows: Tensor, places: tuple[int, ...]) -> Tensor:
    """Each row of `words` holds eight."""
    first, last = int(rows.min()) // 8, int(rows.max()) // 8
    spread = words[first : last + 1].contiguous().index_select(0, rows // 8 - first)
    spread >>= 4 * torch.tensor(places, dtype=torch.int32)[rows % 8, None]
    return spread.to(torch.uint8).bitwise_and_(15)


def _paired(nibbles: Tensor) -> Tensor:
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def read_matrix(place: Place, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """The values of a whole quantized matrix."""
    stack = Stack(matrix, 1, matrix.rows, range(matrix.columns), torch.device("cpu"))
    rows, order = torch.arange(matrix.rows), column_order_at(place, matrix)
    stack.fill(0, 0, place, rows, scale_rows_of(matrix, rows), order)
    codes = stack.finished([global_scale_at(place, matrix)])
    assert isinstance(codes, QuantizedTensor)
    values = codes.dequantize(dtype)[0]
    return values if order is None else values[:, order.argsort()]


def scale_rows_of(matrix: Matrix, rows: Tensor) -> Tensor:
    """Where the scales of those rows are. A matrix's single scale is repeated for each."""
    side = matrix.block[0]
    return rows[::side] // side if side else torch.zeros_like(rows)
