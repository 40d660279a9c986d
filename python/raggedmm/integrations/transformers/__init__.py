"""raggedmm inside Hugging Face Transformers."""

from raggedmm.integrations.transformers.accumulation import accumulate_in_place
from raggedmm.integrations.transformers.blocks import FusedBlocks, fuse_blocks, unfuse_blocks
from raggedmm.integrations.transformers.quantized import quantize_experts
from raggedmm.integrations.transformers.recipe import set_recipe

__all__ = [
    "FusedBlocks",
    "accumulate_in_place",
    "fuse_blocks",
    "quantize_experts",
    "set_recipe",
    "unfuse_blocks",
]
