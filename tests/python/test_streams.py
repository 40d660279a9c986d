"""Graphs, streams, threads and devices: a call only enqueues kernels, and shares nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import raggedmm
import torch
from harness import Guarded, Product, assert_same, exact, reference, run_python, size_arguments
from raggedmm import Tuning, _native
from raggedmm._bridge.tuning import plain_form

BF16 = torch.bfloat16
SCHEDULES = [Tuning(schedule="static"), Tuning(schedule="dynamic")]


def on_gpu(*values):
    return [each.to("cuda", BF16) for each in values]


def ends_of(sizes):
    return size_arguments(sizes, "offs", "cuda")["offs"]


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.gpu
@pytest.mark.parametrize("tuning", SCHEDULES)
def test_a_graph_replays_with_other_sizes_and_data(tuning):
    x, w = on_gpu(exact(512, 256), exact(4, 256, 256))
    offs = ends_of([128] * 4)

    def both():
        return [raggedmm.grouped_mm(a, b, offs=offs, tuning=tuning) for a, b in [(x, w), (x.mT, x)]]

    graph, (y, grad) = capture(both)
    for sizes in ([512, 0, 0, 0], [0, 0, 0, 0], [1, 0, 255, 3]):
        values = exact(512, 256)
        x.copy_(values)
        offs.copy_(ends_of(sizes))
        graph.replay()
        assert_same(y, reference(values, w.cpu().double(), sizes))
        assert_same(grad, reference(values.mT, values, sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [2, 3000])
def test_a_graph_freezes_listed_sizes_and_outlives_other_calls(groups):
    sizes = [1, 2] * (groups // 2)
    values = exact(sum(sizes), 16), exact(groups, 16, 16)
    x, w = on_gpu(*values)
    listed = list(sizes)
    graph, y = capture(lambda: raggedmm.grouped_mm(x, w, counts=listed))
    listed.reverse()
    raggedmm.grouped_mm(x, w, counts=listed)
    Product("rows", [64] * 1024, tuning=SCHEDULES[1]).check("cuda")
    torch.cuda.empty_cache()
    canaries = [torch.full((size,), 7, device="cuda") for size in (64, 2048, 2**20)]
    graph.replay()
    assert_same(y, reference(*values, sizes))
    assert all((canary == 7).all() for canary in canaries)
    del graph
    assert_same(raggedmm.grouped_mm(x, w, counts=sizes), y)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_process_s_first_call_can_be_captured():
    run_python("""
