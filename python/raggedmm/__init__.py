"""Grouped matrix products, and the experts layer, for Mixture-of-Experts models."""

from raggedmm._grouped_mm import grouped_mm
from raggedmm._grouped_mm_list import grouped_mm_list
from raggedmm._launch import raise_device_errors, variants, version
from raggedmm._layer import grouped_mlp, moe_experts
from raggedmm._loading import load_data_ptrs_on_device, load_value_on_device
from raggedmm._transformers import register_transformers
from raggedmm._tuning import Tuning

__version__ = version()
__all__ = [
    "Tuning",
    "grouped_mlp",
    "grouped_mm",
    "grouped_mm_list",
    "load_data_ptrs_on_device",
    "load_value_on_device",
    "moe_experts",
    "raise_device_errors",
    "register_transformers",
    "variants",
]
