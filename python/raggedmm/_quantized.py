"""Where pickles of the first release look for this class."""

from raggedmm._quant.tensor import QuantizedTensor

__all__ = ["QuantizedTensor"]
