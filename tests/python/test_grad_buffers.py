"""Weights' gradients that are added to buffers, at once or later, and those that are asked for in FP32."""

import functools
import re

import pytest
import raggedmm
import torch
from harness import assert_same
from layer_harness import Layer
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from training_harness import Accumulation, Adapted, each_tensor, tensors_in

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORMS = [
    {"routing": "odd experts"},
    {"routing": "all skipped"},
    {"tokens": 700, "hidden": 264, "features": 136, "order": "interleaved"},
    {"dtype": FP16, "layout": "column", "weight_on_input": True},
    {"dtype": FP32, "activation": "relu2"},
    {"is_list": True, "order": "two tensors", "routing": "odd experts"},
    {"order": "two tensors", "hidden": 19, "features": 13},
    {"size_kind": "counts", "bias_dtype": FP32},
    {"size_kind": "offs list", "weight_on_input": True},
    {"is_callable": True},
    {"is_callable": True, "is_list": True, "order": "two tensors", "size_kind": "counts"},
    {"tokens": 0},
]
both_paths = pytest.mark.parametrize("layer", [Layer(), Layer(is_callable=True)], ids=["fused", "callable"])


@pytest.mark.parametrize("fields", FORMS, ids=str)
@pytest.mark.parametrize("dtype", [None, FP32])
def test_two_steps_add_twice_at_once_or_later(fields, dtype, device):
    at_once, later = (
        Accumulation(Layer(**fields), device, dtype, fields.get("layout", "row")) for _ in range(2)
    )
    delay = raggedmm.DelayedGradients()
    for _ in range(2):
        at_once.step()
        later.step(delay=delay)
    at_once.assert_added(2)
    later.assert_untouched()
    assert_same(later.keywords["x"].grad, at_once.keywords["x"].grad)
    delay.run(len(delay) // 2)
    later.assert_added(1)
    delay.run()
    assert len(delay) == 0
    each_tensor(assert_same, later.buffers, at_once.buffers)


@both_paths
@pytest.mark.parametrize("layout", ["row", "column", "padded row", "misaligned", "spread"])
def test_sums_are_added_unrounded_in_any_layout(layer, layout, device):
    narrow, wide, sums = (Accumulation(layer, device, dtype, layout) for dtype in (BF16, FP32, FP32))
    each_tensor(torch.Tensor.zero_, sums.buffers)
    for each in (narrow, wide, sums):
        each.step()
    for buffers in (narrow.buffers, wide.buffers):
        each_tensor(
            lambda own, start, total: assert_same(own, start.float() + total.cpu()),
            buffers,
            sums.starts,
            sums.buffers,
        )
    assert not any(torch.equal(each, each.bfloat16().float()) for each in sums.buffers)


@both_paths
@pytest.mark.parametrize("is_delayed", [False, True])
def test_none_leaves_a_weight_to_autograd(layer, is_delayed, device):
    plain = Accumulation(layer, device)
    plain.step(grad_buffers=None)
    delay = raggedmm.DelayedGradients()
    for index, nothing in ((0, None), (1, None), (0, lambda: None)):
        own = Accumulation(layer, device)
        each_tensor(torch.Tensor.zero_, own.buffers)
        buffers = [lambda each=each: each for each in own.buffers] if nothing else list(own.buffers)
        buffers[index] = nothing
        own.step(grad_buffers=buffers, delay=delay if is_delayed else None)
        delay.run()
        assert own.weights[1 - index].grad is None
        assert_same(own.weights[index].grad, plain.weights[index].grad)
        assert_same(own.buffers[1 - index], plain.weights[1 - index].grad)


@both_paths
def test_frozen_weights_get_what_their_buffers_ask_for(layer, device):
    own = Accumulation(layer, device)
    each_tensor(lambda each: each.requires_grad_(False), own.weights)
    own.step()
    own.assert_added()


def test_with_adapters(device):
    own = Accumulation(Adapted(), device, FP32)
    own.step()
    own.assert_added()


def compiled(function, backend):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def selectively(function, **keywords):
    contexts = functools.partial(create_selective_checkpoint_contexts, raggedmm.product_operators())
    return checkpoint(function, use_reentrant=False, context_fn=contexts, **keywords)


def offloaded(function, **keywords):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda each: each):
        return function(**keywords)


