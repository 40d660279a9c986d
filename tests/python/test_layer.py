"""The experts layer against its FP64 reference: outputs and every gradient, in every form."""

import dataclasses
import itertools
import re
from pathlib import Path

import pytest
import raggedmm
import torch
from harness import LAYOUTS, NAN, SIZE_KINDS, assert_same
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from layer_harness import NAMES, TOLERANCES, Layer, assert_rows_close, assert_same_results

ORDERS = ("gate_first", "up_first", "interleaved", "two tensors")
ACTIVATIONS = {
    "swiglu": {},
    "clamped swiglu": {"limit": 2.5},
    "gpt_oss": {"activation": "gpt_oss"},
    "gpt_oss with its own constants": {"activation": "gpt_oss", "alpha": 0.75, "limit": 3.0},
    "geglu": {"activation": "geglu"},
    "geglu_tanh": {"activation": "geglu_tanh"},
    "relu2": {"activation": "relu2"},
    "swiglustep": {"activation": "swiglustep", "limit": 2.3},
    "situ": {"activation": "situ"},
    "situ with its own constants": {"activation": "situ", "alpha": 1.5, "limit": 3.0},
    "situ with no cap": {"activation": "situ", "limit": float("inf")},
    "reglu2": {"activation": "reglu2"},
    "silu": {"activation": "silu"},
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "callable": {"is_callable": True},
}


