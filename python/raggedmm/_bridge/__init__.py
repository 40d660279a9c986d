"""The way to the C library and to PyTorch's internals, and what every other subpackage needs."""

from raggedmm import _native
from raggedmm._bridge import torch_private

_native.use_pytorch(torch_private)
