"""Trains a model's experts in FP8."""

from torch import nn

from raggedmm._bridge.checks import check_type
from raggedmm._gemm.recipe import BlockFP8
from raggedmm.integrations.transformers.modules import experts_in


def set_recipe(model: nn.Module, recipe: BlockFP8 | None) -> None:
    """Gives every routed expert's layer this `recipe`, or none. Parameters and checkpoints stay as they are.

    Raises:
        ValueError: The model has no experts that run on raggedmm.
    """
    if recipe is not None:
        check_type("recipe", recipe, BlockFP8)
    for experts in experts_in(model):
        experts.raggedmm_recipe = recipe
