"""The layer and the block with recipe=BlockFP8()."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import raggedmm
import torch
from harness import NAN, assert_same, kernels_of, spans
from layer_harness import NAMES, assert_rows_close
from raggedmm import BlockFP8, LoRA, Tuning, grouped_mlp, quantize
from recipe_harness import (
    BF16,
    FP32,
    SIZES,
    SQUARES,
    Trained,
    TrainedWithAdapters,
    check_against_products,
    exact_step,
    of_experts_but,
    sorted_inputs,
    step,
)
from test_layer import ACTIVATIONS
from torch.utils.checkpoint import checkpoint
from training_harness import Accumulation, each_tensor

RECIPES = {
    "default": BlockFP8(),
    "powers of two": BlockFP8(power_of_two_scales=True),
    "BF16 weight gradients": BlockFP8(bf16_weight_gradients=True),
    "FP8 pre-activations": BlockFP8(fp8_preactivations=True),
    "all": BlockFP8(True, power_of_two_scales=True, bf16_weight_gradients=True, fp8_preactivations=True),
}
KEEPS_LESS = RECIPES["FP8 pre-activations"]
FORMS = {
    "many rows": {"tokens": 500, "features": 256},
    "up first": {"order": "up_first", "tokens": 300, "recipe": KEEPS_LESS},
    "halves that split a block": {"features": 192, "tokens": 200},
    "two tensors": {"order": "two tensors", "features": 72, "tokens": 200, "recipe": KEEPS_LESS},
    "gpt-oss": {"order": "interleaved", "bias_dtype": FP32, "layout": "column", "tokens": 200},
    "interleaved codes": {"order": "interleaved", "features": 88, "recipe": KEEPS_LESS},
    "no gate": {"activation": "gelu", "features": 200, "recipe": KEEPS_LESS},
    "odd widths": {"hidden": 131, "features": 77, "x_layout": "spread", "recipe": KEEPS_LESS},
    "lists": {"is_list": True, "tokens": 200},
    "weight on input": {"weight_on_input": True, "bias_dtype": BF16},
    "sorted": {"size_kind": "offs list", "tokens": 300, "weights_dtype": None},
    "one token": {"tokens": 1, "top_k": 12, "experts": 30, "routing": "skewed"},
    "no token": {"tokens": 0},
    "no pair": {"routing": "all skipped"},
}


def assert_all_same(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        assert_same(found, wanted)


@pytest.mark.parametrize("name", RECIPES)
def test_a_step_has_the_bits_of_the_public_products(name, device):
    check_against_products(device, RECIPES[name])
    check_against_products(device, RECIPES[name], hidden=128, features=256, grad_size=1e-9)
    check_against_products(device, RECIPES[name], (3, 0, 1), hidden=75, features=131)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_near_fp64(form, device):
    Trained(**FORMS[form]).check_with_and_without_fusion(device)


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name != "callable"])
def test_every_activation(name, device):
    """An FP8 error may cross a limit, where a gradient jumps. So BF16 is compared only in the output."""
    layer = Trained(**ACTIVATIONS[name], tokens=150)
    found = layer.run(device)
    assert_all_same(
        found.values(),
        Trained(**vars(layer) | {"tuning": Tuning(fuse_activation=False)}).run(device).values(),
    )
    assert_rows_close(found["out"], layer.reference(layer.values()[0]), layer.tolerance())


@pytest.mark.parametrize(
    "wanted", [("x",), ("weights",), ("down",), ("up",), ("down_bias",), ("gate_bias", "x")], ids=str
)
def test_a_gradient_has_the_same_bits_whatever_else_is_wanted(wanted, device):
    layer = Trained(order="two tensors", bias_dtype=FP32, recipe=KEEPS_LESS)
    every, some = layer.run(device, NAMES), layer.run(device, wanted)
    assert_all_same(some.values(), [every[name] for name in some])


def test_a_callable_activation_and_adapters(device):
    Trained(is_callable=True, bias_dtype=FP32).check(device)
    Trained(is_callable=True, order="two tensors", layout="column", is_list=True).check(device)
    TrainedWithAdapters(tokens=200).check_with_and_without_fusion(device)
    inputs, grad = sorted_inputs(device)
    silu = {"activation": lambda pre: torch.nn.functional.silu(pre[:, :192]) * pre[:, 192:]}
    in_fp8, in_part, plain = (
        step(inputs, grad, **silu, recipe=each)
        for each in (BlockFP8(), RECIPES["BF16 weight gradients"], None)
    )
    assert not any(torch.equal(*each) for each in zip(in_fp8, plain, strict=True))
    assert [torch.equal(*each) for each in zip(in_fp8, in_part, strict=True)] == [True] * 3 + [False] * 2


@pytest.mark.parametrize("outliers", [False, True])
def test_each_gradient_s_error_against_fp64(outliers, device):
    """docs/fp8-training.md quotes what `pytest -s` prints here."""
    sizes = (300, 200, 524)
    inputs, grad = sorted_inputs(device, sizes, hidden=512, features=256)
    if outliers:
        generator = torch.Generator().manual_seed(1)
        for each in (inputs[0], grad):
            each[torch.rand(each.shape, generator=generator).to(device) < 1e-3] *= 100
    exact = exact_step(inputs, grad, sizes)
    for name, recipe in {"BF16": None, **RECIPES, "MXFP8": raggedmm.MXFP8()}.items():
        errors = [
            ((each.cpu() - wanted).norm() / wanted.norm()).item()
            for each, wanted in zip(step(inputs, grad, sizes, recipe=recipe), exact, strict=True)
        ]
        print(f"{name}: " + ", ".join(f"{each:.1%}" for each in errors))
        assert max(errors) < (0.01 if recipe is None else 0.09)


def test_the_forward_pass_is_that_of_the_quantized_layer(device):
    (x, weights, *masters), grad = sorted_inputs(device)
    layer = functools.partial(grouped_mlp, x, counts=SIZES, row_weights=weights)
    expected = layer(*[quantize(each, SQUARES) for each in masters], activation_format="fp8_1x128")
    assert_same(step([x, weights, *masters], grad, recipe=KEEPS_LESS)[0], expected)
    size = raggedmm.workspace_bytes(layer, *masters, recipe=BlockFP8())
    buffers = {"out": torch.empty_like(x), "workspace": x.new_empty(size, dtype=torch.uint8)}
    assert_same(layer(*masters, recipe=BlockFP8(), **buffers), expected)


@pytest.mark.parametrize("value", [NAN, float("inf"), 1e30, 0])
@pytest.mark.parametrize("is_in_grad", [False, True])
def test_an_odd_token_stays_in_its_expert(value, is_in_grad, device):
    inputs, grad = sorted_inputs(device)
    clean = step(inputs, grad, recipe=BlockFP8())
    start, end = spans(SIZES)[2]
    (grad if is_in_grad else inputs[0])[start if value == 0 else end - 1 : end] = value
    found = step(inputs, grad, recipe=BlockFP8())
    assert_all_same(of_experts_but(found, 2), of_experts_but(clean, 2))
    assert (found[3][2] == 0).all() if value == 0 else not torch.equal(found[3][2], clean[3][2])


@pytest.mark.parametrize("name", ["default", "powers of two"])
def test_tiny_gradients_lose_nothing(name, device):
    inputs, grad = sorted_inputs(device)
    usual, tiny = (step(inputs, grad * size, recipe=RECIPES[name])[1:] for size in (1, 2**-30))
    assert_all_same(tiny, [each * 2**-30 for each in usual])


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(
    "fields",
    [{}, {"is_list": True}, {"order": "two tensors", "layout": "column"}, {"is_callable": True}],
    ids=str,
)
def test_buffers_at_once_and_delayed(fields, dtype, device):
    layer = Trained(tokens=200, **fields)
    now, later = (Accumulation(layer, device, dtype, layer.layout) for _ in range(2))
    delay = raggedmm.DelayedGradients()
    for _ in range(2):
        now.step()
        later.step(delay=delay)
    now.assert_added(2)
    later.assert_untouched()
    delay.run()
    each_tensor(assert_same, later.buffers, now.buffers)


def test_fp32_masters_get_unrounded_gradients(device):
    inputs, grad = sorted_inputs(device)
    masters = [*inputs[:2], *[each.float() * (1 + 2**-12) for each in inputs[2:]]]
    expected, found = step(inputs, grad, recipe=BlockFP8()), step(masters, grad, recipe=BlockFP8())
    assert_all_same(expected, found)
    assert all(each.dtype == FP32 and not torch.equal(each, each.bfloat16().float()) for each in found[3:])
    with torch.autocast(device, BF16):
        assert_all_same(step([masters[0].float(), *masters[1:]], grad, recipe=BlockFP8()), found)


@pytest.mark.parametrize("name", ["default", "all"])
def test_checkpointing_and_compile_give_the_same_bits(name, device):
    inputs, grad = sorted_inputs(device, hidden=72, features=40)
    expected = step(inputs, grad, recipe=RECIPES[name])
    backend = "inductor" if device == "cuda" else "aot_eager"
    for function in (
        functools.partial(checkpoint, grouped_mlp, use_reentrant=False),
        torch.compile(grouped_mlp, fullgraph=True, backend=backend, dynamic=name == "all"),
    ):
        assert_all_same(step(inputs, grad, function=function, recipe=RECIPES[name]), expected)
        inputs[3].neg_()
        assert_same(step(inputs, grad, function=function, recipe=RECIPES[name])[0], -expected[0])
        inputs[3].neg_()


@pytest.mark.gpu
def test_a_graph_replays_with_other_sizes_and_other_weights():
    inputs, grad = sorted_inputs("cuda")
    x, weights, gate_up, down = leaves = [each.requires_grad_() for each in inputs]
    counts, recipe = torch.tensor(SIZES, device="cuda"), BlockFP8(cache_weights=True)
    with torch.no_grad():
        grouped_mlp(x, gate_up, down, counts=counts, recipe=recipe)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = grouped_mlp(x, gate_up, down, counts=counts, row_weights=weights, recipe=recipe)
        found = [out, *torch.autograd.grad(out, leaves, grad)]
    for sizes in (SIZES[::-1], (0, 0, 500, 0, 1)):
        counts.copy_(torch.tensor(sizes))
        gate_up.data.mul_(1.25)
        graph.replay()
        assert_all_same(found, step(inputs, grad, sizes, recipe=BlockFP8()))


def kept_bytes(inputs, recipe):
    """Beyond its inputs."""
    x, weights, gate_up, down = (each.requires_grad_() for each in inputs)
    kept, given = [], {each.data_ptr() for each in inputs}
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each), lambda each: each):
        grouped_mlp(x, gate_up, down, counts=list(SIZES), row_weights=weights, recipe=recipe)
    return sorted(each.nbytes for each in kept if each.data_ptr() not in given)


def test_what_the_backward_pass_keeps(device):
    inputs, _ = sorted_inputs(device, hidden=128, features=512)
    casts = [len(SIZES) * 4 * blocks for blocks in (4, 8)] + [inputs[3].numel(), inputs[2].numel()]
    assert kept_bytes(inputs, BlockFP8()) == sorted([*casts, sum(SIZES) * 2048])
    assert kept_bytes(inputs, KEEPS_LESS) == sorted([*casts, sum(SIZES) * (1024 + 32)])


def test_casts_are_reused_until_something_shows_a_change(device):
    (x, _, *masters), _ = sorted_inputs(device, (5, 9), hidden=32, features=16)
    gate_up, down = masters = [torch.nn.Parameter(each.mT.contiguous()) for each in masters]
    recipe = BlockFP8(cache_weights=True)

    def is_fresh():
        cached, fresh = (
            grouped_mlp(x, gate_up.mT, list(down.mT), counts=[5, 9], recipe=each)
            for each in (recipe, BlockFP8())
        )
        cached.sum().backward()
        return torch.equal(cached, fresh)

    assert is_fresh()
    for change in (
        recipe.clear,
        lambda: gate_up.detach().mul_(1),
        torch.optim.AdamW(masters, lr=0.1, fused=True).step,
        torch.optim.SGD(masters, lr=0.1).step,
        lambda: setattr(gate_up, "data", gate_up.data.clone()),
    ):
        gate_up.data.neg_()
        assert not is_fresh()
        change()
        assert is_fresh()


def test_cached_casts_go_with_their_weights_and_are_never_copied(device):
    (x, _, gate_up, down), _ = sorted_inputs(device, (5, 9), hidden=32, features=16)
    recipe = BlockFP8(cache_weights=True)
    out = grouped_mlp(x.requires_grad_(), gate_up, down, counts=[5, 9], recipe=recipe)
    cast = weakref.ref(out.grad_fn.saved_tensors[-1].untyped_storage())
    del out
    assert cast() is not None
    assert pickle.loads(pickle.dumps(recipe)) == copy.deepcopy(recipe) == recipe
    assert len(pickle.dumps(recipe)) < 400
    del down
    gc.collect()
    assert cast() is None


def test_the_block_routes_and_shares_in_16_bits(device):
    (x, _, gate_up, down), grad = sorted_inputs(device)
    leaves = [each.requires_grad_() for each in (x, gate_up[:, 0].clone(), gate_up, down)]
    shared, recipe = (gate_up[0].detach(), down[0].detach()), RECIPES["powers of two"]
    block = functools.partial(raggedmm.moe_block, *leaves, top_k=2, shared=shared, recipe=recipe)
    out, _, (ids, weights, _) = block(return_routing=True)
    found = torch.autograd.grad(out, leaves, grad)
    addend = grouped_mlp(x, shared[0][None], shared[1][None], counts=[len(x)])
    expected = raggedmm.moe_experts(x, ids, weights.detach(), gate_up, down, addend=addend, recipe=recipe)
    assert_all_same([out, *found[2:]], [expected, *torch.autograd.grad(expected, leaves[2:], grad)])
    assert found[1].abs().max() > 0
    with torch.no_grad():
        assert_same(block(), out)
        assert_same(torch.compile(lambda: block(), fullgraph=True, backend="eager")(), out)


@pytest.mark.gpu
@pytest.mark.sm90
def test_the_kernels_of_a_step():
    layer = Trained(tokens=500, recipe=BlockFP8(cache_weights=True))
    own = Accumulation(layer, "cuda")
    assert kernels_of(own.step)[:2] == ["cast", "cast"]
    forward = ["sort", "quantize", "sm90_fp8_tall_activation_pair", "sm90_fp8_tall_pair", "combine"]
    through_down = [
        "sort",
        "block_rows",
        "cast",
        "quantize",
        "sm90_fp8_tall_pair",
        "gradient_cast",
        "sm90_fp8_wgrad_pair",
    ]
    assert kernels_of(own.step) == [
        *forward,
        *through_down,
        "cast",
        "sm90_fp8_wgrad_pair",
        "sm90_fp8_tall_pair",
        "combine",
    ]


def test_bad_input(device):
    (x, _, gate_up, down), _ = sorted_inputs(device, (5, 9), hidden=32, features=16)
    good = {"x": x, "gate_up": gate_up, "down": down.requires_grad_(), "counts": [5, 9], "recipe": BlockFP8()}
    lora = LoRA(gate_up[:, :8], gate_up[..., :8], 1.0)
    for change, message in [
        ({"gate_up": quantize(gate_up, SQUARES)}, "recipe is given and gate_up is already quantized"),
        ({"down": list(quantize(down.detach(), "fp8_row"))}, "recipe is given and down is already quantized"),
        ({"x": x.float()}, "x has dtype torch.float32, expected bfloat16 with a recipe"),
        ({"gate_up": gate_up.half()}, "gate_up has dtype torch.float16, expected bfloat16 or float32"),
        ({"gate_up": gate_up[:, :30]}, r"gate_up has shape \[2, 30, 32\], expected"),
        ({"activation_format": "fp8_row"}, "activation_format is 'fp8_row', expected None or 'fp8_1x128'"),
        ({"recipe": KEEPS_LESS, "activation": torch.relu}, "fp8_preactivations, expected a named activation"),
        (
            {"recipe": KEEPS_LESS, "gate_up_lora": lora},
            "FP8 pre-activations, expected 16-bit ones beside a LoRA",
        ),
        ({"grad_buffers": (gate_up, None)}, "overlaps"),
    ]:
        with pytest.raises(ValueError, match=message):
            grouped_mlp(**good | change)
    with pytest.raises(ValueError, match="recipe is given and shared down is already quantized"):
        raggedmm.moe_block(
            x,
            x[:2],
            gate_up,
            down,
            top_k=1,
            shared=(gate_up[0], quantize(x[:, :16], SQUARES)),
            recipe=BlockFP8(),
        )
    for call in (
        lambda: grouped_mlp(**good | {"recipe": "fp8"}),
        lambda: grouped_mlp(**good | {"recipe": 1}),
    ):
        with pytest.raises(TypeError, match=r"recipe is .*, expected a BlockFP8"):
            call()
    with pytest.raises(TypeError, match="cache_weights is str"):
        BlockFP8("no")
