"""The public experts layer."""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_compiling

from raggedmm import _native
from raggedmm._bridge.checks import LIST_TYPES
from raggedmm._bridge.operators import mark_changed
from raggedmm._bridge.tuning import Tuning
from raggedmm._gemm.buffers import DelayedGradients
from raggedmm._gemm.operands import guard_cut_gradients
from raggedmm._gemm.recipe import Recipe
from raggedmm._gemm.slots import Call
from raggedmm._moe.arguments import (
    Activation,
    Adapters,
    Biases,
    Buffers,
    GateUpOrder,
    OneOrTwo,
    PerExpert,
    Training,
    Weights,
    check,
    separate_up,
)
from raggedmm._moe.autograd import differentiable_layer, recorded_layer
from raggedmm._moe.lora import LoRA, with_plain_adapters
from raggedmm._moe.passes import WEIGHTS, new_out
from raggedmm._moe.recipe import with_casts
from raggedmm._moe.reordering import ColumnOrder
from raggedmm._moe.slabs import flatten_slabs
from raggedmm._moe.unfused import unfused_layer
from raggedmm._moe.workspace import WorkspaceQuery
from raggedmm._quant.tensor import QuantizedTensor


def moe_experts(
    x: Tensor | QuantizedTensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    gate_up: OneOrTwo,
    down: Weights,
    *,
    activation: Activation = "swiglu",
    gate_up_bias: Biases | None = None,
    down_bias: PerExpert | None = None,
    activation_format: str | None = None,
    gate_up_order: GateUpOrder = "gate_first",
    weight_on_input: bool = False,
    alpha: float | None = None,
    limit: float | None = None,
    tuning: Tuning | None = None,
    gate_up_lora: Adapters | None = None,
    down_lora: LoRA | None = None,
    grad_buffers: Buffers | None = None,
    delay: DelayedGradients | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    addend: Tensor | None = None,
    expert_map: Tensor | None = None,
    capacity: int | None = None,
    column_order: ColumnOrder | None = None,
    recipe: Recipe | None = None,
    activation_scales: Tensor | None = None,
) -> Tensor:
    """Sends each token to its experts, and returns the weighted sum of their outputs: [T, H].

    An expert computes `down @ activation(gate_up @ x + gate_up_bias) + down_bias`. On a GPU the call only
    enqueues kernels, and a token's result has the same bits in every run. It has them in any batch too,
    unless `activation_format` is "fp8_tensor", or "nvfp4" without `activation_scales`, which take a scale
    from the whole batch.

    Args:
        x: [T, H], in BF16, FP16 or FP32. Without gradients it may be a `QuantizedTensor`, whose format is
            then the `activation_format`.
        topk_ids: [T, k], int32 or int64. An id may repeat. One outside [0, E) is skipped.
        topk_weights: [T, k], in FP32 or the dtype of x; None for ones.
        gate_up: [E, 2I, H], or a list of E matrices; or a pair (gate, up) of either, with I rows each.
            For weights that are stored transposed, pass `w.mT`. Any weights may be a `QuantizedTensor`,
            if x is BF16.
        down: [E, H, I], or a list of E matrices.
        activation: The name of one in docs/layer.md, such as "gpt_oss" or "geglu". For one that has no gate,
            such as "relu2", gate_up is [E, I, H]. A callable takes the pre-activations, a row for each token
            and expert, and runs unfused.
        gate_up_bias: [E, 2I], in FP32 or the dtype of x; a pair if gate_up is one.
        down_bias: [E, H].
        activation_format: Quantizes both products' inputs to this format, which must suit the weights'.
        gate_up_order: "gate_first", "up_first", or "interleaved" with the gate on the even rows.
        weight_on_input: Whether topk_weights scale an expert's input rather than its output.
        alpha: For "gpt_oss" and "situ", in place of their model's.
        limit: Bounds the gate and up. The default is the model's, or none.
        tuning: Overrides of the library's choices.
        gate_up_lora: An adapter on gate_up. If that is a pair, so may this be.
        down_lora: One on down.
        grad_buffers: (gate_up's, down's). A backward pass adds each weight's gradient to its buffer, and
            gives autograd none for it. A buffer has its weight's shape and form, and its dtype or FP32.
            None leaves that weight to autograd. A callable is asked for either in each backward pass.
        delay: Holds back the products that add to those buffers, until its `run()`.
        out: Takes the result, without gradients. It may be x or `addend`.
        workspace: Scratch space of at least `workspace_bytes`, for a call that records no gradient.
        addend: [T, H]. It joins each token's FP32 sum, before the one rounding.
        expert_map: int32. Each id's place among these experts, or -1 if another rank has it.
        capacity: The most pairs that these experts take. Buffers then have no more rows. On a GPU, more pairs
            make their tokens NaN, and `raise_device_errors` reports that.
        column_order: (gate_up's [E, H], down's [E, I]), for weights whose columns are stored in another order
            for each expert, as `load_experts` gives for GPTQ's `desc_act`. Column j of expert e multiplies
            element `order[e, j]`. Either may be None, and the first a pair. The layer then runs unfused.
        recipe: A `BlockFP8` or an `MXFP8`, which runs the products in FP8, forward and backward. x is then
            BF16, and the weights BF16 or FP32.
        activation_scales: FP32 [2], for "nvfp4" rows: calibrated global scales for the inputs of gate_up
            and of down, in place of the batch's own. Values beyond 6 * 448 times one saturate.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has the wrong dtype, shape, device or value.
    """
    return run_layer(
        {
            "x": x,
            "topk_ids": topk_ids,
            "topk_weights": topk_weights,
            "expert_map": expert_map,
            "gate_up": gate_up,
            "down": down,
            "activation": activation,
            "gate_up_bias": gate_up_bias,
            "down_bias": down_bias,
            "activation_format": activation_format,
            "gate_up_order": gate_up_order,
            "weight_on_input": weight_on_input,
            "alpha": alpha,
            "limit": limit,
            "tuning": tuning,
            "out": out,
            "workspace": workspace,
            "addend": addend,
            "capacity": capacity,
            "column_order": column_order,
            "recipe": recipe,
            "activation_scales": activation_scales,
        },
        (gate_up_lora, down_lora, grad_buffers, delay),
    )


