"""The whole block: router, experts and shared expert."""

import dataclasses
import functools
import re

import pytest
import raggedmm
import torch
from block_harness import DEEPSEEK, Block
from harness import NAN, assert_same, kernels_of, placed, run_python
from layer_harness import TOLERANCES, activate, assert_rows_close
from raggedmm import LoRA, Tuning, moe_block
from torch.utils.flop_counter import FlopCounterMode

BF16 = torch.bfloat16
FORMS = [
    {},
    {"tokens": 1, "keywords": DEEPSEEK, "has_gate": False},
    {"tokens": 16, "dtype": torch.float16, "hidden": 1040, "experts": 20, "keywords": {"normalize": False}},
    {"tokens": 70, "shared": 13, "hidden": 37, "dtype": torch.float32},
    {"shared": None, "has_biases": False, "keywords": {"logits_dtype": BF16, "score": "sqrt_softplus"}},
    {"tokens": 5, "experts": 1, "top_k": 1, "shared": 5, "hidden": 36},
    {"tokens": 3, "top_k": 8, "shared": 0},
    {"tokens": 0},
]
FORMATS = [
    (None, None),
    ("fp8_1x128", "fp8_128x128"),
    (None, "mxfp4"),
    (None, "fp8_row"),
    ("fp8_row", "fp8_row"),
]


@pytest.mark.parametrize("fields", FORMS, ids=str)
def test_the_block_and_its_gradients(fields, device):
    Block(**fields).check(device)


@pytest.mark.parametrize("formats", FORMATS, ids=str)
def test_a_token_has_the_same_bits_in_any_batch(formats, device):
    Block(150, formats=formats, keywords=DEEPSEEK).check_any_batch(device, (1, 2, 16, 17, 70))


@pytest.mark.gpu
@pytest.mark.parametrize("formats", FORMATS[:3], ids=str)
@pytest.mark.parametrize(
    ("experts", "top_k", "hidden"),
    [(128, 8, 2048), (32, 4, 2880), (256, 8, 7168), (1024, 10, 1024), (24, 24, 4128)],
)
def test_real_widths_give_the_same_bits_in_any_batch(experts, top_k, hidden, formats):
    block = Block(
        2200, experts, top_k, hidden, 128, 256, formats=formats, keywords=DEEPSEEK if top_k == 8 else {}
    )
    block.check_any_batch("cuda", (1, 7, 16, 17, 40, 64, 65, 300))


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize(
    ("formats", "name"), list(zip(FORMATS, ("bf16", "fp8", "w4a16"), strict=False)), ids=str
)
def test_a_few_tokens_take_one_launch_for_the_router_and_none_for_the_shared_expert(formats, name):
    layer = [*["quantize"] * bool(formats[0]), *[f"sm90_{name}_streaming"] * 2, "combine"]
    for tokens, first in [(1, ["router"]), (10, ["router", "sort"])]:
        arguments = Block(tokens, formats=formats).arguments("cuda")
        assert kernels_of(functools.partial(moe_block, **arguments)) == [*first, *layer]


@pytest.mark.gpu
def test_the_router_counts_for_the_sort_of_a_large_batch():
    arguments = Block(9000).arguments("cuda")
    kernels = kernels_of(functools.partial(moe_block, **arguments))
    assert "sort" in kernels
    assert "count" not in kernels
    expected = moe_block(**arguments | {"x": arguments["x"].clone().requires_grad_()})
    for tuning in (None, Tuning(max_sms=6)):
        assert_same(moe_block(**arguments, tuning=tuning), expected)


@pytest.mark.parametrize("formats", FORMATS[1:3], ids=str)
def test_quantized_experts_are_near_their_values_and_train_to_the_same_bits(formats, device):
    arguments, plain = Block(formats=formats).arguments(device), Block().arguments(device)
    values = {name: arguments[name].dequantize() for name in ("gate_up", "down")}
    values["shared"] = [each.dequantize() for each in arguments["shared"]]
    for own in (arguments, arguments | {"shared": values["shared"]}):
        out = moe_block(**own)
        assert_rows_close(out, moe_block(**plain | values), 0.12 if formats[0] else TOLERANCES[BF16])
        assert_same(moe_block(**own | {"x": own["x"].clone().requires_grad_()}), out)


def test_the_shared_expert_may_have_two_tensors_and_follows_the_order(device):
    arguments = Block().arguments(device)
    expected, (gate_up, down) = moe_block(**arguments), arguments["shared"]
    assert_same(moe_block(**arguments | {"shared": (gate_up.chunk(2), down)}), expected)
    swapped = {"gate_up": arguments["gate_up"].roll(64, 1), "gate_up_order": "up_first"}
    for shared in (gate_up.roll(32, 0), gate_up.chunk(2)):
        for needs_grad in (False, True):
            arguments["x"].requires_grad_(needs_grad)
            assert_same(moe_block(**arguments | swapped | {"shared": (shared, down)}), expected)


