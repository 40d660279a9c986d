"""How the engines hold a checkpoint's experts once they are loaded, and how each becomes our weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raggedmm._quant.tensor import QuantizedTensor


class UnsupportedError(Exception):
    """Why a layer stays with its engine's kernel."""


@dataclass(frozen=True)
class Layout:
    title: str
    # What follows "w13_" and "w2_" in the names of the parameters, codes first. `read` takes them in turn.
    names: tuple[str, ...]
    read: Callable[..., Any]
    activation_format: str | None = None
    size_multiple: int = 32  # of the hidden size, and of a rank's share of the intermediate size
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,)
    may_interleave: bool = False


def _fp8_by_tensor(codes: Tensor, scale: Tensor) -> QuantizedTensor:
    """Gate and up each have a scale. Giving every row its own keeps both, with no requantizing."""
    of_parts = scale.reshape(len(codes), -1)
    return QuantizedTensor(
        codes, of_parts.repeat_interleave(codes.shape[1] // of_parts.shape[1], 1), "fp8_row"
    )


def _mxfp4(codes: Tensor, scale: Tensor) -> QuantizedTensor:
    if scale.dtype == torch.float32:
        exponents = scale.to(torch.float8_e8m0fnu)
        if not torch.equal(exponents.float(), scale):
            raise ValueError("the experts have an MXFP4 scale that is no power of two")
        scale = exponents
    return QuantizedTensor(codes.view(torch.uint8), scale, "mxfp4")


def _nvfp4(codes: Tensor, scale: Tensor, factors: Tensor) -> Any:
    """Gate and up come apart if their global scales differ."""
    of_parts = factors.reshape(len(codes), -1).mT.contiguous()
    if torch.equal(of_parts[0], of_parts[-1]):
        return QuantizedTensor(codes, scale, "nvfp4", of_parts[0].clone())
    return tuple(
        QuantizedTensor(own_codes, own_scale, "nvfp4", own_factors)
        for own_codes, own_scale, own_factors in zip(
            codes.chunk(2, 1), scale.chunk(2, 1), of_parts, strict=True
        )
    )


_HALVES = (torch.bfloat16, torch.float16)

PLAIN = Layout("16-bit", ("weight",), lambda weight: weight, None, 8, _HALVES, may_interleave=True)
FP8_BY_TENSOR = Layout("per-tensor FP8", ("weight", "weight_scale"), _fp8_by_tensor, "fp8_row")
FP8_BY_ROW = Layout(
    "per-channel FP8",
    ("weight", "weight_scale"),
    lambda codes, scale: QuantizedTensor(codes, scale, "fp8_row"),
    "fp8_row",
)
MXFP4 = Layout("MXFP4", ("weight", "weight_scale"), _mxfp4, may_interleave=True)
PACKED_MXFP4 = Layout("MXFP4", ("weight_packed", "weight_scale"), _mxfp4)
DEEPSEEK_MXFP4 = Layout("MXFP4", ("weight", "weight_scale_inv"), _mxfp4)
MODELOPT_NVFP4 = Layout("NVFP4", ("weight", "weight_scale", "weight_scale_2"), _nvfp4)
PACKED_NVFP4 = Layout(
    "NVFP4",
    ("weight_packed", "weight_scale", "weight_global_scale"),
    lambda codes, scale, divisors: _nvfp4(codes, scale, divisors.reciprocal()),
)


def block_fp8(block: Sequence[int], scale_name: str) -> Layout:
    if list(block) != [128, 128]:
        raise UnsupportedError(f"FP8 blocks are {list(block)}, expected [128, 128]")
    return Layout(
        "block FP8",
        ("weight", scale_name),
        lambda codes, scale: QuantizedTensor(codes, scale, "fp8_128x128"),
        "fp8_1x128",
        size_multiple=128,
    )


def compressed_fp8(weights: Any) -> Layout:
    """`weights` are compressed-tensors' quantization arguments."""
    if weights.strategy == "block":
        return block_fp8(weights.block_structure, "weight_scale")
    return FP8_BY_ROW if weights.strategy == "channel" else FP8_BY_TENSOR
