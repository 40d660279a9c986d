"""What only a GPU has: fusions, forced kernels, graphs, and sizes that need its memory."""

import dataclasses
import functools

import pytest
import raggedmm
import torch
from harness import FUSED_VARIANTS, assert_same, fusing, kernels_of, run_python
from layer_harness import TOLERANCES, UNGATED, Layer, assert_rows_close, assert_same_results
from raggedmm import Tuning
from test_layer import ACTIVATIONS, ORDERS

pytestmark = pytest.mark.gpu

UNFUSED = Tuning(fuse_activation=False)
BOTH = ("activation", "gradient")


class EveryHeight(Layer):
    def ids(self):
        sizes = torch.tensor([16 * steps - steps % 3 for steps in range(1, 17)] + [0, 1, 701])
        ids = torch.repeat_interleave(sizes)
        return ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, 2)


EVERY_HEIGHT = EveryHeight(tokens=1431, experts=19, hidden=328, features=328, bias_dtype=torch.float32)


def unfused_results(layer):
    with fusing():
        return dataclasses.replace(layer, tuning=UNFUSED).run("cuda")


@pytest.mark.parametrize("variant", FUSED_VARIANTS)
def test_every_fused_kernel_gives_the_bits_of_the_unfused_path(variant):
    _, dtype, layout, fusion, cluster = variant.split("_")
    for fields in (
        {},
        {"order": "interleaved"},
        {"activation": "relu2"},
        {"order": "two tensors", "is_list": True},
    ):
        layer = dataclasses.replace(
            EVERY_HEIGHT,
            dtype=torch.bfloat16 if dtype == "bf16" else torch.float16,
            layout="row" if (layout == "nt") == (fusion == "activation") else "column",
            tuning=UNFUSED,
            **fields,
        )
        with fusing():
            expected = layer.run("cuda") if fields else layer.check("cuda")
        for max_sms, schedule, gathers in [(2, "static", True), (4, "dynamic", False), (None, None, True)]:
            tuning = Tuning(
                variant=variant,
                max_sms=max_sms,
                schedule=schedule,
                fuse_gather=gathers and cluster == "single",
            )
            assert_same_results(dataclasses.replace(layer, tuning=tuning).run("cuda"), expected)


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "callable"])
def test_every_fusion_gives_the_same_bits(activation):
    for order in ORDERS[: 1 if activation in UNGATED else None]:
        layer = Layer(200, 4, 5, 2056, 136, order=order, bias_dtype=torch.bfloat16, **ACTIVATIONS[activation])
        expected = unfused_results(layer)
        for tuning in (Tuning(fuse_gather=True), Tuning(fuse_gather=False), Tuning(max_sms=1)):
            with fusing(*BOTH[: 1 if tuning.max_sms == 1 else 2]):
                assert_same_results(dataclasses.replace(layer, tuning=tuning).run("cuda"), expected)


@pytest.mark.parametrize(
    "fields", [{}, {"order": "interleaved", "layout": "column"}, {"order": "two tensors"}], ids=str
)
@pytest.mark.sm90
def test_which_kernels_a_call_takes(fields):
    transposed = ["sm90_bf16_nn_activation_single", "sm90_bf16_nn_single"]
    fused = [*(transposed if "layout" in fields else ["sm90_bf16_streaming"] * 2), "combine"]
    for tokens, kernels in [(1, fused), (16, ["sort", *fused])]:
        layer = Layer(tokens, top_k=4, experts=64, routing="skewed", **fields)
        function, keywords = layer.arguments(layer.leaves(layer.values()[0], "cuda"))
        assert kernels_of(functools.partial(function, **keywords)) == kernels
        assert "activation" in kernels_of(functools.partial(function, **keywords | {"tuning": UNFUSED}))