@pytest.mark.parametrize("layout", ["column", "misaligned", "spread"])
def test_any_strides(layout, device):
    arguments = Block(tokens=5).arguments(device)
    moved = {name: placed(arguments[name], BF16, device, layout) for name in ("x", "router", "shared_gate")}
    moved["shared"] = [placed(each, BF16, device, layout) for each in arguments["shared"]]
    assert_same(moe_block(**arguments | moved), moe_block(**arguments))


def test_a_nan_stays_in_its_token(device):
    for tokens in (9, 100):
        arguments = Block(tokens, keywords=DEEPSEEK).arguments(device)
        arguments["x"][7, 3] = NAN
        assert moe_block(**arguments).isnan().any(1).nonzero().tolist() == [[7]]


def test_an_fp32_router_is_multiplied_in_fp32(device):
    arguments = Block().arguments(device)
    router = torch.randn(8, 96, device=device)
    _, logits, _ = moe_block(**arguments | {"router": router}, return_routing=True)
    torch.testing.assert_close(
        logits,
        (arguments["x"].double() @ router.double().mT + arguments["router_bias"]).float(),
        rtol=0,
        atol=1e-4,
    )


def test_the_keywords_of_the_layer(device):
    arguments = Block(shared=None).arguments(device)
    routing = moe_block(**arguments, return_routing=True)[2]
    x, gate_up, down = (arguments[name] for name in ("x", "gate_up", "down"))
    for keywords in (
        {"weight_on_input": True, "activation": "gpt_oss", "down_bias": torch.randn(8, 96, device=device)},
        {"down_lora": LoRA(down[:, :4], gate_up[:, :96, :4], 0.5), "addend": x.flip(0)},
        {"activation": lambda pre: activate("geglu", *pre.chunk(2, 1))},
    ):
        assert_same(
            moe_block(**arguments, **keywords),
            raggedmm.moe_experts(x, *routing[:2], gate_up, down, **keywords),
        )


def test_a_callable_activation_serves_the_shared_expert_too(device):
    arguments = Block().arguments(device) | {"addend": torch.randn(21, 96).to(device, BF16)}
    found = moe_block(**arguments, activation=lambda pre: activate("reglu2", *pre.float().chunk(2, 1)))
    assert_same(found, moe_block(**arguments, activation="reglu2"))


@pytest.mark.parametrize("tokens", [1, 9, 40])
def test_ranks_share_a_block_in_place_and_in_one_workspace(tokens, device):
    arguments = Block(tokens, dtype=torch.float32 if tokens == 9 else BF16).arguments(device)
    expected, total = moe_block(**arguments), torch.zeros_like(arguments["x"])
    for rank in range(2):
        own = arguments | {name: arguments[name][rank::2] for name in ("gate_up", "down")}
        own["expert_map"] = torch.tensor(
            [expert // 2 if expert % 2 == rank else -1 for expert in range(8)], device=device
        )
        own |= {"shared": None, "shared_gate": None} if rank else {}
        workspace = torch.empty(raggedmm.workspace_bytes(moe_block, **own), dtype=torch.uint8, device=device)
        assert moe_block(**own, addend=total, out=total, workspace=workspace) is total
    assert_rows_close(total, expected, TOLERANCES[total.dtype])
    assert_same(moe_block(**arguments, out=arguments["x"]), expected)


def test_gradient_buffers_and_autocast(device):
    def step(**keywords):
        arguments = Block(dtype=torch.float32).arguments(device)
        leaves = [arguments[name].requires_grad_() for name in ("down", "router")]
        with torch.autocast(device, BF16):
            out = moe_block(**arguments, **keywords)
        assert out.dtype == BF16
        out.sum().backward()
        return [each.grad for each in leaves]

    buffer = torch.zeros(8, 96, 64, device=device)
    expected, found = step(), step(grad_buffers=(None, buffer))
    assert found[0] is None
    assert_same(buffer, expected[0])
    assert_same(found[1], expected[1])


@pytest.mark.slow
@pytest.mark.parametrize("formats", FORMATS[::2][:2], ids=str)
def test_compile(formats, device):
    torch.compiler.reset()
    arguments = Block(formats=formats).arguments(device)
    compiled = torch.compile(moe_block, fullgraph=True, backend="aot_eager", dynamic=False)
    expected = moe_block(**arguments)
    assert_same(compiled(**arguments, return_routing=True)[0], expected)
    assert_same(compiled(**arguments, out=torch.empty_like(expected)), expected)
    leaves = [arguments[name].requires_grad_() for name in ("x", "router", "shared_gate")]
    for each in zip(
        *(torch.autograd.grad(own(**arguments), leaves, expected) for own in (compiled, moe_block)),
        strict=True,
    ):
        assert_rows_close(*each, TOLERANCES[BF16])


def test_an_exported_block_has_gradients(device):
    arguments = Block().arguments(device)

    class Module(torch.nn.Module):
        def forward(self, x):
            return moe_block(**arguments | {"x": x})

    exported, x = torch.export.export(Module(), (arguments["x"],)).module(), arguments["x"].requires_grad_()
    assert_same(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (exported, Module())))


