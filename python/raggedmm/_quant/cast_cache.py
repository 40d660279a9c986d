"""Keeps master weights' casts for as long as nothing shows that the weights have changed."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from raggedmm._bridge import torch_private
from raggedmm._bridge.operators import is_observed
from raggedmm._quant.casts import cast_weights

_optimizer_steps = 0


class CastCache:
    """An entry goes with its weights' memory. A copy of the cache is empty."""

    def __init__(self) -> None:
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return CastCache, ()

    def clear(self) -> None:
        self._by_storage: Any = None

    def cast(
        self, weights: Tensor | list[Tensor], transposes: bool, power_of_two_scales: bool, format: str
    ) -> list[Tensor]:
        """As `cast_weights`."""
        items = weights if isinstance(weights, list) else [weights]
        if not _can_see_changes(items):
            return cast_weights(weights, transposes, power_of_two_scales, format)
        _watch_optimizers()
        if self._by_storage is None:
            self._by_storage = weakref.WeakKeyDictionary()
        entries = self._by_storage.setdefault(items[0].untyped_storage(), {})
        place, least = (len(items), _view_of(items[0])), 3 if transposes else 2
        stamp = _optimizer_steps, [_state_of(each) for each in items]
        if entries.get(place, (None,))[0] != stamp or len(entries[place][1]) < least:
            entries.pop(place, None)  # its memory can then take the new casts
            entries[place] = stamp, cast_weights(weights, transposes, power_of_two_scales, format)
        casts: list[Tensor] = entries[place][1]
        return casts if transposes else casts[:least]


def _can_see_changes(items: list[Tensor]) -> bool:
    """A graph would go on using the casts that it was made with."""
    if is_observed(items) or (items[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    return not any(each.is_inference() for each in items)


def _view_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _state_of(tensor: Tensor) -> tuple[Any, ...]:
    return weakref.ref(tensor.untyped_storage()), _view_of(tensor), torch_private.version_of(tensor)


@functools.cache
def _watch_optimizers() -> None:
    """Fused ones write without moving a version counter."""

    def count_step(*_: Any) -> None:
        global _optimizer_steps
        _optimizer_steps += 1

    register_optimizer_step_post_hook(count_step)
