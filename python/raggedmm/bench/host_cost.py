"""What a call costs the CPU: the median wall time of 100 unsynchronised calls on a tiny problem."""

import functools
import statistics
import time
from collections.abc import Iterator, Mapping

import torch

import raggedmm
from raggedmm.bench import foreign
from raggedmm.bench.contenders import OURS
from raggedmm.bench.measure import Comparison
from raggedmm.bench.timing import Call

_LIST_LENGTHS = (64, 640, 6400)


def comparisons(dtype: torch.dtype, device: torch.device, rounds: int) -> Iterator[Comparison]:
    x = torch.randn(16, 64, dtype=dtype, device=device)
    w = torch.randn(4, 64, 64, dtype=dtype, device=device).mT
    offs = torch.tensor([4, 8, 12, 16], dtype=torch.int32, device=device)
    out = torch.empty_like(x)
    in_python: dict[str, Call] = {
        OURS: lambda: raggedmm.grouped_mm(x, w, offs=offs),
        "torch": lambda: torch.nn.functional.grouped_mm(x, w, offs=offs),
    }
    yield Comparison("grouped_mm from Python", _host_seconds(in_python, rounds))
    trained = w.detach().requires_grad_()
    with_gradient: dict[str, Call] = {
        OURS: lambda: raggedmm.grouped_mm(x, trained, offs=offs),
        "torch": lambda: torch.nn.functional.grouped_mm(x, trained, offs=offs),
    }
    yield Comparison("The same, recording a gradient", _host_seconds(with_gradient, rounds))
    yield from _beside_bf16(x, w, offs, rounds)
    yield from _layer_comparisons(x.device, in_python["torch"], rounds)
    in_c = {OURS: foreign.c_grouped_mm(x, w, out, offs), "an empty launch": foreign.empty_launch()}
    yield Comparison("The C call", _host_seconds(in_c, rounds))
    scales = [torch.zeros((256, 8), dtype=torch.uint8, device=device) for _ in range(64)]
    transforms: dict[str, Call] = {
        OURS: lambda: raggedmm.transform_and_load_data_ptrs_on_device("mxfp8_rowwise", scales),
        "load_data_ptrs_on_device": lambda: raggedmm.load_data_ptrs_on_device(scales),
    }
    yield Comparison("Swizzling and loading 64 scales", _host_seconds(transforms, rounds))
    for length in _LIST_LENGTHS:
        yield from _list_comparisons(x, length, rounds)


def _beside_bf16(x: torch.Tensor, w: torch.Tensor, offs: torch.Tensor, rounds: int) -> Iterator[Comparison]:
    x, w = x.bfloat16(), w.bfloat16()
    rows, weights = raggedmm.quantize(x, "fp8_1x128"), raggedmm.quantize(w.mT, "fp8_128x128")
    in_fp8: dict[str, Call] = {
        OURS: lambda: raggedmm.grouped_mm(rows, weights.mT, offs=offs),
        "BF16": lambda: raggedmm.grouped_mm(x, w, offs=offs),
    }
    yield Comparison("grouped_mm in FP8", _host_seconds(in_fp8, rounds))
    stacked, counts = x.new_zeros(64, 64, 64), offs.new_zeros(64)
    listed = [each.clone() for each in stacked]
    of_64: dict[str, Call] = {
        OURS: lambda: raggedmm.grouped_mm(x, listed, counts=counts),
        "stacked": lambda: raggedmm.grouped_mm(x, stacked, counts=counts),
    }
    yield Comparison("grouped_mm, list of 64", _host_seconds(of_64, rounds))


def _layer_comparisons(device: torch.device, one_product: Call, rounds: int) -> Iterator[Comparison]:
    shapes = (16, 128), (16, 2), (4, 256, 128), (4, 128, 128)
    x, weights, gate_up, down = (torch.randn(each, dtype=torch.bfloat16, device=device) for each in shapes)
    ids = torch.randint(4, (16, 2), device=device)
    for of_rows, of_weights in ((None, None), ("fp8_1x128", "fp8_128x128"), (None, "mxfp4")):
        first, second = (
            raggedmm.quantize(each, of_weights) if of_weights else each for each in (gate_up, down)
        )
        forward = functools.partial(
            raggedmm.moe_experts, x, ids, weights, first, second, activation_format=of_rows
        )
        times = _host_seconds({OURS: forward, "torch's grouped_mm": one_product}, rounds)
        yield Comparison(f"The layer, {of_weights or 'bf16'}", times)

    leaves = [each.detach().requires_grad_() for each in (x, weights, gate_up, down)]
    steps: dict[str, Call] = {
        OURS: lambda: torch.autograd.grad(raggedmm.moe_experts(leaves[0], ids, *leaves[1:]), leaves, x),
        "torch.neg": lambda: torch.autograd.grad(torch.neg(leaves[0]), leaves[0], x),
    }
    yield Comparison("The layer, forward and backward", _host_seconds(steps, rounds, 50))


def _list_comparisons(x: torch.Tensor, length: int, rounds: int) -> Iterator[Comparison]:
    weights = [x.new_zeros(64, 64) for _ in range(length)]
    counts = torch.zeros(length, dtype=torch.int32, device=x.device)
    pointers = [weight.data_ptr() for weight in weights]
    calls = max(6400 // length, 5)
    loads: dict[str, Call] = {
        OURS: lambda: raggedmm.load_data_ptrs_on_device(weights),
        "torch.tensor().to()": lambda: torch.tensor(pointers).to(x.device, non_blocking=True),
    }
    yield Comparison(f"load_data_ptrs_on_device, {length}", _host_seconds(loads, rounds, calls))
    others: dict[str, Call] = {
        "grouped_mm, list of": lambda: raggedmm.grouped_mm(x, weights, counts=counts),
        "grouped_mm_list,": lambda: raggedmm.grouped_mm_list(weights, weights),
    }
    if length == 64:
        del others["grouped_mm, list of"]  # it has a comparison of its own
    for name, call in others.items():
        yield Comparison(f"{name} {length}", _host_seconds({OURS: call}, min(rounds, 5), calls))


def _host_seconds(contenders: Mapping[str, Call], rounds: int, calls: int = 100) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(2 * rounds + 1):
        for name, call in contenders.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each[1:]) for name, each in times.items()}  # the first round warms up
