"""A checkpoint's config: how it is quantized, the sizes of its experts, and their activation."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raggedmm._quant.checkpoint.files import read_json
from raggedmm._quant.checkpoint.schemes import METHODS, Scheme, Section

# Where producers kept their settings before they wrote them to config.json, and the key that holds them.
_OWN_FILES = (("hf_quant_config.json", "modelopt", "quantization"), ("quantize_config.json", "gptq", ""))
_EXCLUSION_KEYS = (
    "ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert",
    "modules_in_block_to_quantize", "quantized_layers", "dynamic",
)  # fmt: skip
_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_K_KEYS = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act")
_GATED_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish", "swiglu"), "swiglu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), "geglu_tanh"),
    "gelu": "geglu",
    "relu2": "reglu2",
}


class Config:
    """An empty one says nothing, and so contradicts nothing."""

    def __init__(self, fields: dict[str, Any] | None = None, folder: Path | None = None) -> None:
        self.source = "config.json" if folder is None else str(folder / "config.json")
        self._whole = Section(f"{self.source}: ", fields or {})
        self._text = Section(
            self._whole.where, self._whole.fields | self._whole.section("text_config").fields
        )
        self._settings = self._quantization(folder)
        self.method: str = self._settings.get("quant_method", str, "").lower()
        if self._settings.fields and self.method not in METHODS:
            self._settings.refuse("quant_method", f"one of {tuple(METHODS)}")
        self.model_type: str = self._whole.get("model_type", str, "")

    @classmethod
    def in_folder(cls, folder: Path) -> "Config":
        path = folder / "config.json"
        return cls(_object_in(path) if path.exists() else {}, folder)

    def schemes_of(self, matrix: str) -> list[Scheme]:
        return METHODS[self.method](self._settings, matrix) if self.method else []

    def quantizes_every_expert(self) -> bool:
        """Whether it leaves no room for plain ones. Its lists of modules are too loose to say more."""
        listed = [self._settings.fields.get(key) for key in _EXCLUSION_KEYS]
        has_exclusions = any(each and each != ["lm_head"] for each in listed)
        return self.method not in ("", "compressed-tensors") and not has_exclusions

    def expert_counts(self) -> set[int]:
        """This and the next two give all that its parts say: a model may have several kinds of layer."""
        return {value for key, value in _integers(self._whole.fields) if key in _COUNT_KEYS and value > 0}

    def hidden_sizes(self) -> set[int]:
        sizes = _integers(self._whole.fields)
        return {value for key, value in sizes if key.endswith(("hidden_size", "latent_size"))}

    def intermediate_sizes(self) -> set[int]:
        return {value for key, value in _integers(self._whole.fields) if key == "moe_intermediate_size"}

    def top_k(self) -> int | None:
        return next((value for key, value in _integers(self._text.fields) if key in _TOP_K_KEYS), None)

    def activation_keywords(self, activation: str, is_gated: bool) -> dict[str, Any]:
        """Those that differ from the layer's defaults. It refuses by name an activation that it lacks."""
        name = next(filter(None, (self._text.get(key, str) for key in _ACTIVATION_KEYS)), "silu").lower()
        if not is_gated:  # SiLU is what a gated model that has lost its gates would say.
            return (
                {} if name == "silu" else {"activation": {"gelu_pytorch_tanh": "gelu_tanh"}.get(name, name)}
            )
        numbers = {}
        for keyword in ("alpha", "limit"):
            value = self._text.fields.get(f"swiglu_{keyword}")
            if isinstance(value, int | float) and value > 0:
                numbers[keyword] = float(value)
            elif value:
                self._text.refuse(f"swiglu_{keyword}", "a positive number")
        activation = activation or ("gpt_oss" if "alpha" in numbers else _GATED_ACTIVATIONS.get(name, name))
        return numbers | ({} if activation == "swiglu" else {"activation": activation})

    def _quantization(self, folder: Path | None) -> Section:
        owner = self._whole if self._whole.fields.get("quantization_config") else self._text
        settings = owner.section("quantization_config")
        if settings.fields:
            implied = {"expert_dtype": self._text.get("expert_dtype", str)}
            if "quant_algo" in settings.fields:  # ModelOpt did not always name itself
                implied["quant_method"] = "modelopt"
            return Section(settings.where, implied | settings.fields)
        for name, method, key in _OWN_FILES:
            if folder is not None and (folder / name).exists():
                whole = Section(f"{folder / name}: ", _object_in(folder / name))
                settings = whole.section(key) if key in whole.fields else whole
                return Section(settings.where, {"quant_method": method} | settings.fields)
        return settings


def _object_in(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, expected a JSON object")
    return content


def _integers(fields: dict[str, Any]) -> Iterator[tuple[str, int]]:
    for key, value in fields.items():
        if isinstance(value, dict) and str(key).endswith("_config") and key != "quantization_config":
            yield from _integers(value)
        for each in value if isinstance(value, list) else [value]:
            if type(each) is int:
                yield key, each
