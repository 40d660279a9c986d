"""torch.func, tensor subclasses, FlopCounterMode and selective checkpointing."""

import functools

import pytest
import raggedmm
import torch
from harness import FORMS, Product, assert_same, exact, kernels_of, reference
from layer_harness import Layer
from raggedmm import grouped_mm
from test_layer_pytorch import assert_same_step, trainable
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

BF16 = torch.bfloat16
SIZES = [5, 0, 18]


def operands(device, *batch):
    x, w = exact(*batch, 23, 16, dtype=BF16, device=device), exact(3, 16, 8, dtype=BF16, device=device)
    return x, w, torch.tensor(SIZES, device=device).cumsum(0).int()


def gradients(function, *leaves):
    leaves = [each.detach().requires_grad_() for each in leaves]
    return torch.autograd.grad(function(*leaves), leaves)


@pytest.mark.parametrize("form", FORMS)
def test_func_grad(form, device):
    product = Product(form, SIZES, bias_dtype=BF16)
    a, b, keywords = product.arguments(product.values(), device)

    def loss(a, b, bias):
        return grouped_mm(a, b, **keywords | {"bias": bias}).sum()

    leaves = a, b, keywords["bias"]
    for found, wanted in zip(
        torch.func.grad(loss, (0, 1, 2))(*leaves), gradients(loss, *leaves), strict=True
    ):
        assert_same(found, wanted)


def test_vmap_and_its_compositions(device):
    xs, w, offs = operands(device, 4)

    def loss(x, w):
        return grouped_mm(x, w, offs=offs).sum()

    looped = torch.stack([grouped_mm(x, w, offs=offs) for x in xs])
    assert_same(torch.vmap(lambda x: grouped_mm(x, w, offs=offs))(xs), looped)
    each_sample = torch.stack([gradients(loss, x, w)[1] for x in xs])
    assert_same(torch.vmap(torch.func.grad(loss, 1), (0, None))(xs, w), each_sample)
    assert_same(torch.func.grad(lambda w: torch.vmap(loss, (0, None))(xs, w).sum())(w), each_sample.sum(0))
    assert_same(gradients(lambda w: torch.vmap(loss, (0, None))(xs, w).sum(), w)[0], each_sample.sum(0))
    assert_same(torch.func.jacrev(loss, 1)(xs[0], w), each_sample[0])
    assert_same(torch.func.functionalize(loss)(xs[0], w), loss(xs[0], w))


def test_func_grad_through_quantized_weights(device):
    x, offs = exact(23, 32, dtype=BF16, device=device), operands(device)[2]
    weights = raggedmm.quantize(exact(3, 8, 32, dtype=BF16, device=device), "mxfp8")

    def loss(x):
        return grouped_mm(x, weights.mT, offs=offs).sum()

    assert_same(torch.func.grad(loss)(x), gradients(loss, x)[0])


def test_the_layer_refuses_func_grad():
    function, keywords, _ = trainable(Layer(), "cpu")
    with pytest.raises(RuntimeError, match=r"no gradient under torch\.func"):
        torch.func.grad(lambda x: function(**keywords | {"x": x}).sum())(keywords["x"])


class OnlyAten(torch.Tensor):
    """A wrapper that refuses every operator but PyTorch's own."""

    @staticmethod
    def __new__(cls, inner):
        return cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner):
        self.wrapped = inner

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        assert operator.namespace == "aten"
        args, kwargs = tree_map_only(cls, lambda each: each.wrapped, (args, kwargs or {}))
        result = operator(*args, **kwargs)
        return cls(result) if operator.is_view else result


def test_a_wrapper_that_knows_only_aten_gets_our_kernels_and_any_group_sizes(device):
    x, w, offs = operands(device)

    def loss(x, w):
        return grouped_mm(x, w, offs=offs).sum()

    assert_same(grouped_mm(x, OnlyAten(w), offs=offs), reference(x.cpu().double(), w.cpu().double(), SIZES))
    assert len(kernels_of(lambda: gradients(loss, x, OnlyAten(w)))) == 3
    for found, wanted in zip(gradients(loss, x, OnlyAten(w)), gradients(loss, x, w), strict=True):
        assert_same(getattr(found, "wrapped", found), wanted)


