"""The layer among PyTorch's features, what it keeps for backward, and its messages."""

import pytest
import raggedmm
import torch
from harness import assert_same
from layer_harness import Layer
from torch.utils.checkpoint import checkpoint

FORMS = [
    {"bias_dtype": torch.float32, "activation": "gpt_oss", "layout": "column", "order": "interleaved"},
    {"order": "two tensors", "is_list": True, "experts": 2},
    {"size_kind": "counts list", "weights_dtype": None},
    {"size_kind": "offs", "is_callable": True},
    {"is_callable": True, "weight_on_input": True},
]


def trainable(layer, device):
    """The function, its keyword arguments, and those of their tensors that have gradients."""
    function, keywords = layer.arguments(layer.leaves(layer.values()[0], device))
    tensors = [each for each in torch.utils._pytree.tree_leaves(keywords) if isinstance(each, torch.Tensor)]
    return function, keywords, [each.requires_grad_() for each in tensors if each.is_floating_point()]


def assert_same_step(actual, expected, leaves):
    grad = torch.randn_like(expected)
    assert_same(actual, expected)
    for found, reference in zip(
        *(torch.autograd.grad(out, leaves, grad) for out in (actual, expected)), strict=True
    ):
        assert_same(found, reference)


@pytest.mark.slow
@pytest.mark.parametrize("fields", FORMS, ids=str)
def test_compile(fields, device):
    torch.compiler.reset()
    function, keywords, leaves = trainable(Layer(**fields), device)
    # Inductor would compute a callable in its own way.
    backend = "inductor" if fields is FORMS[0] else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    assert_same_step(compiled(**keywords), function(**keywords), leaves)
    with torch.no_grad():
        assert_same(compiled(**keywords), function(**keywords))


