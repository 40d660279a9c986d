"""Random calls of the router, the layer and the block, for the soak test.

A plain call is first checked against FP64. The drawn one adds what must change no bit: a tuning, a delay, or
an engine's buffers.
"""

import dataclasses
import functools

import raggedmm
import torch
import torch.distributed as dist
from block_harness import DEEPSEEK, SCORES, Block, check_routing
from harness import LAYOUTS, NAN, SIZE_KINDS, Guarded, assert_same
from layer_harness import UNGATED, Layer, assert_rows_close
from raggedmm import MXFP8, BlockFP8, QuantizedTensor
from recipe_harness import BF16, FP32, Trained, check_against_products, sorted_inputs
from soak_products import EVERY_PAIR, Call, random_sizes, random_tuning
from test_layer import ACTIVATIONS
from test_quantized_layer import QuantizedLayer, dequantized
from torch.utils import _pytree as pytree
from training_harness import Accumulation, Adapted, each_tensor, tensors_in


def _layer_tuning(draw):
    """One SM would take the portable kernel for some gradients, which rounds them otherwise."""
    fusions = {name: draw.choice([None, None, True, False]) for name in ("fuse_gather", "fuse_activation")}
    return random_tuning(draw, (2, 7), **fusions)


def _random_tokens(draw):
    """The kernels change at one token, and at a few rows for each expert."""
    return draw.choice([1, draw.randint(2, 16), draw.randint(17, 70), draw.randint(71, 300)])


def _random_fields(draw, step):
    fields = draw.choice(list(ACTIVATIONS.values())) | {
        "tokens": _random_tokens(draw),
        "top_k": draw.randint(1, 4),
        "experts": draw.randint(1, 8),
        "hidden": step * draw.randint(64 // step, 192 // step),
        "features": step * draw.randint(64 // step, 192 // step),
        "is_list": draw.random() < 0.2,
        "bias_dtype": draw.choice([None, None, FP32]),
        "weight_on_input": draw.random() < 0.2,
        "routing": draw.choice(["skewed", "some skipped", "odd experts"]),
        "ids_dtype": draw.choice([torch.int32, torch.int64]),
        "size_kind": draw.choice([None, None, draw.choice(SIZE_KINDS)]),
    }
    if fields.get("activation") not in UNGATED and not fields.get("is_callable"):
        fields["order"] = draw.choice(["gate_first", "gate_first", "up_first", "interleaved", "two tensors"])
    return fields


def _random_layer(draw):
    return Layer(
        **_random_fields(draw, draw.choice([1, 8, 8])),
        dtype=draw.choice([BF16, BF16, BF16, torch.float16, FP32]),
        layout=draw.choice(["row", "row", draw.choice(LAYOUTS)]),
    )


def _arguments(layer, device):
    return layer.arguments(layer.leaves(layer.values()[0], device))


def _checked_arguments(layer, device):
    """With few tokens, a row of any gradient but that of x is a few terms, which may cancel."""
    if layer.tokens <= 16:
        layer.check(device, ("x",))
    else:
        layer.check(device)
    return _arguments(layer, device)


def _as_leaves(keywords):
    """The same keywords, in which every floating-point tensor requires a gradient, and those tensors."""
    items, form = pytree.tree_flatten(keywords, is_leaf=lambda each: isinstance(each, QuantizedTensor))
    items = [
        each.detach().requires_grad_() if torch.is_tensor(each) and each.is_floating_point() else each
        for each in items
    ]
    return form.unflatten(items), [each for each in items if torch.is_tensor(each) and each.requires_grad]


def _step(draw, function, keywords, **fixed):
    """A forward and a backward pass. The tensors in `fixed` get no gradient."""
    keywords, leaves = _as_leaves(keywords)
    keywords |= fixed
    grad = torch.randn(keywords["x"].shape).to(keywords["x"])

    def step(tuning):
        out = function(**keywords | {"tuning": tuning})
        return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out), materialize_grads=True)]

    tuning = _layer_tuning(draw)
    return Call(lambda: step(tuning), step(None), keywords | {"tuning": tuning}, has_backward=True)


