"""The public QuantizedTensor."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from raggedmm._bridge import torch_private
from raggedmm._bridge.checks import as_device, check_type
from raggedmm._bridge.layouts import readable
from raggedmm._bridge.library import backend
from raggedmm._quant.checks import (
    VALUE_DTYPES,
    checked_data,
    checked_global_scale,
    checked_scale,
    checked_zero_point,
)
from raggedmm._quant.conversions import Codes, prepared
from raggedmm._quant.formats import FORMATS, format_named


class QuantizedTensor(Codes):
    """Codes and their scales, as a checkpoint stores them. Blocks run along the last dimension of `data`.

    Weights are [G, N, K], and go to `grouped_mm` as `w.mT`. They are frozen: they get no gradient.
    It is a pytree. A module holds one as a buffer, or in `QuantizedWeights`.

    ===========  ======================  ==========================================
    format       data                    scale
    ===========  ======================  ==========================================
    fp8_1x128    e4m3 [..., R, K]        FP32 [..., R, ceil(K/128)]
    fp8_128x128  e4m3                    FP32 [..., ceil(R/128), ceil(K/128)]
    fp8_row      e4m3                    FP32 [..., R]
    fp8_tensor   e4m3                    FP32 [...]
    mxfp8        e4m3                    E8M0 or uint8 [..., R, K/32]
    mxfp4        uint8 [..., R, K/2]     E8M0 or uint8 [..., R, K/32]
    nvfp4        uint8 [..., R, K/2]     e4m3 [..., R, K/16]
    int4         uint8 [..., R, K/2]     BF16, FP16 or FP32 [..., R, K/g]
    ===========  ======================  ==========================================

    Args:
        data: 4-bit codes have the even element in the low nibble.
        scale: Multiplies the codes. It may have trailing dimensions of size 1. Where the table
            has only FP32, BF16 and FP16 are widened to that. For int4, its shape gives g: 32, 64, 128 or K.
        global_scale: For nvfp4 only: an FP32 multiplier, a scalar or one for each group.
        zero_point: For int4 only: uint8 in the shape of `scale`, subtracted from the codes. By default 8.
        is_prepared: Whether `data` is that of a tensor from `prepare()`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has the wrong dtype, shape, device or value.
    """

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        format: str,
        global_scale: Tensor | float | None = None,
        *,
        zero_point: Tensor | None = None,
        is_prepared: bool = False,
    ) -> None:
        facts = format_named("format", format)
        super().__init__(checked_data(data, facts), scale, format, None, bool(is_prepared))
        shape = tuple(self.shape)
        facts.check_width("data", shape)
        if is_prepared and (facts.bits != 4 or shape[-1] % 32 != 0):
            raise ValueError(
                "is_prepared is True, expected that only of 4-bit data with a K that is a multiple of 32"
            )
        self.scale = checked_scale(scale, facts, shape, data.device)
        self.global_scale = checked_global_scale(global_scale, facts, data)
        self.zero_point = checked_zero_point(zero_point, facts, scale)
        if facts.has_global_scale and global_scale is None:
            raise ValueError(
                f"global_scale is None, expected an FP32 scalar or one value for each group for {format}"
            )

    @property
    def shape(self) -> torch.Size:
        """That of the values."""
        *leading, rows, width = self.data.shape
        columns = width * FORMATS[self.format].codes_in_byte()
        return torch.Size((*leading, columns, rows) if self.is_transposed else (*leading, rows, columns))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def is_meta(self) -> bool:
        return self.data.is_meta

    @property
    def mT(self) -> "QuantizedTensor":
        """The transpose of each matrix. Its `data` and `scale` stay as they are stored."""
        traits = self.format, self.is_prepared, not self.is_transposed, self._cuts_gradient
        return from_parts(parts_of(self), traits)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The values: each is computed in FP32, and rounded once."""
        check_type("dtype", dtype, torch.dtype)
        if dtype not in (*VALUE_DTYPES, torch.float64):
            raise ValueError(f"dtype is {dtype}, expected bfloat16, float16, float32 or float64")
        computed = torch.float32 if dtype == torch.float64 else dtype
        values: Tensor = torch.ops.raggedmm.dequantize.default(
            self.data,
            self._trimmed_scale(),
            self.format,
            self.global_scale,
            self.is_prepared,
            computed,
            self.zero_point,
        ).to(dtype)
        return values.mT if self.is_transposed else values

    def prepare(self) -> "QuantizedTensor":
        """The same weights, laid out once for speed. Every result stays the same.

        4-bit codes are reordered for 16-bit rows, but for Blackwell's kernels, which take floats as they are.
        FP8 rows are faster without that. Whatever a GPU call would have to copy is copied now.
        """
        data, facts = self.data, FORMATS[self.format]
        is_reorderable = facts.bits == 4 and data.shape[-1] % 16 == 0
        is_native = not facts.is_integer and data.is_cuda and backend(data.device) == "sm100"
        if self.is_prepared or not is_reorderable or is_native:
            return readable_codes(self)
        other = self._with(prepared(data, self.format), *parts_of(self)[1:])
        other.is_prepared = True
        return readable_codes(other)

    def to(
        self, device: torch.device | str | int | Tensor | None, dtype: None = None, non_blocking: bool = False
    ) -> "QuantizedTensor":
        """A tensor stands for its device. The codes keep their dtype."""
        if isinstance(device, torch.dtype) or dtype is not None:
            raise TypeError(
                f"device is {dtype or device}, expected a device: dequantize() gives values of a dtype"
            )
        if device is None:
            return self
        place = device.device if isinstance(device, Tensor) else as_device(device)
        moved = self._map(lambda part: part.to(place, non_blocking=non_blocking))
        return readable_codes(moved) if self.is_prepared else moved

    # From here to __torch_function__: what a module asks of its buffers.

    def cpu(self) -> "QuantizedTensor":
        return self.to("cpu")

    def cuda(self, device: torch.device | str | int | None = None) -> "QuantizedTensor":
        return self.to("cuda" if device is None else device)

    def size(self) -> torch.Size:
        return self.shape

    def is_floating_point(self) -> bool:
        """False, so that casting a module leaves it alone."""
        return False

    def is_complex(self) -> bool:
        return False

    def detach(self) -> "QuantizedTensor":
        return self._map(Tensor.detach)

    def copy_(self, source: "QuantizedTensor") -> "QuantizedTensor":
        """Takes the codes and scales of one of the same format and shape."""
        check_type("source", source, QuantizedTensor)
        if self.is_prepared and not source.is_prepared:
            source = source.to(self.device).prepare()
        if _layout_of(source) != _layout_of(self):
            raise ValueError(f"source has {_layout_of(source)}, expected {_layout_of(self)}")
        for own, given in zip(parts_of(self), parts_of(source), strict=True):
            own.copy_(given.view(own.dtype).reshape(own.shape))
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.empty_like:
            return NotImplemented
        return args[0]._map(lambda part: function(part, **kwargs or {}))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice) -> "QuantizedTensor":
        """Some of a stack of matrices."""
        if self.data.dim() == 2 or not isinstance(index, int | slice):
            raise TypeError(f"index is {index!r}, expected an int or a slice of a stack of matrices")
        if self.global_scale is not None and self.global_scale.numel() == 1:
            return self._with(self.data[index], self.scale[index], self.global_scale)
        return self._map(lambda part: part[index])

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format}, shape={list(self.shape)}, device={self.device})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cuts_gradient"}

    def _with(self, *parts: Tensor) -> "QuantizedTensor":
        return from_parts(parts, traits_of(self))

    def _map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        return self._with(*[function(part) for part in parts_of(self)])

    def _trimmed_scale(self) -> Tensor:
        scale, rank = self.scale, self.data.dim()
        return scale if scale.dim() <= rank else scale.reshape(scale.shape[:rank])


