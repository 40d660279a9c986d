"""Grouped matrix products, the experts layer and the whole block, for Mixture-of-Experts models."""

from raggedmm._bridge.library import backend, raise_device_errors, record_launches, variants, version
from raggedmm._bridge.loading import load_data_ptrs_on_device, load_value_on_device
from raggedmm._bridge.tuning import Tuning
from raggedmm._gemm.buffers import DelayedGradients
from raggedmm._gemm.grouped_mm import grouped_mm
from raggedmm._gemm.grouped_mm_list import grouped_mm_list
from raggedmm._gemm.recipe import MXFP8, BlockFP8
from raggedmm._moe.accounting import product_operators
from raggedmm._moe.balancing import balancing_loss, update_choice_bias
from raggedmm._moe.block import moe_block
from raggedmm._moe.layer import grouped_mlp, moe_experts
from raggedmm._moe.lora import LoRA
from raggedmm._moe.route import Routing, route
from raggedmm._moe.sharded import sharded_moe_experts
from raggedmm._moe.workspace import workspace_bytes
from raggedmm._quant.casts import quantize_columns
from raggedmm._quant.checkpoint.load import load_experts
from raggedmm._quant.module import QuantizedWeights
from raggedmm._quant.quantize import quantize
from raggedmm._quant.swizzle import swizzle_scales, transform_and_load_data_ptrs_on_device
from raggedmm._quant.tensor import QuantizedTensor
from raggedmm.integrations.transformers.experts import register_transformers

__version__ = version()
__all__ = [
    "MXFP8",
    "BlockFP8",
    "DelayedGradients",
    "LoRA",
    "QuantizedTensor",
    "QuantizedWeights",
    "Routing",
    "Tuning",
    "backend",
    "balancing_loss",
    "grouped_mlp",
    "grouped_mm",
    "grouped_mm_list",
    "load_data_ptrs_on_device",
    "load_experts",
    "load_value_on_device",
    "moe_block",
    "moe_experts",
    "product_operators",
    "quantize",
    "quantize_columns",
    "raise_device_errors",
    "record_launches",
    "register_transformers",
    "route",
    "sharded_moe_experts",
    "swizzle_scales",
    "transform_and_load_data_ptrs_on_device",
    "update_choice_bias",
    "variants",
    "workspace_bytes",
]