def layer_step(draw, device):
    function, keywords = _checked_arguments(_random_layer(draw), device)
    addend = torch.randn(keywords["x"].shape).to(keywords["x"]) if draw.random() < 0.3 else None
    return _step(draw, function, keywords | {"addend": addend})


def sharded_step(draw, device):
    """Over the one rank that there is, in a group that no other thread uses."""
    layer = Layer(**_random_fields(draw, 8) | {"size_kind": None})
    function, keywords = _checked_arguments(layer, device)
    capacity = layer.tokens * layer.top_k + draw.randint(0, 9)
    sharded = functools.partial(raggedmm.sharded_moe_experts, group=dist.new_group(), capacity=capacity)
    assert_same(sharded(**keywords), function(**keywords))
    return _step(draw, sharded, keywords)


def step_over_masters(draw, device):
    function, keywords = _checked_arguments(Layer(**_random_fields(draw, 8)), device)
    masters = {name: each_tensor(torch.Tensor.float, keywords[name]) for name in ("gate_up", "down")}
    return _step(draw, torch.autocast(device, BF16, cache_enabled=False)(function), keywords | masters)


def step_with_adapters(draw, device):
    format = draw.choice([None, None, "mxfp4", "nvfp4", "int4", "fp8_128x128"])
    layer = Adapted(
        **_random_fields(draw, 32),
        rank=draw.choice([1, 5, 8, 16, 64]),
        scale=draw.choice([1.5, 2.0]),
        targets=draw.choice([("gate_up", "down"), ("gate_up", "down"), ("gate_up",), ("down",)]),
        factor_dtype=draw.choice([None, FP32]),
        factor_layout=draw.choice(["row", "peft"]),
        format=format,
        is_prepared=draw.random() < 0.5,
    )
    if format and layer.order != "gate_first":  # the reference quantizes each half alone
        layer = dataclasses.replace(layer, format="mxfp4")
    return _step(draw, *_checked_arguments(layer, device))


def _random_recipe(draw):
    """And what its widths are multiples of."""
    kind, step = draw.choice([(BlockFP8, 8), (BlockFP8, 64), (MXFP8, 32)])
    return kind(**{each.name: draw.random() < 0.4 for each in dataclasses.fields(kind) if each.init}), step


def step_in_fp8(draw, device):
    """FP64 judges only the output, as FP8's rounding may put a gradient on the other side of a clamp."""
    recipe, step = _random_recipe(draw)
    fields = _random_fields(draw, step)
    if fields.get("is_callable") and isinstance(recipe, BlockFP8):
        recipe = dataclasses.replace(recipe, fp8_preactivations=False)
    layer = Trained(**fields, recipe=recipe)
    layer.check(device, ())
    return _step(draw, *_arguments(layer, device))


def exact_step_in_fp8(draw, device):
    """Its gradients too have the bits of the public products."""
    sizes, (recipe, step) = [*random_sizes(draw), 2], _random_recipe(draw)
    widths = {name: step * draw.randint(2, 4) for name in ("hidden", "features")}
    check_against_products(device, recipe, sizes, **widths)
    names = "x", "row_weights", "gate_up", "down"
    keywords = dict(zip(names, sorted_inputs(device, sizes, **widths)[0], strict=True))
    keywords |= {"counts": torch.tensor(sizes, device=device), "activation": "reglu2", "recipe": recipe}
    return _step(draw, raggedmm.grouped_mlp, keywords)


def step_into_buffers(draw, device):
    layer = _random_layer(draw)
    own = Accumulation(layer, device, draw.choice([None, FP32]), draw.choice(["row", "row", "column"]))
    buffers = tensors_in(own.buffers)
    starts = [each.clone() for each in buffers]
    own.step()
    own.assert_added()
    expected = [own.keywords["x"].grad, *(each.clone() for each in buffers)]
    delay = draw.choice([None, raggedmm.DelayedGradients()])
    keywords = {"grad_buffers": own.buffers, "delay": delay, "tuning": _layer_tuning(draw)}

    def run():
        for buffer, start in zip(buffers, starts, strict=True):
            buffer.copy_(start)
        grad_x = torch.autograd.grad(own.forward(**keywords), own.keywords["x"], own.grad)
        if delay is not None:
            delay.run()
        return [*grad_x, *buffers]

    return Call(run, expected, own.keywords | keywords, has_backward=True)


