"""Quantized tensors: their formats, their conversions, and checkpoints that hold them."""
