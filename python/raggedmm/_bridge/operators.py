"""What all of raggedmm's PyTorch operators share, and when a call must go through one.

They serve torch.compile, tracing, dispatch modes and tensor subclasses. They cost several microseconds, which
plain eager calls do not pay.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from raggedmm import _native
from raggedmm._bridge import torch_private

_Function = TypeVar("_Function")

_library = torch.library.Library("raggedmm", "DEF")
_differentiable: dict[str, Any] = {}


def differentiates(name: str) -> Callable[[_Function], _Function]:
    """Marks what serves an operator's call whose gradient is wanted, as in a graph from torch.export.

    It must go through an autograd Function. Without one, such a call raises.
    """
    return lambda function: _differentiable.setdefault(name, function)


def register(name: str, schema: str, real: Any, fake: Any, vmap: Any = None) -> Any:
    """Returns the operator."""
    _library.define(name + schema)
    operator = getattr(torch.ops.raggedmm, name).default
    names = torch_private.argument_names(operator)

    def checked_fake(*arguments: Any) -> Any:
        # PyTorch leaves out the last arguments where they have their defaults.
        require_one_device(zip(names, map(_tensors_in, arguments), strict=False))
        return fake(*arguments)

    def under_autograd(*arguments: Any) -> Any:
        if not _is_differentiated(arguments):
            with torch_private.below_autograd():
                return operator(*arguments)
        if name not in _differentiable:
            raise RuntimeError(
                f"{operator} has no gradient and an argument requires grad, "
                "expected torch.no_grad() or detached tensors"
            )
        return _differentiable[name](*arguments)

    for backend in ("CPU", "CUDA"):
        _library.impl(name, real, backend)
    _library.impl(name, under_autograd, "Autograd")
    torch.library.register_fake(operator, checked_fake, lib=_library)
    if vmap is not None:
        torch.library.register_vmap(operator, vmap, lib=_library)
    return operator


def is_observed(tensors: list[Tensor]) -> bool:
    """Whether anything but the library would see an operation on these."""
    return torch.compiler.is_compiling() or _native.is_observed(tensors)


def needs_autograd(tensors: Iterable[Tensor | None]) -> bool:
    # Forward-mode gradients are not offered. Through a Function they raise, rather than vanish.
    if torch_private.is_forward_mode():
        return True
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def needs_function(tensors: Iterable[Tensor | None]) -> bool:
    """Dynamo is given the operator, which has the same gradient: a strict export would drop a Function's."""
    return not torch.compiler.is_dynamo_compiling() and needs_autograd(tensors)


def refuse_second_derivative() -> None:
    """For a backward pass that autograd cannot see into, whose own gradient would silently be missing."""
    if torch.is_grad_enabled():
        raise RuntimeError("the experts layer has no second derivative, expected create_graph=False")


def mark_changed(outs: list[Tensor]) -> None:
    """Autograd must learn that a tensor which it may have saved has changed."""
    torch_private.increment_versions(outs)


def require_one_device(named: Iterable[tuple[str, Sequence[Tensor]]]) -> None:
    """For a call that the library will not see whole. One meta tensor brings a call to a fake kernel."""
    (first_name, first), *others = [
        (f"{name}[{index}]" if len(tensors) > 1 else name, each)
        for name, tensors in named
        for index, each in enumerate(tensors)
    ]
    for name, tensor in others:
        is_by_value = name in ("offs", "counts") and tensor.is_cpu and first.is_cuda
        if tensor.device != first.device and not is_by_value:
            raise ValueError(f"{name} is on {tensor.device}, expected {first.device}, where {first_name} is")


def _tensors_in(argument: Any) -> list[Tensor]:
    return [
        each for each in (argument if isinstance(argument, list) else [argument]) if isinstance(each, Tensor)
    ]


def _is_differentiated(arguments: tuple[Any, ...]) -> bool:
    if torch.is_grad_enabled() and torch_private.any_requires_grad(*arguments):
        return True
    return torch_private.is_forward_mode() and any(
        forward_ad.unpack_dual(each).tangent is not None for own in arguments for each in _tensors_in(own)
    )