def step_with_reordered_columns(draw, device):
    shape = _random_fields(draw, 8)
    layer = Layer(**{name: shape[name] for name in ("tokens", "top_k", "experts", "hidden", "features")})
    function, plain = _checked_arguments(layer, device)
    orders = [torch.rand(layer.experts, each).argsort().to(device) for each in (layer.hidden, layer.features)]
    keywords = plain | {"column_order": tuple(orders)}
    for name, order in zip(("gate_up", "down"), orders, strict=True):
        keywords[name] = plain[name].take_along_dim(order[:, None], 2)
    assert_rows_close(function(**keywords), function(**plain), layer.tolerance())
    return _step(draw, function, keywords)


def _served(draw, device, **fields):
    """A call over quantized or plain weights, without gradients."""
    fields = _random_fields(draw, 32) | fields
    if draw.random() < 0.2:
        return _checked_arguments(Layer(**fields), device)
    pair = draw.choice(EVERY_PAIR)
    function, keywords = QuantizedLayer(**fields, pair=pair, is_prepared=draw.random() < 0.5).call(device)
    lost_bits = 0.4 if "fp4" in (pair[0] or "") else 0.2 if pair[0] else 2**-5
    assert_rows_close(function(**keywords), function(**dequantized(keywords)), lost_bits)
    return function, keywords


