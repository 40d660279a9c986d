"""What all of raggedmm's PyTorch operators share, and when a call must go through one.

They serve torch.compile, tracing, dispatch modes and tensor subclasses. They cost several microseconds, which
plain eager calls do not pay.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raggedmm._launch import Sizes

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_library = torch.library.Library("raggedmm", "DEF")


def register(name: str, schema: str, real: Any, fake: Any) -> None:
    _library.define(name + schema)
    for backend in ("CPU", "CUDA"):
        _library.impl(name, real, backend)
    torch.library.register_fake(f"raggedmm::{name}", fake, lib=_library)


def is_observed(*arguments: Sizes) -> bool:
    if _is_traced():
        return True
    for argument in arguments:
        if argument is None or isinstance(argument, list):
            continue
        if type(argument) not in _PLAIN_TYPES or argument.is_meta or argument.is_neg():
            return True
    return False


def _is_traced() -> bool:
    """Whether something records or intercepts this thread's operations."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def tensor_or_list(sizes: Sizes) -> tuple[Tensor | None, list[int] | None]:
    """A schema has no unions, and autograd saves only tensors."""
    return (None, sizes) if isinstance(sizes, list) else (sizes, None)


def mark_changed(outs: list[Tensor]) -> None:
    """Autograd must learn that a tensor which it may have saved has changed."""
    torch._C._increment_version(outs)


def require_one_device(first_name: str, first: Tensor, **others: Sequence[Tensor | None]) -> None:
    """One meta tensor is enough to bring a call to a fake kernel, where nothing would be computed."""
    for name, tensors in others.items():
        for index, tensor in enumerate(tensors):
            if tensor is not None and tensor.device != first.device:
                where = f"{name}[{index}]" if len(tensors) > 1 else name
                raise ValueError(
                    f"{where} is on {tensor.device}, expected {first.device}, where {first_name} is"
                )
