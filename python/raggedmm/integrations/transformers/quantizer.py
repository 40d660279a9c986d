"""Has `from_pretrained` leave a quantized checkpoint to raggedmm, if its experts are to run there.

Transformers chooses a quantizer by the checkpoint alone, and lets none read the files. So this wraps the two
functions that do those things. Both behave as before for any other experts implementation.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import modeling_utils
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from raggedmm._quant.checkpoint.config import Config
from raggedmm._quant.checkpoint.files import Files
from raggedmm._quant.checkpoint.schemes import METHODS
from raggedmm.integrations.transformers import checkpoints
from raggedmm.integrations.transformers.modules import experts_in, projections_of, runs_on_raggedmm
from raggedmm.integrations.transformers.quantized import restore_values

# Transformers reads these rightly. It keeps the first two quantized, if the machine suits its own kernels.
_KEPT_BY_TRANSFORMERS = ("fp8", "mxfp8")
_DEQUANTIZED_BY_TRANSFORMERS = (*_KEPT_BY_TRANSFORMERS, "mxfp4")


class ExpertsQuantizer(HfQuantizer):
    """The experts keep their codes. Any other quantized matrix becomes an ordinary weight."""

    def __init__(self, fields: dict[str, Any], dequantizes: bool = False) -> None:
        # Under its producer's name, PEFT and Transformers would look for that producer's modules.
        super().__init__(QuantizationConfigMixin(quant_method="raggedmm"))  # type: ignore[arg-type]
        self.fields, self.dequantizes = fields, dequantizes
        self.has_loaded = False
        self._bytes_of_a_weight = 0.0

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        values = sum(
            getattr(each, name).numel() for each in experts_in(model) for name in projections_of(each)
        )
        with _files_of(keywords.get("checkpoint_files")) as files:
            self._bytes_of_a_weight = checkpoints.bytes_of_experts(files) / values

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """For `device_map="auto"`."""
        owner, _, name = param_name.rpartition(".")
        module = model.get_submodule(owner)
        is_kept = not self.dequantizes and runs_on_raggedmm(module) and name in projections_of(module)
        return self._bytes_of_a_weight if is_kept else param.element_size()

    def postprocess_model(self, model: Any, **keywords: Any) -> Any:
        return self.dequantize(model) if self.dequantizes else model

    def _dequantize(self, model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
        for experts in filter(runs_on_raggedmm, list(model.modules())):
            for name in projections_of(experts):
                restore_values(experts, name)
                getattr(experts, name).requires_grad_(True)
        return model

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


@functools.cache
def register_quantizer() -> None:
    module: Any = modeling_utils
    module.get_hf_quantizer = _wrapped(_get_quantizer, module.get_hf_quantizer)
    load = _wrapped(_load_weights, module.PreTrainedModel._load_pretrained_model)
    module.PreTrainedModel._load_pretrained_model = staticmethod(load)


def _wrapped(own: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(stock)(functools.partial(own, stock))


def _get_quantizer(
    stock: Callable[..., Any], config: Any, given: Any, device_map: Any, *others: Any, **keywords: Any
) -> Any:
    def ask_transformers(config: Any) -> Any:
        return stock(config, given, device_map, *others, **keywords)

    text = config.get_text_config(decoder=True)
    stored = _as_dict(
        getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None)
    )
    if not stored or text._experts_implementation != "raggedmm" or keywords.get("gguf_file"):
        return ask_transformers(config)
    method = stored.get("quant_method")
    method = getattr(method, "value", method)
    is_for_others = method in AUTO_QUANTIZER_MAPPING or (method is None and "load_in_4bit" in stored)
    dequantizes = any(each.get("dequantize") for each in (stored, _as_dict(given)))
    if (is_for_others and method not in METHODS) or (dequantizes and method in _DEQUANTIZED_BY_TRANSFORMERS):
        return ask_transformers(config)
    if method in _KEPT_BY_TRANSFORMERS:
        answer = ask_transformers(copy.deepcopy(config))
        if not answer[0].quantization_config.dequantize:
            return answer
    fields = _fields_of(config) | {
        "quantization_config": stored | ({"quant_method": method} if method else {})
    }
    Config(fields)  # refuses an unknown method, whose scales Transformers would pass over
    return ExpertsQuantizer(fields, dequantizes), config, device_map


def _load_weights(
    stock: Callable[..., Any],
    model: Any,
    state_dict: Any,
    checkpoint_files: list[str] | None,
    load_config: Any,
    *others: Any,
    **keywords: Any,
) -> Any:
    quantizer = load_config.hf_quantizer
    if quantizer is None and state_dict is None and _is_quantized_unannounced(model, checkpoint_files):
        quantizer = model.hf_quantizer = ExpertsQuantizer(_fields_of(model.config))
        quantizer.preprocess_model(model, checkpoint_files=checkpoint_files)
    if not isinstance(quantizer, ExpertsQuantizer) or quantizer.has_loaded:  # Adapters come this way too.
        return stock(model, state_dict, checkpoint_files, load_config, *others, **keywords)
    quantizer.has_loaded = True
    with _files_of(checkpoint_files) as files:
        config = Config(quantizer.fields, files.folder)
        layers, rest = checkpoints.separate(model, files, config, load_config)
        ours = {f"{path}.{name}" for path in layers for name in model.get_submodule(path).state_dict()}
        expected = [name for name in model.state_dict() if name not in ours]
        # Given a quantizer, Transformers would neither cast these tensors nor check their shapes.
        plain = dataclasses.replace(load_config, hf_quantizer=None)
        report, *results = stock(model, rest, checkpoint_files, plain, expected_keys=expected)
        rest.clear()
        report.missing_keys -= {
            name
            for path, layer in layers.items()
            for name in checkpoints.load_into(model, path, layer, plain)
        }
    checkpoints.refuse_missing_experts(model, report.missing_keys)
    return report, *results


def _is_quantized_unannounced(model: nn.Module, checkpoint_files: list[str] | None) -> bool:
    """ModelOpt's older exports leave config.json as it was. Transformers takes their codes for values."""
    if not _are_safetensors(checkpoint_files) or not any(map(runs_on_raggedmm, model.modules())):
        return False
    with _files_of(checkpoint_files) as files:
        return checkpoints.has_scaled_experts(files)


def _fields_of(config: Any) -> dict[str, Any]:
    """The model's own modules settle the sizes and the activation."""
    text = config.get_text_config(decoder=True)
    return {"model_type": text.model_type, "expert_dtype": getattr(text, "expert_dtype", None)}


def _as_dict(settings: Any) -> dict[str, Any]:
    if settings is None or isinstance(settings, dict):
        return dict(settings or {})
    return dict(settings.to_dict(), dequantize=getattr(settings, "dequantize", False))


def _are_safetensors(paths: list[str] | None) -> bool:
    return bool(paths) and all(str(each).endswith(".safetensors") for each in paths or ())


def _files_of(paths: list[str] | None) -> Files:
    if not paths or not _are_safetensors(paths):
        raise ValueError(
            f"the quantized weights are in {paths or 'a state_dict'}, expected safetensors files"
        )
    return Files(Path(paths[0]).parent, [Path(each) for each in paths])