def _in_own_buffers(draw, function, keywords, expected):
    keywords = keywords | {"tuning": _layer_tuning(draw)}
    size = raggedmm.workspace_bytes(function, **keywords)
    layout = draw.choice(["row", "padded row"]) if expected.dim() == 2 else "row"  # slabs have no gaps
    out = Guarded(expected.shape, expected.dtype, expected.device, layout)
    workspace = Guarded((1, size // 2 + 1), BF16, expected.device, draw.choice(["row", "misaligned"]))
    keywords |= {"out": out.tensor, "workspace": workspace.tensor}

    def run():
        out.tensor.fill_(NAN)
        workspace.tensor.fill_(NAN)
        return [function(**keywords)]

    return Call(run, [expected], keywords, (out, workspace))


def served_with_calibrated_scales(draw, device):
    """Some of a batch's tokens, which must get the bits that they had in it."""
    fields = _random_fields(draw, 32) | {"size_kind": None}
    function, keywords = QuantizedLayer(**fields, pair=("nvfp4", "nvfp4")).call(device)
    expected = function(**dequantized(keywords))
    scales = [draw.uniform(4, 16) / (6 * 448), draw.uniform(2000, 4000) / (6 * 448)]
    keywords["activation_scales"] = torch.tensor(scales, device=device)
    whole, tokens = function(**keywords), draw.randint(1, fields["tokens"])
    assert (whole - expected).float().norm() <= expected.float().norm() / 2  # FP4 rows keep two bits
    keywords |= {name: keywords[name][-tokens:] for name in ("x", "topk_ids", "topk_weights")}
    return _in_own_buffers(draw, function, keywords, whole[-tokens:])


def served_share(draw, device):
    """The layer's experts lie among those of other ranks."""
    function, keywords = _served(draw, device, size_kind=None, routing="skewed")
    x, experts = keywords["x"], len(keywords["down"])
    keywords["addend"] = torch.randn(x.shape).to(x) if draw.random() < 0.5 else None
    places = torch.randperm(draw.randint(1, 4) * experts)
    expert_map = places.where(places < experts, -1).to(device, torch.int32)
    ids = torch.randint(len(places), keywords["topk_ids"].shape).to(keywords["topk_ids"])
    local_ids = expert_map[ids]
    expected = function(**keywords | {"topk_ids": local_ids})
    capacity = draw.choice([None, int((local_ids >= 0).sum()) + draw.randint(1, 9)])
    keywords |= {"topk_ids": ids, "expert_map": expert_map, "capacity": capacity}
    return _in_own_buffers(draw, function, keywords, expected)


def served_rows(draw, device):
    """As an all-to-all delivers them: in slabs or not, and already quantized if the layer would do that."""
    fields = {"size_kind": "counts", "routing": "skewed", "weight_on_input": False}
    function, keywords = _served(draw, device, **fields)
    expected, format, counts = function(**keywords), keywords.get("activation_format"), keywords["counts"]
    if format not in ("fp8_tensor", "nvfp4") and draw.random() < 0.6:
        is_used = torch.arange(int(counts.max()) + draw.randrange(9), device=device) < counts[:, None]

        def in_slabs(rows, unused):
            return rows.new_full((*is_used.shape, *rows.shape[1:]), unused).index_put((is_used,), rows)

        keywords |= {name: in_slabs(keywords[name], NAN) for name in ("x", "row_weights")}
        expected = in_slabs(expected, 0)
    if format and not callable(keywords["activation"]):
        keywords |= {"x": raggedmm.quantize(keywords["x"], format), "activation_format": None}
    return _in_own_buffers(draw, function, keywords, expected)


def _random_rule(draw):
    """For experts that come in four groups."""
    rule = {"score": draw.choice(list(SCORES)), "normalize": draw.random() < 0.7}
    return draw.choice([rule, DEEPSEEK | rule | {"group_rank": draw.randint(1, 2)}])


def routing(draw, device):
    tokens, experts = _random_tokens(draw), 4 * draw.choice([2, draw.randint(2, 40), draw.randint(2, 300)])
    top_k, rule = draw.randint(1, min(experts // 2, 10)), _random_rule(draw)
    logits = torch.randint(-24, 24, (tokens, experts)) / 8  # with ties, and no near ones
    check_routing(logits, top_k, device, **rule)
    logits, grad = logits.to(device).requires_grad_(), torch.randn(tokens, top_k).to(device)

    def run():
        ids, weights, counts = raggedmm.route(logits, top_k, **rule)
        loss = raggedmm.balancing_loss(logits, counts, score=rule["score"])
        bias = torch.zeros(experts, device=device)
        raggedmm.update_choice_bias(bias, counts)
        grad_logits = torch.autograd.grad([weights, loss], logits, [grad, None])
        return [ids, weights.detach(), counts, loss.detach(), bias, *grad_logits]

    return Call(run, run(), rule, has_backward=True)


def _checked_block(draw, device):
    """And how many of its tokens to take."""
    tokens = _random_tokens(draw)
    block = Block(
        tokens + 20,
        experts=4 * draw.randint(2, 4),
        top_k=draw.randint(1, 4),
        hidden=32 * draw.randint(2, 6),
        features=32 * draw.randint(1, 4),
        shared=draw.choice([None, 32, 96]),
        has_gate=draw.random() < 0.5,
        has_biases=draw.random() < 0.5,
        keywords=_random_rule(draw) | {"logits_dtype": draw.choice([FP32, FP32, BF16])},
    )
    block.check(device)
    return block, tokens


def block_step(draw, device):
    block, tokens = _checked_block(draw, device)
    keywords = block.arguments(device)
    keywords["x"] = keywords["x"][:tokens]
    choice_bias = keywords.pop("choice_bias", None)
    return _step(draw, raggedmm.moe_block, keywords, choice_bias=choice_bias)


def served_block(draw, device):
    """Some of a batch's tokens, which must get the bits that they had in it."""
    formats = draw.choice([(None, None), ("fp8_1x128", "fp8_128x128"), (None, "mxfp4"), (None, "int4")])
    block, tokens = _checked_block(draw, device)
    keywords = dataclasses.replace(block, formats=formats).arguments(device) | {"return_routing": True}

    def results(**own):
        out, logits, (ids, weights, _) = raggedmm.moe_block(**keywords | own)
        return [each[-tokens:] for each in (out, logits, ids, weights)]

    own = {"x": keywords["x"][-tokens:], "tuning": _layer_tuning(draw)}
    return Call(lambda: results(**own), results(), keywords | own)
