"""Grouped matrix products, and the experts layer, for Mixture-of-Experts models."""

from raggedmm._checkpoints import load_experts
from raggedmm._grouped_mm import grouped_mm
from raggedmm._grouped_mm_list import grouped_mm_list
from raggedmm._layer import grouped_mlp, moe_experts
from raggedmm._library import backend, raise_device_errors, record_launches, variants, version
from raggedmm._loading import load_data_ptrs_on_device, load_value_on_device
from raggedmm._quantize import quantize
from raggedmm._quantized import QuantizedTensor
from raggedmm._sharded import sharded_moe_experts
from raggedmm._swizzle import swizzle_scales, transform_and_load_data_ptrs_on_device
from raggedmm._transformers import register_transformers
from raggedmm._tuning import Tuning

__version__ = version()
__all__ = [
    "QuantizedTensor",
    "Tuning",
    "backend",
    "grouped_mlp",
    "grouped_mm",
    "grouped_mm_list",
    "load_data_ptrs_on_device",
    "load_experts",
    "load_value_on_device",
    "moe_experts",
    "quantize",
    "raise_device_errors",
    "record_launches",
    "register_transformers",
    "sharded_moe_experts",
    "swizzle_scales",
    "transform_and_load_data_ptrs_on_device",
    "variants",
]
