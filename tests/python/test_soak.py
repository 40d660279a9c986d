"""Many seeded calls of every kind, from several threads and streams, among graphs and bad offsets."""

import gc
import inspect
import itertools
import os
import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import raggedmm
import soak_layers
import soak_products
import torch
import torch.distributed as dist

PRODUCTS = [soak_products.plain_product, soak_products.quantized_product] * 3
KINDS = [
    *PRODUCTS,
    soak_products.fp8_gradient,
    soak_products.cast,
    soak_layers.routing,
    soak_layers.layer_step,
    soak_layers.step_over_masters,
    soak_layers.step_with_adapters,
    soak_layers.step_in_fp8,
    soak_layers.exact_step_in_fp8,
    soak_layers.step_into_buffers,
    soak_layers.step_with_reordered_columns,
    soak_layers.served_share,
    soak_layers.served_rows,
    soak_layers.block_step,
    soak_layers.served_block,
    soak_layers.served_with_calibrated_scales,
]
THREADS = 4
DRAWS_OF_A_KIND = 12
SHARDED_DRAWS = 4  # each has a communicator
CALLS = {"cpu": 400, "cuda": 200_000}
LONG_RUN_CALLS = int(os.environ.get("SOAK_CALLS", "0"))
MAX_SECONDS_FOR_A_CALL = {"cpu": 0.5, "cuda": 2.4e-3}

pytestmark = pytest.mark.slow


class Case:
    """A call that counts its wrong results on the device. It is the same on every device."""

    def __init__(self, kind, seed, device):
        self.name = f"{kind.__name__} {seed}"
        torch.manual_seed(seed)
        self.call = kind(random.Random(self.name), device)
        self.wrong = torch.zeros((), dtype=torch.int64, device=device)
        self.run, self.is_slow = self._run_and_compare, self.call.has_backward
        self.run()

    def capture(self, stream):
        """On the stream that will replay it, as the graphs of one stream share cuBLAS's workspace."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self.run()
        self.run, self.is_slow = graph.replay, False

    def _run_and_compare(self):
        for found, expected in zip(self.call.run(), self.call.expected, strict=True):
            self.wrong += (found != expected).any()


def assert_all_were_right(cases):
    assert [case.name for case in cases if case.wrong] == []
    for case in cases:
        for each in case.call.guarded:
            each.assert_guards_intact()


@pytest.fixture(scope="module")
def cases(device):
    """A GPU makes so many calls that only a long run has time for layers."""
    has_layers = device == "cpu" or LONG_RUN_CALLS
    kinds = KINDS * DRAWS_OF_A_KIND if has_layers else PRODUCTS * 2 * DRAWS_OF_A_KIND
    kinds += [soak_layers.sharded_step] * (SHARDED_DRAWS if has_layers else 0)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            patch.setenv(name, "lo")
        dist.init_process_group(
            "nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
        )
        drawn = [Case(kind, seed, device) for seed, kind in enumerate(kinds)]
    yield drawn
    for case in drawn:
        case.run = None  # NCCL waits for the graphs that hold its work
    gc.collect()
    dist.destroy_process_group()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_no_bit_is_wrong_nothing_hangs_and_memory_stays_flat(cases, device):
    on_gpu, calls = device == "cuda", LONG_RUN_CALLS or CALLS[device]
    if on_gpu:
        cases = [*cases, *(Case(soak_products.product_with_bad_offsets, seed, device) for seed in range(16))]
    cases = random.Random(0).sample(cases, len(cases))
    streams = [torch.cuda.Stream() if on_gpu else None for _ in range(THREADS)]
    if on_gpu:
        for index, case in enumerate(cases[: len(cases) * 2 // 5]):
            case.capture(streams[index % THREADS])
        torch.cuda.synchronize()
    deadline = time.monotonic() + calls * MAX_SECONDS_FOR_A_CALL[device]

    def work(thread, count):
        own = cases[thread::THREADS]
        # An eager backward pass costs the host about ten other calls.
        drawn = random.Random(thread + count).choices(
            own, [1 if each.is_slow else 10 for each in own], k=count
        )
        with torch.cuda.stream(streams[thread]) if on_gpu else nullcontext():
            for case in itertools.chain(own, drawn):
                case.run()
                assert time.monotonic() < deadline

    def memory_after(count):
        list(pool.map(work, range(THREADS), [count // THREADS] * THREADS))
        with pytest.raises(RuntimeError, match="offs") if on_gpu else nullcontext():
            raggedmm.raise_device_errors()
        gc.collect()
        return resident_bytes(), torch.cuda.memory_allocated() if on_gpu else 0

    with ThreadPoolExecutor(THREADS) as pool:
        warm = memory_after(calls // 10)
        host, on_device = memory_after(calls)
    assert_all_were_right(cases)
    assert on_device == warm[1]
    assert host - warm[0] < 16 * 2**20


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_every_keyword_is_drawn(cases, device):
    functions = raggedmm.moe_experts, raggedmm.grouped_mlp, raggedmm.moe_block
    given = {name for case in cases for name, value in case.call.keywords.items() if value is not None}
    known = {name for function in functions for name in inspect.signature(function).parameters}
    assert known - given == {"keywords"}  # the block's, which are the layer's