import torch, raggedmm
x, w = torch.ones(8, 64, device="cuda").bfloat16(), torch.ones(2, 64, 64, device="cuda").bfloat16()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = raggedmm.grouped_mm(x, w, offs=[3, 8])
graph.replay()
assert (y == 64).all()
""")


@pytest.mark.gpu
def test_a_training_step_never_waits_for_the_gpu():
    x, w, bias = (each.requires_grad_() for each in on_gpu(exact(96, 64), exact(2, 64, 64), exact(2, 64)))
    offs = ends_of([30, 66])

    def step():
        for sizes in (offs, [30, 96]):
            torch.autograd.grad(raggedmm.grouped_mm(x, w, offs=sizes, bias=bias).sum(), (x, w, bias))

    step()
    torch.cuda._sleep(10**9)
    step()
    assert not torch.cuda.current_stream().query()


@pytest.mark.gpu
@pytest.mark.parametrize("tuning", SCHEDULES)
def test_a_call_needs_at_most_a_mebibyte_beyond_its_output(tuning):
    x, w = on_gpu(exact(4096, 512), exact(8, 512, 512))
    offs = ends_of([512] * 8)
    for a, b in [(x, w), (x, w.mT), (x.mT, x), (w, x.mT), (w.mT, w), (w.mT, w.mT)]:
        torch.cuda.reset_peak_memory_stats()
        result = raggedmm.grouped_mm(a, b, offs=offs if a.dim() + b.dim() < 6 else None, tuning=tuning)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 2**20
        del result


@pytest.mark.gpu
def test_a_poisoned_workspace_of_exactly_the_planned_size_serves_calls_in_a_row():
    values = exact(600, 256), exact(4, 256, 512)
    x, w, out = on_gpu(*values, torch.zeros(600, 512))

    def call(weights, sizes, workspace):
        slots = {"mat_a": x, "mat_b": weights, "out": out, "counts": sizes, "workspace": workspace}
        return _native.grouped_mm(slots | {"tuning": plain_form(SCHEDULES[1])})

    for weights in (w, list(w)):
        with pytest.raises(ValueError, match=r"workspace_bytes is 1, expected at least \d+") as refusal:
            call(weights, [1] * 4, x.new_empty(1, dtype=torch.uint8))
        buffer = Guarded((1, int(str(refusal.value).split()[-1]) // 4), torch.int32, "cuda")
        workspace = buffer.tensor[0].view(torch.uint8)
        with pytest.raises(ValueError, match=f"workspace_bytes is {len(workspace) - 1}"):
            call(weights, [1] * 4, workspace[:-1])
        buffer.assert_untouched()
        for sizes in ([600, 0, 0, 0], [1, 300, 0, 299]):
            assert call(weights, sizes, workspace) is None
            assert_same(out, reference(*values, sizes))
        buffer.assert_guards_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("tuning", SCHEDULES)
def test_a_kernel_that_starts_early_waits_for_its_offsets_and_operands(tuning):
    """A slow product on one SM lets the next one start at once, and only then writes what that one reads."""
    depth = 2**17
    long_row = torch.ones(depth, 8, dtype=BF16, device="cuda")
    values = exact(256, 64), exact(2, 64, 64)
    x, w = on_gpu(*values)
    # As FP32, the bias holds the bits of the new offsets. The product adds zero to them.
    new_offs = torch.tensor([[1, 256, 0, 0, 0, 0, 0, 0]], dtype=torch.int32, device="cuda")
    zeros = torch.zeros_like(long_row)
    offs, whole = torch.empty(1, 1, 8, dtype=torch.int32, device="cuda"), ends_of([depth])
    for _ in range(5):
        offs.fill_(256)
        slow = {"offs": whole, "tuning": Tuning(max_sms=1, schedule="static")}
        raggedmm.grouped_mm(
            long_row[:, :1].mT, zeros, bias=new_offs.view(torch.float32), out=offs.view(torch.float32), **slow
        )
        assert_same(
            raggedmm.grouped_mm(x, w, offs=offs[0, 0, :2], tuning=tuning), reference(*values, [1, 255])
        )


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("tuning", SCHEDULES)
def test_a_chain_of_unsynchronised_calls_that_reuse_their_buffers(tuning):
    """Each group's weights rotate the columns by a different step, so one stale read shows at the end."""
    start = exact(256, 256)
    (w,) = on_gpu(torch.stack([torch.eye(256).roll(step, dims=1) for step in (1, 3)]))
    buffers = on_gpu(start, start)
    splits = [ends_of([64, 192]), ends_of([200, 56])]
    for call in range(1000):
        raggedmm.grouped_mm(
            buffers[call % 2], w, offs=splits[call % 2], out=buffers[1 - call % 2], tuning=tuning
        )
    parts = zip(start.split([64, 136, 56]), (1000, 2000, 3000), strict=True)
    assert_same(buffers[0], torch.cat([part.roll(steps, dims=1) for part, steps in parts]))


@pytest.mark.gpu
@pytest.mark.parametrize("tuning", SCHEDULES)
def test_two_streams_finish_while_a_third_kernel_holds_half_the_sms(tuning):
    values = [(exact(3000, 256), exact(2, 256, 2048), sizes) for sizes in ([9, 2991], [1500, 1400])]
    calls = [(*on_gpu(x, w), ends_of(sizes)) for x, w, sizes in values]
    large = torch.zeros(2, 4096, 4096, dtype=BF16, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        raggedmm.grouped_mm(large, large, tuning=Tuning(max_sms=66))
    results = []
    for x, w, offs in calls:
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(raggedmm.grouped_mm(x, w, offs=offs, tuning=tuning))
    torch.cuda.synchronize()
    for result, operands in zip(results, values, strict=True):
        assert_same(result, reference(*operands))


def test_many_threads(device):
    def work(index):
        x, w, sizes = operands[index]
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            a, b = x.to(device, BF16), w.to(device, BF16)
            results = [raggedmm.grouped_mm(a, b, counts=sizes) for _ in range(20)]
            with pytest.raises(ValueError, match=rf"counts\[0\] is {-1 - index},"):
                raggedmm.grouped_mm(a, b, counts=[-1 - index, 0])
            return torch.stack(results).cpu()

    operands = [(exact(300, 64), exact(2, 64, 72), [30 * index, 60]) for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        for results, each in zip(pool.map(work, range(8)), operands, strict=True):
            assert_same(results, reference(*each).expand_as(results))


@pytest.mark.gpu
def test_a_thread_that_has_never_touched_cuda():
    values = exact(40, 80), exact(1, 80, 24)
    x, w, out = on_gpu(*values, torch.zeros(40, 24))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(raggedmm.grouped_mm, x, w, offs=ends_of([40]), out=out).result()
    assert_same(out, reference(*values, [40]))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_several_devices_in_one_process():
    for index in (0, 1, 0):
        Product("rows", [100, 300]).check(f"cuda:{index}")
        assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="mat_b is on cuda:1, expected cuda:0"):
        raggedmm.grouped_mm(torch.ones(1, 8, 8, device="cuda:0"), torch.ones(1, 8, 8, device="cuda:1"))
