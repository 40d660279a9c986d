"""Quantized operands whose products are exact, and their values by ml_dtypes."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np
import raggedmm
import torch
from harness import NAN, Guarded, assert_same, check_product, exact, placed, reference, size_arguments
from raggedmm import QuantizedTensor
from raggedmm._bridge.tuning import plain_form
from raggedmm._gemm.operands import transposed
from raggedmm._gemm.product import product_into

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
# The rows and columns that share a scale. None stands for all.
BLOCKS = {
    "fp8_1x128": (1, 128),
    "fp8_128x128": (128, 128),
    "fp8_row": (1, None),
    "fp8_tensor": (None, None),
    "mxfp8": (1, 32),
    "mxfp4": (1, 32),
    "nvfp4": (1, 16),
}
FORMATS = tuple(BLOCKS)  # of floats


class Integers(NamedTuple):
    """Stands for the format "int4", with more to say."""

    group_size: int = 32  # or the largest that divides a row; zero stands for all of it
    has_zero_point: bool = False
    scale_dtype: torch.dtype | None = None  # by default that of the rows
    dtype: torch.dtype = torch.bfloat16  # of the rows

    def size_in(self, columns):
        return math.gcd(self.group_size, columns)


INTEGER_FORMATS = [
    Integers(),
    Integers(128, True),
    Integers(64, False, torch.float32),
    Integers(0, True, torch.float16),
]
FP16_INTEGER_FORMATS = [
    Integers(128, True, None, torch.float16),
    Integers(32, False, torch.bfloat16, torch.float16),
]
FP8_PAIRS = [("fp8_1x128", "fp8_128x128"), *itertools.product(("fp8_row", "fp8_tensor"), repeat=2)]
# None stands for BF16.
PAIRS = [
    *FP8_PAIRS,
    *[(name, name) for name in FORMATS[4:]],
    ("fp8_1x128", "mxfp4"),
    *[(None, name) for name in (*FORMATS, Integers())],
]


def bytes_of(tensor):
    return tensor.cpu().contiguous().reshape(-1).view(torch.uint8)


def decode(tensor, dtype):
    return torch.from_numpy(tensor.cpu().view(torch.uint8).numpy().view(dtype).astype(np.float64))


def nibbles_of(quantized):
    return torch.stack((quantized.data & 15, quantized.data >> 4), -1).flatten(-2)


def codes_of(quantized):
    if "fp4" not in quantized.format:
        return decode(quantized.data, ml_dtypes.float8_e4m3fn)
    return decode(nibbles_of(quantized), ml_dtypes.float4_e2m1fn)


def scale_shape(format, shape):
    return (
        *shape[:-2],
        *[
            -(-extent // (side or extent or 1)) if side else 1
            for extent, side in zip(shape[-2:], BLOCKS[format], strict=True)
        ],
    )


def spread(scale, format, shape):
    """A scale for each element."""
    scale = scale.reshape(scale_shape(format, shape))
    for dim, side in zip((-2, -1), BLOCKS[format], strict=True):
        scale = scale.repeat_interleave(side or shape[dim], dim).narrow(dim, 0, shape[dim])
    return scale


def values_of(quantized):
    """In FP64, for a tensor that is not prepared or transposed."""
    scale = quantized.scale.cpu()
    if quantized.format == "int4":
        codes = (
            nibbles_of(quantized)
            .cpu()
            .double()
            .unflatten(-1, (scale.shape[-1], quantized.shape[-1] // scale.shape[-1]))
        )
        zero_point = 8 if quantized.zero_point is None else quantized.zero_point.cpu()[..., None]
        return ((codes - zero_point) * scale[..., None]).flatten(-2)
    if scale.itemsize == 1:
        scale = decode(
            scale, ml_dtypes.float8_e4m3fn if quantized.format == "nvfp4" else ml_dtypes.float8_e8m0fnu
        )
    values = codes_of(quantized) * spread(scale.double(), quantized.format, quantized.shape)
    return (
        values if quantized.global_scale is None else values * quantized.global_scale.cpu()[..., None, None]
    )


def exact_integers(kind, shape):
    blocks = (*shape[:-1], shape[-1] // kind.size_in(shape[-1]) if shape[-1] else 1)
    return QuantizedTensor(
        torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8),
        (torch.randint(1, 8, blocks) / 4).to(kind.scale_dtype or kind.dtype),
        "int4",
        zero_point=torch.randint(17, blocks, dtype=torch.uint8) if kind.has_zero_point else None,
    )


def exact_quantized(format, *shape, is_small=False):
    """Its scales differ from block to block, and most are no powers of two where the format allows that."""
    if isinstance(format, Integers):
        return exact_integers(format, shape)
    blocks = scale_shape(format, shape)
    if "fp4" in format:
        codes = torch.tensor([0, 2, 10])[torch.randint(3, shape)] if is_small else torch.randint(16, shape)
        data = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    else:
        data = (exact(*shape) if is_small else torch.randint(-4, 5, shape)).to(E4M3)
    if format.startswith("mx"):
        # The two halves take different paths: no scale above 1, and some.
        scale = torch.randint(125, 128, blocks)
        scale[..., shape[-2] // 2 :, :] += 2
        return QuantizedTensor(data, scale.to(torch.uint8).view(E8M0), format)
    if format == "nvfp4":
        scale = torch.randint(1, 5, blocks) / 2 if is_small else torch.randint(4, 16, blocks) / 4
        return QuantizedTensor(data, scale.to(E4M3), format, torch.randint(1, 4, shape[:-2]) / 2)
    return QuantizedTensor(data, torch.randint(1, 8, blocks) / 4, format)


def quantized_as(values, format):
    if not isinstance(format, Integers):
        return raggedmm.quantize(values, format)
    options = {"group_size": format.size_in(values.shape[-1]), "symmetric": not format.has_zero_point}
    return raggedmm.quantize(values.to(format.scale_dtype or format.dtype), "int4", **options)


def amid_nan(tensor, device, spare_columns=0, offset=0):
    """A copy whose rows are `spare_columns` longer. Every byte round its elements is NaN."""
    if tensor.dim() < 2:
        return tensor.to(device)
    whole = (*tensor.shape[:-2], tensor.shape[-2] + 1, tensor.shape[-1] + spare_columns)
    size = (offset + torch.Size(whole).numel()) * tensor.itemsize
    buffer = torch.full((size,), 0xFF, dtype=torch.uint8, device=device).view(tensor.dtype)
    return buffer[offset:].view(whole)[..., :-1, : tensor.shape[-1]].copy_(tensor)


def placed_quantized(quantized, device, layout):
    def place(tensor, is_data=False):
        if tensor is None:
            return None
        if layout == "column":
            return amid_nan(tensor.mT, device).mT
        if layout == "odd":
            return amid_nan(tensor, device, *((3, 1) if is_data else (1 + tensor.shape[-1] % 2, 3)))
        return (
            amid_nan(tensor, device, 16 + -tensor.shape[-1] % 16) if layout == "padded" else tensor.to(device)
        )

    return QuantizedTensor(
        place(quantized.data, is_data=True),
        place(quantized.scale),
        quantized.format,
        None if quantized.global_scale is None else quantized.global_scale.to(device),
        zero_point=place(quantized.zero_point),
    )


@dataclass(frozen=True)
class QuantizedProduct:
    """A call to check. The `spare` rows that belong to no group hold NaN."""

    pair: tuple
    sizes: tuple = (3, 0, 130, 1)
    n: int = 200
    k: int = 416
    spare: int = 5
    is_slabs: bool = False
    is_list: bool = False
    is_prepared: bool = False
    layout: str = "dense"  # or "padded", "odd" or "column"
    out_dtype: torch.dtype | None = None
    out_layout: str = "padded row"
    bias_dtype: torch.dtype | None = None
    accumulate: bool = False
    size_kind: str | None = None
    tuning: raggedmm.Tuning | None = None

    @property
    def dtype(self):
        return self.pair[1].dtype if isinstance(self.pair[1], Integers) else torch.bfloat16

    def operands(self):
        """On the CPU, with the weights as they are stored."""
        torch.manual_seed(0)
        groups, sizes = len(self.sizes), torch.tensor(self.sizes, dtype=torch.int64)
        rows = (max(self.sizes) if self.is_slabs else sum(self.sizes)) + self.spare
        shape = (groups, rows, self.k) if self.is_slabs else (rows, self.k)
        is_unused = torch.arange(rows) >= (sizes[:, None] if self.is_slabs else sizes.sum())
        if self.pair[0] is None:
            a = exact(*shape, dtype=self.dtype)
            a[is_unused] = NAN
        else:
            a = exact_quantized(self.pair[0], *shape, is_small=True)
            a.data.view(torch.uint8)[is_unused] = 0xFF
            if BLOCKS[self.pair[0]][0] == 1 and a.scale.numel() > 0:
                a.scale.view(torch.uint8)[is_unused] = 0xFF
        return a, exact_quantized(self.pair[1], groups, self.n, self.k)

    def arguments(self, a, b, device):
        def weights(stored):
            on_device = placed_quantized(stored, device, self.layout)
            return (on_device.prepare() if self.is_prepared else on_device).mT

        if self.pair[0] is None:
            a = placed(
                a, a.dtype, device, {"odd": "misaligned", "column": "column"}.get(self.layout, "padded row")
            )
        else:
            a = placed_quantized(a, device, self.layout)
        keywords = size_arguments(
            self.sizes, self.size_kind or ("counts" if self.is_slabs else "offs"), device
        )
        return (
            a,
            [weights(each) for each in b] if self.is_list else weights(b),
            keywords | {"tuning": self.tuning},
        )

    def check(self, device, repeats=1):
        a, b = self.operands()
        bias = 3 * exact(len(self.sizes), self.n) if self.bias_dtype else None
        expected = reference(
            a.double() if self.pair[0] is None else values_of(a), values_of(b).mT, self.sizes, bias
        )
        a, b, keywords = self.arguments(a, b, device)
        keywords["bias"] = None if bias is None else placed(bias, self.bias_dtype, device, "spread")
        out = Guarded(expected.shape, self.out_dtype or self.dtype, device, self.out_layout)
        check_product(a, b, keywords, out, expected, self.accumulate, repeats)

    def check_input_gradient(self, device, repeats=1):
        """As a backward pass asks for it, but with any variant. Returns the kernels that ran."""
        rows, stored = self.operands()
        grad = exact(*rows.shape[:-1], self.n).where(rows[..., :1].isfinite(), NAN)
        expected = reference(grad, values_of(stored), self.sizes)
        grad, weights, keywords = self.arguments(grad.to(self.dtype), stored, device)
        call = keywords | {"mat_a": grad, "mat_b": transposed(weights), "tuning": plain_form(self.tuning)}
        out = Guarded(expected.shape, self.out_dtype or self.dtype, device, self.out_layout)
        with raggedmm.record_launches() as launches:
            product_into(out.tensor, False, call)
        assert_same(out.tensor, expected)
        first = out.tensor.clone()
        for _ in range(repeats - 1):
            product_into(out.tensor.fill_(NAN), False, call)
            assert out.tensor.equal(first)
        out.assert_guards_intact()
        return [each.kernel for each in launches]
