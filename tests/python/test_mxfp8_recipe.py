"""The layer with recipe=MXFP8(), its casts and its weight gradient. test_recipe.py covers what both share."""

import functools
import pickle

import pytest
import raggedmm
import torch
from harness import (
    NAN,
    Guarded,
    assert_same,
    check_product,
    placed,
    reference,
    size_arguments,
    spans,
    watching_casts,
)
from layer_harness import poison_free_memory
from quantized_harness import exact_quantized, placed_quantized, spread, values_of
from raggedmm import MXFP8, QuantizedTensor, Tuning, grouped_mlp, grouped_mm, quantize, quantize_columns
from raggedmm._quant.casts import cast_weights
from recipe_harness import (
    BF16,
    FP32,
    MX,
    SIZES,
    Trained,
    TrainedWithAdapters,
    check_against_products,
    of_experts_but,
    sorted_inputs,
    step,
    step_from,
)
from test_fp8_gradients import assert_same_codes, check_columns, wide_ranging
from test_quantize import by_the_rule
from test_recipe import assert_all_same
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from training_harness import Accumulation, each_tensor

RECIPES = {"default": MXFP8(), "options": MXFP8(True, bf16_weight_gradients=True)}
WIDTHS = {"hidden": 160, "features": 96}
FORMS = {
    "many rows": {"tokens": 400, "features": 128},
    "up first": {"order": "up_first"},
    "two tensors": {"order": "two tensors", "x_layout": "spread"},
    "gpt-oss": {"order": "interleaved", "bias_dtype": FP32, "layout": "column"},
    "no gate": {"activation": "gelu"},
    "lists": {"is_list": True},
    "weight on input": {"weight_on_input": True, "bias_dtype": BF16},
    "sorted": {"size_kind": "offs list", "tokens": 200, "weights_dtype": None},
    "callable": {"is_callable": True, "order": "two tensors"},
    "one token": {"tokens": 1, "top_k": 4, "experts": 9, "routing": "skewed"},
    "no token": {"tokens": 0},
    "no pair": {"routing": "all skipped"},
}
PADDED_SIZES = [128, 0, 384, 128, 1152]


def trained(**fields):
    return Trained(**WIDTHS | {"recipe": MXFP8()} | fields)


def check_weight_gradient(
    device, sizes=PADDED_SIZES, m=200, n=136, layout="dense", out=(BF16, "row", False), tuning=None, repeats=1
):
    """Codes and scales past the last group are NaN. `out` is a dtype, a layout, and whether to accumulate."""
    torch.manual_seed(0)
    a, b = (exact_quantized(MX, lines, sum(sizes) + 32, is_small=True) for lines in (m, n))
    expected = reference(values_of(a), values_of(b).mT, sizes)
    for each in (a, b):
        each.data[:, -32:], each.scale.view(torch.uint8)[:, -1] = NAN, 0xFF
    a, b = (placed_quantized(each, device, layout) for each in (a, b))
    keywords = size_arguments(sizes, "offs", device) | {"tuning": tuning}
    check_product(
        a, b.mT, keywords, Guarded(expected.shape, out[0], device, out[1]), expected, out[2], repeats
    )


def check_every_weight_gradient(device, tuning=None, repeats=1):
    for sizes, m, layout, out in (
        (PADDED_SIZES, 200, "padded", (BF16, "row", False)),
        ([0, 256, 128], 392, "dense", (FP32, "padded row", True)),
        ([128, 0, 128], 72, "odd", (BF16, "padded row", True)),
        ([128, 128], 131, "column", (FP32, "column", False)),
        ([0, 0], 8, "dense", (BF16, "spread", False)),
    ):
        check_weight_gradient(device, sizes, m, 136, layout, out, tuning, repeats)


def test_a_weight_gradient_is_that_of_the_dequantized_operands(device):
    check_every_weight_gradient(device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "variant", ["portable_quantized_short", "sm100_mxfp8_wgrad_single", "sm100_mxfp8_wgrad_pair"]
)
def test_each_kernel_s_weight_gradient_many_times(variant):
    for max_sms in (None, 2):
        check_every_weight_gradient("cuda", Tuning(variant=variant, max_sms=max_sms), repeats=10)


def check_unpadded_groups_are_reported(device):
    ones = quantize(torch.ones(16, 256, device=device), MX)
    grouped_mm(ones, ones.mT, offs=torch.tensor([96, 256], device=device))
    with pytest.raises(RuntimeError, match="mxfp8 reduction, expected each to end at a multiple of 128"):
        raggedmm.raise_device_errors()


@pytest.mark.gpu
def test_groups_that_are_not_padded_are_reported():
    check_unpadded_groups_are_reported("cuda")