def grouped_mlp(
    x: Tensor | QuantizedTensor,
    gate_up: OneOrTwo,
    down: Weights,
    *,
    offs: Tensor | Sequence[int] | None = None,
    counts: Tensor | Sequence[int] | None = None,
    row_weights: Tensor | None = None,
    activation: Activation = "swiglu",
    gate_up_bias: Biases | None = None,
    down_bias: PerExpert | None = None,
    activation_format: str | None = None,
    gate_up_order: GateUpOrder = "gate_first",
    weight_on_input: bool = False,
    alpha: float | None = None,
    limit: float | None = None,
    tuning: Tuning | None = None,
    gate_up_lora: Adapters | None = None,
    down_lora: LoRA | None = None,
    grad_buffers: Buffers | None = None,
    delay: DelayedGradients | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    addend: Tensor | None = None,
    capacity: int | None = None,
    column_order: ColumnOrder | None = None,
    recipe: Recipe | None = None,
    activation_scales: Tensor | None = None,
) -> Tensor:
    """`moe_experts` for rows that are already sorted by expert. Rows that belong to no expert are zero.

    Args:
        x: [rows, H]; or slabs, [E, most rows, H], whose first `counts` rows are used.
        offs: Where each expert's rows end: int32, int64 or a list.
        counts: How many rows each expert has, in place of `offs`.
        row_weights: One for each row, in FP32 or the dtype of x.

    The other arguments are those of `moe_experts`.
    """
    if (offs is None) == (counts is None):
        raise ValueError(
            f"offs and counts are both {'missing' if offs is None else 'given'}, expected one of them"
        )
    call: Call = {
        "x": x,
        "offs": offs,
        "counts": counts,
        "row_weights": row_weights,
        "gate_up": gate_up,
        "down": down,
        "activation": activation,
        "gate_up_bias": gate_up_bias,
        "down_bias": down_bias,
        "activation_format": activation_format,
        "gate_up_order": gate_up_order,
        "weight_on_input": weight_on_input,
        "alpha": alpha,
        "limit": limit,
        "tuning": tuning,
        "out": out,
        "workspace": workspace,
        "addend": addend,
        "capacity": capacity,
        "column_order": column_order,
        "recipe": recipe,
        "activation_scales": activation_scales,
    }
    training = gate_up_lora, down_lora, grad_buffers, delay
    if not isinstance(x, Tensor | QuantizedTensor) or len(x.shape) != 3:
        return run_layer(call, training)
    flatten_slabs(call)
    result = run_layer(call, training)
    return out if out is not None else result.reshape(x.shape)


def run_layer(call: Call, training: Training) -> Tensor:
    if isinstance(call["gate_up"], LIST_TYPES):
        separate_up(call)
    served = try_binding(call, training)
    if served is not None:
        return served
    check(call, training)
    return checked_layer(call)


def try_binding(call: Call, training: Training) -> Tensor | None:
    """The binding serves a call that needs nothing of Python, and leaves any other untouched."""
    if (
        training[2] is not None
        or training[3] is not None
        or call["column_order"] is not None
        or call["recipe"] is not None
        or getattr(call["activation_scales"], "requires_grad", False)
        or is_compiling()
    ):
        return None
    whole = call if training[0] is None is training[1] else with_plain_adapters(call, *training[:2])
    if whole is None or not (found := _native.try_layer(whole)):
        return None
    out, preactivations = found
    if call["out"] is not None:
        mark_changed([out])
    return out if preactivations is None else recorded_layer(whole, (out, preactivations))[0]


def checked_layer(call: Call) -> Tensor:
    if isinstance(call["activation"], str):
        call = with_casts(call)
    if isinstance(call["workspace"], WorkspaceQuery):
        call["workspace"].answer(call)
        return new_out(call)
    if isinstance(call["activation"], str):
        result = differentiable_layer(call)
    else:
        result = unfused_layer(call) if call["out"] is None else call["out"].copy_(unfused_layer(call))
    return guard_cut_gradients(result, [call.get(name) for name in WEIGHTS])
