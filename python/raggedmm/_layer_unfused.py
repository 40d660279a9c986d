"""The layer round an activation that only Python can compute. It rounds where the fused layer does."""

from collections.abc import Callable

import torch
from torch import Tensor

from raggedmm._arguments import check_memory
from raggedmm._autograd import differentiable_product
from raggedmm._launch import Options, Sizes
from raggedmm._layer_call import BY_COUNTS, BY_IDS, LayerCall
from raggedmm._layouts import Stack, transposed
from raggedmm._operand import Operand
from raggedmm._quantized_mm import differentiable_quantized_product
from raggedmm._routing import combine, dispatch


def unfused_layer(
    call: LayerCall, activation: Callable[[Tensor], Tensor], activation_format: int, weight_on_input: bool
) -> Tensor:
    x, groups, router_weights, _, settings = call
    gate_up, up, down = call.weights()
    biases = call.biases()
    assert gate_up is not None
    assert down is not None
    call.require_one_device()
    _check_shapes(x, gate_up, up, down)
    sizes: Sizes = groups if settings.listed_sizes is None else settings.listed_sizes
    cumulative = settings.grouping != BY_COUNTS
    options = Options(cumulative, None, settings.knobs, activation_format)

    # PyTorch 2.10 could not compile the union, were it evaluated.
    def project(rows: Tensor, weights: Operand, bias: "Stack | None") -> Tensor:
        assert not isinstance(bias, list)
        if weights.format or activation_format:
            return differentiable_quantized_product(Operand(rows), weights, sizes, bias, options, None)
        return differentiable_product(rows, transposed(weights.data), sizes, bias, options, None)

    def run_experts(rows: Tensor) -> Tensor:
        pre = project(rows, gate_up, biases[0])
        if up is not None:
            pre = torch.cat((pre, project(rows, up, biases[1])), dim=1)
        activations = activation(pre)
        _check_activations(activations, (pre.shape[0], down.shape()[-1]))
        return project(activations.to(x.dtype), down, biases[2])

    if groups is not None and settings.grouping == BY_IDS:
        rows, row_of_pair, sizes = dispatch(
            x, groups, router_weights if weight_on_input else None, down.shape()[0]
        )
        return combine(run_experts(rows), row_of_pair, None if weight_on_input else router_weights)
    if router_weights is None:
        return run_experts(x)
    for name, tensor in (
        ("x", x),
        ("row_weights", router_weights),
        ("offs" if cumulative else "counts", groups),
    ):
        check_memory(name, tensor)
    scale = _weights_of_used_rows(router_weights, x, sizes, cumulative)
    return run_experts((x * scale).to(x.dtype)) if weight_on_input else (run_experts(x) * scale).to(x.dtype)


def _weights_of_used_rows(row_weights: Tensor, x: Tensor, sizes: Sizes, cumulative: bool) -> Tensor:
    """[rows, 1] in FP32, and zero for the rows of no group, whose weights may be NaN."""
    if row_weights.shape != x.shape[:1]:
        raise ValueError(f"row_weights has shape {list(row_weights.shape)}, expected [{x.shape[0]}]")
    assert sizes is not None
    summands = sizes[-1:] if cumulative else sizes
    used_rows = summands.sum() if isinstance(summands, Tensor) else sum(summands)
    return torch.where(torch.arange(x.shape[0], device=x.device) < used_rows, row_weights.float(), 0)[:, None]


def _check_shapes(x: Tensor, gate_up: Operand, up: Operand | None, down: Operand) -> None:
    for name, stack, dimension in (("gate_up", gate_up, -1), ("up", up, -1), ("down", down, -2)):
        if stack is None:
            continue
        if stack.format and x.dtype != torch.bfloat16:
            raise ValueError(f"x has dtype {x.dtype} and {name} is quantized, expected bfloat16")
        shape = stack.shape()
        if shape[dimension] != x.shape[1] or shape[0] != down.shape()[0]:
            sides = f"{x.shape[1]}, I" if name == "down" else f"any width, {x.shape[1]}"
            raise ValueError(
                f"{name} has shape {shape}, expected [{down.shape()[0]}, {sides}], "
                f"with x of shape {list(x.shape)}"
            )


def _check_activations(activations: object, shape: tuple[int, int]) -> None:
    if not isinstance(activations, Tensor):
        raise TypeError(f"activation returned {type(activations).__name__}, expected a Tensor")
    if activations.shape != shape:
        raise ValueError(
            f"activation returned shape {list(activations.shape)}, expected {list(shape)} to match down"
        )
