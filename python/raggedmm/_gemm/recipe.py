"""The recipes for FP8 training, and the operands that they give a product."""

import dataclasses
from typing import Any

from torch import Tensor

from raggedmm._bridge.checks import check_type
from raggedmm._gemm.operands import Operand, transposed
from raggedmm._gemm.slots import Call
from raggedmm._quant.cast_cache import CastCache
from raggedmm._quant.casts import MX, ROWS, SQUARES, as_quantized, cast_weights, columns_of
from raggedmm._quant.conversions import quantize_parts
from raggedmm._quant.tensor import from_parts

# The flags of raggedmm_recipe, which a call's "recipe" slot holds once it has been checked.
BLOCK_FP8, POWER_OF_TWO_SCALES, BF16_WEIGHT_GRADIENTS, FP8_PREACTIVATIONS, MXFP8_RECIPE = 1, 2, 4, 8, 16


@dataclasses.dataclass(frozen=True)
class _Options:
    """Those that both recipes have."""

    cache_weights: bool = False
    _: dataclasses.KW_ONLY
    bf16_weight_gradients: bool = False
    _cache: CastCache = dataclasses.field(default_factory=CastCache, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "_cache":
                check_type(name, value, bool)

    def clear(self) -> None:
        """Frees the cached casts, so that the next call makes new ones."""
        self._cache.clear()


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockFP8(_Options):
    """Trains the experts with all six products in block FP8. The weights stay BF16 or FP32 masters.

    Pass one to any number of layers as `recipe`.

    Attributes:
        cache_weights: Reuses each weight's casts until `clear()`, until its version counter moves, or until
            any `torch.optim` optimizer steps. Call `clear()` after any other write, as through `.data`.
            Compiled and captured graphs cast in every call.
        power_of_two_scales: Rounds every scale up to one.
        bf16_weight_gradients: Finds the weights' gradients from 16-bit operands.
        fp8_preactivations: Keeps the pre-activations in FP8, in about half the memory.
    """

    power_of_two_scales: bool = False
    fp8_preactivations: bool = False


@dataclasses.dataclass(frozen=True)
class MXFP8(_Options):
    """As `BlockFP8`, with a power of two for each 32 values along every product's reduction.

    It is for Blackwell, whose kernels have never run on one. Other devices give the same recipe, slowly.
    Both sides of every weight must be multiples of 32.

    Attributes:
        cache_weights: As in `BlockFP8`.
        bf16_weight_gradients: Finds the weights' gradients from 16-bit operands.
    """


BlockFP8.__module__ = MXFP8.__module__ = "raggedmm"
Recipe = BlockFP8 | MXFP8


def check_is_recipe(recipe: object) -> None:
    if not isinstance(recipe, _Options):
        raise TypeError(f"recipe is {type(recipe).__name__}, expected a BlockFP8 or an MXFP8")


def flags_of(recipe: Recipe) -> int:
    check_is_recipe(recipe)
    shared = BF16_WEIGHT_GRADIENTS if recipe.bf16_weight_gradients else 0
    if isinstance(recipe, MXFP8):
        return MXFP8_RECIPE + shared
    return (
        BLOCK_FP8
        + shared
        + (POWER_OF_TWO_SCALES if recipe.power_of_two_scales else 0)
        + (FP8_PREACTIVATIONS if recipe.fp8_preactivations else 0)
    )


def formats_of(flags: int) -> tuple[str, str]:
    """Those of the rows and of the weights; in a weight gradient, of the gradient and of the input."""
    return (MX, MX) if has_flag(flags, MXFP8_RECIPE) else (ROWS, SQUARES)


def has_flag(flags: int | None, flag: int) -> bool:
    return flags is not None and flags & flag != 0


def with_fp8_operands(call: Call) -> Call:
    """For rows by weights, in either direction."""
    in_powers = has_flag(call["recipe"], POWER_OF_TWO_SCALES)
    of_rows, of_weights = formats_of(call["recipe"])
    rows = quantize_parts(call["mat_a"], of_rows, False, None, None, power_of_two_scales=in_powers)
    scale, data = cast_weights(transposed(call["mat_b"]), False, in_powers, of_weights)
    return call | {
        "mat_a": from_parts(rows, (of_rows, False, False, False)),
        "mat_b": as_quantized(scale, data, of_weights).mT,
        "activation_format": None,
    }


def gradient_operands(
    grad: Tensor, rows: Tensor, shared: Call, flags: int | None
) -> tuple[Operand, Operand, Call]:
    """A weight gradient's two operands and its groups, as the recipe has them, if there is one."""
    if flags is None or has_flag(flags, BF16_WEIGHT_GRADIENTS):
        return grad, rows, shared
    are_offs = shared.get("offs") is not None
    rule: tuple[Any, ...] = (
        shared["offs" if are_offs else "counts"],
        are_offs,
        has_flag(flags, POWER_OF_TWO_SCALES),
    )
    grad_format, input_format = formats_of(flags)
    of_grad, ends = columns_of(grad, grad_format, *rule)
    return (
        of_grad,
        columns_of(rows, input_format, *rule)[0],
        shared | {"offs": ends, "counts": None},
    )
