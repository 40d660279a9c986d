"""Every private PyTorch name that raggedmm uses. A test fails if one appears anywhere else."""

import pkgutil
from typing import Any

import torch
from torch import Tensor, nn

missing_optional_names: list[str] = []


def _find(path: str, *, is_optional: bool = False) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        if not is_optional:
            raise ImportError(
                f"PyTorch {torch.__version__} has no {path}, expected a version that this raggedmm supports"
            ) from None
    missing_optional_names.append(path)
    return None


# What may be recording or changing this thread's operations.
count_dispatch_modes = _find("torch:_C._len_torch_dispatch_stack")
is_transforming = _find("torch:_C._are_functorch_transforms_active")
is_jit_tracing = _find("torch:_C._is_tracing")
is_autocasting = _find("torch:_C._is_any_autocast_enabled")
_find("torch.autograd.forward_ad:_current_level")
_forward_ad = torch.autograd.forward_ad

# The allocators that code from torch.compile calls. They skip the dispatcher.
empty_on_cpu = _find("torch:_C._dynamo.guards._empty_strided_cpu", is_optional=True)
empty_on_current_gpu = _find("torch:_C._dynamo.guards._empty_strided_cuda", is_optional=True)
current_gpu = _find("torch:_C._cuda_getDevice") if torch.backends.cuda.is_built() else None

any_requires_grad = _find("torch:_C._any_requires_grad")
below_autograd = _find("torch:_C._AutoDispatchBelowAutograd")
is_plain_backward = _find("torch:autograd._is_checkpoint_valid")  # not grad(), nor backward(inputs=...)
increment_versions = _find("torch:_C._increment_version")
has_global_hooks = _find("torch.nn.modules.module:_has_any_global_hook")
register_pytree = _find("torch.utils._pytree:register_pytree_node")
register_named_tuple = _find("torch.utils._pytree:_register_namedtuple")
AttributeKey = _find("torch.utils._pytree:GetAttrKey")
DispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")

aten_grouped_mm = _find("torch:ops.aten._grouped_mm.default")
torch_grouped_mm = _find("torch:_grouped_mm")
scaled_grouped_mm = _find("torch:_scaled_grouped_mm", is_optional=True)  # a peer in the benchmark
no_torch_function = _find("torch:_C._disabled_torch_function_impl")
TRACING_TYPES = (
    _find("torch._subclasses.fake_tensor:FakeTensor"),
    _find("torch._subclasses.functional_tensor:FunctionalTensor"),
)

_apply = _find("torch:_C._FunctionBase.__dict__")["apply"]
_find("torch:ops.aten.mm.default._schema")
_find("torch:nn.Module._apply")


def is_forward_mode() -> bool:
    return _forward_ad._current_level >= 0


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """Its `apply`, without the microseconds of Python that only torch.func needs."""
    return _apply.__get__(None, function)


def argument_names(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments]


def version_of(tensor: Tensor) -> int:
    return tensor._version


def keep_out_of_saved_tensors(tensor: Any) -> None:
    """Has the graph that is being traced hold it as it is: with no check of its version, and no hooks."""
    proxies_of = _find("torch.fx.experimental.proxy_tensor:_get_proxies", is_optional=True)
    if proxies_of is None:
        return
    for proxy in proxies_of(tensor) + ([] if tensor._base is None else proxies_of(tensor._base)):
        proxy.node.meta["saved_tensor_with_no_vc_check"] = True


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor | None]]:
    """It is faster than named_parameters, as is the next than is_parametrized."""
    return [*module._parameters.items(), *module._buffers.items()]


def has_parametrization(module: Any, name: str) -> bool:
    return name in module._modules.get("parametrizations", ())


def run_forward_pre_hooks(module: nn.Module) -> None:
    """For a module whose parameters are used without calling it. The hooks see no arguments."""
    for key, hook in module._forward_pre_hooks.items():
        if (
            hook(module, (), {}) if key in module._forward_pre_hooks_with_kwargs else hook(module, ())
        ) is not None:
            raise ValueError(
                f"a hook of {type(module).__name__} changes its input, expected none: it is not called"
            )


def has_hooks(module: nn.Module) -> bool:
    return count_hooks(module) > 0


def forward_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_hooks.values())


def count_hooks(module: nn.Module) -> int:
    of_forward = len(module._forward_hooks) + len(module._forward_pre_hooks)
    return of_forward + len(module._backward_hooks) + len(module._backward_pre_hooks)


class DtypeKeepingModule(nn.Module):
    """A module whose buffers follow `.to()` and its like to a device, but never to a dtype."""

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        def move(tensor: Tensor) -> Tensor:
            moved: Tensor = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        super()._apply(move, recurse)
        self.after_moving()
        return self

    def after_moving(self) -> None:
        """A move makes each buffer dense."""