def check_casts(device, shape, dtype=BF16, layout="row", is_list=False):
    """Each direction has the bytes of `quantize`, from the 16-bit values."""
    masters = placed(wide_ranging(*shape), dtype, device, layout)
    values, given = masters.cpu().bfloat16(), list(masters) if is_list else masters
    poison_free_memory(device)
    scale, data, transposed, its_scale = cast_weights(given, True, False, MX)
    assert_same_codes(QuantizedTensor(data, scale, MX), quantize(values, MX))
    assert_same_codes(QuantizedTensor(transposed.mT, its_scale, MX), quantize(values.mT, MX))
    poison_free_memory(device)
    assert_same_codes(QuantizedTensor(*cast_weights(given, False, False, MX)[::-1], MX), quantize(values, MX))


@pytest.mark.parametrize("layout", ["row", "column", "misaligned"])
def test_a_weight_is_cast_in_each_direction(layout, device):
    check_casts(device, (3, 288, 160), layout=layout)
    check_casts(device, (2, 32, 96), FP32, layout, is_list=True)


def test_a_cast_s_last_row_of_scales_is_whole_words():
    """A GPU copies them a word at a time, and memcheck counts all of it."""
    scale, *_, its_scale = cast_weights(torch.ones(2, 96, 160, dtype=BF16), True, False, MX)
    assert [each.untyped_storage().nbytes() for each in (scale, its_scale)] == [2 * 96 * 8, 2 * 160 * 4]


def test_columns_are_those_of_the_padded_transpose(device):
    check_columns(device, MX, 200)
    check_columns(device, MX, 77, FP32, "spread", "counts list")


def rounded(values):
    """In FP64, with blocks that start at each row's first element."""
    padded = torch.nn.functional.pad(values, (0, -values.shape[-1] % 32))
    codes, scales = by_the_rule(padded, MX)
    return codes * spread(scales, MX, padded.shape)


def test_a_step_follows_the_rule(device):
    """A sum that rounds the other way may change a code. BF16's step is twenty times further away."""
    inputs, grad = sorted_inputs(device, **WIDTHS)

    def by(rows, weights):
        parts = zip(rounded(rows).split(SIZES), rounded(weights), strict=True)
        return torch.cat([own @ matrix.mT for own, matrix in parts]).to(BF16)

    def summed(own_grad, rows):
        parts = zip(own_grad.split(SIZES), rows.split(SIZES), strict=True)
        zeros = torch.zeros(own_grad.shape[1], rows.shape[1])
        return torch.stack([rounded(a.mT) @ rounded(b.mT).mT if len(a) else zeros for a, b in parts])

    expected = step_from(by, summed, [each.cpu() for each in inputs], grad.cpu())
    for found, wanted in zip(step(inputs, grad, activation="reglu2", recipe=MXFP8()), expected, strict=True):
        assert (found.cpu().double() - wanted).norm() < wanted.double().norm() / 400


@pytest.mark.parametrize("name", RECIPES)
def test_a_step_has_the_bits_of_the_public_products(name, device):
    check_against_products(device, RECIPES[name], **WIDTHS)
    check_against_products(device, RECIPES[name], (3, 0, 33), hidden=32, features=256, grad_size=1e-9)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_near_fp64(form, device):
    trained(**FORMS[form]).check_with_and_without_fusion(device)


def test_adapters(device):
    TrainedWithAdapters(**WIDTHS, recipe=MXFP8()).check_with_and_without_fusion(device)


@pytest.mark.parametrize("value", [NAN, 1e30])
def test_an_odd_token_stays_in_its_expert(value, device):
    inputs, grad = sorted_inputs(device, hidden=64, features=32)
    clean = step(inputs, grad, recipe=MXFP8())
    start, end = spans(SIZES)[3]
    inputs[0][start] = grad[end - 1] = value
    found = step(inputs, grad, recipe=MXFP8())
    assert_all_same(of_experts_but(found, 3), of_experts_but(clean, 3))
    assert not torch.equal(found[3][3], clean[3][3])


def check_buffers(device, dtype, **fields):
    layer = trained(experts=3, **fields)
    now, later = (Accumulation(layer, device, dtype, layer.layout) for _ in range(2))
    now.step()
    later.step(delay=(delay := raggedmm.DelayedGradients()))
    now.assert_added()
    later.assert_untouched()
    delay.run()
    each_tensor(assert_same, later.buffers, now.buffers)


def test_buffers_at_once_and_delayed(device):
    check_buffers(device, BF16, is_list=True)
    check_buffers(device, FP32, order="two tensors", layout="column")
    check_buffers(device, FP32, is_callable=True)