@pytest.mark.slow
def test_the_record_of_launches_agrees_with_the_profiler():
    layer = Layer(size_kind="counts list")
    function, keywords = layer.arguments(layer.leaves(layer.values()[0], "cuda"))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        recorded = kernels_of(functools.partial(function, **keywords))
        torch.cuda.synchronize()
    seen = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert len(recorded) == len(seen) > 3
    assert all(ours in raggedmm.variants() or ours in its for ours, its in zip(recorded, seen, strict=True))


@pytest.mark.parametrize(
    "fields", [{"tokens": 9000}, {"tokens": 9000, "size_kind": "counts"}, {"features": 84}], ids=str
)
def test_max_sms_holds_for_every_kernel_and_changes_no_bit(fields):
    layer = Layer(**{"tokens": 2000, "bias_dtype": torch.float32} | fields)
    with raggedmm.record_launches() as launches:
        limited = dataclasses.replace(layer, tuning=Tuning(max_sms=6)).run("cuda")
    assert_same_results(limited, layer.run("cuda"))
    assert {"gather", "combine", "dot"} <= {each.kernel for each in launches}
    assert max(each.blocks for each in launches) == 6


@pytest.mark.slow
@pytest.mark.sm90
def test_backward_runs_only_the_products_that_it_needs():
    layer = Layer()
    for wanted, products in [
        (["weights"], 1),
        (["down"], 1),
        (["x"], 2),
        (["x", "weights", "gate", "down"], 4),
    ]:
        leaves = {
            name: leaf.requires_grad_(name in wanted)
            for name, leaf in layer.leaves(layer.values()[0], "cuda").items()
        }
        function, keywords = layer.arguments(leaves)
        kernels = kernels_of(function(**keywords).sum().backward)
        assert sum(name in raggedmm.variants() for name in kernels) == products
        assert kernels.count("activation") == (wanted == ["down"])


@pytest.mark.parametrize(
    "fields",
    [{"tokens": 1}, {"tokens": 3, "experts": 40}, {"tokens": 9000}, {"is_callable": True}, {"is_list": True}],
    ids=str,
)
def test_a_graph_of_both_passes_replays_with_new_routing(fields):
    layer = Layer(routing="skewed", **fields)
    function, keywords = layer.arguments(layer.leaves(layer.values()[0], "cuda"))
    down = keywords["down"]
    leaves = [
        each.requires_grad_()
        for each in (keywords["x"], keywords["topk_weights"], down[1] if layer.is_list else down)
    ]

    def step():
        with torch.no_grad():
            inferred = function(**keywords)
        out = function(**keywords)
        return inferred, out.detach(), *torch.autograd.grad(out, leaves, inferred)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for lowest, highest in [(0, layer.experts), (1, 2), (-3, 2 * layer.experts), (-1, 0)]:
        keywords["topk_ids"].random_(lowest, highest)
        graph.replay()
        for actual, expected in zip(captured, step(), strict=True):
            assert_same(actual, expected)


@pytest.mark.slow
def test_a_process_s_first_call_can_be_captured_in_a_graph():
    run_python("""
import raggedmm, torch
shapes = (9, 64), (4, 128, 64), (4, 64, 64)
x, gate_up, down = (torch.randn(shape, device="cuda").bfloat16() for shape in shapes)
ids = torch.randint(4, (9, 2), device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = raggedmm.moe_experts(x, ids, None, gate_up, down)
graph.replay()
assert out.any() and out.equal(raggedmm.moe_experts(x, ids, None, gate_up, down))
""")


@pytest.mark.slow
@pytest.mark.parametrize("fuse_gather", [False, True])
def test_repeated_steps_give_the_same_bits(fuse_gather):
    layer = Layer(3000, 8, 48, 1024, 512, routing="skewed", tuning=Tuning(fuse_gather=fuse_gather))
    function, keywords = layer.arguments(layer.leaves(layer.values()[0], "cuda"))
    leaves = [keywords[name].requires_grad_() for name in ("x", "topk_weights", "gate_up", "down")]

    def step(**changes):
        out = function(**keywords | changes)
        return out, *torch.autograd.grad(out, leaves, leaves[0].detach())

    with fusing():
        first = step(tuning=UNFUSED)
    with fusing(*BOTH):
        assert sum((a != b).any() for _ in range(300) for a, b in zip(step(), first, strict=True)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 8])