def test_flops_are_counted(device):
    with FlopCounterMode(display=False) as counter:
        moe_block(**Block().arguments(device))
    assert counter.get_total_flops() == 2 * 21 * 96 * (8 + 1 + 3 * 32 + 3 * 3 * 64)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("formats", FORMATS[:3], ids=str)
@pytest.mark.parametrize("tokens", [1, 8, 100])
def test_kernels_that_start_early_see_what_earlier_ones_wrote(tokens, formats):
    """In a graph, each call's input comes from the one before, and all share one workspace."""
    arguments = Block(tokens, 64, 6, 2048, 384, 256, formats=formats).arguments("cuda")
    workspace = torch.empty(
        raggedmm.workspace_bytes(moe_block, **arguments), dtype=torch.uint8, device="cuda"
    )

    def chain(**keywords):
        outs = [arguments["x"]]
        for _ in range(20):
            arguments["router"].neg_()
            outs.append(moe_block(**arguments | {"x": outs[-1].sin()}, **keywords))
            outs.append(moe_block(**arguments | {"x": outs[-1]}, addend=outs[0], **keywords))
        return torch.stack(outs)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = chain(workspace=workspace)
    expected = chain(tuning=Tuning(fuse_activation=False, max_sms=4))
    assert expected.isfinite().all()
    for _ in range(20):
        graph.replay()
        assert_same(actual, expected)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_process_s_first_call_can_be_captured_in_a_graph():
    run_python("""
import raggedmm, torch
shapes = (9, 64), (4, 64), (4, 128, 64), (4, 64, 64)
tensors = [torch.randn(shape, device="cuda").bfloat16() for shape in shapes]
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = raggedmm.moe_block(*tensors, top_k=2)
graph.replay()
assert out.any() and out.equal(raggedmm.moe_block(*tensors, top_k=2))
""")


def ones(*shape, dtype=BF16):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"groups": 3}, ValueError, "groups is 3, expected a divisor of the 8 experts"),
        ({"groups": 4}, ValueError, "top_k is 3, expected 1 to 2, the experts of the top_groups"),
        ({"top_k": None}, TypeError, "top_k is NoneType"),
        ({"groups": None}, TypeError, "groups is NoneType"),
        ({"router": None}, TypeError, "router is NoneType"),
        ({"router": ones(8, 95)}, ValueError, "router has shape [8, 95], expected [8, 96]"),
        ({"router": ones(8, 96, dtype=torch.float16)}, ValueError, "router has dtype float16"),
        ({"router": ones(9, 96)}, ValueError, "router has 9 rows, expected 8"),
        ({"router_bias": ones(7)}, ValueError, "router_bias has shape [7], expected [8]"),
        ({"expert_map": ones(9, dtype=torch.int32)}, ValueError, "expert_map has 9 entries, expected 8"),
        ({"logits_dtype": torch.int32}, ValueError, "logits_dtype is torch.int32"),
        ({"shared": ones(64, 96)}, TypeError, "shared is Tensor, expected a pair"),
        ({"shared": (ones(64, 96), None)}, TypeError, "shared down is NoneType"),
        ({"shared": (ones(62, 96), ones(96, 32))}, ValueError, "shared gate_up has shape"),
        ({"shared": None}, ValueError, "shared_gate is given without shared"),
        ({"shared_gate": ones(2, 96)}, ValueError, "shared_gate has shape [2, 96], expected [1, 96]"),
        ({"topk_ids": None}, TypeError, "topk_ids is given"),
    ],
)
def test_bad_input_is_refused_by_name(change, error, message, needs_grad):
    arguments = dataclasses.replace(Block(), has_biases=False).arguments("cpu")
    arguments["x"].requires_grad_(needs_grad)
    with pytest.raises(error, match=re.escape(message)):
        moe_block(**arguments | change)