@pytest.mark.slow
def test_one_compiled_graph_serves_any_number_of_tokens(device):
    torch.compiler.reset()
    compiled = torch.compile(raggedmm.moe_experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (50, 31, 200):
        function, keywords, leaves = trainable(Layer(tokens), device)
        with torch.compiler.set_stance("default" if tokens == 50 else "fail_on_recompile"):
            assert_same_step(compiled(**keywords), function(**keywords), leaves)


@pytest.mark.parametrize("fields", FORMS, ids=str)
def test_checkpointing(fields, device):
    function, keywords, leaves = trainable(Layer(**fields), device)
    assert_same_step(checkpoint(function, use_reentrant=False, **keywords), function(**keywords), leaves)


@pytest.mark.parametrize("is_callable", [False, True])
def test_autocast_casts_all_but_fp32_router_weights(is_callable, device):
    function, keywords, leaves = trainable(
        Layer(dtype=torch.float32, bias_dtype=torch.float32, is_callable=is_callable), device
    )
    keywords["topk_weights"] = keywords["topk_weights"] * 1.001
    cast = {name: keywords[name].bfloat16() for name in ("x", "gate_up", "down", "gate_up_bias", "down_bias")}
    expected = function(**keywords | cast)
    keywords["topk_weights"] = leaves[-1] * 1.001
    with torch.autocast(device, torch.bfloat16):
        actual = function(**keywords)
    assert actual.dtype == torch.bfloat16
    # Autocast leaves the experts' gradients unrounded, and the casts above do not.
    for name in ("gate_up", "down"):
        keywords[name].register_hook(lambda grad: grad.bfloat16().float())
    assert_same_step(actual, expected, leaves)


@pytest.mark.parametrize("fields", FORMS[:3], ids=str)
def test_it_keeps_only_its_inputs_and_the_preactivations(fields, device):
    layer = Layer(**fields)
    function, keywords, _ = trainable(layer, device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    ):
        function(**keywords)
    inputs = torch.utils._pytree.tree_leaves(keywords)
    own = [each.untyped_storage().nbytes() for each in saved if not any(each is given for given in inputs)]
    assert own == [layer.ids().numel() * 2 * layer.features * layer.dtype.itemsize]


def test_a_weight_s_gradient_has_its_layout(device):
    function, keywords, _ = trainable(Layer(layout="column"), device)
    (grad,) = torch.autograd.grad(function(**keywords).sum(), keywords["gate_up"])
    assert grad.mT.is_contiguous()


@pytest.mark.parametrize("is_callable", [False, True])
def test_a_second_derivative_raises(is_callable):
    function, keywords, _ = trainable(Layer(is_callable=is_callable), "cpu")
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(function(**keywords).sum(), keywords["x"], create_graph=True)


def test_meta_tensors_give_shapes():
    function, keywords, leaves = trainable(Layer(), "meta")
    out = function(**keywords)
    assert [each.shape for each in (out, *torch.autograd.grad(out.sum(), leaves))] == [
        each.shape for each in (keywords["x"], *leaves)
    ]


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


BAD_ARGUMENTS = [
    ({"activation": "swish"}, r"activation is 'swish', expected a callable or one of \('swiglu', 'gpt_oss'"),
    (
        {"activation": "relu2"},
        r"gate_up has shape \[3, 32, 8\], expected each expert's to be \[I, H\] = \[16, 8\]",
    ),
    (
        {"gate_up": ones(3, 16, 8)},
        r"\[2I, H\] = \[32, 8\], with x of shape \[4, 8\] and down of shape \[3, 8, 16\]$",
    ),
    ({"gate_up": ones(3, 8, 32)}, r"\[2I, H\] = \[32, 8\].*Pass transposed weights as a transposed view"),
    (
        {"down": ones(3, 9, 16)},
        r"down has shape \[3, 9, 16\], expected each expert's to be \[H, I\] = \[8, 16\]",
    ),
    ({"down": ones(2, 8, 16)}, r"gate_up is one of 3 experts, expected 2, as in down"),
    ({"down": ones(8, 16)}, r"down has shape \[8, 16\], expected 3 dimensions"),
    ({"down": []}, r"down is an empty list"),
    ({"down": [ones(8, 16), ones(8, 16), ones(8, 8)]}, r"down\[2\] has shape \[8, 8\], expected \[8, 16\]"),
    ({"down": ones(3, 8, 16, dtype=torch.float16)}, r"down has dtype float16, expected bfloat16"),
    ({"down": ones(3, 8, 16).to("meta")}, r"is on meta, expected cpu"),
    (
        {"gate_up": (ones(3, 16, 8), ones(3, 8, 8))},
        r"up has shape \[3, 8, 8\], expected each expert's to be \[I, H\]",
    ),
    (
        {"gate_up": (ones(3, 16, 8),) * 2, "gate_up_bias": ones(3, 32)},
        r"expected gate_up_bias to be None or such a pair",
    ),
    ({"gate_up": (ones(3, 16, 8),) * 2, "gate_up_order": "up_first"}, r"unless gate_up holds both halves"),
    ({"gate_up": (ones(3, 16, 8),) * 2, "activation": "relu2"}, r"up is given, expected none"),
    ({"gate_up_order": "odd"}, r"gate_up_order is 'odd', expected one of \('gate_first'"),
    ({"gate_up_bias": ones(3, 16)}, r"gate_up_bias has shape \[3, 16\], expected \[3, 32\]"),
    (
        {"down_bias": ones(3, 8, dtype=torch.float16)},
        r"down_bias has dtype float16, expected bfloat16 or float32",
    ),
    ({"down_bias": [ones(8), ones(8), ones(7)]}, r"down_bias\[2\] differs from down_bias\[0\]"),
    ({"x": ones(2, 2, 8)}, r"x has shape \[2, 2, 8\], expected 2 dimensions"),
    ({"topk_ids": ones(4, 2)}, r"topk_ids has dtype bfloat16, expected int32 or int64"),
    ({"topk_ids": ones(5, 2, dtype=torch.int64)}, r"topk_ids has shape \[5, 2\], expected \[4, 2\]"),
    ({"topk_ids": ones(1, 1, dtype=torch.int64).expand(4, 2**30)}, r"expected at most 2147482624 elements"),
    ({"topk_weights": ones(4, 3)}, r"topk_weights has shape \[4, 3\], expected \[4, 2\]"),
    (
        {"topk_weights": ones(4, 2, dtype=torch.float16)},
        r"topk_weights has dtype float16, expected bfloat16 or float32",
    ),
    ({"limit": 0}, r"limit is 0, expected a positive number"),
    ({"limit": float("nan")}, r"limit is nan, expected a positive number"),
    ({"alpha": 2.0}, r"alpha is 2, expected none for swiglu"),
    (
        {"activation": torch.relu, "limit": 1.0},
        r"activation is a callable, expected no gate_up_order, alpha or limit",
    ),
    ({"activation": torch.relu}, r"activation returned shape \[8, 32\], expected \[8, 16\] to match down"),
    (
        {"activation": torch.relu, "gate_up": ones(3, 16, 9)},
        r"gate_up has shape \[3, 16, 9\], expected \[3, any width, 8\]",
    ),
]


def good_arguments():
    return {
        "x": ones(4, 8),
        "topk_ids": ones(4, 2, dtype=torch.int64),
        "topk_weights": ones(4, 2),
        "gate_up": ones(3, 32, 8),
        "down": ones(3, 8, 16),
    }


@pytest.mark.parametrize(("changes", "message"), BAD_ARGUMENTS)
def test_a_bad_value_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        raggedmm.moe_experts(**good_arguments() | changes)


@pytest.mark.parametrize(
    "name", [*good_arguments(), "activation", "gate_up_bias", "down_bias", "limit", "tuning"]
)
def test_a_wrong_type_is_named(name):
    with pytest.raises(TypeError, match=f"^{name} is set, expected"):
        raggedmm.moe_experts(**good_arguments() | {name: {1}})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "offs and counts are both missing"),
        ({"offs": [1, 2, 4], "counts": [1, 1, 2]}, "offs and counts are both given"),
        ({"offs": [1, 4]}, r"offs has shape \[2\], expected \[3\]"),
        ({"counts": [1, 1, 3]}, r"counts\[2\] is 3, expected 0 to 2"),
        ({"counts": [1, 1, 2], "row_weights": ones(5)}, r"row_weights has shape \[5\], expected \[4\]"),
    ],
)
def test_bad_groups_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        raggedmm.grouped_mlp(ones(4, 8), ones(3, 32, 8), ones(3, 8, 16), **changes)
