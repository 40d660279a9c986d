"""Checks of a quantized tensor's parts."""

import warnings

import torch
from torch import Tensor

from raggedmm._bridge.checks import check_extents, check_type
from raggedmm._bridge.operators import is_observed
from raggedmm._quant.formats import Format

VALUE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_OTHER_SCALE_DTYPES = {
    torch.float32: (torch.bfloat16, torch.float16),
    torch.bfloat16: (torch.float16, torch.float32),
    torch.float8_e8m0fnu: (torch.uint8,),
}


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


def checked_data(data: Tensor, facts: Format) -> Tensor:
    check_type("data", data, Tensor)
    if data.dtype == torch.float4_e2m1fn_x2 and facts.bits == 4:
        data = data.view(torch.uint8)
    if data.dtype != facts.data_dtype():
        raise ValueError(f"data has dtype {data.dtype}, expected {facts.data_dtype()} for {facts.name}")
    if data.dim() < 2:
        raise ValueError(f"data has shape {list(data.shape)}, expected 2 or more dimensions")
    check_extents("data", data)
    return frozen("data", data)


def checked_scale(scale: Tensor, facts: Format, shape: tuple[int, ...], device: torch.device) -> Tensor:
    check_type("scale", scale, Tensor)
    dtypes = (facts.scale_dtype, *_OTHER_SCALE_DTYPES.get(facts.scale_dtype, ()))
    if scale.dtype not in dtypes:
        accepted = " or ".join([str(each) for each in dtypes])
        raise ValueError(f"scale has dtype {scale.dtype}, expected {accepted} for {facts.name}")
    expected = facts.scale_shape(shape)
    if facts.is_integer:
        blocks = [shape[-1] // side if side else 1 for side in facts.group_sizes(shape[-1])]
        if tuple(scale.shape[:-1]) != shape[:-1] or scale.shape[-1] not in blocks:
            raise ValueError(
                f"scale has shape {list(scale.shape)}, expected {list(shape[:-1])} and then one of {blocks}, "
                f"for groups of {facts.group_sizes(shape[-1])} in {facts.name} values of shape {list(shape)}"
            )
    elif tuple(scale.shape) != (*expected, *[1] * (scale.dim() - len(expected))):
        raise ValueError(
            f"scale has shape {list(scale.shape)}, expected {list(expected)} "
            f"for {facts.name} values of shape {list(shape)}"
        )
    if scale.device != device:
        raise ValueError(f"scale is on {scale.device}, expected {device}, where data is")
    scale = frozen("scale", scale)
    return scale.float() if facts.scale_dtype == torch.float32 else scale


def checked_zero_point(zero_point: Tensor | None, facts: Format, scale: Tensor) -> Tensor | None:
    if zero_point is None:
        return None
    if not facts.is_integer:
        raise ValueError(f"zero_point is given for {facts.name}, expected one for int4 only")
    check_type("zero_point", zero_point, Tensor)
    if zero_point.dtype != torch.uint8:
        raise ValueError(f"zero_point has dtype {zero_point.dtype}, expected torch.uint8")
    if zero_point.shape != scale.shape:
        raise ValueError(
            f"zero_point has shape {list(zero_point.shape)}, expected {list(scale.shape)}, that of scale"
        )
    if zero_point.device != scale.device:
        raise ValueError(f"zero_point is on {zero_point.device}, expected {scale.device}, where data is")
    return zero_point


def checked_global_scale(scale: Tensor | float | None, facts: Format, matrices: Tensor) -> Tensor | None:
    """A single matrix may have one for each group of the product that it goes to."""
    if scale is None:
        return None
    if not facts.has_global_scale:
        raise ValueError(f"global_scale is given for {facts.name}, expected one for nvfp4 only")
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
    if scale.is_cpu and not is_observed([scale]):
        for value in scale.detach().flatten().tolist():
            _check_global_scale(value)
    return frozen("global_scale", scale)


def _check_global_scale(value: float) -> None:
    if not 2.0**-128 <= value < 2.0**128:
        raise ValueError(f"global_scale holds {value}, expected a positive number that is finite in FP32")
