"""raggedmm inside Hugging Face Transformers."""

from raggedmm.integrations.transformers.accumulation import accumulate_in_place
from raggedmm.integrations.transformers.quantized import quantize_experts

__all__ = ["accumulate_in_place", "quantize_experts"]
