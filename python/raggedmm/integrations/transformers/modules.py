"""Finds the experts of a model."""

from typing import Any

from torch import nn


def projections_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def runs_on_raggedmm(module: Any) -> bool:
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    return implementation == "raggedmm" and hasattr(module, "has_gate") and hasattr(module, "down_proj")


def experts_in(model: nn.Module) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {type(model).__name__}, expected a torch.nn.Module")
    found = [each for each in model.modules() if runs_on_raggedmm(each)]
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no experts that run on raggedmm, "
            'expected a model that was loaded with experts_implementation="raggedmm"'
        )
    return found
