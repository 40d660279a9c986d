"""The layer over weights whose columns are reordered, against the same layer over weights that are not."""

import re

import pytest
import torch
from layer_harness import TOLERANCES, assert_rows_close
from raggedmm import LoRA, grouped_mlp, moe_block, moe_experts, quantize

EXPERTS, HIDDEN, FEATURES, TOKENS = 4, 64, 32, 12


def reordered(device, dtype=torch.float32, parts=1, height=2):
    """The keywords for plain weights, and those for the same ones reordered."""
    torch.manual_seed(0)
    shapes = [(height * FEATURES // parts, HIDDEN)] * parts + [(HIDDEN, FEATURES)]
    plain = [(torch.randn(EXPERTS, *each) / 6).to(device, dtype) for each in shapes]
    orders = [torch.rand(EXPERTS, each[1]).argsort().to(device) for each in shapes]
    stored = [each.take_along_dim(order[:, None], 2) for each, order in zip(plain, orders, strict=True)]

    def split(items):
        return items[0] if parts == 1 else tuple(items[:2]), items[-1]

    keywords = [dict(zip(("gate_up", "down"), split(each), strict=True)) for each in (plain, stored)]
    return keywords[0], keywords[1] | {"column_order": split([each.int() for each in orders])}


def routed(device, dtype=torch.float32):
    ids = torch.randint(-1, EXPERTS, (TOKENS, 2), device=device)
    return torch.randn(TOKENS, HIDDEN).to(device, dtype), ids, torch.rand(TOKENS, 2, device=device)


def assert_same_step(layer, leaves, plain, stored, other_layer=None):
    results = []
    for function, keywords in ((layer, plain), (other_layer or layer, stored)):
        out = function(**keywords)
        results.append([out, *torch.autograd.grad(out.float().square().sum(), leaves)])
    for expected, actual in zip(*results, strict=True):
        error = (actual - expected).float().norm() / expected.float().norm()
        assert error < max(TOLERANCES[out.dtype], 1e-4)


@pytest.mark.parametrize(
    "keywords",
    [
        *[{"activation": each} for each in ("geglu", "geglu_tanh", "relu2", "silu", "gelu", "gelu_tanh")],
        {"limit": 0.5},
        {"weight_on_input": True},
    ],
    ids=str,
)
def test_each_activation_is_the_library_s(keywords, device):
    plain, stored = reordered(device, height=2 if "glu" in keywords.get("activation", "swiglu") else 1)
    x, ids, weights = routed(device)
    leaves = [x.requires_grad_(), weights.requires_grad_()]
    assert_same_step(lambda **own: moe_experts(x, ids, weights, **own, **keywords), leaves, plain, stored)


@pytest.mark.parametrize(
    ("parts", "is_compiled"), [(1, False), pytest.param(2, True, marks=pytest.mark.slow)]
)
def test_adapters_keep_the_model_s_order_over_int4(parts, is_compiled, device):
    plain, stored = reordered(device, torch.bfloat16, parts)
    for keywords in (plain, stored):  # With one group in a row, the order changes no value.
        keywords["down"] = quantize(keywords["down"], "int4", group_size=FEATURES)
    x, ids, weights = routed(device, torch.bfloat16)
    shapes = [(8, HIDDEN), (2 * FEATURES, 8), (8, FEATURES), (HIDDEN, 8)]
    factors = [(torch.randn(EXPERTS, *each, device=device) / 4).requires_grad_() for each in shapes]

    def layer(**own):
        return moe_experts(
            x, ids, weights, **own, gate_up_lora=LoRA(*factors[:2]), down_lora=LoRA(*factors[2:])
        )

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else None
    assert_same_step(layer, [x.requires_grad_(), *factors], plain, stored, compiled)


def test_sorted_rows_slabs_and_the_block(device):
    plain, stored = reordered(device)
    x, counts = routed(device)[0].requires_grad_(), torch.tensor([3, 0, 2, 1], device=device)
    router = torch.randn(EXPERTS, HIDDEN, device=device)
    shared = plain["gate_up"][0], plain["down"][0]
    for layer in (
        lambda **own: grouped_mlp(x, **own, counts=[3, 0, 5, 1]),
        lambda **own: grouped_mlp(x, **own, offs=counts.cumsum(0)),
        lambda **own: grouped_mlp(x.view(EXPERTS, 3, HIDDEN), **own, counts=counts),
        lambda **own: moe_block(x, router, **own, top_k=2, shared=shared),
    ):
        assert_same_step(layer, [x], plain, stored)
        with torch.no_grad():
            assert_rows_close(layer(**stored).view_as(x), layer(**plain).view_as(x).cpu(), 1e-4)
    assert moe_experts(x[:0], counts[:0, None], None, **stored).shape == (0, HIDDEN)


@pytest.mark.gpu
def test_in_a_graph():
    stored, inputs = reordered("cuda", torch.bfloat16)[1], routed("cuda", torch.bfloat16)
    expected, graph = moe_experts(*inputs, **stored), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = moe_experts(*inputs, **stored)
    graph.replay()
    assert actual.equal(expected)


ORDER = torch.arange(HIDDEN).expand(EXPERTS, -1)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"column_order": ORDER}, TypeError, "column_order is Tensor, expected a pair"),
        ({"column_order": (None, [0])}, TypeError, "column_order[1] is list, expected a Tensor"),
        ({"column_order": ((ORDER, ORDER), None)}, ValueError, "or a pair if gate_up is one"),
        ({"column_order": (None, ORDER)}, ValueError, "column_order[1] has shape [4, 64] and dtype"),
        ({"column_order": (ORDER + 1, None)}, ValueError, "column_order[0] repeats or lacks a column"),
        ({"activation": "gpt_oss"}, ValueError, "activation is 'gpt_oss' and column_order is given"),
        ({"gate_up_order": "interleaved"}, ValueError, "expected no gate_up_order or alpha"),
        ({"limit": -1.0}, ValueError, "limit is -1.0, expected a positive number"),
    ],
)
def test_bad_input(keywords, error, message):
    with pytest.raises(error, match=re.escape(message)):
        moe_experts(*routed("cpu"), **reordered("cpu")[1] | keywords)