WRAPPERS = {
    "eager": lambda function: function,
    "checkpoint": lambda function: functools.partial(checkpoint, function, use_reentrant=False),
    "reentrant": lambda function: (
        lambda x, **rest: checkpoint(lambda x: function(x=x, **rest), x, use_reentrant=True)
    ),
    "selective": lambda function: functools.partial(selectively, function),
    "offloaded": lambda function: functools.partial(offloaded, function),
    "aot_eager": lambda function: compiled(function, "aot_eager"),
    "inductor": lambda function: compiled(function, "inductor"),
    "compiled and offloaded": lambda function: functools.partial(offloaded, compiled(function, "aot_eager")),
    "compiled checkpoint": lambda function: compiled(
        lambda **keywords: checkpoint(lambda: function(**keywords), use_reentrant=False), "aot_eager"
    ),
}


@both_paths
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_use_adds_once(layer, wrapper, device):
    own = Accumulation(layer, device, FP32)
    function = WRAPPERS[wrapper](own.function)
    own.step(function)
    own.assert_added(1)
    first, second = own.forward(function), own.forward(function)
    (first + second).backward(own.grad)
    own.assert_added(3)


@pytest.mark.parametrize("fields", [{}, {"is_list": True, "order": "two tensors"}], ids=str)
def test_a_compiled_graph_may_use_a_layer_twice_and_want_no_other_gradient(fields, device):
    own = Accumulation(Layer(**fields), device)
    own.keywords["x"].requires_grad_(False)
    own.step(compiled(lambda **keywords: own.function(**keywords) + own.function(**keywords), "aot_eager"))
    own.assert_added(2)


@pytest.mark.gpu
@pytest.mark.parametrize("is_delayed", [False, True])
def test_each_replay_of_a_graph_adds(is_delayed):
    own, graph, delay = (
        Accumulation(Layer(), "cuda", FP32),
        torch.cuda.CUDAGraph(),
        raggedmm.DelayedGradients(),
    )
    with torch.cuda.graph(graph):
        own.step(delay=delay if is_delayed else None)
        delay.run()
    own.assert_untouched()
    graph.replay()
    graph.replay()
    own.assert_added(2)


@both_paths
def test_a_delayed_product_refuses_an_input_that_has_changed(layer):
    own, delay = (
        Accumulation(Layer(is_callable=layer.is_callable, size_kind="counts"), "cpu"),
        raggedmm.DelayedGradients(),
    )
    own.step(delay=delay)
    with torch.no_grad():
        own.keywords["x"].add_(1)
    with pytest.raises(RuntimeError, match="was changed in place after the backward pass"):
        delay.run()
    with pytest.raises(ValueError, match="count is 9, expected 0 to"):
        delay.run(9)


def inside(tensor, shape):
    return tensor.detach().flatten()[8 : 8 + shape.numel()].view(shape)


@both_paths
@pytest.mark.parametrize(
    ("buffers", "error", "message"),
    [
        (lambda own: own.buffers[0], TypeError, "grad_buffers is Tensor, expected a pair"),
        (lambda own: own.buffers[:1], ValueError, "grad_buffers has 1 items"),
        (
            lambda own: own.buffers[::-1],
            ValueError,
            "grad_buffers[0] has shape [5, 72, 88], expected [5, 176, 72]",
        ),
        (lambda own: (None, own.buffers[1].half()), ValueError, "grad_buffers[1] has dtype torch.float16"),
        (lambda own: (None, list(own.buffers[1])), ValueError, "another form than down, expected one tensor"),
        (lambda own: (None, own.buffers[1].to("meta")), ValueError, "on meta, expected"),
        (lambda own: (None, own.buffers[1].clone().requires_grad_()), ValueError, "requires grad"),
        (lambda own: (None, own.weights[1].detach()), ValueError, "overlaps"),
        (lambda own: (None, inside(own.weights[0], own.weights[1].shape)), ValueError, "overlaps"),
        (lambda own: (own.buffers[0], inside(own.buffers[0], own.weights[1].shape)), ValueError, "overlaps"),
        (lambda own: (own.buffers[0], own.buffers[1][:1].expand(5, -1, -1)), ValueError, "overlap"),
    ],
)
def test_a_bad_buffer_is_refused_by_the_forward_pass(layer, buffers, error, message, device):
    own = Accumulation(layer, device)
    with pytest.raises(error, match=re.escape(message)), raggedmm.record_launches() as launches:
        own.forward(grad_buffers=buffers(own))
    assert launches == []
    own.assert_untouched()


