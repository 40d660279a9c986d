"""Steps under the FP8 recipe, beside BF16 ones, and their products beside DeepGEMM's."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import raggedmm
from raggedmm import BlockFP8, QuantizedTensor
from raggedmm.bench import contenders, quantized, workloads
from raggedmm.bench.contenders import OURS, Contender
from raggedmm.bench.layer_operands import LayerOperands
from raggedmm.bench.measure import Comparison, compare_each, suitable_peers
from raggedmm.bench.operands import Operands
from raggedmm.bench.timing import Call, median_seconds
from raggedmm.bench.training import require_right, step, step_seconds
from raggedmm.bench.workloads import Case, LayerCase

_BF16 = torch.bfloat16
_RECIPES = {
    OURS: {"cache_weights": True},
    "casting its weights": {},
    "FP8 pre-activations": {"cache_weights": True, "fp8_preactivations": True},
    "BF16 weight gradients": {"cache_weights": True, "bf16_weight_gradients": True},
}


def comparisons(dtype: torch.dtype, device: torch.device, rounds: int) -> Iterator[Comparison]:
    if dtype != _BF16:
        raise ValueError("--suite fp8 has BF16 masters, expected no other --dtype")
    steps = [
        each.layer_case("layer_step") for each in workloads.standard_workloads() if each.regime == "train"
    ]
    yield from compare_each("FP8 step", steps, lambda case: fp8_step(case, device, rounds))
    forwards, gradients = (workloads.standard_cases(work, "train") for work in ("forward", "weight_grad"))
    yield from compare_each("forward", forwards, lambda case: quantized.block_fp8(case, device, rounds))
    yield from compare_each("weight gradient", gradients, lambda case: weight_gradient(case, device, rounds))


def fp8_step(case: LayerCase, device: torch.device, rounds: int) -> dict[str, float]:
    """Ours has cached casts."""
    operands = LayerOperands(case, _BF16, device)
    weights = operands.inputs[2:]
    plain = functools.partial(step, operands, weights, *weights)
    steps: dict[str, Call] = {}
    for name, options in _RECIPES.items():
        steps[name] = own = functools.partial(plain, recipe=BlockFP8(**options))
        require_right(operands.are_right_in_fp8(own()), case)
    return step_seconds(steps | {"raggedmm in BF16": plain}, device, rounds)


class _Transposed:
    """A weight gradient's operands, quantized. `values` checks results against what their codes stand for."""

    def __init__(self, case: Case, device: torch.device, format: str) -> None:
        self.values = values = Operands(case, _BF16, device)
        self.grad, self.ends = raggedmm.quantize_columns(values.mat_a.mT, offs=values.offs)
        self.rows, _ = raggedmm.quantize_columns(values.mat_b, format, offs=values.offs)
        self.capacities = [contenders.aligned(size) for size in case.sizes]
        grads, rows = (self._by_group(each.dequantize(torch.float32), 0) for each in (self.grad, self.rows))
        values.expect_sums(grads, rows)
        self.sums = values.mat_a.new_zeros(values.out_shape, dtype=torch.float32)

    def checked_call(self, **keywords: Any) -> Call:
        call = functools.partial(raggedmm.grouped_mm, self.grad.mT, self.rows, offs=self.ends, **keywords)
        require_right(self.values.is_right(call()), self.values.case)
        return call

    def _by_group(self, padded: Tensor, dimension: int) -> tuple[Tensor, ...]:
        return torch.split(padded.narrow(dimension, 0, sum(self.capacities)), self.capacities, dimension)

    def as_deep_gemm_takes(self, operand: QuantizedTensor) -> tuple[Tensor, Tensor]:
        """Each group's matrix is dense."""
        codes = torch.cat([each.flatten() for each in self._by_group(operand.data.view(torch.uint8), 1)])
        return codes.view(operand.data.dtype), operand.scale[:, : sum(self.capacities) // 128]


def weight_gradient(case: Case, device: torch.device, rounds: int) -> dict[str, float]:
    """In DeepGEMM's one form, with a scale for each column and added to FP32; and in a step's, into BF16."""
    in_a_step = _Transposed(case, device, "fp8_128x128").checked_call()
    operands = _Transposed(case, device, "fp8_1x128")
    calls = {OURS: operands.checked_call(out=operands.sums, accumulate=True), "as in a step": in_a_step}
    operands.sums.zero_()
    set_ups = {"DeepGEMM": _deep_gemm} if "DeepGEMM" in contenders.peers(device) else {}
    peers, _ = suitable_peers(set_ups, operands, lambda peer: operands.values.is_right(peer.run()))
    return median_seconds(calls | {name: peer.run for name, peer in peers.items()}, device, rounds)


def _deep_gemm(operands: _Transposed) -> Contender:
    left, right = operands.as_deep_gemm_takes(operands.grad), operands.as_deep_gemm_takes(operands.rows)
    sums, capacities = operands.sums, operands.capacities
    on_device = operands.ends.new_tensor(capacities)
    add = contenders.deep_gemm().k_grouped_fp8_gemm_nt_contiguous
    return Contender(
        contenders.writing_into(sums, lambda: add(left, right, sums, capacities, on_device, sums))
    )