def test_kernels_that_start_early_see_what_earlier_ones_wrote(tokens):
    """Each call's input, routing and weights come from kernels just before it, and buffers are used again."""
    layer = Layer(tokens, 6, 32, 1024, 512, routing="skewed", bias_dtype=torch.float32)
    function, keywords = layer.arguments(layer.leaves(layer.values()[0], "cuda"))
    ids = torch.randint(-1, layer.experts, (100, tokens, layer.top_k), device="cuda")

    def chain(tuning):
        outs = []
        for each in ids:
            keywords["down"].neg_()
            outs.append(function(**keywords | {"topk_ids": each.clone(), "tuning": tuning}))
            outs.append(function(**keywords | {"x": outs[-1], "topk_ids": each, "tuning": tuning}))
        return torch.stack(outs)

    graph = torch.cuda.CUDAGraph()
    with fusing("activation"), torch.cuda.graph(graph):
        actual = chain(None)
    with fusing():
        expected = chain(UNFUSED)
    for _ in range(20):
        graph.replay()
        assert_same(actual, expected)


def test_bad_offsets_are_clamped_and_reported():
    layer = Layer(size_kind="offs", routing="skewed")
    function, keywords = layer.arguments(layer.leaves(layer.values()[0], "cuda"))
    actual, expected = (
        function(**keywords | {"offs": torch.tensor(ends, device="cuda")})
        for ends in ([9, 4, 30, 999, -1], [9, 9, 30, 50, 50])
    )
    assert_same(actual, expected)
    with pytest.raises(RuntimeError, match="offs decreased or left the tensor"):
        raggedmm.raise_device_errors()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden", "features"), [(2**19 + 2**15, 1, 4096, 64), (2**17 + 2**15, 4, 64, 4096)]
)
@pytest.mark.parametrize("tuning", [Tuning(fuse_gather=True), UNFUSED], ids=["fused", "unfused"])
def test_more_than_two_to_the_31_elements(tokens, top_k, hidden, features, tuning):
    """Only the last tokens use the last expert, so its rows lie past 2^31, and a small batch checks them."""
    layer = Layer(200, top_k, 3, hidden, features, routing="one expert", tuning=tuning)
    values, grad = layer.values()
    expected = layer.check("cuda")
    function, keywords = layer.arguments(layer.leaves(values, "cuda"))

    def padded(tensor, fill):
        return torch.cat((tensor.new_full((tokens - layer.tokens, tensor.shape[1]), fill), tensor))

    for name, fill in (("x", 1), ("topk_weights", 1), ("topk_ids", 0)):
        keywords[name] = padded(keywords[name], fill)
    leaves = [keywords[name].requires_grad_() for name in ("x", "topk_weights", "down")]
    with fusing(*() if tuning == UNFUSED else BOTH):
        out = function(**keywords)
        grad_x, grad_weights, grad_down = torch.autograd.grad(out, leaves, padded(grad.to(out), 0))
    for name, actual in (("out", out), ("x", grad_x), ("weights", grad_weights)):
        assert_same(actual[-layer.tokens :], expected[name])
    assert (out[: -layer.tokens] == out[0]).all()
    assert_rows_close(grad_down, expected["down"], TOLERANCES[layer.dtype])
    del out, grad_x, leaves, keywords
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    "fields",
    [{}, {"order": "interleaved", "layout": "column"}, {"order": "two tensors"}, {"is_list": True}],
    ids=str,
)
@pytest.mark.sm90
def test_inference_copies_no_weights_and_stores_no_preactivations(fields):
    layer = Layer(512, 4, 8, 256, 2048, **fields)
    function, keywords = layer.arguments(layer.leaves(layer.values()[0], "cuda"))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    with fusing("activation"):
        function(**keywords)
    activations = 2 * layer.tokens * layer.top_k * layer.features
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before < 1.5 * activations