def test_fp32_masters_checkpointing_and_compile_give_the_same_bits(device):
    inputs, grad = sorted_inputs(device, hidden=64, features=32)
    expected = step(inputs, grad, recipe=MXFP8())
    masters = [*inputs[:2], *[each.float() * (1 + 2**-12) for each in inputs[2:]]]
    assert_all_same(expected, step(masters, grad, recipe=MXFP8()))
    backend = "inductor" if device == "cuda" else "aot_eager"
    for function in (
        functools.partial(checkpoint, grouped_mlp, use_reentrant=False),
        torch.compile(grouped_mlp, fullgraph=True, backend=backend),
    ):
        assert_all_same(step(inputs, grad, function=function, recipe=MXFP8()), expected)


def test_a_graph_that_was_traced_without_gradients_gives_them(device):
    inputs, grad = sorted_inputs(device, hidden=64, features=32)

    def layer(x, gate_up, down, counts, row_weights):
        return grouped_mlp(x, gate_up, down, counts=counts, row_weights=row_weights, recipe=MXFP8())

    graph = make_fx(layer)(inputs[0], *inputs[2:], torch.tensor(SIZES, device=device), inputs[1])
    found = step(inputs, grad, function=lambda *given, **named: graph(*given, *named.values()))
    assert_all_same(found, step(inputs, grad, recipe=MXFP8()))


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_other_sizes():
    inputs, grad = sorted_inputs("cuda", **WIDTHS)
    x, weights, gate_up, down = leaves = [each.requires_grad_() for each in inputs]
    counts = torch.tensor(SIZES, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = grouped_mlp(x, gate_up, down, counts=counts, row_weights=weights, recipe=MXFP8())
        found = [out, *torch.autograd.grad(out, leaves, grad)]
    for sizes in (SIZES[::-1], (0, 0, 500, 0, 1)):
        counts.copy_(torch.tensor(sizes))
        graph.replay()
        assert_all_same(found, step(inputs, grad, sizes, recipe=MXFP8()))


def test_cached_casts_serve_both_passes(device):
    inputs, grad = sorted_inputs(device, hidden=64, features=32)
    recipe = MXFP8(cache_weights=True)
    expected = step(inputs, grad, recipe=recipe)
    with watching_casts() as cast:
        assert_all_same(step(inputs, grad, recipe=recipe), expected)
        assert not cast.called
        recipe.clear()
        assert_all_same(step(inputs, grad, recipe=recipe), expected)
        assert cast.called
    assert pickle.loads(pickle.dumps(recipe)) == recipe != raggedmm.BlockFP8(cache_weights=True)


def test_the_block_is_the_layer_over_quantized_weights(device):
    (x, _, gate_up, down), grad = sorted_inputs(device, **WIDTHS)
    leaves = [each.requires_grad_() for each in (x, gate_up[:, 0].clone(), gate_up, down)]
    block = functools.partial(raggedmm.moe_block, *leaves, top_k=2, recipe=MXFP8())
    out, _, (ids, weights, _) = block(return_routing=True)
    layer = raggedmm.moe_experts(x, ids, weights.detach(), gate_up, down, recipe=MXFP8())
    assert_all_same(*[torch.autograd.grad(each, leaves[2:], grad) for each in (out, layer)])
    with torch.no_grad():
        frozen = quantize(gate_up, MX), quantize(down, MX)
        assert_same(raggedmm.moe_experts(x, ids, weights, *frozen, activation_format=MX), out)
        assert_same(torch.compile(lambda: block(), fullgraph=True, backend="eager")(), out)


def test_bad_input(device):
    (x, _, gate_up, down), _ = sorted_inputs(device, (5, 9), hidden=64, features=32)
    layer = functools.partial(grouped_mlp, counts=[5, 9], recipe=MXFP8())
    ones = quantize(x.new_ones(16, 256), MX)
    for call, message in [
        (
            lambda: layer(x, gate_up[:, :48], down[..., :24]),
            r"gate_up has shape \[2, 48, 64\], .* of 32 with MXFP8",
        ),
        (
            lambda: layer(x, gate_up[:, :32], down[..., :16]),
            r"down has shape \[2, 64, 16\], .* of 32 with MXFP8",
        ),
        (lambda: layer(x, quantize(gate_up, MX), down), "recipe is given and gate_up is already quantized"),
        (
            lambda: layer(x, gate_up, down, activation_format="fp8_1x128"),
            "expected None or 'mxfp8' with a recipe",
        ),
        (lambda: grouped_mm(ones, ones.mT, offs=[96, 256]), r"offs\[0\] is 96, expected a multiple of 128"),
        (
            lambda: quantize_columns(x, MX, offs=[14], power_of_two_scales=True),
            "power_of_two_scales is set for mxfp8",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    for option in ("power_of_two_scales", "fp8_preactivations"):
        with pytest.raises(TypeError, match=option):
            MXFP8(**{option: True})
    with pytest.raises(TypeError, match="bf16_weight_gradients is int"):
        MXFP8(bf16_weight_gradients=1)
