"""The library's table of quantized formats, and the dtypes and shapes that follow from a row."""

from typing import NamedTuple

import torch

from raggedmm import _native


class Format(NamedTuple):
    name: str
    bits: int
    # The sides of what shares a scale. Zero stands for all.
    block_rows: int
    block_columns: int
    scale_dtype: torch.dtype
    has_global_scale: bool
    weights: tuple[str, ...]  # what rows in this format can be multiplied by
    is_integer: bool  # then each tensor has its own zero points, dtype of scales and width of blocks

    def codes_in_byte(self) -> int:
        return 8 // self.bits

    def data_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.bits == 8 else torch.uint8

    def row_dtypes(self) -> tuple[torch.dtype, ...]:
        """Of the plain rows that such weights can multiply."""
        return (torch.bfloat16, torch.float16) if self.is_integer else (torch.bfloat16,)

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """For values of `shape`. It lacks the dimensions that one scale spans."""
        sides = zip(shape[-2:], (self.block_rows, self.block_columns), strict=True)
        return (*shape[:-2], *[(extent + side - 1) // side for extent, side in sides if side])

    def group_sizes(self, columns: int) -> list[int]:
        """Those that an integer format can have."""
        return [side for side in (32, 64, 128) if columns % side == 0 and side != columns] + [columns]

    def check_width(self, name: str, shape: tuple[int, ...]) -> None:
        if self.scale_dtype != torch.float32 and shape[-1] % self.block_columns != 0:
            raise ValueError(
                f"{name} holds values of shape {list(shape)}, "
                f"expected a last dimension that is a multiple of {self.block_columns} for {self.name}"
            )


FORMATS = {row[0]: Format(*row) for row in _native.formats()}


def format_named(argument: str, name: str) -> Format:
    if not isinstance(name, str):
        raise TypeError(f"{argument} is {type(name).__name__}, expected a str")
    if name not in FORMATS:
        raise ValueError(f"{argument} is {name!r}, expected one of {tuple(FORMATS)}")
    return FORMATS[name]
