"""What producers write. A layout is a naming of the projections, and an encoding of their matrices."""

from typing import NamedTuple

import torch

Block = tuple[int, int]  # the rows and columns that share a scale; zero stands for all

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_EXPONENTS = (E8M0, torch.uint8)
_BYTES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_WORDS = (torch.int32,)
IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)


class Holder(NamedTuple):
    """The format that holds some codes with their scales, and the dtypes in which those may be stored."""

    format: str
    scale_dtypes: tuple[torch.dtype, ...]


# By the kind of code and the block. Where two blocks give scales of one shape, they mean the same.
HOLDERS: dict[str, dict[Block, Holder]] = {
    "FP8": {
        (0, 0): Holder("fp8_row", FLOATS + _EXPONENTS),  # so that gate and up can be joined
        (1, 0): Holder("fp8_row", FLOATS + _EXPONENTS),
        (128, 128): Holder("fp8_128x128", FLOATS + _EXPONENTS),
        (1, 32): Holder("mxfp8", _EXPONENTS),
        (1, 128): Holder("fp8_1x128", FLOATS + _EXPONENTS),
    },
    "MXFP4": {(1, 32): Holder("mxfp4", _EXPONENTS)},
    "NVFP4": {(1, 16): Holder("nvfp4", (E4M3,))},
    "INT4": {(1, group): Holder("int4", FLOATS) for group in (32, 64, 128, 0)},
}


class Encoding(NamedTuple):
    """How a matrix, [N, K], is stored. A string is the end of a tensor's name, or empty if there is none."""

    name: str
    producers: tuple[str, ...]  # as config.py names them
    kind: str  # one of HOLDERS, or empty for plain values
    codes: str
    codes_dtypes: tuple[torch.dtype, ...]
    scale: str = ""
    global_scale: str = ""
    global_scale_divides: bool = False
    has_blocks_of_bytes: bool = False  # the codes are [N, K / 32, 16]
    is_transposed: bool = False  # each of its tensors is
    packs_rows: bool = False  # a word of codes holds eight rows, as one of zero points always does
    places: tuple[int, ...] = IN_ORDER  # the nibble of each of those rows
    zero_point: str = ""
    zero_point_offset: int = 0  # what each one lacks
    zero_word_offset: int = 0  # what each word of them lacks: a zero then borrows from its neighbour
    group_index: str = ""  # the group of each column
    shape: str = ""
    needs_config: bool = False  # its tensors do not tell it from others


_CT = "compressed-tensors"
PLAIN = Encoding("plain", (), "", "weight", FLOATS)
_TRANSFORMERS_FP8 = Encoding("Transformers FP8", ("fp8",), "FP8", "weight", (E4M3,), "weight_scale_inv")
_MODELOPT_NVFP4 = Encoding(
    "ModelOpt NVFP4", ("modelopt",), "NVFP4", "weight", _BYTES, "weight_scale", "weight_scale_2"
)
_GPT_OSS = Encoding(
    "gpt-oss MXFP4", ("mxfp4",), "MXFP4", "weight_blocks", _BYTES, "weight_scales", has_blocks_of_bytes=True
)
_OPENAI = _GPT_OSS._replace(codes="weight.blocks", scale="weight.scales")
_GPTQ = Encoding(
    "GPTQ", ("gptq_v2",), "INT4", "qweight", _WORDS, "scales",
    is_transposed=True, zero_point="qzeros", group_index="g_idx", needs_config=True,
)  # fmt: skip
ENCODINGS = (
    PLAIN,
    _TRANSFORMERS_FP8,
    Encoding("DeepSeek FP8", ("fp8",), "FP8", "weight", (E4M3,), "scale"),
    Encoding("DeepSeek FP4", ("fp8",), "MXFP4", "weight", _BYTES, "scale"),
    Encoding("Transformers FP4", ("fp8",), "MXFP4", "weight", _BYTES, "weight_scale_inv"),
    _GPT_OSS,
    _OPENAI,
    Encoding("compressed-tensors FP8", (_CT, "fp8"), "FP8", "weight", (E4M3,), "weight_scale"),
    Encoding("compressed-tensors MXFP4", (_CT,), "MXFP4", "weight_packed", _BYTES, "weight_scale"),
    Encoding(
        "compressed-tensors NVFP4", (_CT,), "NVFP4", "weight_packed", _BYTES, "weight_scale",
        "weight_global_scale", global_scale_divides=True,
    ),
    Encoding(
        "compressed-tensors INT4", (_CT,), "INT4", "weight_packed", _WORDS, "weight_scale",
        zero_point="weight_zero_point", group_index="weight_g_idx", shape="weight_shape",
    ),
    Encoding("ModelOpt FP8", ("modelopt",), "FP8", "weight", (E4M3,), "weight_scale"),
    Encoding("ModelOpt MXFP4", ("modelopt",), "MXFP4", "weight", _BYTES, "weight_scale"),
    _MODELOPT_NVFP4,
    _GPTQ,
    _GPTQ._replace(producers=("gptq",), zero_point_offset=1),
    _GPTQ._replace(producers=("gptqmodel",), zero_word_offset=0x11111111),
    _GPTQ._replace(
        name="AWQ", producers=("awq",), packs_rows=True, places=(0, 4, 1, 5, 2, 6, 3, 7), group_index=""
    ),
)  # fmt: skip

