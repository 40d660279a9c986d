"""Steps as they are really run: into gradient buffers, with adapters, and over quantized weights."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import raggedmm
from raggedmm import LoRA, QuantizedTensor
from raggedmm.bench import workloads
from raggedmm.bench.contenders import OURS
from raggedmm.bench.layer_operands import LayerOperands, are_rows_near
from raggedmm.bench.measure import Comparison, WrongResultError, compare_each
from raggedmm.bench.operands import Operands
from raggedmm.bench.timing import Call, median_seconds
from raggedmm.bench.workloads import Case, LayerCase, Workload

_BF16 = torch.bfloat16
_BUFFER_DTYPES = {"BF16": _BF16, "FP32": torch.float32}
_FORMATS = {"MXFP4": "mxfp4", "block FP8": "fp8_128x128"}
_RANK = 16
_SCALE = 2.0


def comparisons(dtype: torch.dtype, device: torch.device, rounds: int) -> Iterator[Comparison]:
    if dtype != _BF16:
        raise ValueError("--suite training is in BF16, expected no other --dtype")

    def compare(title: str, cases: list[Any], measure: Callable[..., dict[str, float]], *kind: Any) -> Any:
        return compare_each(title, cases, lambda case: measure(case, *kind, device, rounds))

    for tokens in (8192, 2048, 512):
        own = _workloads_of(tokens)
        steps = [each.layer_case("layer_step") for each in own]
        for name, format in _FORMATS.items():
            yield from compare(f"frozen step over {name}", steps, frozen_step, format)
        if tokens == 512:
            continue
        products = [case for each in own for case in each.cases(["weight_grad"])]
        for name, buffer_dtype in _BUFFER_DTYPES.items():
            yield from compare(f"step into {name}", steps, accumulating_step, buffer_dtype)
            yield from compare(f"product into {name}", products, accumulating_product, buffer_dtype)
        yield from compare(f"rank-{_RANK} LoRA step", steps, lora_step)
        for case in steps:
            yield Comparison(f"{case.name}, QLoRA step, {case.regime}", {}, qlora_memory(case, device))


def _workloads_of(tokens: int) -> list[Workload]:
    """The standard ones where they have that many tokens, and else their layers with seeded routing."""
    regime, standard = f"{tokens:,} tokens", workloads.standard_workloads()
    if found := [each for each in standard if sum(each.sizes) == tokens * each.top_k]:
        return [replace(each, regime=regime) for each in found]
    layers = {
        each.layer: workloads.Layer(each.layer, len(each.sizes), each.top_k, each.hidden, each.intermediate)
        for each in standard
    }
    return [workloads.routed(each, regime, tokens, 0.5) for each in layers.values()]


def accumulating_step(
    case: LayerCase, dtype: torch.dtype, device: torch.device, rounds: int
) -> dict[str, float]:
    """Beside a step with fresh gradients, and one that then adds them, as autograd or a trainer does."""
    operands = LayerOperands(case, _BF16, device)
    weights = operands.inputs[2:]
    buffers = [torch.zeros_like(each, dtype=dtype) for each in weights]

    def fresh() -> tuple[Tensor, ...]:
        return step(operands, weights, *weights)

    def then_add() -> None:
        for buffer, gradient in zip(buffers, fresh()[3:], strict=True):
            buffer.add_(gradient)

    ours = functools.partial(step, operands, (), *weights, grad_buffers=buffers)
    require_right(operands.are_right((*ours(), *buffers)), case)
    return step_seconds({OURS: ours, "step, then add_": then_add, "step alone": fresh}, device, rounds)


def accumulating_product(
    case: Case, dtype: torch.dtype, device: torch.device, rounds: int
) -> dict[str, float]:
    """Beside the longer of the plain product and a kernel that reads and writes the buffer."""
    operands = Operands(case, _BF16, device)
    buffer = operands.mat_a.new_zeros(operands.out_shape, dtype=dtype)
    plain = functools.partial(raggedmm.grouped_mm, operands.mat_a, operands.mat_b, offs=operands.offs)
    ours = functools.partial(plain, out=buffer, accumulate=True)
    require_right(operands.is_right(ours()), case)
    seconds = median_seconds({OURS: ours, "plain": plain, "pass": buffer.neg_}, device, rounds)
    return {OURS: seconds[OURS], "its bound": max(seconds["plain"], seconds["pass"])}


def lora_step(case: LayerCase, device: torch.device, rounds: int) -> dict[str, float]:
    """Beside a frozen step, and one through merged weights, as PEFT's own is."""
    operands = LayerOperands(case, _BF16, device)
    weights = [each.detach() for each in operands.inputs[2:]]
    adapters = _new_adapters(weights)

    def merged() -> tuple[Tensor, ...]:
        sums = [
            torch.baddbmm(own, b, a, alpha=scale)
            for own, (a, b, scale) in zip(weights, adapters, strict=True)
        ]
        return step(operands, _factors(adapters), *sums)

    ours = _adapted_step(operands, weights, adapters)
    require_right(_are_near(ours(), merged()), case)
    calls: dict[str, Call] = {
        OURS: ours,
        "frozen step": lambda: step(operands, (), *weights),
        "merged weights": merged,
    }
    return step_seconds(calls, device, rounds)


