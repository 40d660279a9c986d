"""Trains a model's experts in FP8."""

from torch import nn

from raggedmm._gemm.recipe import Recipe, check_is_recipe
from raggedmm.integrations.transformers.modules import experts_in


def set_recipe(model: nn.Module, recipe: Recipe | None) -> None:
    """Gives every routed expert's layer this `recipe`, or none. Parameters and checkpoints stay as they are.

    Raises:
        ValueError: The model has no experts that run on raggedmm.
    """
    if recipe is not None:
        check_is_recipe(recipe)
    for experts in experts_in(model):
        experts.raggedmm_recipe = recipe
