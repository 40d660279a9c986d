"""What each producer's quantization_config says that a matrix is."""

import re
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

from raggedmm._quant.checkpoint.layouts import Block


class Scheme(NamedTuple):
    words: str  # the settings that it comes from, for a message
    producer: str
    kind: str | None  # None if no format holds it
    block: Block | None = None  # None if the config leaves it open
    is_symmetric: bool | None = None


class Section(NamedTuple):
    """An object of a config. A setting that is null counts as absent."""

    where: str
    fields: dict[str, Any]

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.fields.get(key)
        if value is None:
            return default
        if kind is int and isinstance(value, float) and value.is_integer():
            return int(value)
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            self.refuse(key, _JSON_WORDS[kind])
        return value

    def section(self, key: str) -> "Section":
        return Section(f"{self.where}{key}.", self.get(key, dict, {}))

    def block(self, key: str, default: Block | None) -> Block | None:
        sides = self.fields.get(key)
        if sides is None:
            return default
        if not isinstance(sides, list | tuple) or len(sides) != 2 or not all(map(_is_count, sides)):
            self.refuse(key, "two positive integers")
        return int(sides[0]), int(sides[1])

    def words(self, *keys: str) -> str:
        return ", ".join(f"{key}={self.fields[key]!r}" for key in keys if self.fields.get(key) is not None)

    def refuse(self, key: str, expected: str) -> None:
        found = reprlib.repr(self.fields[key]) if key in self.fields else "missing"
        raise ValueError(f"{self.where}{key} is {found}, expected {expected}")


_JSON_WORDS = {int: "an integer", str: "a string", bool: "true or false", list: "a list", dict: "an object"}


def _is_count(value: object) -> bool:
    return isinstance(value, int | float) and value > 0 and value % 1 == 0


def _fp8(settings: Section, name: str) -> list[Scheme]:
    """DeepSeek-V4 says fp8 even where its routed experts are FP4."""
    words = settings.words("quant_method", "weight_block_size", "expert_dtype")
    fp8, fp4 = (
        Scheme(words, "fp8", "FP8", settings.block("weight_block_size", None)),
        Scheme(words, "fp8", "MXFP4"),
    )
    of_experts = settings.get("expert_dtype", str) if ".experts." in name else None
    return {"fp8": [fp8], "fp4": [fp4]}.get(of_experts, [fp8, fp4])  # type: ignore[arg-type]


def _mxfp8(settings: Section, name: str) -> list[Scheme]:
    return [Scheme(settings.words("quant_method"), "fp8", "FP8", (1, 32))]


def _mxfp4(settings: Section, name: str) -> list[Scheme]:
    return [Scheme(settings.words("quant_method"), "mxfp4", "MXFP4")]


def _compressed_tensors(settings: Section, name: str) -> list[Scheme]:
    """A target names a module of the model, which its files may call otherwise: any group may then apply."""
    if settings.section("transform_config").get("config_groups", dict):
        settings.refuse("transform_config", "none: raggedmm does not rotate activations")
    if (sparsity := settings.section("sparsity_config")).get("format", str, "dense") != "dense":
        sparsity.refuse("format", "'dense'")
    all_groups = settings.section("config_groups")
    groups = [all_groups.section(key) for key, value in all_groups.fields.items() if isinstance(value, dict)]
    groups = [each for each in groups if each.get("weights", dict)]
    named = [each for each in groups if _is_target(each, name)]
    return [_compressed_scheme(each.section("weights")) for each in named or groups]


def _is_target(group: Section, name: str) -> bool:
    try:
        return any(
            re.match(each[3:], name) if each.startswith("re:") else each == name
            for each in map(str, group.get("targets", list, []))
        )
    except re.error as error:
        raise ValueError(f"{group.where}targets has a bad pattern ({error}), expected Python's") from None


def _compressed_scheme(weights: Section) -> Scheme:
    group = (1, max(weights.get("group_size", int, 0), 0))
    blocks = {"tensor": (0, 0), "channel": (1, 0), "group": group, "tensor_group": group}
    block = (blocks | {"block": weights.block("block_structure", None)}).get(weights.get("strategy", str))
    kinds = {("float", 8): "FP8", ("float", 4): "NVFP4" if group[1] == 16 else "MXFP4", ("int", 4): "INT4"}
    kind = kinds.get((weights.get("type", str, "int"), weights.get("num_bits", int, 8)))
    words = weights.words("num_bits", "type", "strategy", "group_size", "block_structure", "symmetric")
    return Scheme(words, "compressed-tensors", kind, block, weights.get("symmetric", bool, True))


_MODELOPT_ALGORITHMS: dict[str, tuple[str, Block | None]] = {
    "FP8": ("FP8", (0, 0)),
    "FP8_PER_CHANNEL_PER_TOKEN": ("FP8", (1, 0)),
    "FP8_PB_WO": ("FP8", (128, 128)),
    "MXFP8": ("FP8", (1, 32)),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), ("MXFP4", None)),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ"), ("NVFP4", None)),
}


def _modelopt(settings: Section, name: str) -> list[Scheme]:
    sources = [settings]
    if settings.get("quant_algo", str, "").upper() == "MIXED_PRECISION":
        layers = settings.section("quantized_layers")
        modules = [name.rsplit(".", depth)[0] for depth in range(3)]  # it may list the experts as one
        keys = [each for each in modules if each in layers.fields][:1] or list(layers.fields)
        sources = [layers.section(each) for each in keys]
    algorithms = dict.fromkeys(each.get("quant_algo", str, "") for each in sources)
    return [
        Scheme(f"quant_algo={each!r}", "modelopt", *_MODELOPT_ALGORITHMS.get(each.upper(), (None, None)))
        for each in algorithms
    ]


def _gptq(settings: Section, name: str) -> list[Scheme]:
    words = settings.words("quant_method", "checkpoint_format", "format", "bits", "group_size", "sym")
    version = settings.get("checkpoint_format", str, settings.get("format", str, "gptq")).lower()
    is_known = version in ("gptq", "gptq_v2") and not settings.get("is_marlin_format", bool)
    if version == "gptq" and "gptqmodel" in str(settings.section("meta").fields.get("quantizer")):
        version = "gptqmodel"
    if settings.get("dynamic", dict):  # Some modules have settings of their own, which their shapes show.
        return [Scheme(words, version, "INT4" if is_known else None)]
    kind = "INT4" if is_known and settings.get("bits", int, 4) == 4 else None
    return [Scheme(words, version, kind, _group_of(settings), settings.get("sym", bool) or None)]


def _awq(settings: Section, name: str) -> list[Scheme]:
    words = settings.words("quant_method", "version", "format", "bits", "group_size")
    is_gemm = settings.get("version", str, settings.get("format", str, "gemm")).lower() == "gemm"
    kind = "INT4" if is_gemm and settings.get("bits", int, 4) == 4 else None
    return [Scheme(words, "awq", kind, _group_of(settings))]


def _group_of(settings: Section) -> Block | None:
    size = settings.get("group_size", int)
    return None if size is None else (1, max(size, 0))


# By quant_method. Given a matrix's name, each lists what that may be.
METHODS: dict[str, Callable[[Section, str], list[Scheme]]] = {
    "fp8": _fp8,
    "mxfp8": _mxfp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
}
