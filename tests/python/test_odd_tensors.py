"""Tensors that have no memory, too much of it, or have it elsewhere, in every function that takes one."""

import re

import pytest
import raggedmm
import torch
from harness import assert_same, exact
from raggedmm import QuantizedTensor, grouped_mlp, grouped_mm, moe_experts, quantize

BF16 = torch.bfloat16
TOO_LONG = 2**31


def tensors(device):
    shapes = {
        "x": (6, 32),
        "weights": (6, 2),
        "row_weights": (6,),
        "down": (2, 32, 32),
        "bias": (2, 32),
        "row": (32,),
    }
    return {name: exact(*shape, dtype=BF16, device=device) for name, shape in shapes.items()} | {
        "ids": torch.randint(2, (6, 2), device=device),
        "counts": torch.tensor([2, 4], device=device),
        "scale": torch.ones(6, 4, dtype=torch.uint8, device=device),
    }


def layer(activation):
    return lambda x, ids, weights, down, bias: moe_experts(
        x, ids, weights, down, down, down_bias=bias, activation=activation
    )


def sorted_layer(activation):
    return lambda x, counts, row_weights, down: grouped_mlp(
        x, down, down, counts=counts, row_weights=row_weights, activation=activation
    )


CALLS = {
    "product": lambda x, down, counts, bias: grouped_mm(x, down, counts=counts, bias=bias),
    "quantized product": lambda x, down, counts, bias: grouped_mm(
        x, quantize(down, "mxfp8").mT, counts=counts, bias=bias
    ),
    "list of products": lambda x, bias, down: raggedmm.grouped_mm_list([x, bias], list(down))[1],
    "layer": layer("relu2"),
    "unfused layer": layer(torch.relu),
    "listed biases": lambda x, ids, down, row: moe_experts(
        x, ids, None, (down, down), down, down_bias=[row, row]
    ),
    "sorted layer": sorted_layer("relu2"),
    "unfused sorted layer": sorted_layer(torch.relu),
    "quantize": lambda down, counts: quantize(down, "mxfp8", counts=counts).dequantize(),
    "swizzle": lambda scale, counts: raggedmm.swizzle_scales(scale, offs=counts),
}


def names_of(call):
    return call.__code__.co_varnames[: call.__code__.co_argcount]


def run(name, given):
    return CALLS[name](*[given[each] for each in names_of(CALLS[name])])


EACH_ARGUMENT = [(name, argument) for name, call in CALLS.items() for argument in names_of(call)]


@pytest.mark.parametrize(("name", "argument"), EACH_ARGUMENT)
def test_a_meta_tensor_among_real_ones_is_refused(name, argument, device):
    given = tensors(device)
    with pytest.raises(ValueError, match="meta") as refusal:
        run(name, given | {argument: given[argument].to("meta")})
    assert "\n" not in str(refusal.value)


def with_storage_of(size, tensor):
    """A view at an offset, as FSDP leaves them."""
    flat = tensor.new_zeros(64 + tensor.numel())
    view = flat[64:].view_as(tensor)
    flat.untyped_storage().resize_(size)
    return view


@pytest.mark.parametrize(("name", "argument"), EACH_ARGUMENT)
def test_a_view_of_freed_storage_is_refused(name, argument, device):
    given = tensors(device)
    with pytest.raises((ValueError, RuntimeError), match=r"storage|not allocated"):
        run(name, given | {argument: with_storage_of(0, given[argument])})


def test_storage_that_was_cut_short_is_refused_on_the_cpu():
    given = tensors("cpu")
    short = with_storage_of(128 + 4096 - 1, given["down"])
    with pytest.raises(ValueError, match="mat_b has a storage of 4223 bytes, expected at least 4224"):
        run("product", given | {"down": short})
    with pytest.raises(ValueError, match="data has a storage of 4223 bytes"):
        raggedmm.load_value_on_device(short, device="cpu")


