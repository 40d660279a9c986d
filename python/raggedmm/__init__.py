"""Grouped matrix products for Mixture-of-Experts models."""

from raggedmm._grouped_mm import grouped_mm
from raggedmm._launch import raise_device_errors, variants, version
from raggedmm._tuning import Tuning

__version__ = version()
__all__ = ["Tuning", "grouped_mm", "raise_device_errors", "variants"]
