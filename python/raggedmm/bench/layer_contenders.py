"""raggedmm's experts layer and its peers, each set up to compute one case."""

import functools
import importlib.util
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import raggedmm
from raggedmm.bench import contenders
from raggedmm.bench.contenders import UnsuitableError
from raggedmm.bench.layer_operands import LayerOperands

# The layer's output for one of the operands' routings, given its index.
Forward = Callable[[int], Tensor]

# These read sizes on the host, so no graph can hold them.
ALWAYS_EAGER = ("Liger",)

_MAX_BATCHED_TOKENS = 16
_LIGER = "liger_kernel.ops.fused_moe"


def ours(operands: LayerOperands, tuning: raggedmm.Tuning | None = None) -> Forward:
    x, weights, gate_up, down = operands.inputs
    activation: Any = "swiglu" if operands.case.gated else "relu2"
    return lambda turn: raggedmm.moe_experts(
        x, operands.routings[turn], weights, gate_up, down, activation=activation, tuning=tuning
    )


def peers(device: torch.device) -> dict[str, Callable[[LayerOperands], Forward]]:
    """The peers that are installed, by name."""
    found: dict[str, Callable[[LayerOperands], Forward]] = {}
    if importlib.util.find_spec("transformers") is not None:
        found["Transformers"] = functools.partial(_transformers, "grouped_mm", False)
        if device.type == "cuda":
            found["torch.compile"] = functools.partial(_transformers, "grouped_mm", True)
            found["Transformers, batched"] = functools.partial(_transformers, "batched_mm", False)
    if "DeepGEMM" in contenders.peers(device):
        found["DeepGEMM"] = _deep_gemm
    if device.type == "cuda":
        layers = {"SonicMoE": ("sonicmoe", sonic_moe), "Liger": (_LIGER, liger)}
        found |= {name: set_up for name, (module, set_up) in layers.items() if contenders.imported(module)}
    return found


def _transformers(implementation: str, is_compiled: bool, operands: LayerOperands) -> Forward:
    """grouped_mm is its default, which generate() swaps for batched_mm."""
    x, weights, gate_up, down = operands.inputs
    if implementation == "batched_mm" and (
        operands.case.tokens > _MAX_BATCHED_TOKENS or operands.case.is_step
    ):
        raise UnsuitableError("it copies the weights for each token, and so is for decoding only")
    if implementation == "grouped_mm" and x.is_cuda and x.dtype != torch.bfloat16:
        raise UnsuitableError("it reads the offsets on the host unless the dtype is BF16")
    module = SimpleNamespace(
        num_experts=len(gate_up),
        has_gate=operands.case.gated,
        has_bias=False,
        is_transposed=False,
        gate_up_proj=gate_up,
        up_proj=gate_up,
        down_proj=down,
        _apply_gate=operands.activate,
        act_fn=operands.activate,
    )
    function = importlib.import_module("transformers.integrations.moe").ALL_EXPERTS_FUNCTIONS[implementation]
    if is_compiled:
        function = torch.compile(function, fullgraph=True, dynamic=False)
    return lambda turn: function(module, x, operands.routings[turn], weights)


def sonic_moe(operands: LayerOperands) -> Forward:
    """What follows the router in its top-k layer. Its entry for any routing cannot use a fixed k."""
    x, weights, gate_up, down = operands.inputs
    _require_gate(operands)
    package = contenders.imported("sonicmoe")
    parts, swiglu = package.functional, package.enums.ActivationType.SWIGLU
    routings = [ids.int() for ids in operands.routings]
    (tokens, top_k), experts, is_inference = weights.shape, len(down), not operands.case.is_step

    def forward(turn: int) -> Tensor:
        counts, offsets, *places = (
            torch.empty(size, dtype=torch.int32, device=x.device)
            for size in (experts, experts + 1, *[tokens * top_k] * 3)
        )
        parts.TC_topk_router_metadata_triton(routings[turn], experts, counts, offsets, *places)
        routing = (top_k, *places, None, False, swiglu)
        activations, pre = parts._UpProjection.apply(
            x, gate_up.permute(1, 2, 0), None, offsets, tokens * top_k, *routing, is_inference, True
        )
        out: Tensor = parts._DownProjection.apply(
            activations, pre, down.permute(1, 2, 0), None, weights.float(), offsets, tokens, *routing
        )
        return out

    return forward


def liger(operands: LayerOperands) -> Forward:
    x, weights, gate_up, down = operands.inputs
    _require_gate(operands)
    function = contenders.imported(_LIGER).LigerFusedMoEFunction
    routings = [ids.int() for ids in operands.routings]
    return lambda turn: function.apply(x, gate_up, down, routings[turn], weights)


def _require_gate(operands: LayerOperands) -> None:
    if not operands.case.gated:
        raise UnsuitableError("it has gated activations only")


def _gather(x: Tensor, token_of_row: Tensor) -> Tensor:
    return x[token_of_row]


def _combine(rows: Tensor, row_of_pair: Tensor, weights: Tensor) -> Tensor:
    return (rows[row_of_pair].float() * weights[..., None]).sum(1).to(rows.dtype)


def _deep_gemm(operands: LayerOperands) -> Forward:
    """Its two products, between compiled kernels. The ids are sorted and padded beforehand, untimed."""
    x, weights, gate_up, down = operands.inputs
    if operands.case.is_step or not operands.case.gated or x.dtype != torch.bfloat16:
        raise UnsuitableError("it is set up for the forward pass of a gated BF16 layer only")
    multiply = contenders.deep_gemm().m_grouped_bf16_gemm_nt_contiguous
    layouts = []
    for ids in operands.routings:
        sizes = ids.flatten().bincount(minlength=len(down)).tolist()
        padding = contenders.Padding(sizes, [contenders.aligned(size) for size in sizes], x.device)
        pair_of_row = ids.flatten().argsort()
        groups = padding.pad(padding.group_of_row.int(), fill=-1)
        layouts.append(
            (
                padding.pad(pair_of_row // ids.shape[1]),
                groups,
                padding.places[pair_of_row.argsort()].view_as(ids),
            )
        )
    gather = torch.compile(_gather, dynamic=False)
    activate = torch.compile(operands.activate, dynamic=False)
    combine = torch.compile(_combine, dynamic=False)

    def forward(turn: int) -> Tensor:
        token_of_row, groups, row_of_pair = layouts[turn]
        rows = gather(x, token_of_row)
        pre = rows.new_empty((len(rows), gate_up.shape[1]))
        multiply(rows, gate_up, pre, groups)
        multiply(activate(pre), down, rows, groups)
        out: Tensor = combine(rows, row_of_pair, weights)
        return out

    return forward