@pytest.mark.parametrize(("name", "argument"), EACH_ARGUMENT)
def test_one_element_may_be_repeated(name, argument, device):
    given = tensors(device)
    repeated = given[argument].new_ones(()).expand_as(given[argument])
    assert_same(*[run(name, given | {argument: each}) for each in (repeated, repeated.contiguous())])


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name, argument in EACH_ARGUMENT if argument == "counts"])
def test_group_sizes_may_stay_on_the_cpu(name):
    given = tensors("cuda")
    expected, on_cpu = run(name, given), given | {"counts": given["counts"].cpu()}
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run(name, on_cpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(actual, expected)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", ["product", "sorted layer", "unfused sorted layer"])
def test_group_sizes_on_the_cpu_serve_both_passes(name, is_compiled):
    torch.compiler.reset()
    given = tensors("cuda")
    leaves = [given[each].requires_grad_() for each in ("x", "down")]
    call = torch.compile(run, fullgraph=True, backend="aot_eager") if is_compiled else run
    actual = torch.autograd.grad(call(name, given | {"counts": given["counts"].cpu()}).sum(), leaves)
    for found, wanted in zip(actual, torch.autograd.grad(run(name, given).sum(), leaves), strict=True):
        assert_same(found, wanted)
    with pytest.raises(ValueError, match=re.escape("counts[1] is 5, expected 0 to 4")):
        run(name, given | {"counts": torch.tensor([2, 5])})


def huge(*shape, dtype=BF16):
    return torch.zeros((), dtype=dtype).expand(shape)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: grouped_mm(huge(TOO_LONG, 8), huge(1, 8, 2**20), offs=torch.tensor([1])), "mat_a"),
        (lambda: grouped_mm(huge(2**20, 0), huge(1, 0, TOO_LONG), counts=[1]), "mat_b"),
        (lambda: grouped_mm(huge(2**20, 8), [huge(8, TOO_LONG)], counts=[1]), "mat_b[0]"),
        (lambda: grouped_mm(huge(2**20, 8), huge(8, 2**20), offs=huge(2**30, dtype=torch.int32)), "groups"),
        (lambda: raggedmm.grouped_mm_list([huge(TOO_LONG, 8)], [huge(8, 2**20)]), "mats_a[0]"),
        (lambda: grouped_mlp(huge(TOO_LONG, 2**20), huge(1, 2, 2**20), huge(1, 2**20, 1), counts=[1]), "x"),
        (
            lambda: moe_experts(
                huge(2**30, 2**20), huge(2**30, 4, dtype=torch.int32), None, *[huge(1, 1, 1)] * 2
            ),
            "topk_ids",
        ),
        (lambda: quantize(huge(TOO_LONG, 2**20), "mxfp8"), "x"),
        (
            lambda: QuantizedTensor(
                huge(TOO_LONG, 2**20, dtype=torch.float8_e4m3fn), torch.ones(()), "fp8_tensor"
            ),
            "data",
        ),
        (lambda: raggedmm.swizzle_scales(huge(TOO_LONG, 2**20, dtype=torch.uint8)), "scale"),
        (lambda: raggedmm.load_value_on_device(huge(2**32 + 5, dtype=torch.uint8), device="cpu"), "data"),
    ],
)
def test_a_size_past_the_limits_is_refused_before_anything_is_allocated(call, name):
    with pytest.raises(ValueError, match=rf"{re.escape(name)}.* expected .*(2147482624|536870912)"):
        call()


def test_a_call_like_an_earlier_one_is_still_checked_and_right(device):
    """The binding remembers a call's workspace by its shapes, which do not tell everything."""
    x, w = (
        exact(8, 64, dtype=torch.bfloat16, device=device),
        exact(2, 64, 64, dtype=torch.bfloat16, device=device),
    )
    expected = raggedmm.grouped_mm(x, list(w), counts=[3, 5])
    shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    for rows, last in [(shifted, w[1]), (x, w[1].mT.contiguous().mT), (x, torch._neg_view(-w[1]))]:
        raggedmm.grouped_mm(x, list(w), counts=[3, 5])
        assert_same(raggedmm.grouped_mm(rows, [w[0], last], counts=[3, 5]), expected)
    raggedmm.grouped_mm(x, list(w), counts=[3, 5])
    with pytest.raises(ValueError, match=r"mat_b\[1\] has shape \[64, 32\]"):
        raggedmm.grouped_mm(x, [w[0], w[1, :, :32]], counts=[3, 5])