Traits = tuple[str, bool, bool, bool]  # all of a QuantizedTensor that is no tensor


def parts_of(tensor: QuantizedTensor) -> list[Tensor]:
    """A third part is the global scale or the zero point: no format has both."""
    last = tensor.global_scale if tensor.zero_point is None else tensor.zero_point
    return [tensor.data, tensor.scale] if last is None else [tensor.data, tensor.scale, last]


def names_of_parts(format: str) -> tuple[str, str, str]:
    return "data", "scale", "zero_point" if FORMATS[format].is_integer else "global_scale"


def traits_of(tensor: QuantizedTensor) -> Traits:
    return tensor.format, tensor.is_prepared, tensor.is_transposed, tensor._cuts_gradient


def from_parts(parts: Iterable[Any], traits: Traits) -> QuantizedTensor:
    """It skips the checks: `.mT` is on the path of every call, and a pytree's leaves may be anything."""
    tensor = object.__new__(QuantizedTensor)
    padded: tuple[Any, ...] = (*parts, None)
    tensor.data, tensor.scale, last = padded[:3]
    tensor.global_scale, tensor.zero_point = (None, last) if FORMATS[traits[0]].is_integer else (last, None)
    tensor.format, tensor.is_prepared, tensor.is_transposed, tensor._cuts_gradient = traits
    return tensor


def readable_codes(tensor: QuantizedTensor) -> QuantizedTensor:
    """The same, with a copy of whatever a GPU cannot read in place, or not at full speed."""
    scale = tensor._trimmed_scale()
    if FORMATS[tensor.format].is_integer:
        # Kernels copy the scales of 256 elements at once, which is fastest from aligned rows.
        needs_padding = tensor.data.shape[-1] % 128 != 0 and scale.shape[-1] > 1
        parts = [readable(each) if needs_padding else each.contiguous() for each in parts_of(tensor)[1:]]
        return tensor._with(readable(tensor.data), *parts)
    return tensor._with(
        readable(tensor.data), scale if scale.itemsize > 1 else readable(scale), *parts_of(tensor)[2:]
    )


def _layout_of(tensor: QuantizedTensor) -> str:
    states = [name for name in ("is_prepared", "is_transposed") if getattr(tensor, name)]
    scales = [] if tensor.global_scale is None else [f"{tensor.global_scale.numel()} global scales"]
    if FORMATS[tensor.format].is_integer:
        scales = [f"{tensor.scale.shape[-1]} scales in a row", f"scales in {tensor.scale.dtype}"]
        scales += [] if tensor.zero_point is None else ["zero points"]
    return ", ".join([f"format {tensor.format}", f"shape {list(tensor.shape)}", *scales, *states])


QuantizedTensor.__module__ = "raggedmm"  # so that pickles do not depend on the package's layout
torch.serialization.add_safe_globals(
    [QuantizedTensor, (QuantizedTensor, "raggedmm._quantized.QuantizedTensor")]
)
torch_private.register_pytree(
    QuantizedTensor,
    lambda tensor: (parts_of(tensor), list(traits_of(tensor))),
    from_parts,
    serialized_type_name="raggedmm.QuantizedTensor",
    flatten_with_keys_fn=lambda tensor: (
        list(
            zip(
                map(torch_private.AttributeKey, names_of_parts(tensor.format)),
                parts_of(tensor),
                strict=False,
            )
        ),
        list(traits_of(tensor)),
    ),
)
