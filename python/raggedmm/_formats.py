"""The quantized formats, and the dtypes and shapes that each asks for."""

from typing import Literal, NamedTuple

import torch

FormatName = Literal["fp8_1x128", "fp8_128x128", "fp8_row", "fp8_tensor", "mxfp8", "mxfp4", "nvfp4"]


class Format(NamedTuple):
    name: str
    code: int  # as in raggedmm.h
    # The sides of what shares a scale. Zero stands for all.
    block_rows: int
    block_columns: int
    scale_dtypes: tuple[torch.dtype, ...]
    codes_in_byte: int = 1

    @property
    def data_dtype(self) -> torch.dtype:
        return torch.uint8 if self.codes_in_byte == 2 else torch.float8_e4m3fn

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """For values of `shape`. It lacks the dimensions that one scale spans."""
        sides = zip(shape[-2:], (self.block_rows, self.block_columns), strict=True)
        return (*shape[:-2], *[(extent + side - 1) // side for extent, side in sides if side])

    def check_width(self, name: str, shape: tuple[int, ...]) -> None:
        if self.scale_dtypes != _FP32 and shape[-1] % self.block_columns != 0:
            raise ValueError(
                f"{name} holds values of shape {list(shape)}, "
                f"expected a last dimension that is a multiple of {self.block_columns} for {self.name}"
            )


_FP32 = (torch.float32,)
_E8M0 = (torch.float8_e8m0fnu, torch.uint8)
FORMATS = {
    each.name: each
    for each in (
        Format("fp8_1x128", 1, 1, 128, _FP32),
        Format("fp8_128x128", 2, 128, 128, _FP32),
        Format("fp8_row", 3, 1, 0, _FP32),
        Format("fp8_tensor", 4, 0, 0, _FP32),
        Format("mxfp8", 5, 1, 32, _E8M0),
        Format("mxfp4", 6, 1, 32, _E8M0, 2),
        Format("nvfp4", 7, 1, 16, (torch.float8_e4m3fn,), 2),
    )
}
FORMAT_OF_CODE = {each.code: each for each in FORMATS.values()}


def format_named(argument: str, name: str) -> Format:
    if not isinstance(name, str):
        raise TypeError(f"{argument} is {type(name).__name__}, expected a str")
    if name not in FORMATS:
        raise ValueError(f"{argument} is {name!r}, expected one of {tuple(FORMATS)}")
    return FORMATS[name]
