"""Autograd, autocast, torch.compile and tracing."""

import pytest
import raggedmm
import torch
from harness import FORMS, NAN, Product, assert_same, exact, reference, size_arguments
from raggedmm._gemm.grouped_mm_list import PRODUCTS
from raggedmm._gemm.product import PRODUCT
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

BF16 = torch.bfloat16
SIZES = [5, 0, 70, 21]


def check_gradients(product, device, function=raggedmm.grouped_mm):
    values = [each.requires_grad_() for each in product.values()]
    expected = reference(*values[:2], product.sizes, values[2])
    grad = exact(*expected.shape)
    expected_grads = torch.autograd.grad(expected, values, grad)
    # NaN in the gradient of a row that no group owns must go nowhere.
    grad[
        reference(*(torch.ones_like(each) for each in values[:2]), product.sizes, values[2] * 0 + 1) == 0
    ] = NAN

    a, b, keywords = product.arguments([each.detach() for each in values], device)
    inputs = [each.requires_grad_() for each in (a, b, keywords["bias"])]
    result = function(a, b, out_dtype=product.out_dtype, **keywords)
    assert_same(result, expected)
    grads = torch.autograd.grad(result, inputs, grad.to(device, result.dtype))
    for tensor, actual, wanted in zip(inputs, grads, expected_grads, strict=True):
        assert actual.dtype == tensor.dtype
        assert_same(actual, wanted)


