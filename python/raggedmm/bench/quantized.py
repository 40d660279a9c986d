"""Quantized products, the FP8 layer and quantize, each beside what a user would otherwise run."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import raggedmm
from raggedmm import QuantizedTensor
from raggedmm._bridge import torch_private
from raggedmm._quant.formats import FORMATS
from raggedmm.bench import contenders, layer_contenders, workloads
from raggedmm.bench.contenders import OURS, Contender
from raggedmm.bench.layer_measure import layer_seconds
from raggedmm.bench.layer_operands import LayerOperands
from raggedmm.bench.measure import (
    Comparison,
    WrongResultError,
    compare_each,
    suitable_peers,
    with_geometric_mean,
)
from raggedmm.bench.operands import Operands
from raggedmm.bench.timing import Call, median_seconds
from raggedmm.bench.workloads import REGIME_TOKENS, Case, LayerCase

_BF16 = torch.bfloat16
_OURS_IN_BF16 = "raggedmm in BF16"


def comparisons(dtype: torch.dtype, device: torch.device, rounds: int) -> Iterator[Comparison]:
    if dtype != _BF16:
        raise ValueError("--suite quantized has BF16 results, expected no other --dtype")
    for regime in REGIME_TOKENS:
        products = workloads.standard_cases("forward", regime)
        yield from compare_each("block FP8", products, lambda case: block_fp8(case, device, rounds))
        yield from compare_each("row FP8", products, lambda case: row_fp8(case, device, rounds))
        yield from compare_each("MXFP4", products, lambda case: weights_only("mxfp4", case, device, rounds))
        yield from compare_each("NVFP4", products, lambda case: weights_only("nvfp4", case, device, rounds))
        for size in (128, 32):
            measure = functools.partial(weights_only, "int4", device=device, rounds=rounds, group_size=size)
            yield from compare_each(f"INT4 in groups of {size}", products, measure)
        own = [each for each in workloads.standard_workloads() if each.regime == regime]
        layers = [each.layer_case("layer_forward") for each in own]
        yield from compare_each("block-FP8 layer", layers, lambda case: fp8_layer(case, device, rounds))
        yield from compare_each("MXFP4-by-FP8 layer", layers, lambda case: mxfp4_layer(case, device, rounds))
    yield from with_geometric_mean("quantize", quantizing(device, rounds))


class QuantizedOperands:
    """A forward case, quantized. `values` holds what its codes stand for, and checks results against that."""

    def __init__(
        self, case: Case, device: torch.device, rows: str | None, weights: str, group_size: int | None = None
    ) -> None:
        self.values = Operands(case, _BF16, device)
        self.rows = None if rows is None else raggedmm.quantize(self.values.mat_a, rows)
        if group_size is not None:  # gpt-oss's 2,880 takes 64 for 128
            group_size = math.gcd(group_size, self.values.mat_a.shape[-1])
        self.weights = raggedmm.quantize(self.values.mat_b.mT, weights, group_size=group_size)
        exact_rows = self.values.mat_a if self.rows is None else self.rows.dequantize(torch.float32)
        # INT4's values are rounded to the rows' dtype, and no other format's are.
        dtype = _BF16 if weights == "int4" else torch.float32
        self.values.expect(exact_rows, lambda group: self.weights[group].dequantize(dtype).float().mT)

    def ours(self, weights: QuantizedTensor) -> Call:
        mat_a, mat_b, offs = (
            self.values.mat_a if self.rows is None else self.rows,
            weights.mT,
            self.values.offs,
        )
        if not self.values.is_right(raggedmm.grouped_mm(mat_a, mat_b, offs=offs)):
            case = self.values.case
            raise WrongResultError(
                f"{case.name}, {case.regime}, {weights.format}: raggedmm's result is wrong"
            )
        return lambda: raggedmm.grouped_mm(mat_a, mat_b, offs=offs)

    def with_peers(self, set_ups: dict[str, Callable[["QuantizedOperands"], Contender]]) -> dict[str, Call]:
        peers, _ = suitable_peers(set_ups, self, lambda peer: self.values.is_right(peer.unpad(peer.run())))
        return {OURS: self.ours(self.weights)} | {name: peer.run for name, peer in peers.items()}


def block_fp8(case: Case, device: torch.device, rounds: int) -> dict[str, float]:
    """Beside the faster of DeepGEMM's two layouts, if it is installed."""
    operands = QuantizedOperands(case, device, "fp8_1x128", "fp8_128x128")
    has_deep_gemm = "DeepGEMM" in contenders.peers(device)
    calls = operands.with_peers(
        {"contiguous": _deep_gemm_contiguous, "masked": _deep_gemm_masked} if has_deep_gemm else {}
    )
    seconds = median_seconds(calls, device, rounds)
    return {OURS: seconds.pop(OURS)} | ({"DeepGEMM": min(seconds.values())} if seconds else {})


def row_fp8(case: Case, device: torch.device, rounds: int) -> dict[str, float]:
    operands = QuantizedOperands(case, device, "fp8_row", "fp8_row")
    return median_seconds(operands.with_peers({"torch": _torch_scaled}), device, rounds)


