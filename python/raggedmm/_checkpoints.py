"""The quantized experts of one layer, from safetensors files."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from raggedmm._formats import FormatName
from raggedmm._quantized import QuantizedTensor

Convention = Literal["block_fp8", "gpt_oss_mxfp4", "modelopt_nvfp4"]

# Of gate, up and down, in checkpoints that have tensors for each expert.
_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
# Of gate_up and down, and then what follows those: in Hugging Face's files, and in OpenAI's.
_GPT_OSS_NAMES = (
    ("gate_up_proj", "down_proj", "_blocks", "_scales", "_bias"),
    ("mlp1_", "mlp2_", "weight.blocks", "weight.scales", "bias"),
)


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
        ValueError: A tensor is missing, or does not fit the convention. The message names it.
        ImportError: The safetensors package is missing.
    """
    if convention not in _LOADERS:
        raise ValueError(f"convention is {convention!r}, expected one of {tuple(_LOADERS)}")
    if experts is not None and (len(experts) == 0 or min(experts) < 0):
        raise ValueError(f"experts is {experts!r}, expected one or more indices from 0 on")
    with _open(Path(path), prefix.removesuffix(".") + ".", torch.device(device)) as layer:
        return _LOADERS[convention](layer, experts)


class _Layer:
    """The tensors whose names start with a prefix, by the rest of their names."""

    def __init__(self, files: dict[str, Any], prefix: str, device: torch.device) -> None:
        self.files, self.prefix, self.device = files, prefix, device

    def read(self, name: str, rows: Sequence[int] | None = None) -> Tensor:
        if name not in self.files:
            stem = name.rpartition(".")[0]
            near = sorted(each for each in self.files if each.startswith(stem))[:6]
            raise ValueError(
                f"{self.prefix}{name} is missing, expected it in this convention. Names near it: {near}"
            )
        tensor: Tensor = self.files[name].get_tensor(self.prefix + name)
        if rows is not None:
            if tensor.dim() == 0 or max(rows) >= len(tensor):
                raise ValueError(
                    f"{self.prefix}{name} has shape {list(tensor.shape)}, expected expert {max(rows)} in it"
                )
            tensor = _stacked([tensor[row] for row in rows])
        return tensor.to(self.device)

    def quantized(self, names: Sequence[str], parts: Sequence[Tensor], format: FormatName) -> QuantizedTensor:
        try:
            return QuantizedTensor(parts[0], parts[1], format, *parts[2:])
        except ValueError as error:
            argument, _, rest = str(error).partition(" ")
            raise ValueError(
                f"{self.prefix}{names[('data', 'scale', 'global_scale').index(argument)]} {rest}"
            ) from None


@contextmanager
def _open(path: Path, prefix: str, device: torch.device) -> Iterator[_Layer]:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError as error:
        raise ImportError("load_experts needs safetensors: pip install 'raggedmm[checkpoints]'") from error
    files: dict[str, Any] = {}
    with ExitStack() as stack:
        for shard in _shards(path, prefix):
            try:
                file = stack.enter_context(safe_open(shard, "pt"))
            except SafetensorError as error:
                raise ValueError(f"{shard} cannot be read ({error}), expected a safetensors file") from None
            for name in filter(lambda name: name.startswith(prefix), file.keys()):
                if files.setdefault(name.removeprefix(prefix), file) is not file:
                    raise ValueError(
                        f"{name} is in several files of {path}, expected one: pass a file or an index"
                    )
        if not files:
            raise ValueError(f"prefix is {prefix[:-1]!r}, expected the start of some names in {path}")
        yield _Layer(files, prefix, device)


def _shards(path: Path, prefix: str) -> list[Path]:
    if path.is_dir():
        indexes = sorted(path.glob("*.safetensors.index.json"))
        if len(indexes) > 1:
            raise ValueError(
                f"{path} has the indexes {[each.name for each in indexes]}, expected one: pass it"
            )
        shards = _shards(indexes[0], prefix) if indexes else sorted(path.glob("*.safetensors"))
        if not indexes and not shards:
            raise ValueError(f"{path} has no .safetensors file, expected a checkpoint")
        return shards
    if path.suffix != ".json":
        return [path]
    try:
        weight_map = json.loads(path.read_bytes())["weight_map"]
        return sorted({path.parent / shard for name, shard in weight_map.items() if name.startswith(prefix)})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{path} is no index, expected JSON with a weight_map from names to files") from None


