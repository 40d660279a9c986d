"""The quantized experts of one layer, from safetensors files."""

import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from raggedmm._bridge.checks import as_device, check_type
from raggedmm._quant.checkpoint_files import LayerFiles
from raggedmm._quant.checks import block_scales_in_fp32
from raggedmm._quant.tensor import QuantizedTensor

Convention = Literal["block_fp8", "gpt_oss_mxfp4", "modelopt_nvfp4"]

# Of gate, up and down, in checkpoints that have tensors for each expert.
_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
# Of gate_up and down, and then what follows those: in Hugging Face's files, and in OpenAI's.
_GPT_OSS_NAMES = (
    ("gate_up_proj", "down_proj", "_blocks", "_scales", "_bias"),
    ("mlp1_", "mlp2_", "weight.blocks", "weight.scales", "bias"),
)
# Activations are quantized by their own values, or not at all, so calibrated scales change no result.
_ACTIVATION_SCALES = (".input_scale", ".activation_scale")
# OpenAI's files have the router and the norm under the experts' prefix.
_OPENAI_NEIGHBOURS = ("gate.weight", "gate.bias", "norm.scale")


def load_experts(
    path: str | Path,
    prefix: str,
    *,
    convention: Convention,
    experts: Sequence[int] | None = None,
    device: torch.device | str | int = "cpu",
) -> dict[str, Any]:
    """Loads one layer's experts as they are stored, as keywords: `moe_experts(x, ids, weights, **loaded)`.

    Args:
        path: A .safetensors file, the index of a sharded checkpoint, or a folder that holds either.
        prefix: What the tensors' names start with, such as "model.layers.3.mlp.experts".
        convention: "block_fp8" for DeepSeek and Qwen, "gpt_oss_mxfp4", or "modelopt_nvfp4".
        experts: Those to load, for one rank of many. The default is all.
        device: Where they go.

    Returns:
        `gate_up` and `down`; and for gpt-oss, its biases, order and activation too.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A tensor is missing, unknown, or does not fit the convention. The message names it.
        FileNotFoundError: A shard that is needed is missing.
        ImportError: The safetensors package is missing.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is {type(path).__name__}, expected a str or a Path")
    check_type("prefix", prefix, str)
    check_type("convention", convention, str)
    if convention not in _LOADERS:
        raise ValueError(f"convention is {convention!r}, expected one of {tuple(_LOADERS)}")
    wanted, place = _as_indices(experts), as_device(device)
    with LayerFiles(Path(path), prefix.removesuffix(".") + ".") as layer:
        loaded = _LOADERS[convention](layer, wanted)
    return {keyword: _moved(value, place) for keyword, value in loaded.items()}


def _as_indices(experts: Sequence[int] | None) -> list[int] | None:
    if experts is None:
        return None
    try:
        indices = [operator.index(each) for each in experts]
    except TypeError:
        raise TypeError(
            f"experts is {experts!r}, expected a sequence of integers, such as range(4)"
        ) from None
    if not indices or min(indices) < 0:
        raise ValueError(f"experts is {experts!r}, expected one or more indices from 0 on")
    return indices


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, tuple):
        return tuple(each.to(device) for each in value)
    return value if isinstance(value, str) else value.to(device)


def _refuse_unknown(layer: LayerFiles, names: Sequence[str]) -> None:
    if names:
        raise ValueError(
            f"{layer.prefix}{names[0]} is there, expected none in this convention, "
            "as experts that were loaded without it could compute something else"
        )


def _quantized(
    layer: LayerFiles, names: Sequence[str], parts: Sequence[Tensor], format: str
) -> QuantizedTensor:
    try:
        return QuantizedTensor(parts[0], parts[1], format, *parts[2:])
    except ValueError as error:
        argument, _, rest = str(error).partition(" ")
        raise ValueError(
            f"{layer.prefix}{names[('data', 'scale', 'global_scale').index(argument)]} {rest}"
        ) from None


def _stacked(tensors: Sequence[Tensor], join: Callable[..., Tensor] = torch.stack, dim: int = 0) -> Tensor:
    """PyTorch cannot join every one-byte dtype."""
    dtype = tensors[0].dtype
    as_bytes = [each.view(torch.uint8) if dtype.itemsize == 1 else each for each in tensors]
    return join(as_bytes, dim).view(dtype)


def _load_projection(
    layer: LayerFiles, experts: Sequence[int], projection: str, suffixes: Sequence[str], format: str
) -> QuantizedTensor:
    loaded: list[QuantizedTensor] = []
    for expert in experts:
        names = [f"{expert}.{projection}.{suffix}" for suffix in suffixes]
        parts = [layer.read(name) for name in names]
        if format == "fp8_128x128":
            parts[1] = block_scales_in_fp32(parts[1])
        if format == "nvfp4" and parts[2].numel() != 1:
            raise ValueError(f"{layer.prefix}{names[2]} has shape {list(parts[2].shape)}, expected a scalar")
        if parts[0].dim() != 2 or (loaded and parts[0].shape != loaded[0].data.shape):
            raise ValueError(
                f"{layer.prefix}{names[0]} has shape {list(parts[0].shape)}, "
                "expected a matrix of the same shape for every expert"
            )
        loaded.append(_quantized(layer, names, parts, format))
    global_scales = [each.global_scale.reshape(()) for each in loaded if each.global_scale is not None]
    data, scale = _stacked([each.data for each in loaded]), _stacked([each.scale for each in loaded])
    return QuantizedTensor(data, scale, format, torch.stack(global_scales) if global_scales else None)


def _load_each_expert(
    layer: LayerFiles, experts: Sequence[int] | None, suffixes: Sequence[str], format: str
) -> dict[str, Any]:
    numbers = {first for name in layer.shard_of if (first := name.partition(".")[0]).isdecimal()}
    others = set() if experts is None else numbers - set(map(str, experts))
    if experts is None:
        layer.require_every_name()
        experts = range(max(map(int, numbers), default=0) + 1)
    present = {name.split(".")[1] for name in layer.shard_of if name.count(".") > 1}
    projections = next((each for each in _PROJECTIONS if present & set(each)), _PROJECTIONS[0])
    gate, up, down = (_load_projection(layer, experts, each, suffixes, format) for each in projections)
    own = [name for name in layer.unread() if name.partition(".")[0] not in others]
    _refuse_unknown(layer, [name for name in own if not name.endswith(_ACTIVATION_SCALES)])
    return {"gate_up": _joined(gate, up), "down": down}


def _joined(
    gate: QuantizedTensor, up: QuantizedTensor
) -> QuantizedTensor | tuple[QuantizedTensor, QuantizedTensor]:
    """One product is faster than two, but only if no scale changes."""
    if gate.global_scale is None or up.global_scale is None:
        is_lossless = gate.shape[1] % 128 == 0
    else:
        is_lossless = gate.global_scale.equal(up.global_scale)
    if gate.shape != up.shape or not is_lossless:
        return gate, up
    data, scale = _stacked([gate.data, up.data], torch.cat, 1), _stacked([gate.scale, up.scale], torch.cat, 1)
    return QuantizedTensor(data, scale, gate.format, gate.global_scale)


def _load_gpt_oss(layer: LayerFiles, experts: Sequence[int] | None) -> dict[str, Any]:
    is_openai_s = any(name.startswith("mlp1_") for name in layer.shard_of)
    *projections, blocks, scales, bias = _GPT_OSS_NAMES[is_openai_s]
    loaded: dict[str, Any] = {"activation": "gpt_oss", "gate_up_order": "interleaved"}
    for keyword, projection in zip(("gate_up", "down"), projections, strict=True):
        names = [projection + blocks, projection + scales, projection + bias]
        data, scale, biases = (_copy_of_experts(layer, name, experts) for name in names)
        if data.dim() != 4 or data.shape[-1] != 16:
            raise ValueError(
                f"{layer.prefix}{names[0]} has shape {list(data.shape)}, expected [E, N, K / 32, 16]"
            )
        if biases.shape != data.shape[:2]:
            raise ValueError(
                f"{layer.prefix}{names[2]} has shape {list(biases.shape)}, expected {list(data.shape[:2])}"
            )
        loaded[keyword] = _quantized(layer, names, [data.flatten(2), scale], "mxfp4")
        loaded[f"{keyword}_bias"] = biases
    _refuse_unknown(
        layer, [name for name in layer.unread() if not (is_openai_s and name in _OPENAI_NEIGHBOURS)]
    )
    return loaded


def _copy_of_experts(layer: LayerFiles, name: str, experts: Sequence[int] | None) -> Tensor:
    tensor = layer.read(name)
    if experts is None:
        return tensor.clone()
    if tensor.dim() == 0 or max(experts) >= len(tensor):
        raise ValueError(
            f"{layer.prefix}{name} has shape {list(tensor.shape)}, expected expert {max(experts)} in it"
        )
    return _stacked([tensor[expert] for expert in experts])


_LOADERS: dict[str, Callable[[LayerFiles, Sequence[int] | None], dict[str, Any]]] = {
    "block_fp8": lambda layer, experts: _load_each_expert(
        layer, experts, ("weight", "weight_scale_inv"), "fp8_128x128"
    ),
    "gpt_oss_mxfp4": _load_gpt_oss,
    "modelopt_nvfp4": lambda layer, experts: _load_each_expert(
        layer, experts, ("weight", "weight_scale", "weight_scale_2"), "nvfp4"
    ),
}