def frozen_step(case: LayerCase, format: str, device: torch.device, rounds: int) -> dict[str, float]:
    """Beside one over the same values in BF16."""
    operands = LayerOperands(case, _BF16, device)
    codes = _quantized(operands, format)
    ours = functools.partial(step, operands, (), *codes)
    plain = functools.partial(step, operands, (), *[each.dequantize() for each in codes])
    require_right(_are_near(ours(), plain()), case)
    return step_seconds({OURS: ours, "over BF16": plain}, device, rounds)


def qlora_memory(case: LayerCase, device: torch.device) -> dict[str, int]:
    """The peak of a step over MXFP4, beyond its inputs and its adapters' gradients."""
    operands = LayerOperands(case, _BF16, device)
    weights = [each.detach() for each in operands.inputs[2:]]
    adapters = _new_adapters(weights)
    ours = _peak_bytes(_adapted_step(operands, _quantized(operands, "mxfp4"), adapters))
    return {
        OURS: ours - sum(each.nbytes for each in _factors(adapters)),
        "frozen step over BF16": _peak_bytes(lambda: step(operands, (), *weights)),
    }


def step(operands: LayerOperands, trained: Any, *weights: Any, **keywords: Any) -> tuple[Tensor, ...]:
    """The output, and the gradients of x, of the router weights and of what is `trained`."""
    x, router_weights = operands.inputs[:2]
    out = raggedmm.moe_experts(x, operands.routings[0], router_weights, *weights, **keywords)
    return out, *torch.autograd.grad(out, (x, router_weights, *trained), operands.grad)


def _adapted_step(
    operands: LayerOperands, weights: list[Any], adapters: list[LoRA]
) -> Callable[[], tuple[Tensor, ...]]:
    return functools.partial(
        step, operands, _factors(adapters), *weights, gate_up_lora=adapters[0], down_lora=adapters[1]
    )


def _new_adapters(weights: list[Tensor]) -> list[LoRA]:
    """Each update is about half as large as its weights, so that leaving it out would show."""
    generator = torch.Generator(weights[0].device).manual_seed(1)

    def normal(like: Tensor, rows: int, columns: int, size: float) -> Tensor:
        factor = like.new_empty((len(like), rows, columns)).normal_(
            std=size * columns**-0.5, generator=generator
        )
        return factor.requires_grad_()

    return [
        LoRA(normal(each, _RANK, each.shape[2], 1), normal(each, each.shape[1], _RANK, 0.5 / _SCALE), _SCALE)
        for each in weights
    ]


def _factors(adapters: list[LoRA]) -> list[Tensor]:
    return [factor for each in adapters for factor in (each.a, each.b)]


def _quantized(operands: LayerOperands, format: str) -> list[QuantizedTensor]:
    return [raggedmm.quantize(each.detach(), format).prepare() for each in operands.inputs[2:]]


def _are_near(results: tuple[Tensor, ...], references: tuple[Tensor, ...]) -> bool:
    return all(are_rows_near(*each, tolerance=2**-4) for each in zip(results, references, strict=True))


def require_right(is_right: bool, case: Case | LayerCase) -> None:
    if not is_right:
        raise WrongResultError(f"{case.name}, {case.regime}, {case.work}: raggedmm's result is wrong")


def step_seconds(steps: dict[str, Call], device: torch.device, rounds: int) -> dict[str, float]:
    def dropping_results(call: Call) -> Call:
        return lambda: bool(call())

    return median_seconds(
        {name: dropping_results(each) for name, each in steps.items()}, device, rounds, eager=steps
    )


def _peak_bytes(call: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
