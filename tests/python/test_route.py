"""route, its gradient, and the two ways to balance the experts."""

import math
import re

import pytest
import raggedmm
import torch
from block_harness import DEEPSEEK, SCORES, check_routing, chosen_ids, weights_of
from harness import NAN, assert_same, kernels_of, placed
from raggedmm import balancing_loss, route, update_choice_bias

SHAPES = [
    (0, 4, 2),
    (3, 1, 1),
    (1, 128, 8),
    (70, 33, 5),
    (5, 1024, 10),
    (4, 70, 70),
    (2, 4096, 40),
    (300, 8, 8),
]
RULES = [
    {"groups": 8, "top_groups": 4},
    {"groups": 3, "top_groups": 1, "group_rank": 1, "normalize": False},
    {"groups": 48, "top_groups": 3, "group_rank": 3, "scale": -0.5},
    {"groups": 96, "top_groups": 6},
    {"groups": 2, "top_groups": 2, "scale": 0},
]


def coarse(*shape):
    """With many ties, and no values so near that FP32 could rank them otherwise."""
    return torch.randint(-24, 24, shape, generator=torch.Generator().manual_seed(shape[0])) / 8


def check_shape(tokens, experts, top_k, device):
    for score in SCORES:
        check_routing(coarse(tokens, experts), top_k, device, score=score)


def check_rule(rule, device):
    torch.manual_seed(0)
    for score in SCORES:
        check_routing(torch.randn(9, 96), 6, device, score=score, choice_bias=torch.randn(96) / 20, **rule)


def check_gradient(score, normalize, device):
    torch.manual_seed(0)
    logits, grad = 3 * torch.randn(11, 44), torch.randn(11, 35)
    logits[0, :20] = -200
    rule = {"score": score, "normalize": normalize, "scale": 1.5}
    own, exact = logits.to(device).requires_grad_(), logits.detach().double().requires_grad_()
    routing = route(own, 35, choice_bias=torch.randn(44, device=device), **rule)
    (found,) = torch.autograd.grad(routing.weights, own, placed(grad, torch.float32, device, "spread"))
    (expected,) = torch.autograd.grad(weights_of(exact, routing.ids.cpu(), **rule), exact, grad.double())
    torch.testing.assert_close(found.cpu().double(), expected, rtol=1e-4, atol=1e-6)


def check_odd_logits(device):
    logits = coarse(8, 64)
    logits[1] = NAN
    logits[2, 9] = NAN
    logits[3, 40] = math.inf
    logits[4, 3:] = -math.inf
    logits[5] = -math.inf
    logits[6] = torch.tensor([0.0, -0.0]).repeat(32)
    for rule in ({}, {"score": "sqrt_softplus"}, DEEPSEEK):
        routing = check_routing(logits, 6, device, **rule)
        assert all(len(set(ids)) == 6 for ids in routing.ids.tolist())
        assert routing.weights[[0, 4, 6, 7]].isfinite().all()


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [*SHAPES, (9001, 40, 3)])
def test_any_shape_and_ties_go_to_the_lower_index(tokens, experts, top_k, device):
    check_shape(tokens, experts, top_k, device)


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_groups_and_a_bias(rule, device):
    check_rule(rule, device)


def test_a_tie_of_groups_goes_to_the_lower_one(device):
    routing = route(torch.zeros(1, 12, device=device), 5, groups=4, top_groups=2)
    assert routing.ids.tolist() == [[0, 1, 2, 3, 4]]


def test_an_expert_outside_the_chosen_groups_is_never_taken(device):
    bias = torch.tensor([-9, -9, 1, -math.inf, -math.inf, -math.inf], device=device)
    routing = route(torch.zeros(1, 6, device=device), 2, choice_bias=bias, groups=3, group_rank=1)
    assert routing.ids.tolist() == [[2, 3]]


def test_nan_and_infinite_logits_harm_no_other_token(device):
    check_odd_logits(device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_any_dtype_and_strides(dtype, device):
    logits, bias = coarse(7, 40), coarse(1, 40) / 64
    expected = route(logits.to(device), 4, choice_bias=bias[0].to(device))
    for layout in ("column", "spread"):
        found = route(
            placed(logits, dtype, device, layout), 4, choice_bias=placed(bias, dtype, device, "spread")[0]
        )
        for each in zip(found, expected, strict=True):
            assert_same(*each)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("score", SCORES)
def test_the_gradient(score, normalize, device):
    check_gradient(score, normalize, device)


@pytest.mark.slow
def test_compile(device):
    logits = coarse(9, 16).to(device, torch.bfloat16).requires_grad_()
    found, expected = (
        each(logits, 3, **DEEPSEEK)
        for each in (torch.compile(route, fullgraph=True, backend="aot_eager"), route)
    )
    assert_same(found.ids, expected.ids)
    assert_same(*(torch.autograd.grad(each.weights[:, 0].sum(), logits)[0] for each in (found, expected)))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "kernels"), [(64, ["route"]), (65, ["clear", "route"])])
