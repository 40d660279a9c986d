"""The public experts layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raggedmm._arguments import as_sizes, autocast, variant_and_knobs
from raggedmm._autograd import refuse_gradient
from raggedmm._formats import FormatName, format_named
from raggedmm._launch import Sizes
from raggedmm._layer_arguments import (
    Activation,
    Biases,
    GateUpOrder,
    OneOrTwo,
    Parameter,
    PerExpert,
    Weights,
    activation_options,
    as_parameters,
    autocast_router_weights,
    check_ids,
    check_tensor,
)
from raggedmm._layer_autograd import differentiable_layer
from raggedmm._layer_call import BY_COUNTS, BY_IDS, BY_OFFS, LayerCall, Settings
from raggedmm._layer_unfused import unfused_layer
from raggedmm._operand import Operand, flatten, flatten_operands
from raggedmm._operators import tensor_or_list
from raggedmm._tuning import Tuning, fusions_of


def moe_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    gate_up: OneOrTwo,
    down: Weights,
    *,
    activation: Activation = "swiglu",
    gate_up_bias: Biases | None = None,
    down_bias: PerExpert | None = None,
    activation_format: FormatName | None = None,
    gate_up_order: GateUpOrder = "gate_first",
    weight_on_input: bool = False,
    alpha: float | None = None,
    limit: float | None = None,
    tuning: Tuning | None = None,
) -> Tensor:
    """Sends each token to its experts, and returns the weighted sum of their outputs: [T, H].

    An expert computes `down @ activation(gate_up @ x + gate_up_bias) + down_bias`. On a GPU the call only
    enqueues kernels, and a token's result has the same bits in every run. It has them in any batch too,
    unless `activation_format` is "fp8_tensor" or "nvfp4", which take a scale from the whole batch.

    Args:
        x: [T, H], in BF16, FP16 or FP32.
        topk_ids: [T, k], int32 or int64. An id may repeat. One outside [0, E) is skipped.
        topk_weights: [T, k], in FP32 or the dtype of x; None for ones.
        gate_up: [E, 2I, H], or a list of E matrices; or a pair (gate, up) of either, with I rows each.
            For weights that are stored transposed, pass `w.mT`. Any weights may be a `QuantizedTensor`,
            if x is BF16.
        down: [E, H, I], or a list of E matrices.
        activation: "swiglu"; "gpt_oss", which is `g * sigmoid(alpha * g) * (u + 1)`; "geglu"; "geglu_tanh";
            or "relu2", which has no gate, so that gate_up is [E, I, H]. A callable takes the pre-activations,
            a row for each token and expert, and runs unfused.
        gate_up_bias: [E, 2I], in FP32 or the dtype of x; a pair if gate_up is one.
        down_bias: [E, H].
        activation_format: Quantizes both products' inputs to this format, which must suit the weights'.
        gate_up_order: "gate_first", "up_first", or "interleaved" with the gate on the even rows.
        weight_on_input: Whether topk_weights scale an expert's input rather than its output.
        alpha: For "gpt_oss". The default is 1.702.
        limit: Clamps the gate from above and up from both sides. The default is none, or 7 for "gpt_oss".
        tuning: Overrides of the library's choices.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has the wrong dtype, shape, device or value.
    """
    check_ids(topk_ids)
    if topk_weights is not None:
        check_tensor("topk_weights", topk_weights, 2)
    parameters = as_parameters(gate_up, down, gate_up_bias, down_bias)
    options = activation_options(activation, gate_up_order, alpha, limit)
    return _run(
        x,
        BY_IDS,
        topk_ids,
        topk_weights,
        parameters,
        activation,
        options,
        activation_format,
        weight_on_input,
        tuning,
    )


def grouped_mlp(
    x: Tensor,
    gate_up: OneOrTwo,
    down: Weights,
    *,
    offs: Tensor | Sequence[int] | None = None,
    counts: Tensor | Sequence[int] | None = None,
    row_weights: Tensor | None = None,
    activation: Activation = "swiglu",
    gate_up_bias: Biases | None = None,
    down_bias: PerExpert | None = None,
    activation_format: FormatName | None = None,
    gate_up_order: GateUpOrder = "gate_first",
    weight_on_input: bool = False,
    alpha: float | None = None,
    limit: float | None = None,
    tuning: Tuning | None = None,
) -> Tensor:
    """`moe_experts` for rows that are already sorted by expert. Rows that belong to no expert are zero.

    Args:
        x: [rows, H].
        offs: Where each expert's rows end: int32, int64 or a list.
        counts: How many rows each expert has, in place of `offs`.
        row_weights: [rows], in FP32 or the dtype of x.

    The other arguments are those of `moe_experts`.
    """
    if (offs is None) == (counts is None):
        raise ValueError(
            f"offs and counts are both {'missing' if offs is None else 'given'}, expected one of them"
        )
    if row_weights is not None:
        check_tensor("row_weights", row_weights, 1)
    grouping, sizes = (
        (BY_OFFS, as_sizes("offs", offs)) if counts is None else (BY_COUNTS, as_sizes("counts", counts))
    )
    parameters = as_parameters(gate_up, down, gate_up_bias, down_bias)
    options = activation_options(activation, gate_up_order, alpha, limit)
    return _run(
        x,
        grouping,
        sizes,
        row_weights,
        parameters,
        activation,
        options,
        activation_format,
        weight_on_input,
        tuning,
    )


def _run(
    x: Tensor,
    grouping: int,
    groups: Sizes,
    router_weights: Tensor | None,
    parameters: list[Parameter],
    activation: Activation,
    options: tuple[int, int, float, float],
    activation_format: FormatName | None,
    weight_on_input: bool,
    tuning: Tuning | None,
) -> Tensor:
    check_tensor("x", x, 2)
    tensors, lengths = flatten([None if isinstance(each, Operand) else each for each in parameters])
    if torch._C._is_any_autocast_enabled():
        x, router_weights = autocast(x), autocast_router_weights(router_weights)
        tensors = [autocast(each) for each in tensors]
    quantized: list[int] = []
    if any(isinstance(each, Operand) for each in parameters[:3]):
        frozen, quantized = flatten_operands(
            [each if isinstance(each, Operand) else None for each in parameters[:3]]
        )
        tensors = tensors + frozen
    format_code = (
        0 if activation_format is None else format_named("activation_format", activation_format).code
    )
    variant, knobs = variant_and_knobs(tuning)
    kind, order, alpha, limit = options
    integers = [kind, order, 1 if weight_on_input else 0, *fusions_of(tuning), format_code]
    groups, listed_sizes = tensor_or_list(groups)
    settings = Settings(grouping, listed_sizes, lengths, quantized, integers, alpha, limit, variant, knobs)
    call = LayerCall(x, groups, router_weights, tensors, settings)
    if isinstance(activation, str):
        result = differentiable_layer(call)
    else:
        result = unfused_layer(call, activation, format_code, weight_on_input)
    if quantized and any(isinstance(each, Operand) and each.cuts_gradient for each in parameters[:3]):
        refuse_gradient(result)
    return result