@pytest.mark.parametrize("a_layout", ["row", "column"])
@pytest.mark.parametrize("b_layout", ["row", "column"])
@pytest.mark.parametrize("form", FORMS)
def test_gradients(device, form, a_layout, b_layout):
    product = Product(
        form, SIZES, m=24, n=40, k=72, spare=8, a_layout=a_layout, b_layout=b_layout, bias_dtype=BF16
    )
    check_gradients(product, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_gradients_of_an_fp32_result_with_listed_counts(device, form, dtype):
    fields = {"out_dtype": torch.float32, "bias_dtype": torch.float32, "size_kind": "counts list"}
    check_gradients(Product(form, SIZES, m=9, n=11, k=13, spare=1, dtype=dtype, **fields), device)


def test_gradients_with_no_tokens(device):
    check_gradients(Product("rows", [0, 0], bias_dtype=BF16), device)


def layer(device):
    x, w = exact(96, 64, dtype=BF16, device=device), exact(4, 32, 64, dtype=BF16, device=device)
    return x, w, size_arguments(SIZES, "offs", device)["offs"]


def test_a_weight_s_gradient_has_the_weight_s_layout_and_a_frozen_input_gets_none(device):
    x, w, offs = layer(device)
    y = raggedmm.grouped_mm(x, w.requires_grad_().mT, offs=offs)
    assert [each.shape for each in y.grad_fn.saved_tensors] == [offs.shape, x.shape]
    assert torch.autograd.grad(y.sum(), w)[0].is_contiguous()


def test_second_derivatives(device):
    def penalty_gradient(multiply, x, w):
        (grad_x,) = torch.autograd.grad(
            multiply(x.requires_grad_(), w.requires_grad_().mT).sum(), x, create_graph=True
        )
        return torch.autograd.grad((grad_x * x.detach()).sum(), w)[0]

    x, w, offs = layer(device)
    expected = penalty_gradient(lambda a, b: reference(a, b, SIZES), x.cpu().double(), w.cpu().double())
    assert_same(penalty_gradient(lambda a, b: raggedmm.grouped_mm(a, b, offs=offs), x, w), expected)


def test_forward_mode_raises_rather_than_drops_the_tangent(device):
    x, w, offs = layer(device)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        raggedmm.grouped_mm(torch.autograd.forward_ad.make_dual(x, x), w.mT, offs=offs)


def test_writing_to_out_invalidates_what_autograd_saved(device):
    x, w, offs = layer(device)
    saved = x.new_ones(96, 32)
    loss = (saved * torch.ones_like(saved, requires_grad=True)).sum()
    raggedmm.grouped_mm(x, w.mT, offs=offs, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(device):
    with torch.inference_mode():
        x, w, offs = layer(device)
        y = raggedmm.grouped_mm(x, w.mT, offs=offs, out=x.new_empty(96, 32))
    assert_same(y, reference(x.cpu().double(), w.cpu().double().mT, SIZES))


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_autocast_takes_fp32_activations_with_bf16_weights(device, dtype):
    x, w, offs = layer(device)
    x = x.float().requires_grad_()
    with torch.autocast(device, dtype=dtype):
        y = raggedmm.grouped_mm(x, w.mT, offs=offs, bias=x.new_ones(4, 32))
    y.sum().backward()
    assert (y.dtype, x.grad.dtype) == (dtype, torch.float32)
    assert_same(y, reference(x.cpu().double(), w.cpu().double().mT, SIZES) + 1)
    assert_same(x.grad, reference(torch.ones(96, 32), w.cpu().float(), SIZES))


@pytest.mark.parametrize("form", FORMS)
def test_it_agrees_with_pytorch_s_own(device, form):
    product = Product(form, [32] * 3 if form == "slabs" else [16, 48, 32])
    a, b, keywords = product.arguments(product.values(), device)
    offs = keywords.get("offs")
    assert_same(raggedmm.grouped_mm(a, b, offs=offs), torch.nn.functional.grouped_mm(a, b, offs=offs))


@pytest.mark.slow
@pytest.mark.parametrize("size_kind", ["counts", "counts list"])
@pytest.mark.parametrize("form", FORMS)
def test_compiled_forward_and_backward(device, form, size_kind):
    torch.compiler.reset()
    compiled = torch.compile(raggedmm.grouped_mm, fullgraph=True, backend="aot_eager")
    for sizes in (SIZES, [9, 30, 0, 2]):  # the second makes the shapes symbolic
        tuning = raggedmm.Tuning(max_sms=8)
        check_gradients(
            Product(form, sizes, spare=8, bias_dtype=BF16, size_kind=size_kind, tuning=tuning),
            device,
            compiled,
        )


@pytest.mark.slow
def test_inductor_with_autocast_gradients_and_accumulation(device):
    def step(x, w, offs, total):
        with torch.autocast(device, dtype=BF16):
            y = raggedmm.grouped_mm(x.relu(), w.mT, offs=offs, tuning=raggedmm.Tuning(band=2))
        raggedmm.grouped_mm(y.detach().mT, x.detach().to(BF16), offs=offs, out=total, accumulate=True)
        return 2 * y

    def run(function):
        leaves, total = (
            [each.float().requires_grad_() for each in (x, w)],
            torch.ones(4, 32, 64, device=device),
        )
        y = function(*leaves, offs, total)
        return y, total, *torch.autograd.grad(y.sum(), leaves)

    x, w, offs = layer(device)
    torch.compiler.reset()
    for actual, expected in zip(run(torch.compile(step, fullgraph=True)), run(step), strict=True):
        assert_same(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_the_operators_match_their_fake_kernels(device, form):
    product = Product(form, SIZES, m=9, n=21, size_kind="counts")
    a, b, keywords = product.arguments(product.values(), device)
    a, b = a.nan_to_num().contiguous(), b.nan_to_num().contiguous()
    shared = PRODUCT.arguments(
        {"mat_a": a, "mat_b": b, "counts": keywords["counts"], "out_dtype": torch.float32}
    )
    out = torch.ops.raggedmm.grouped_mm(*shared)
    matrices = [each.flatten(0, -2) for each in (a, b)]
    listed = PRODUCTS.arguments({"mats_a": matrices, "mats_b": [each.mT.clone() for each in matrices]})
    for operator, arguments in [
        ("grouped_mm", tuple(shared)),
        ("grouped_mm_into", (*shared, [out], "tensor", True)),
        ("grouped_mm_list", tuple(listed)),
    ]:
        outcomes = torch.library.opcheck(getattr(torch.ops.raggedmm, operator).default, arguments)
        assert set(outcomes.values()) == {"SUCCESS"}


def test_make_fx_records_the_call(device):
    x, w, offs = layer(device)
    traced = make_fx(lambda a, b, ends: raggedmm.grouped_mm(a, b.mT, offs=ends))(x * 0, w, offs * 0)
    assert_same(traced(x, w, offs), reference(x.cpu().double(), w.cpu().double().mT, SIZES))


def test_fake_and_meta_tensors_give_shapes():
    with FakeTensorMode():
        fake = raggedmm.grouped_mm(torch.empty(8, 16), torch.empty(16, 24), offs=[4, 8, 16])
    meta = raggedmm.grouped_mm(
        torch.empty(8, 16, device="meta"), torch.empty(2, 16, 24, device="meta"), offs=[4, 8]
    )
    assert (fake.shape, meta.shape, meta.device.type) == ((3, 8, 24), (8, 24), "meta")
