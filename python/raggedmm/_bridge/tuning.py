"""Overrides of the library's own choices."""

from dataclasses import dataclass
from typing import Literal

from raggedmm._bridge.checks import check_type

Promotion = Literal[0, 64, 128, 256]
Eviction = Literal["normal", "first", "last"]

# A choice's position is its value in raggedmm.h.
_SCHEDULES = (None, "static", "dynamic")
_PROMOTIONS = (None, 0, 64, 128, 256)
_EVICTIONS = (None, "normal", "first", "last")
_FUSIONS = (None, True, False)
_MAX_INT32 = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Changes how fast a GPU call runs, never its result. A field left as None keeps its default.

    Attributes:
        variant: One of `raggedmm.variants()`. It must suit the operands' dtype and layout.
        max_sms: Leaves the other SMs free, for communication for example.
        schedule: Whether tiles are dealt round robin ("static") or drawn by each SM ("dynamic").
        band: How many row tiles advance across the columns together.
        l2_promotion_a, l2_promotion_b: The bytes that L2 fetches around each request; 0 for none.
        eviction_a, eviction_b, eviction_out: How soon L2 should give up the tensor's lines.
        fuse_gather: For the layer: whether its first product gathers the tokens itself, where it can.
        fuse_activation: For the layer: whether its products apply the activation and its gradient.
    """

    variant: str | None = None
    max_sms: int | None = None
    schedule: Literal["static", "dynamic"] | None = None
    band: int | None = None
    l2_promotion_a: Promotion | None = None
    l2_promotion_b: Promotion | None = None
    eviction_a: Eviction | None = None
    eviction_b: Eviction | None = None
    eviction_out: Eviction | None = None
    fuse_gather: bool | None = None
    fuse_activation: bool | None = None

    def __post_init__(self) -> None:
        plain_form(self)


Tuning.__module__ = "raggedmm"  # so that pickles do not depend on the package's layout


def plain_form(tuning: Tuning | None) -> tuple[str | None, list[int]] | None:
    """The variant, and the integer fields of raggedmm_tuning in order, followed by the layer's two."""
    if tuning is None:
        return None
    check_type("tuning", tuning, Tuning)
    if tuning.variant is not None:
        check_type("tuning.variant", tuning.variant, str)
    return tuning.variant, [
        _positive("max_sms", tuning.max_sms),
        _position("schedule", tuning.schedule, _SCHEDULES),
        _positive("band", tuning.band),
        _position("l2_promotion_a", tuning.l2_promotion_a, _PROMOTIONS),
        _position("l2_promotion_b", tuning.l2_promotion_b, _PROMOTIONS),
        _position("eviction_a", tuning.eviction_a, _EVICTIONS),
        _position("eviction_b", tuning.eviction_b, _EVICTIONS),
        _position("eviction_out", tuning.eviction_out, _EVICTIONS),
        _position("fuse_gather", tuning.fuse_gather, _FUSIONS),
        _position("fuse_activation", tuning.fuse_activation, _FUSIONS),
    ]


def without_variant(tuning: tuple[str | None, list[int]] | None) -> tuple[None, list[int]] | None:
    """For further products, whose layouts a forced variant would not suit."""
    return None if tuning is None else (None, tuning[1])


def _positive(name: str, value: int | None) -> int:
    if value is None:
        return 0
    if not isinstance(value, int):
        raise TypeError(f"tuning.{name} is {type(value).__name__}, expected an int")
    if not 1 <= value <= _MAX_INT32:
        raise ValueError(f"tuning.{name} is {value}, expected 1 to {_MAX_INT32}")
    return value


def _position(name: str, value: object, choices: tuple[object, ...]) -> int:
    if value not in choices:
        raise ValueError(f"tuning.{name} is {value!r}, expected one of {choices}")
    return choices.index(value)
