"""Puts the quantized experts of a checkpoint into a model's modules, and hands Transformers the rest."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.accelerate import get_device

from raggedmm._bridge.checks import as_device
from raggedmm._quant.checkpoint.config import Config
from raggedmm._quant.checkpoint.decoding import read_matrix
from raggedmm._quant.checkpoint.files import Files
from raggedmm._quant.checkpoint.layer import StoredLayer, describe_layer, naming_under, refuse_unread
from raggedmm._quant.checkpoint.layouts import CALIBRATION_SUFFIXES, CONVENTIONS, E4M3, ENCODINGS, FLOATS
from raggedmm._quant.checkpoint.matrix import Matrix, Place, describe, encoding_at
from raggedmm._quant.checkpoint.reading import read_layer
from raggedmm._quant.checkpoint.survey import layer_prefixes
from raggedmm._quant.tensor import QuantizedTensor
from raggedmm.integrations.transformers.modules import projections_of, runs_on_raggedmm
from raggedmm.integrations.transformers.quantized import as_stored, hold_codes

_LAYOUTS = CONVENTIONS["auto"]
_CODES = {each.codes for each in ENCODINGS}
_SCALES = {each.scale for each in ENCODINGS if each.scale}
_UNUSED = (*CALIBRATION_SUFFIXES, "k_scale", "v_scale")  # The cache is not quantized either.
_OTHER_IMPLEMENTATION = "Load the model dequantized, or with another experts_implementation"


class _Values(NamedTuple):
    """Transformers indexes a tensor to read it, so only a few are in memory at once."""

    place: Place
    matrix: Matrix
    dtype: torch.dtype

    def __getitem__(self, index: Any) -> Tensor:  # type: ignore[override]
        with torch.device("cpu"):
            return read_matrix(self.place, self.matrix, self.dtype)[index]


def bytes_of_experts(files: Files) -> int:
    return sum(
        files.view(name).nbytes for prefix in layer_prefixes(files) for name in files.names_under(prefix)
    )


def has_scaled_experts(files: Files) -> bool:
    pattern = re.compile(rf"\.experts\.\d+\.\w+\.({'|'.join(_SCALES)})$")
    return any(map(pattern.search, files.names))


def separate(
    model: Any, files: Files, config: Config, load_config: Any
) -> tuple[dict[str, StoredLayer], dict[str, Any]]:
    """The quantized experts, by the name of their module; and a state dict of all else, with no codes."""
    layers, others = {}, set(files.names)
    finder = _ModuleFinder(model, load_config.weight_mapping or [])
    for prefix in layer_prefixes(files):
        naming = naming_under(files, config, _LAYOUTS, prefix)
        names = set(files.names_under(prefix)) - {prefix + each for each in naming.neighbours}
        if all(files.view(name).dtype in FLOATS for name in names):
            continue
        others -= names
        down = Place(files, prefix + naming.down.format(0), naming.omits_weight).name("weight")
        # A model need not have every layer of its files: few have those that predict further tokens.
        if path := finder.owner_of(down) or finder.owner_of(prefix + "down_proj"):
            with torch.device("cpu"):
                layers[path] = describe_layer(files, config, _LAYOUTS, prefix)
            _check_fit(model.get_submodule(path), layers[path])
            _check_placement(path, load_config)
    return layers, dict(_without_codes(files, config, others, load_config.dtype))


def load_into(model: Any, path: str, layer: StoredLayer, load_config: Any) -> list[str]:
    """Returns the names of the parameters that it has filled."""
    experts = model.get_submodule(path)
    device = as_device(get_device(load_config.device_map, f"{path}.down_proj"))
    with torch.device("cpu"):
        loaded = read_layer(layer, (0, 1), device)
    filled = []
    keywords = zip(
        projections_of(experts), ("gate_up", "down"), loaded.get("column_order", (None, None)), strict=True
    )
    for name, keyword, order in keywords:
        parts = _as_list(loaded.pop(keyword))
        if all(isinstance(each, QuantizedTensor) for each in parts):
            hold_codes(experts, name, parts, _as_list(order) if order is not None else [None] * len(parts))
        elif any(isinstance(each, QuantizedTensor) for each in parts):
            raise ValueError(
                f"{layer.prefix[:-1]} has only one of gate and up quantized, expected both or neither"
            )
        else:
            _set_parameter(experts, name, as_stored(experts, torch.cat(parts, 1)))
        filled.append(name)
        biases = _as_list(loaded.get(f"{keyword}_bias"))
        if biases and experts.has_bias:
            _set_parameter(experts, f"{name}_bias", torch.cat(biases, 1))
            filled.append(f"{name}_bias")
        elif any(each.any() for each in biases):  # GPTQ's packers write zeros where there is none
            raise ValueError(f"{layer.prefix[:-1]} has biases, expected none for {type(experts).__name__}")
    for name in filled:
        getattr(experts, name)._is_hf_initialized = True
    return [f"{path}.{name}" for name in filled]


def refuse_missing_experts(model: Any, missing: Collection[str]) -> None:
    """Transformers would fill them with random values."""
    for name in sorted(missing):
        if runs_on_raggedmm(model.get_submodule(name.rpartition(".")[0])):
            raise ValueError(
                f"{name} is not in the checkpoint, expected it in a layout that load_experts reads"
            )


class _ModuleFinder:
    """Asks Transformers' own rules where a tensor would go, if it were not quantized."""

    def __init__(self, model: Any, mapping: list[Any]) -> None:
        mapping = copy.deepcopy(mapping)  # They remember that they were used.
        self.renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
        self.converters = [each for each in mapping if isinstance(each, WeightConverter)]
        self.model, self.state = model, model.state_dict()

    def owner_of(self, name: str) -> str:
        target, _ = rename_source_key(
            name, self.renamings, self.converters, self.model.base_model_prefix, self.state
        )
        path = target.rpartition(".")[0]
        return path if target in self.state and runs_on_raggedmm(self.model.get_submodule(path)) else ""


