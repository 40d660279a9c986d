"""What all of raggedmm's PyTorch operators share, and when a call must go through one.

They serve torch.compile, tracing, dispatch modes and tensor subclasses. They cost several microseconds, which
plain eager calls do not pay.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from raggedmm._launch import Sizes

_Function = TypeVar("_Function")

PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_library = torch.library.Library("raggedmm", "DEF")
_differentiable: dict[str, Any] = {}


def differentiates(name: str) -> Callable[[_Function], _Function]:
    """Marks what serves an operator's call whose gradient is wanted, as in a graph from torch.export.

    It must go through an autograd Function. Without one, such a call raises.
    """
    return lambda function: _differentiable.setdefault(name, function)


def register(name: str, schema: str, real: Any, fake: Any) -> None:
    _library.define(name + schema)
    operator = getattr(torch.ops.raggedmm, name).default

    def checked_fake(*arguments: Any) -> Any:
        results = fake(*arguments)
        _refuse_meta_among_real(operator, arguments)
        return results

    def under_autograd(*arguments: Any) -> Any:
        if not _is_differentiated(arguments):
            with torch._C._AutoDispatchBelowAutograd():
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


def _tensors_in(argument: Any) -> list[Tensor]:
    return [
        each for each in (argument if isinstance(argument, list) else [argument]) if isinstance(each, Tensor)
    ]


def _is_differentiated(arguments: tuple[Any, ...]) -> bool:
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
        return True
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(each).tangent is not None for own in arguments for each in _tensors_in(own)
    )


def _refuse_meta_among_real(operator: Any, arguments: tuple[Any, ...]) -> None:
    """One meta tensor is enough to bring a call to a fake kernel, where nothing would be computed."""
    (first_name, first), *others = [
        (parameter.name, each)
        for parameter, argument in zip(operator._schema.arguments, arguments, strict=True)
        for each in _tensors_in(argument)
    ]
    for name, tensor in others:
        if tensor.is_meta != first.is_meta:
            require_one_device(first_name, first, **{name: [tensor]})


def is_observed(*arguments: Sizes) -> bool:
    if _is_traced():
        return True
    for argument in arguments:
        if argument is None or isinstance(argument, list):
            continue
        if type(argument) not in PLAIN_TYPES or argument.is_meta or argument.is_neg():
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


def unless_by_value(sizes: Sizes, rows: Tensor) -> Tensor | None:
    """Group sizes on the CPU travel to a GPU as a list does, and so need not be where the rows are."""
    return sizes if isinstance(sizes, Tensor) and not (sizes.is_cpu and rows.is_cuda) else None


def require_one_device(first_name: str, first: Tensor, **others: Sequence[Tensor | None]) -> None:
    for name, tensors in others.items():
        for index, tensor in enumerate(tensors):
            if tensor is not None and tensor.device != first.device:
                where = f"{name}[{index}]" if len(tensors) > 1 else name
                raise ValueError(
                    f"{where} is on {tensor.device}, expected {first.device}, where {first_name} is"
                )