@pytest.mark.slow
def test_torchao_s_weights_keep_their_own_product():
    pytest.importorskip("torchao")
    from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig, MXFP8TrainingRecipe
    from torchao.prototype.moe_training.tensor import MXFP8TrainingWeightWrapperTensor

    config = MXFP8TrainingOpConfig.from_recipe(MXFP8TrainingRecipe.MXFP8_EMULATED_RCEIL)
    # MXFP8 rounds these, and their sums are exact in any order.
    x, w = (torch.randint(-40, 41, shape).to(BF16) for shape in ((256, 128), (2, 128, 128)))
    wrapped, offs = MXFP8TrainingWeightWrapperTensor(w, config), torch.tensor([128, 256], dtype=torch.int32)
    expected = torch.nn.functional.grouped_mm(x, wrapped.transpose(-2, -1), offs=offs)
    assert not torch.equal(grouped_mm(x, w.mT, offs=offs), expected)
    for multiply in (grouped_mm, torch.compile(grouped_mm, fullgraph=True, backend="aot_eager")):
        assert_same(multiply(x, wrapped.transpose(-2, -1), offs=offs), expected)


def flops_of(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("form", FORMS)
def test_flops_of_a_product_and_its_gradients(form):
    product = Product(form, [16, 16, 16])
    values = product.values()
    a, b, keywords = product.arguments(values, "cpu")
    keywords = {} if a.dim() == b.dim() == 3 else keywords
    expected = flops_of(lambda: reference(*values[:2], product.sizes))
    assert flops_of(lambda: grouped_mm(a, b, **keywords)) == expected > 0
    assert flops_of(lambda: gradients(lambda a, b: grouped_mm(a, b, **keywords).sum(), a, b)) == 3 * expected


def test_flops_of_lists_and_quantized_weights():
    x, w = torch.ones(6, 32, dtype=BF16), torch.ones(2, 8, 32, dtype=BF16)
    for weights in (list(w.mT), raggedmm.quantize(w, "mxfp4").mT):
        assert flops_of(functools.partial(grouped_mm, x, weights, counts=[2, 4])) == 2 * 6 * 8 * 32
    assert flops_of(lambda: grouped_mm(x, w.mT, counts=[2, 4], out=x.new_empty(6, 8))) == 2 * 6 * 8 * 32
    assert flops_of(lambda: raggedmm.grouped_mm_list([x, x[:1]], list(w.mT))) == 2 * 7 * 8 * 32


@pytest.mark.parametrize("order", ["gate_first", "two tensors"])
@pytest.mark.parametrize(
    "wanted", [(), ("x",), ("down",), ("weights",), ("x", "gate", "up", "down")], ids=str
)
def test_flops_of_the_layer_are_those_of_its_products(wanted, order):
    layer = Layer(order=order)
    one = 2 * layer.tokens * layer.top_k * layer.hidden * layer.features
    products = {(): 3, ("x",): 6, ("down",): 4, ("weights",): 4}.get(wanted, 9)
    layer.values()
    assert flops_of(lambda: layer.run("cpu", wanted)) == products * one


@pytest.mark.parametrize("is_callable", [False, True])
def test_selective_checkpointing_repeats_no_product(is_callable, device):
    function, keywords, leaves = trainable(Layer(is_callable=is_callable), device)
    contexts = functools.partial(create_selective_checkpoint_contexts, raggedmm.product_operators())

    def products_in_backward(out):
        kernels = kernels_of(lambda: torch.autograd.grad(out.sum(), leaves))
        return sum(name in ("cpu", *raggedmm.variants()) for name in kernels)

    selective = functools.partial(checkpoint, function, use_reentrant=False, context_fn=contexts, **keywords)
    assert_same_step(selective(), function(**keywords), leaves)
    assert products_in_backward(selective()) == products_in_backward(function(**keywords)) == 4
    assert products_in_backward(checkpoint(function, use_reentrant=False, **keywords)) == 6


def test_the_names_of_those_operators_are_stable():
    names = {"raggedmm.grouped_mm.default", "raggedmm.grouped_mm_list.default", "raggedmm.layer.default"}
    assert names <= set(map(str, raggedmm.product_operators()))