def _check_fit(experts: Any, layer: StoredLayer) -> None:
    def in_words(count: int, hidden: int, intermediate: int, is_gated: bool, is_interleaved: bool) -> str:
        gate = "no gate" if not is_gated else "gate and up interleaved" if is_interleaved else "a gate"
        return f"{count} experts of {hidden} by {intermediate}, with {gate}"

    count, hidden, intermediate = as_stored(experts, experts.down_proj).shape
    expected = in_words(count, hidden, intermediate, experts.has_gate, not experts.is_concatenated)
    naming = layer.naming
    found = in_words(layer.experts, layer.hidden, layer.intermediate, naming.is_gated, naming.is_interleaved)
    if found != expected:
        raise ValueError(f"{layer.prefix[:-1]} has {found}, expected {expected}, as config.json says")


def _check_placement(path: str, load_config: Any) -> None:
    if load_config.device_mesh is not None:
        raise ValueError(
            f"{path} is quantized and spread over ranks, expected one process. {_OTHER_IMPLEMENTATION}"
        )
    places = {str(each) for each in (load_config.device_map or {}).values()}
    own = str(get_device(load_config.device_map, f"{path}.down_proj"))
    if "disk" in places:  # Transformers would read what is offloaded from the files, codes and all.
        raise ValueError("device_map offloads to the disk, expected none of that for a quantized checkpoint")
    if own == "cpu" and len(places) > 1:
        raise ValueError(f"device_map offloads {path} to the CPU, expected quantized experts on a GPU")


def _without_codes(
    files: Files, config: Config, names: Collection[str], dtype: torch.dtype
) -> Iterator[tuple[str, Any]]:
    suffixes_of = defaultdict(set)
    for name in names:
        suffix = name.rpartition(".")[2]
        if suffix not in _UNUSED:
            suffixes_of[name.removesuffix(suffix)].add(suffix)
    for stem, suffixes in suffixes_of.items():
        if any(files.view(stem + each).dtype not in FLOATS for each in suffixes & _CODES):
            place = Place(files, stem)
            matrix = describe(place, encoding_at(place, _LAYOUTS, config), _LAYOUTS, config)
            yield stem + "weight", _Values(place, matrix, dtype)
            suffixes -= set(matrix.suffixes())
            unknown = suffixes - {"bias"}
        else:
            unknown = {each for each in suffixes if each.startswith(("weight_scale", "pre_quant_scale"))}
        for suffix in sorted(suffixes):
            tensor = files.view(stem + suffix)
            if suffix in unknown or tensor.dtype == E4M3:
                refuse_unread(stem + suffix)
            yield stem + suffix, tensor


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, tuple) else [value]


def _set_parameter(experts: Any, name: str, values: Tensor) -> None:
    setattr(experts, name, nn.Parameter(values.to(getattr(experts, name).dtype).contiguous()))