def test_a_graph_counts_anew_on_each_replay(tokens, kernels):
    logits, graph = torch.zeros(tokens, 24, device="cuda"), torch.cuda.CUDAGraph()
    assert kernels_of(lambda: route(logits, 2)) == kernels
    with torch.cuda.graph(graph):
        captured = route(logits, 2)
    for _ in range(2):
        logits.normal_()
        graph.replay()
        assert_same(captured.counts, chosen_ids(logits.cpu(), 2).flatten().bincount(minlength=24))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"groups": 5}, ValueError, "groups is 5, expected a divisor of the 12 experts"),
        ({"groups": 0}, ValueError, "groups is 0, expected 1 to"),
        ({"groups": 4, "top_groups": 5}, ValueError, "top_groups is 5, expected 1 to groups, 4"),
        ({"groups": 6, "top_k": 3}, ValueError, "top_k is 3, expected 1 to 2, the experts of the top_groups"),
        ({"top_k": 13}, ValueError, "top_k is 13, expected 1 to 12"),
        ({"top_k": 0}, ValueError, "top_k is 0, expected 1 to"),
        ({"top_k": 2.0}, TypeError, "top_k is float, expected an int"),
        ({"group_rank": 0}, ValueError, "group_rank is 0"),
        ({"score": "tanh"}, ValueError, "score is 'tanh', expected one of"),
        ({"scale": NAN}, ValueError, "scale is nan, expected a finite number"),
        ({"choice_bias": torch.ones(11)}, ValueError, "choice_bias has shape [11], expected [12]"),
        ({"logits": torch.ones(12)}, ValueError, "logits has shape [12], expected 2 dimensions"),
        (
            {"logits": torch.ones(3, 4097)},
            ValueError,
            "logits has shape [3, 4097], expected 1 to 4096 experts",
        ),
        ({"logits": torch.ones(3, 12, dtype=torch.int32)}, ValueError, "logits has dtype int32"),
        ({"logits": None}, TypeError, "logits is NoneType"),
    ],
)
def test_bad_input_is_refused_by_name(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        route(**{"logits": torch.ones(3, 12), "top_k": 2} | change)


@pytest.mark.parametrize("score", SCORES)
def test_the_balancing_loss(score, device):
    even = torch.eye(6, device=device) + torch.eye(6, device=device).roll(1, 1)
    assert balancing_loss(even, route(even, 2, score=score).counts, score=score).item() == pytest.approx(2)
    logits = coarse(30, 6).to(device).requires_grad_()
    counts, scores = route(logits, 2, score=score).counts, SCORES[score](logits)
    expected = 6 * (counts / 30 * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()
    found = balancing_loss(logits, counts, score=score)
    torch.testing.assert_close(*((each, *torch.autograd.grad(each, logits)) for each in (found, expected)))


def test_updates_of_the_bias_even_out_the_load(device):
    bias = torch.zeros(4, device=device)
    update_choice_bias(bias, torch.tensor([9, 1, 2, 4], device=device), rate=0.5)
    assert bias.tolist() == [-0.5, 0.5, 0.5, 0]
    update_choice_bias(bias.zero_(), torch.tensor([9, 1, 2, 4], device=device), rate=1, centered=True)
    assert bias.tolist() == [-1.25, 0.75, 0.75, -0.25]
    torch.manual_seed(0)
    logits, bias = (torch.randn(400, 4) + torch.tensor([2, 0, 0, -1])).to(device), bias.zero_()
    for _ in range(100):
        counts = route(logits, 1, score="sigmoid", choice_bias=bias).counts
        update_choice_bias(bias, counts, rate=0.005)
    assert (counts - 100).abs().max() <= 15
    with pytest.raises(
        ValueError, match=re.escape("choice_bias has dtype torch.bfloat16, expected torch.float32")
    ):
        raggedmm.update_choice_bias(bias.bfloat16(), counts)
    with pytest.raises(ValueError, match=re.escape("counts has shape [3], expected [4]")):
        balancing_loss(logits, counts[:3])