# Activations are quantized by their own values, or not at all, so these change no result.
CALIBRATION_SUFFIXES = ("input_scale", "input_global_scale", "input_zero_point", "activation_scale")


class Naming(NamedTuple):
    """What the tensors of a layer's experts are called, after the layer's prefix."""

    first: tuple[str, ...]  # gate and up, apart or as one; or up alone. "{}" stands for the expert's number
    down: str
    is_gated: bool = True
    is_interleaved: bool = False  # with the gate on the even rows
    has_biases: bool = True  # or may have
    omits_weight: bool = False  # as in gate_up_proj and gate_up_proj_scale_inv
    activation: str = ""
    # If it has either, one must hold: its names alone do not tell it from another.
    model_types: tuple[str, ...] = ()
    telltale: str = ""
    neighbours: tuple[str, ...] = ()  # tensors under the same prefix that are not the experts'

    @property
    def is_stacked(self) -> bool:
        """Whether each tensor holds all the experts."""
        return "{}" not in self.down


_APART = Naming(("{}.gate_proj.", "{}.up_proj."), "{}.down_proj.", neighbours=("e_score_correction_bias",))
_MIXTRAL = Naming(("{}.w1.", "{}.w3."), "{}.w2.")
_STACKED = Naming(("gate_up_proj",), "down_proj", omits_weight=True)
_GPT_OSS_STACKED = _STACKED._replace(is_interleaved=True, activation="gpt_oss")
_OPENAI_STACKED = Naming(
    ("mlp1_",), "mlp2_", is_interleaved=True, activation="gpt_oss",
    neighbours=("gate.weight", "gate.bias", "norm.scale"),
)  # fmt: skip
NAMINGS = (
    _APART,
    _MIXTRAL,
    Naming(("{}.gate_up_proj.",), "{}.down_proj.", has_biases=False),
    Naming(("{}.up_proj.",), "{}.down_proj.", is_gated=False),
    _GPT_OSS_STACKED._replace(model_types=("gpt_oss",), telltale="gate_up_proj_blocks"),
    _STACKED._replace(activation="gpt_oss", model_types=("openai_privacy_filter",)),
    _STACKED._replace(has_biases=False),  # the two above have them, and differ in their order
    _STACKED._replace(first=("up_proj",), is_gated=False),
    _OPENAI_STACKED,
    Naming(("input_linear.",), "output_linear.", has_biases=False, neighbours=("router.layer.weight",)),
)


class Layouts(NamedTuple):
    namings: tuple[Naming, ...]
    encodings: tuple[Encoding, ...]
    block: Block | None = None


CONVENTIONS = {
    "auto": Layouts(NAMINGS, ENCODINGS),
    "block_fp8": Layouts((_APART, _MIXTRAL), (_TRANSFORMERS_FP8,), (128, 128)),
    "gpt_oss_mxfp4": Layouts((_GPT_OSS_STACKED, _OPENAI_STACKED), (_GPT_OSS, _OPENAI)),
    "modelopt_nvfp4": Layouts((_APART, _MIXTRAL), (_MODELOPT_NVFP4,)),
}
