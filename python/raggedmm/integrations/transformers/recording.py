"""The hooks by which Transformers records a router's logits. They stay on a model once it has used them."""

from typing import Any

from torch import nn

from raggedmm._bridge import torch_private
from raggedmm.integrations.transformers.fingerprints import closure_of

_KEY = "router_logits"


def recorders_of(module: nn.Module, logits_at: int) -> list[Any] | None:
    """Its hooks, or None unless all of them record the logits. They take those without a tuple too."""
    count = torch_private.count_hooks(module)
    if count == 0:
        return []
    hooks = [hook for hook in torch_private.forward_hooks(module) if recorded_index(hook) == logits_at]
    return hooks if len(hooks) == count else None


def recorded_index(hook: Any) -> int | None:
    if getattr(hook, "__globals__", {}).get("__name__") != "transformers.utils.output_capturing":
        return None
    closure = closure_of(hook)
    return closure.get("index") if closure.get("key") == _KEY else None


def is_recording() -> bool:
    from transformers.utils import output_capturing

    collector = getattr(output_capturing, "_active_collector", None)
    # If a release moves it, the hooks get the logits in every call, and decide for themselves.
    return collector is None or _KEY in (collector.get() or ())