@pytest.mark.parametrize("fault", ["zero", "nan", "swapped", "not zero"])
def test_the_comparison_notices_one_wrong_row(fault):
    layer = Layer(tokens=300)
    expected = layer.reference(layer.values()[0])
    actual = layer.run("cpu", ())["out"]
    assert_rows_close(actual, expected, TOLERANCES[layer.dtype])
    sizes = expected.norm(dim=1)
    smallest = torch.where(sizes > 0, sizes, torch.inf).argmin()
    if fault == "not zero":
        actual[sizes.argmin(), 0] = 1e-20
    else:
        actual[smallest] = {"zero": 0, "nan": NAN, "swapped": actual[smallest - 1]}[fault]
    with pytest.raises(AssertionError, match="1 rows are wrong"):
        assert_rows_close(actual, expected, TOLERANCES[layer.dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation, dtype, device):
    Layer(dtype=dtype, bias_dtype=dtype, weights_dtype=dtype, **ACTIVATIONS[activation]).check(device)


def test_no_activation_escapes_these_tests():
    function, keywords = Layer().arguments(Layer().leaves(Layer().values()[0], "cpu"))
    with pytest.raises(ValueError, match="expected a callable or one of") as refusal:
        function(**keywords | {"activation": "unknown"})
    names = set(re.findall(r"'(\w+)'", str(refusal.value))) - {"unknown"}
    assert names == {fields.get("activation", "swiglu") for fields in ACTIVATIONS.values()}
    page = (Path(__file__).parents[2] / "docs/layer.md").read_text()
    assert [name for name in names if f'`"{name}"`' not in page] == []


@pytest.mark.parametrize("is_list", [False, True])
@pytest.mark.parametrize("layout", ["row", "column"])
@pytest.mark.parametrize("order", ORDERS)
def test_ways_to_store_the_weights(order, layout, is_list, device):
    layer = Layer(features=200, bias_dtype=torch.float32, activation="gpt_oss")
    actual = dataclasses.replace(layer, order=order, layout=layout, is_list=is_list).check(device)
    assert_same(actual["out"], layer.run(device, ())["out"])


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_any_strides(layout, device):
    for layer in (
        Layer(),
        Layer(size_kind="offs"),
        Layer(order="two tensors", is_list=True),
        Layer(is_callable=True),
    ):
        assert_same_results(
            dataclasses.replace(layer, layout=layout, x_layout=layout).run(device), layer.run(device)
        )


@pytest.mark.parametrize("is_callable", [False, True])
@pytest.mark.parametrize("size_kind", [None, "offs"])
@pytest.mark.parametrize("order", ["gate_first", "two tensors"])
@pytest.mark.parametrize("place", ["input", "output", "nowhere"])
def test_where_the_router_weight_goes(place, order, size_kind, is_callable, device):
    Layer(
        weight_on_input=place == "input",
        weights_dtype=None if place == "nowhere" else torch.float32,
        order=order,
        size_kind=size_kind,
        is_callable=is_callable,
        bias_dtype=torch.bfloat16,
    ).check(device)


@pytest.mark.parametrize("size_kind", SIZE_KINDS)
def test_sorted_rows_with_any_kind_of_sizes(size_kind, device):
    Layer(tokens=400, experts=40, size_kind=size_kind, bias_dtype=torch.float32).check(device)


@pytest.mark.parametrize("ids_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("routing", ["skewed", "one expert", "odd experts", "some skipped", "all skipped"])
@pytest.mark.parametrize(("tokens", "experts"), [(1, 70), (9, 70), (330, 4)])
def test_routings(tokens, experts, routing, ids_dtype, device):
    layer = Layer(tokens, 7, experts, routing=routing, ids_dtype=ids_dtype, bias_dtype=torch.float32)
    assert_same(layer.run(device, ())["out"], layer.check(device)["out"])


@pytest.mark.parametrize("is_callable", [False, True])
@pytest.mark.parametrize("size_kind", [None, "counts"])
@pytest.mark.parametrize("empty", ["tokens", "top_k", "experts", "hidden", "features"])
def test_a_size_of_zero(empty, size_kind, is_callable, device):
    Layer(size_kind=size_kind, is_callable=is_callable, bias_dtype=torch.float32, **{empty: 0}).check(device)


@pytest.mark.parametrize(
    ("hidden", "features"), [(8, 8), (13, 24), (24, 13), (136, 264), (1100, 68), (64, 520)]
)
def test_widths(hidden, features, device):
    for fields in [*({"order": order} for order in ORDERS), {"activation": "relu2"}]:
        Layer(hidden=hidden, features=features, bias_dtype=torch.float32, **fields).check(device)


@pytest.mark.parametrize(
    "fields",
    [{}, {"weight_on_input": True, "order": "two tensors"}, {"size_kind": "offs"}, {"is_callable": True}],
    ids=str,
)
def test_each_gradient_alone_is_the_same(fields, device):
    layer = Layer(bias_dtype=torch.float32, **fields)
    everything = layer.run(device)
    for name in NAMES:
        assert_same_results(layer.run(device, [name]), {key: everything[key] for key in ("out", name)})
    assert_same(layer.run(device, ())["out"], everything["out"])


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
@given(
    st.builds(
        Layer,
        tokens=st.integers(0, 300),
        top_k=st.integers(1, 11),
        experts=st.integers(1, 40),
        hidden=st.integers(3, 30).map(lambda eighths: 8 * eighths),
        features=st.integers(3, 30).map(lambda eighths: 8 * eighths),
        dtype=st.sampled_from([torch.bfloat16, torch.float16]),
        order=st.sampled_from(ORDERS),
        layout=st.sampled_from(["row", "column", "padded row"]),
        is_list=st.booleans(),
        bias_dtype=st.sampled_from([None, torch.float32]),
        weight_on_input=st.booleans(),
        size_kind=st.sampled_from([None, None, "counts"]),
    )
)
# Two of expert 5's three rows are one token's, with weights of nearly one size.
@example(layer=Layer(tokens=18, experts=18, hidden=136, features=152))
def test_any_layer(device, layer):
    layer.check(device, ["x", "down", "gate", "up_bias"])


def test_a_token_s_bits_do_not_depend_on_its_batch(device):
    layer = Layer(
        1500 if device == "cuda" else 100, 4, 9, 264, 136, bias_dtype=torch.float32, routing="skewed"
    )
    _, keywords = layer.arguments(layer.leaves(layer.values()[0], device))
    x, ids, weights = (keywords.pop(name) for name in ("x", "topk_ids", "topk_weights"))
    x, grad = torch.randn_like(x), torch.randn_like(x)

    def run(tokens):
        leaves = [x[tokens].requires_grad_(), weights[tokens].requires_grad_()]
        out = raggedmm.moe_experts(leaves[0], ids[tokens], leaves[1], **keywords)
        return out, *torch.autograd.grad(out, leaves, grad[tokens])

    whole = run(torch.arange(layer.tokens))
    for count in (1, 2, 17, layer.tokens // 3, layer.tokens):
        tokens = torch.randperm(layer.tokens)[:count]
        for part, reference in zip(run(tokens), whole, strict=True):
            assert_same(part, reference[tokens])
        assert_same(
            raggedmm.moe_experts(x[tokens], ids[tokens], weights[tokens], **keywords), whole[0][tokens]
        )


def test_sorted_rows_get_the_bits_of_routed_ones(device):
    layer = Layer(size_kind="offs", bias_dtype=torch.bfloat16)
    _, keywords = layer.arguments(layer.leaves(layer.values()[0], device))
    expected = raggedmm.grouped_mlp(**keywords)
    keywords |= {"topk_ids": layer.ids().to(device), "topk_weights": keywords.pop("row_weights")[:, None]}
    del keywords["offs"]
    assert_same(raggedmm.moe_experts(**keywords), expected)


@pytest.mark.parametrize(("activation", "value"), list(itertools.product(ACTIVATIONS, [NAN, float("inf")])))
def test_a_nan_stays_in_its_token(activation, value, device):
    layer = Layer(routing="skewed", **ACTIVATIONS[activation])
    function, keywords = layer.arguments(layer.leaves(layer.values()[0], device))
    x = keywords.pop("x")

    def run(tokens):
        out = function(tokens.requires_grad_(), **keywords)
        return out, torch.autograd.grad(out.sum(), tokens)[0]

    spoilt = x.clone()
    spoilt[7, 3] = value
    others = torch.arange(layer.tokens) != 7
    for actual, clean in zip(run(spoilt), run(x), strict=True):
        assert_same(actual[others], clean[others])
    assert run(spoilt)[0][7].isnan().all()


def test_ids_and_weights_may_be_views(device):
    layer = Layer(top_k=3)
    function, keywords = layer.arguments(layer.leaves(layer.values()[0], device))
    views = {
        name: torch.stack([keywords[name].mT] * 2, 2)[..., 0].mT for name in ("topk_ids", "topk_weights")
    }
    assert_same(function(**keywords | views), function(**keywords))


def test_biases_may_be_lists(device):
    layer = Layer(bias_dtype=torch.float32, order="two tensors")
    function, keywords = layer.arguments(layer.leaves(layer.values()[0], device))
    lists = {
        "gate_up_bias": [list(each) for each in keywords["gate_up_bias"]],
        "down_bias": list(keywords["down_bias"]),
    }
    assert_same(function(**keywords | lists), function(**keywords))


def test_one_of_two_tensors_may_differ_in_layout_and_lack_a_bias(device):
    layer = Layer(bias_dtype=torch.float32, order="two tensors")
    function, keywords = layer.arguments(layer.leaves(layer.values()[0], device))
    (gate, up), (gate_bias, up_bias) = keywords.pop("gate_up"), keywords.pop("gate_up_bias")
    expected = function(gate_up=(gate, up), gate_up_bias=(torch.zeros_like(gate_bias), up_bias), **keywords)
    for other in (up, up.mT.contiguous().mT, list(up)):
        assert_same(function(gate_up=(gate, other), gate_up_bias=(None, up_bias), **keywords), expected)
