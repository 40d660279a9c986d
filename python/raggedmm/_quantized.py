"""The public QuantizedTensor."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raggedmm import _conversions
from raggedmm._arguments import as_device, check_extents, check_type
from raggedmm._formats import FORMATS, Format, FormatName, format_named
from raggedmm._layouts import readable_codes, readable_scales
from raggedmm._library import backend
from raggedmm._operand import Operand
from raggedmm._operators import is_observed

VALUE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class QuantizedTensor:
    """Codes and their scales, as a checkpoint stores them. Blocks run along the last dimension of `data`.

    Weights are [G, N, K], and go to `grouped_mm` as `w.mT`. They are frozen: they get no gradient.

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
    ===========  ======================  ==========================================

    Args:
        data: 4-bit codes have the even element in the low nibble.
        scale: Multiplies the codes. It may have trailing dimensions of size 1.
        global_scale: For nvfp4 only: an FP32 multiplier, a scalar or one for each group.
        is_prepared: Whether `data` is that of a tensor from `prepare()`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has the wrong dtype, shape, device or value.
    """

    # Whether it was quantized from a tensor that requires grad. A backward pass through it then raises.
    _cuts_gradient = False

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        format: FormatName,
        global_scale: Tensor | float | None = None,
        *,
        is_prepared: bool = False,
    ) -> None:
        facts = format_named("format", format)
        self.data = _checked_data(data, facts)
        self.format = format
        self.is_prepared = bool(is_prepared)
        self.is_transposed = False
        shape = tuple(self.shape)
        facts.check_width("data", shape)
        if is_prepared and (facts.codes_in_byte == 1 or shape[-1] % 32 != 0):
            raise ValueError(
                "is_prepared is True, expected that only of 4-bit data with a K that is a multiple of 32"
            )
        self.scale = _checked_scale(scale, facts, shape, data.device)
        self.global_scale = checked_global_scale(global_scale, format, data)
        if format == "nvfp4" and global_scale is None:
            raise ValueError(
                "global_scale is None, expected an FP32 scalar or one value for each group for nvfp4"
            )

    @property
    def shape(self) -> torch.Size:
        """That of the values."""
        *leading, rows, width = self.data.shape
        columns = width * FORMATS[self.format].codes_in_byte
        return torch.Size((*leading, columns, rows) if self.is_transposed else (*leading, rows, columns))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def mT(self) -> "QuantizedTensor":
        """The transpose of each matrix. Its `data` and `scale` stay as they are stored."""
        return self._with(self.data, self.scale, self.global_scale, self.is_prepared, not self.is_transposed)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The values: each is computed in FP32, and rounded once."""
        check_type("dtype", dtype, torch.dtype)
        if dtype not in (*VALUE_DTYPES, torch.float64):
            raise ValueError(f"dtype is {dtype}, expected bfloat16, float16, float32 or float64")
        narrow = torch.float32 if dtype == torch.float64 else dtype
        values: Tensor = torch.ops.raggedmm.dequantize.default(
            self.data,
            self._trimmed_scale(),
            self.global_scale,
            FORMATS[self.format].code,
            int(self.is_prepared),
            narrow,
        ).to(dtype)
        return values.mT if self.is_transposed else values

    def prepare(self) -> "QuantizedTensor":
        """The same weights, laid out once for speed. Every result stays the same.

        4-bit codes are reordered, but for Blackwell's kernels, which take them as they are. Whatever a GPU
        call would have to copy is copied now.
        """
        data, is_prepared = self.data, self.is_prepared
        is_reorderable = FORMATS[self.format].codes_in_byte == 2 and data.shape[-1] % 16 == 0
        if is_reorderable and not is_prepared and not (data.is_cuda and backend(data.device) == "sm100"):
            data, is_prepared = _conversions.prepared(data), True
        return self._with(
            readable_codes(data),
            readable_scales(self._trimmed_scale(), alignment=16),
            self.global_scale,
            is_prepared,
            self.is_transposed,
        )

    def to(self, device: torch.device | str | int | Tensor) -> "QuantizedTensor":
        """A tensor stands for its device. The codes keep their dtype."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"device is {device}, expected a device: dequantize() gives values of a dtype")
        device = device.device if isinstance(device, Tensor) else as_device(device)
        global_scale = None if self.global_scale is None else self.global_scale.to(device)
        moved = self._with(
            self.data.to(device), self.scale.to(device), global_scale, self.is_prepared, self.is_transposed
        )
        return moved.prepare() if self.is_prepared else moved

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice) -> "QuantizedTensor":
        """Some of a stack of matrices."""
        if self.data.dim() == 2 or not isinstance(index, int | slice):
            raise TypeError(f"index is {index!r}, expected an int or a slice of a stack of matrices")
        global_scale = self.global_scale
        if global_scale is not None and global_scale.numel() != 1:
            global_scale = global_scale[index]
        return self._with(
            self.data[index], self.scale[index], global_scale, self.is_prepared, self.is_transposed
        )

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format}, shape={list(self.shape)}, device={self.device})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cuts_gradient"}

    def _with(
        self, data: Tensor, scale: Tensor, global_scale: Tensor | None, is_prepared: bool, is_transposed: bool
    ) -> "QuantizedTensor":
        """It skips the checks, since `.mT` is on the path of every call."""
        other = object.__new__(QuantizedTensor)
        other.data, other.scale, other.format, other.global_scale = data, scale, self.format, global_scale
        other.is_prepared, other.is_transposed = is_prepared, is_transposed
        if self._cuts_gradient:
            other._cuts_gradient = True
        return other

    def _trimmed_scale(self) -> Tensor:
        scale, rank = self.scale, self.data.dim()
        return scale if scale.dim() <= rank else scale.reshape(scale.shape[:rank])


torch.serialization.add_safe_globals([QuantizedTensor])


def is_quantized(value: Any) -> bool:
    """Whether it is a QuantizedTensor, or a list that starts with one."""
    if isinstance(value, list | tuple):
        return len(value) > 0 and isinstance(value[0], QuantizedTensor)
    return isinstance(value, QuantizedTensor)


def as_operand(name: str, value: QuantizedTensor | Sequence[QuantizedTensor], is_transposed: bool) -> Operand:
    """`is_transposed` says where the reduction is: before the last dimension, or in it."""
    tensors = [value] if isinstance(value, QuantizedTensor) else value
    first = tensors[0]
    for index, each in enumerate(tensors):
        where = name if each is value else f"{name}[{index}]"
        check_type(where, each, QuantizedTensor)
        if each.is_transposed != is_transposed:
            advice = "store it as [..., N, K], and pass w.mT" if is_transposed else "pass it without .mT"
            raise ValueError(
                f"{where} has blocks that do not run along the reduction, expected them to: {advice}"
            )
        if not 2 <= each.data.dim() <= (3 if each is value else 2):
            raise ValueError(
                f"{where} has {each.data.dim()} dimensions, expected {'2 or 3' if each is value else 2}"
            )
        if (each.format, each.is_prepared) != (first.format, first.is_prepared):
            raise ValueError(f"{where} differs from {name}[0], expected one format, and all prepared or none")
    code, is_prepared = FORMATS[first.format].code, int(first.is_prepared)
    if first is value:
        return Operand(
            first.data, first._trimmed_scale(), first.global_scale, code, is_prepared, first._cuts_gradient
        )
    global_scales = [each.global_scale for each in tensors if each.global_scale is not None]
    scales = [each._trimmed_scale() for each in tensors]
    cuts_gradient = any(each._cuts_gradient for each in tensors)
    return Operand(
        [each.data for each in tensors], scales, global_scales or None, code, is_prepared, cuts_gradient
    )


def block_scales_in_fp32(scale: Tensor) -> Tensor:
    """Checkpoints store FP8's scales in 16 bits too, or as exponents, whose dtype may be plain bytes."""
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    return scale.float() if scale.dtype in (torch.bfloat16, torch.float16, torch.float8_e8m0fnu) else scale


