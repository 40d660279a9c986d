"""Every form, layout, dtype and option gives the exact result."""

import pytest
import raggedmm
import torch
from harness import FORMS, LAYOUTS, SIZE_KINDS, Product, assert_same, exact, reference
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

SIZES = [1, 127, 0, 300, 17]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("out_dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_dtypes(device, form, dtype, out_dtype):
    Product(form, SIZES, m=136, n=264, k=200, spare=11, dtype=dtype, out_dtype=out_dtype).check(device)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tensor", ["a_layout", "b_layout", "out_layout"])
@pytest.mark.parametrize("form", FORMS)
def test_layouts(device, form, tensor, layout):
    Product(form, SIZES, m=72, n=136, k=88, spare=3, **{tensor: layout}).check(device)


@pytest.mark.parametrize("size_kind", SIZE_KINDS)
@pytest.mark.parametrize("form", FORMS)
def test_ways_to_give_sizes(device, form, size_kind):
    product = Product(form, SIZES, spare=2, size_kind=size_kind)
    if form == "slabs" and size_kind.startswith("offs"):
        with pytest.raises(
            ValueError, match="offs is given with a 3-D mat_a and a 3-D mat_b, expected counts"
        ):
            product.check(device)
    else:
        product.check(device)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("out_dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("bias_dtype", [None, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_bias_and_accumulation(device, form, bias_dtype, out_dtype, accumulate):
    Product(
        form, SIZES, m=72, n=200, spare=70, bias_dtype=bias_dtype, out_dtype=out_dtype, accumulate=accumulate
    ).check(device)


@pytest.mark.parametrize("empty", [{"m": 0}, {"n": 0}, {"k": 0}, {"sizes": []}, {"sizes": [0, 0]}], ids=str)
@pytest.mark.parametrize("spare", [0, 5])
@pytest.mark.parametrize("form", FORMS)
def test_empty_dimensions(device, form, spare, empty):
    Product(**{"form": form, "sizes": [3, 4], "spare": spare, "bias_dtype": torch.float32} | empty).check(
        device
    )


@pytest.mark.parametrize("a_layout", ["row", "column"])
@pytest.mark.parametrize("b_layout", ["row", "column"])
@pytest.mark.parametrize("out_layout", ["row", "column"])
def test_slabs_without_counts_are_a_batched_product(device, a_layout, b_layout, out_layout):
    product = Product("slabs", [200] * 3, n=136, k=72, a_layout=a_layout, b_layout=b_layout)
    a, b, _ = product.arguments(product.values(), device)
    out = a.new_empty(3, 200, 136) if out_layout == "row" else a.new_empty(3, 136, 200).mT
    assert_same(raggedmm.grouped_mm(a, b, out=out), a.cpu().double() @ b.cpu().double())


@pytest.mark.parametrize("form", FORMS)
def test_a_new_result_is_contiguous(device, form):
    product = Product(form, SIZES, m=9, n=21, spare=4)
    values = product.values()
    a, b, keywords = product.arguments(values, device)
    result = raggedmm.grouped_mm(a, b, out_dtype=torch.float32, **keywords)
    assert result.is_contiguous()
    assert (result.dtype, result.device) == (torch.float32, a.device)
    assert_same(result, reference(*values[:2], SIZES))


def test_expanded_and_negated_views(device):
    a = exact(1, 64, dtype=torch.bfloat16, device=device).expand(40, 64)
    b = torch._neg_view(exact(1, 64, 32, dtype=torch.bfloat16, device=device).expand(2, 64, 32))
    assert_same(
        raggedmm.grouped_mm(a, b, offs=(7, 40)), reference(a.cpu().double(), b.cpu().double(), [7, 33])
    )


def test_out_may_be_a_column_slice_of_the_buffer_that_holds_an_operand(device):
    buffer = exact(40, 96, dtype=torch.bfloat16, device=device)
    b = exact(2, 64, 32, dtype=torch.bfloat16, device=device)
    expected = reference(buffer[:, :64].cpu().double(), b.cpu().double(), [7, 33])
    assert_same(raggedmm.grouped_mm(buffer[:, :64], b, offs=[7, 40], out=buffer[:, 64:]), expected)


@st.composite
def products(draw):
    form, dtype = draw(st.sampled_from(FORMS)), draw(st.sampled_from(DTYPES))
    extent = st.integers(1, 300) | st.integers(1, 40).map(lambda eighths: 8 * eighths)
    size = st.sampled_from([0, 1, 15, 16, 17, 63, 64, 65, 255, 256, 257]) | st.integers(0, 600)
    return Product(
        form,
        draw(st.lists(size, min_size=1, max_size=6) | st.lists(st.integers(0, 9), min_size=30, max_size=70)),
        m=draw(extent),
        n=draw(extent),
        k=draw(extent),
        spare=draw(st.integers(0, 300)),
        dtype=dtype,
        out_dtype=draw(st.sampled_from([None, torch.float32])),
        a_layout=draw(st.sampled_from(LAYOUTS)),
        b_layout=draw(st.sampled_from(LAYOUTS)),
        out_layout=draw(st.sampled_from(LAYOUTS)),
        bias_dtype=draw(st.sampled_from([None, dtype, torch.float32])),
        accumulate=draw(st.booleans()),
        size_kind=draw(st.sampled_from([kind for kind in SIZE_KINDS if form != "slabs" or "counts" in kind])),
        tuning=raggedmm.Tuning(
            max_sms=draw(st.sampled_from([None, 1, 2, 7])),
            schedule=draw(st.sampled_from(["static", "dynamic"])),
            band=draw(st.sampled_from([None, 1, 2])),
        ),
    )


@pytest.mark.slow
@settings(
    max_examples=200, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(product=products())
def test_random_products(device, product):
    product.check(device)