@both_paths
def test_a_callable_s_bad_buffer_is_refused_before_it_is_written(layer):
    own = Accumulation(layer, "cpu")
    before = own.weights[1].detach().clone()
    for buffer, message in ((own.buffers[0], "has shape"), (own.weights[1].detach(), "overlaps")):
        with pytest.raises(ValueError, match=message):
            own.step(grad_buffers=(None, lambda buffer=buffer: buffer))
    own.assert_untouched()
    assert_same(own.weights[1], before)


def test_buffers_that_nothing_would_add_to_are_refused():
    own = Accumulation(Layer(hidden=64, features=32), "cpu")
    with pytest.raises(ValueError, match="down is quantized and has no gradient"):
        own.forward(down=raggedmm.quantize(own.weights[1].detach(), "mxfp4"))
    with pytest.raises(ValueError, match="delay is given without grad_buffers"):
        own.forward(grad_buffers=None, delay=raggedmm.DelayedGradients())
    with pytest.raises(Exception, match="expected neither in a compiled graph"):
        own.forward(compiled(own.function, "aot_eager"), delay=raggedmm.DelayedGradients())
    each_tensor(lambda each: each.requires_grad_(False), (own.keywords["x"], *own.weights))
    with pytest.raises(ValueError, match="nothing requires grad"):
        own.forward()


def unrounded_sums(layer, device):
    own = Accumulation(layer, device, FP32)
    each_tensor(torch.Tensor.zero_, own.buffers)
    own.step()
    return own.buffers


@pytest.mark.parametrize(
    "fields", [{}, {"is_list": True, "order": "two tensors"}, {"is_callable": True}], ids=str
)
@pytest.mark.parametrize("wrapper", ["eager", "aot_eager"])
def test_fp32_masters_get_unrounded_gradients_and_leave_no_copy(fields, wrapper, device):
    own, kept = Accumulation(Layer(**fields), device), []
    masters = each_tensor(lambda each: each.detach().float().requires_grad_(), own.weights)
    with (
        torch.autocast(device, BF16),
        torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each),
    ):
        out = own.forward(
            WRAPPERS[wrapper](own.function), gate_up=masters[0], down=masters[1], grad_buffers=None
        )
    out.backward(own.grad)
    each_tensor(lambda each, total: assert_same(each.grad, total), masters, unrounded_sums(own.layer, device))
    sizes = {each.numel() for each in tensors_in(masters)}
    assert {each.dtype for each in kept if each.numel() in sizes} == {FP32}


@both_paths
def test_fp32_masters_add_to_buffers(layer, device):
    own = Accumulation(layer, device, FP32)
    own.weights = each_tensor(lambda each: each.detach().float().requires_grad_(), own.weights)
    with torch.autocast(device, BF16):
        out = own.forward(gate_up=own.weights[0], down=own.weights[1])
    out.backward(own.grad)
    own.assert_added()


def test_a_grad_dtype_of_fp32_gets_the_unrounded_gradient(device):
    own = Accumulation(Layer(), device)
    own.weights[1].grad_dtype = FP32
    own.step(grad_buffers=None)
    assert [each.grad.dtype for each in own.weights] == [BF16, FP32]
    each_tensor(
        lambda each, total: assert_same(each.grad, total), own.weights, unrounded_sums(own.layer, device)
    )


@pytest.mark.parametrize("is_callable", [False, True])
def test_one_trained_expert_of_a_list_holds_only_its_own_gradient(is_callable, device):
    own = Accumulation(Layer(is_list=True, is_callable=is_callable), device)
    trained, *frozen = own.weights[1]
    each_tensor(lambda each: each.requires_grad_(False), frozen)
    own.step(grad_buffers=None)
    assert trained.grad.untyped_storage().nbytes() == trained.grad.nbytes
    assert_same(trained.grad, unrounded_sums(own.layer, device)[1][0])
