"""Many seeded calls of every kind, from several threads and streams, among graphs and bad offsets."""

import itertools
import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest
import raggedmm
import torch
from harness import FORMS, LAYOUTS, SIZE_KINDS, Guarded, Product, reference, size_arguments
from quantized_harness import PAIRS, QuantizedProduct, values_of
from raggedmm import Tuning

THREADS = 4
CASES_IN_THREAD = {"cpu": 6, "cuda": 40}
CALLS = {"cpu": 800, "cuda": 200_000}
MAX_SECONDS = 240


def random_sizes(draw):
    return [draw.choice([0, 1, draw.randrange(20), draw.randrange(300)]) for _ in range(draw.randint(1, 6))]


def random_tuning(draw):
    return Tuning(
        max_sms=draw.choice([None, None, 1, 2, 7]), schedule=draw.choice([None, "static", "dynamic"])
    )


def plain_product(draw, device):
    product = Product(
        draw.choice(FORMS),
        random_sizes(draw),
        *[draw.choice([1, 8]) * draw.randint(1, 50) for _ in "mnk"],
        spare=draw.randrange(5),
        dtype=draw.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32]),
        a_layout=draw.choice([None, *LAYOUTS]),
        b_layout=draw.choice([None, *LAYOUTS]),
        bias_dtype=draw.choice([None, torch.float32]),
        tuning=random_tuning(draw),
    )
    values = product.values()
    a, b, keywords = product.arguments(values, device)
    if product.form == "rows":
        b = list(b) if draw.random() < 0.3 else b
        del keywords["offs"]
        keywords |= size_arguments(product.sizes, draw.choice(SIZE_KINDS), device)
    return (
        a,
        b,
        keywords,
        reference(*values[:2], product.sizes, values[2]),
        draw.choice([product.dtype, torch.float32]),
    )


def quantized_product(draw, device):
    grouping = draw.choice(["stacked", "stacked", "slabs", "list"])
    product = QuantizedProduct(
        draw.choice(PAIRS),
        tuple(random_sizes(draw)),
        n=draw.randint(1, 400),
        k=32 * draw.randint(1, 20),
        is_slabs=grouping == "slabs",
        is_list=grouping == "list",
        is_prepared=draw.random() < 0.5,
        layout=draw.choice(["dense", "padded", "odd"]),
        tuning=random_tuning(draw),
    )
    a, b = product.operands()
    expected = reference(
        a.double() if product.pair[0] is None else values_of(a), values_of(b).mT, product.sizes
    )
    return *product.arguments(a, b, device), expected, draw.choice([torch.bfloat16, torch.float32])


def product_with_bad_offsets(draw, device):
    """A kernel clamps each offset to lie between the last end and the tensor's size."""
    rows, groups = 200, draw.randint(2, 6)
    ends = [draw.randrange(-50, 300) for _ in range(groups - 1)] + [rows + 1]
    clamped = [0, *itertools.accumulate((min(max(end, 0), rows) for end in ends), max)]
    product = Product(
        "rows", [end - start for start, end in itertools.pairwise(clamped)], tuning=random_tuning(draw)
    )
    values = product.values()
    a, b, keywords = product.arguments(values, device)
    keywords["offs"] = torch.tensor(ends, device=device)
    return a, b, keywords, reference(*values[:2], product.sizes), torch.bfloat16


@dataclass
class Case:
    run: object
    out: Guarded
    expected: torch.Tensor
    wrong: torch.Tensor

    @staticmethod
    def draw(kind, draw, device):
        a, b, keywords, expected, dtype = kind(draw, device)
        out = Guarded(expected.shape, dtype, device, draw.choice(["row", "row", "padded row", "column"]))

        def run():
            out.tensor.fill_(torch.nan)
            raggedmm.grouped_mm(a, b, out=out.tensor, **keywords)
            case.wrong += (out.tensor != case.expected).any()

        case = Case(
            run, out, expected.to(dtype).to(device), torch.zeros((), dtype=torch.int64, device=device)
        )
        if device == "cuda" and draw.random() < 0.4:
            case.graph, case.operands = torch.cuda.CUDAGraph(), run
            with torch.cuda.graph(case.graph):
                run()
            case.run = case.graph.replay
        return case


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.slow
def test_no_bit_is_wrong_nothing_hangs_and_memory_stays_flat(device):
    draw = random.Random(0)
    torch.manual_seed(0)
    on_gpu = device == "cuda"
    kinds = [*[plain_product, quantized_product] * 4, *[product_with_bad_offsets] * on_gpu]
    cases = [
        [
            Case.draw(kind, draw, device)
            for kind in itertools.islice(itertools.cycle(kinds), CASES_IN_THREAD[device])
        ]
        for _ in range(THREADS)
    ]
    streams = [torch.cuda.Stream() if on_gpu else None for _ in range(THREADS)]
    if on_gpu:
        torch.cuda.synchronize()
    deadline = time.monotonic() + MAX_SECONDS

    def work(thread, calls):
        with torch.cuda.stream(streams[thread]) if on_gpu else nullcontext():
            for case in random.Random(thread + calls).choices(cases[thread], k=calls // THREADS):
                case.run()
                assert time.monotonic() < deadline

    def memory_after(calls):
        list(pool.map(work, range(THREADS), [calls] * THREADS))
        with pytest.raises(RuntimeError, match="offs") if on_gpu else nullcontext():
            raggedmm.raise_device_errors()
        return resident_bytes(), torch.cuda.memory_allocated() if on_gpu else 0

    with ThreadPoolExecutor(THREADS) as pool:
        warm = memory_after(CALLS[device] // 10)
        host, on_device = memory_after(CALLS[device])
    assert [
        (thread, index) for thread, own in enumerate(cases) for index, case in enumerate(own) if case.wrong
    ] == []
    for case in itertools.chain(*cases):
        case.out.assert_guards_intact()
    assert on_device == warm[1]
    assert host - warm[0] < 16 * 2**20  # under 100 bytes for each call on a GPU
