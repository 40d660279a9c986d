"""The recipe for FP8 training, and the operands that it gives a product."""

import dataclasses
from typing import Any

from torch import Tensor

from raggedmm._bridge.checks import check_type
from raggedmm._gemm.operands import Operand, transposed
from raggedmm._gemm.slots import Call
from raggedmm._quant.cast_cache import CastCache
from raggedmm._quant.casts import ROWS, SQUARES, as_squares, cast_weights, columns_of
from raggedmm._quant.conversions import quantize_parts
from raggedmm._quant.tensor import from_parts

# The flags of raggedmm_recipe, which a call's "recipe" slot holds once it has been checked.
BLOCK_FP8, POWER_OF_TWO_SCALES, BF16_WEIGHT_GRADIENTS, FP8_PREACTIVATIONS = 1, 2, 4, 8


@dataclasses.dataclass(frozen=True)
class BlockFP8:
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

    cache_weights: bool = False
    _: dataclasses.KW_ONLY
    power_of_two_scales: bool = False
    bf16_weight_gradients: bool = False
    fp8_preactivations: bool = False
    _cache: CastCache = dataclasses.field(default_factory=CastCache, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("cache_weights", "power_of_two_scales", "bf16_weight_gradients", "fp8_preactivations"):
            check_type(name, getattr(self, name), bool)

    def clear(self) -> None:
        """Frees the cached casts, so that the next call makes new ones."""
        self._cache.clear()


BlockFP8.__module__ = "raggedmm"


def flags_of(recipe: BlockFP8) -> int:
    check_type("recipe", recipe, BlockFP8)
    return (
        BLOCK_FP8
        + (POWER_OF_TWO_SCALES if recipe.power_of_two_scales else 0)
        + (BF16_WEIGHT_GRADIENTS if recipe.bf16_weight_gradients else 0)
        + (FP8_PREACTIVATIONS if recipe.fp8_preactivations else 0)
    )


def has_flag(flags: int | None, flag: int) -> bool:
    return flags is not None and flags & flag != 0


def with_fp8_operands(call: Call) -> Call:
    """For rows by weights, in either direction."""
    in_powers = has_flag(call["recipe"], POWER_OF_TWO_SCALES)
    rows = quantize_parts(call["mat_a"], ROWS, False, None, None, power_of_two_scales=in_powers)
    return call | {
        "mat_a": from_parts(rows, (ROWS, False, False, False)),
        "mat_b": as_squares(*cast_weights(transposed(call["mat_b"]), False, in_powers)).mT,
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
    of_grad, ends = columns_of(grad, ROWS, *rule)
    return (
        of_grad,
        columns_of(rows, SQUARES, *rule)[0],
        shared | {"offs": ends, "counts": None},
    )
