"""The layer's `recipe`: its checks, and the casts that take the weights' place."""

import torch

from raggedmm._bridge.operators import needs_autograd
from raggedmm._gemm.operands import is_quantized, items_of, shape_of
from raggedmm._gemm.recipe import FP8_PREACTIVATIONS, POWER_OF_TWO_SCALES, flags_of, formats_of, has_flag
from raggedmm._gemm.slots import Call
from raggedmm._moe.buffers import refuse_overlaps
from raggedmm._moe.passes import LAYER, WEIGHTS
from raggedmm._quant.casts import MASTER_DTYPES, MX, backward_parts, cast_weights
from raggedmm._quant.formats import FORMATS


def check_recipe(call: Call) -> None:
    """Leaves its flags in the slot. Autocast must have had its say."""
    recipe = call["recipe"]
    call["recipe"] = flags_of(recipe)
    of_rows = formats_of(call["recipe"])[0]
    if recipe.cache_weights and not torch.compiler.is_compiling():
        call["cast_cache"] = recipe._cache
    for name in [name for name in WEIGHTS if call.get(name) is not None]:
        if is_quantized(call[name]):
            raise ValueError(
                f"recipe is given and {name} is already quantized, "
                "expected BF16 or FP32 master weights, or no recipe"
            )
        if (dtype := items_of(call[name])[0].dtype) not in MASTER_DTYPES:
            raise ValueError(f"{name} has dtype {dtype}, expected bfloat16 or float32 with a recipe")
        shape, block = shape_of(call[name]), FORMATS[MX].block_columns
        if of_rows == MX and (shape[-2] % block != 0 or shape[-1] % block != 0):
            raise ValueError(
                f"{name} has shape {shape}, expected sides that are multiples of {block} with MXFP8"
            )
    if not is_quantized(call["x"]) and call["x"].dtype != torch.bfloat16:
        raise ValueError(
            f"x has dtype {call['x'].dtype}, expected bfloat16 with a recipe, or autocast to that"
        )
    if call["activation_format"] not in (None, of_rows):
        raise ValueError(
            f"activation_format is {call['activation_format']!r}, expected None or {of_rows!r} with a recipe"
        )
    if callable(call["activation"]) and has_flag(call["recipe"], FP8_PREACTIVATIONS):
        raise ValueError(
            "recipe has fp8_preactivations, expected a named activation: a callable keeps what it needs"
        )


def with_casts(call: Call) -> Call:
    """Each weight gets its scales and its codes: in one slot for the forward pass, and one for backward."""
    if call.get("recipe") is None:
        return call
    refuse_overlaps(call)  # the library will not see the masters
    trains = needs_autograd(LAYER.split(call)[0])
    cast = call["cast_cache"].cast if "cast_cache" in call else cast_weights
    in_powers = has_flag(call["recipe"], POWER_OF_TWO_SCALES)
    format = formats_of(call["recipe"])[1]
    casts = [cast(call[name], trains, in_powers, format) for name in WEIGHTS if call.get(name) is not None]
    return call | {
        "casts": [part for own in casts for part in own[:2]],
        "backward_casts": [part for own in casts for part in backward_parts(own)] if trains else None,
    }