def frozen(name: str, tensor: Tensor) -> Tensor:
    if not tensor.requires_grad:
        return tensor
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        warnings.warn(
            f"{name} requires grad, and will get no gradient through a QuantizedTensor. "
            "Detach it, or use torch.no_grad(), to say that it is frozen.",
            stacklevel=2,
        )
    return tensor.detach()


def _checked_data(data: Tensor, facts: Format) -> Tensor:
    check_type("data", data, Tensor)
    if data.dtype == torch.float4_e2m1fn_x2 and facts.codes_in_byte == 2:
        data = data.view(torch.uint8)
    if data.dtype != facts.data_dtype:
        raise ValueError(f"data has dtype {data.dtype}, expected {facts.data_dtype} for {facts.name}")
    if data.dim() < 2:
        raise ValueError(f"data has shape {list(data.shape)}, expected 2 or more dimensions")
    check_extents("data", data)
    return frozen("data", data)


def _checked_scale(scale: Tensor, facts: Format, shape: tuple[int, ...], device: torch.device) -> Tensor:
    check_type("scale", scale, Tensor)
    if scale.dtype not in facts.scale_dtypes:
        accepted = " or ".join([str(each) for each in facts.scale_dtypes])
        raise ValueError(f"scale has dtype {scale.dtype}, expected {accepted} for {facts.name}")
    expected = facts.scale_shape(shape)
    if tuple(scale.shape) != (*expected, *[1] * (scale.dim() - len(expected))):
        raise ValueError(
            f"scale has shape {list(scale.shape)}, expected {list(expected)} "
            f"for {facts.name} values of shape {list(shape)}"
        )
    if scale.device != device:
        raise ValueError(f"scale is on {scale.device}, expected {device}, where data is")
    return frozen("scale", scale)


def checked_global_scale(scale: Tensor | float | None, format: str, matrices: Tensor) -> Tensor | None:
    """A single matrix may have one for each group of the product that it goes to."""
    if scale is None:
        return None
    if format != "nvfp4":
        raise ValueError(f"global_scale is given for {format}, expected one for nvfp4 only")
    if isinstance(scale, int | float):
        _check_global_scale(scale)
        return torch.full((), scale, dtype=torch.float32, device=matrices.device)
    check_type("global_scale", scale, Tensor)
    if scale.dtype != torch.float32:
        raise ValueError(f"global_scale has dtype {scale.dtype}, expected torch.float32")
    leading = matrices.shape[:-2]
    if scale.shape not in ((), (1,), leading) and (len(leading) > 0 or scale.dim() > 1):
        raise ValueError(
            f"global_scale has shape {list(scale.shape)}, expected a scalar or {list(leading) or '[G]'}"
        )
    if scale.device != matrices.device:
        raise ValueError(f"global_scale is on {scale.device}, expected {matrices.device}")
    # To read one on a GPU would wait for it.
    if scale.is_cpu and not is_observed(scale):
        for value in scale.detach().flatten().tolist():
            _check_global_scale(value)
    return frozen("global_scale", scale)


def _check_global_scale(value: float) -> None:
    if not 2.0**-128 <= value < 2.0**128:
        raise ValueError(f"global_scale holds {value}, expected a positive number that is finite in FP32")