def _stacked(tensors: Sequence[Tensor], join: Callable[..., Tensor] = torch.stack, dim: int = 0) -> Tensor:
    """PyTorch cannot join every one-byte dtype."""
    dtype = tensors[0].dtype
    as_bytes = [each.view(torch.uint8) if dtype.itemsize == 1 else each for each in tensors]
    return join(as_bytes, dim).view(dtype)


def _load_projection(
    layer: _Layer, experts: Sequence[int], projection: str, suffixes: Sequence[str], format: FormatName
) -> QuantizedTensor:
    loaded: list[QuantizedTensor] = []
    for expert in experts:
        names = [f"{expert}.{projection}.{suffix}" for suffix in suffixes]
        parts = [layer.read(name) for name in names]
        if f"{expert}.{projection}.bias" in layer.files:
            raise ValueError(
                f"{layer.prefix}{expert}.{projection}.bias is there, expected none in this convention"
            )
        if format == "fp8_128x128" and parts[1].dtype in (
            torch.bfloat16,
            torch.float16,
            torch.float8_e8m0fnu,
        ):
            parts[1] = parts[1].float()
        if format == "nvfp4" and parts[2].numel() != 1:
            raise ValueError(f"{layer.prefix}{names[2]} has shape {list(parts[2].shape)}, expected a scalar")
        if parts[0].dim() != 2 or (loaded and parts[0].shape != loaded[0].data.shape):
            raise ValueError(
                f"{layer.prefix}{names[0]} has shape {list(parts[0].shape)}, "
                "expected a matrix of the same shape for every expert"
            )
        loaded.append(layer.quantized(names, parts, format))
    global_scales = [each.global_scale.reshape(()) for each in loaded if each.global_scale is not None]
    data, scale = _stacked([each.data for each in loaded]), _stacked([each.scale for each in loaded])
    return QuantizedTensor(data, scale, format, torch.stack(global_scales) if global_scales else None)


def _load_each_expert(
    layer: _Layer, experts: Sequence[int] | None, suffixes: Sequence[str], format: FormatName
) -> dict[str, Any]:
    numbers = [int(first) for name in layer.files if (first := name.partition(".")[0]).isdecimal()]
    experts = range(max(numbers, default=0) + 1) if experts is None else experts
    present = {name.split(".")[1] for name in layer.files if name.count(".") > 1}
    projections = next((each for each in _PROJECTIONS if present & set(each)), _PROJECTIONS[0])
    gate, up, down = (_load_projection(layer, experts, each, suffixes, format) for each in projections)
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


def _load_gpt_oss(layer: _Layer, experts: Sequence[int] | None) -> dict[str, Any]:
    is_openai_s = any(name.startswith("mlp1_") for name in layer.files)
    *projections, blocks, scales, bias = _GPT_OSS_NAMES[is_openai_s]
    loaded: dict[str, Any] = {"activation": "gpt_oss", "gate_up_order": "interleaved"}
    for keyword, projection in zip(("gate_up", "down"), projections, strict=True):
        names = [projection + blocks, projection + scales, projection + bias]
        data, scale, biases = (layer.read(name, experts) for name in names)
        if data.dim() != 4 or data.shape[-1] != 16:
            raise ValueError(
                f"{layer.prefix}{names[0]} has shape {list(data.shape)}, expected [E, N, K / 32, 16]"
            )
        if biases.shape != data.shape[:2]:
            raise ValueError(
                f"{layer.prefix}{names[2]} has shape {list(biases.shape)}, expected {list(data.shape[:2])}"
            )
        loaded[keyword] = layer.quantized(names, [data.flatten(2), scale], "mxfp4")
        loaded[f"{keyword}_bias"] = biases
    return loaded


_LOADERS: dict[str, Callable[[_Layer, Sequence[int] | None], dict[str, Any]]] = {
    "block_fp8": lambda layer, experts: _load_each_expert(
        layer, experts, ("weight", "weight_scale_inv"), "fp8_128x128"
    ),
    "gpt_oss_mxfp4": _load_gpt_oss,
    "modelopt_nvfp4": lambda layer, experts: _load_each_expert(
        layer, experts, ("weight", "weight_scale", "weight_scale_2"), "nvfp4"
    ),
}
