"""Grouped matrix products for Mixture-of-Experts models."""

from raggedmm._grouped_mm import grouped_mm
from raggedmm._grouped_mm_list import grouped_mm_list
from raggedmm._launch import raise_device_errors, variants, version
from raggedmm._loading import load_data_ptrs_on_device, load_value_on_device
from raggedmm._tuning import Tuning

__version__ = version()
__all__ = [
    "Tuning",
    "grouped_mm",
    "grouped_mm_list",
    "load_data_ptrs_on_device",
    "load_value_on_device",
    "raise_device_errors",
    "variants",
]