def weights_only(
    format: str, case: Case, device: torch.device, rounds: int, group_size: int | None = None
) -> dict[str, float]:
    """Prepared weights, beside the same as they are stored, and beside BF16 ones."""
    operands = QuantizedOperands(case, device, None, format, group_size)
    calls = {
        OURS: operands.ours(operands.weights.prepare()),
        "not prepared": operands.ours(operands.weights),
        _OURS_IN_BF16: contenders.ours(operands.values).run,
    }
    return median_seconds(calls, device, rounds)


def fp8_layer(case: LayerCase, device: torch.device, rounds: int) -> dict[str, float]:
    operands = LayerOperands(case, _BF16, device)
    weights = [raggedmm.quantize(each, "fp8_128x128") for each in operands.inputs[2:]]
    forward = functools.partial(_checked_layer, operands, weights, activation_format="fp8_1x128")
    forwards = {
        OURS: forward(),
        "nothing fused": forward(tuning=raggedmm.Tuning(fuse_activation=False)),
        _OURS_IN_BF16: layer_contenders.ours(operands),
    }
    return layer_seconds(operands, forwards, rounds)


def mxfp4_layer(case: LayerCase, device: torch.device, rounds: int) -> dict[str, float]:
    """FP8 rows beside BF16 ones, each with the weights in the order that it is fastest with."""
    operands = LayerOperands(case, _BF16, device)
    weights = [raggedmm.quantize(each, "mxfp4") for each in operands.inputs[2:]]
    operands.use_weights(*[each.dequantize() for each in weights])
    forwards = {
        OURS: _checked_layer(operands, weights, activation_format="fp8_1x128"),
        "BF16 rows": _checked_layer(operands, [each.prepare() for each in weights]),
    }
    return layer_seconds(operands, forwards, rounds)


def _checked_layer(
    operands: LayerOperands, experts: list[QuantizedTensor], **keywords: Any
) -> layer_contenders.Forward:
    x, weights = operands.inputs[:2]

    def forward(turn: int) -> Tensor:
        return raggedmm.moe_experts(x, operands.routings[turn], weights, experts[0], experts[1], **keywords)

    # Up to four operands have each lost all but 4 bits.
    if not operands.are_right((forward(0),), tolerance=2**-3):
        case = operands.case
        raise WrongResultError(
            f"{case.name}, {case.regime}, {experts[0].format} layer: raggedmm's result is wrong"
        )
    return forward


def quantizing(
    device: torch.device, rounds: int, shape: tuple[int, int] = (32768, 7168)
) -> Iterator[Comparison]:
    """Beside a copy's time for as many bytes. A scale for the whole tensor takes a second read of it."""
    x = torch.randn(shape, dtype=_BF16, device=device)
    copy = torch.empty_like(x)
    for format in FORMATS:
        result = raggedmm.quantize(x, format)
        if (result.dequantize() - x).norm(dim=1).max() > 0.2 * shape[1] ** 0.5:
            raise WrongResultError(f"quantize, {format}: raggedmm's result is wrong")
        # Within a graph, the driver's own copy is slower at some sizes than this kernel.
        calls: dict[str, Call] = {
            OURS: functools.partial(raggedmm.quantize, x, format),
            "a copy": lambda: torch.neg(x, out=copy),
        }
        seconds = median_seconds(calls, device, rounds)
        reads = 2 if format in ("fp8_tensor", "nvfp4") else 1
        seconds["a copy"] *= (reads * x.nbytes + result.data.nbytes + result.scale.nbytes) / (2 * x.nbytes)
        yield Comparison(f"quantize, {format}", seconds)


def _torch_scaled(operands: QuantizedOperands) -> Contender:
    a, b, offs = operands.rows, operands.weights, operands.values.offs
    assert a is not None
    return Contender(
        lambda: torch_private.scaled_grouped_mm(
            a.data, b.data.mT, a.scale, b.scale, offs=offs, out_dtype=_BF16
        )
    )


def _padded(rows: QuantizedTensor | None, padding: contenders.Padding, *slabs: int) -> tuple[Tensor, Tensor]:
    """As DeepGEMM takes them, with its scales transposed beforehand."""
    assert rows is not None
    data, scale = padding.pad(rows.data.view(torch.uint8)).view(rows.data.dtype), padding.pad(rows.scale)
    return data.unflatten(0, (*slabs, -1)), scale.unflatten(0, (*slabs, -1)).mT.contiguous().mT


def _deep_gemm_contiguous(operands: QuantizedOperands) -> Contender:
    padding, groups = contenders.contiguous_layout(operands.values)
    rows, weights = _padded(operands.rows, padding), (operands.weights.data, operands.weights.scale)
    out = operands.values.mat_a.new_empty((padding.rows, operands.values.out_shape[1]))
    multiply = contenders.deep_gemm().m_grouped_fp8_gemm_nt_contiguous
    return Contender(
        contenders.writing_into(out, lambda: multiply(rows, weights, out, groups)), padding.unpad
    )


def _deep_gemm_masked(operands: QuantizedOperands) -> Contender:
    padding, counts, typical = contenders.masked_layout(operands.values)
    slabs, weights = (
        _padded(operands.rows, padding, len(counts)),
        (operands.weights.data, operands.weights.scale),
    )
    out = operands.values.mat_a.new_empty((*slabs[0].shape[:2], operands.values.out_shape[1]))
    multiply = contenders.deep_gemm().m_grouped_fp8_gemm_nt_masked
    return Contender(
        contenders.writing_into(out, lambda: multiply(slabs, weights, out, counts, typical)), padding.unpad
    )
