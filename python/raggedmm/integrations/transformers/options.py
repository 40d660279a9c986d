"""Refuses an experts module of Transformers that asks for something that raggedmm would not compute."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from raggedmm._bridge import torch_private

_KNOWN_OPTIONS = frozenset(
    ("is_concatenated", "is_transposed", "has_bias", "has_gate", "has_post_expert_norm")
)
_PROJECTIONS = ("gate_", "up_", "down_")
# Those of use_experts_implementation that are new to raggedmm, with their defaults.
_new_options: dict[str, Any] = {}


def learn_options(use_experts_implementation: Callable[..., Any]) -> None:
    for name, parameter in inspect.signature(use_experts_implementation).parameters.items():
        if name not in _KNOWN_OPTIONS and not name.startswith("experts_"):
            _new_options[name] = parameter.default


def refuse_unknown_options(experts: Any) -> None:
    # Dynamo cannot list a module's attributes, so it sees only the options that Transformers declares.
    flags = () if torch.compiler.is_dynamo_compiling() else _flags_among(tuple(vars(experts)))
    for name in (*_new_options, *flags):
        default = _new_options.get(name)
        value = getattr(experts, name, default)
        if (value != default) if name in _new_options else value:
            refuse(experts, f"{name}={value!r}", "no option that raggedmm does not know")


def refuse_unknown_tensors(experts: Any, read: tuple[str, ...]) -> None:
    """Those that belong to a projection, such as its scale. Any others are for the module's own gate."""
    for name, tensor in torch_private.own_tensors(experts):
        if name not in read and tensor is not None and name.startswith(_PROJECTIONS) and "_proj" in name:
            refuse(experts, f"the tensor {name}", f"only {', '.join(read)}")


def refuse(experts: Any, found: str, expected: str) -> None:
    raise ValueError(
        f"{type(experts).__name__} has {found}, expected {expected}. Use another experts_implementation"
    )


@functools.cache
def _flags_among(attributes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(
        name for name in attributes if name.startswith(("has_", "is_")) and name not in _KNOWN_OPTIONS
    )
