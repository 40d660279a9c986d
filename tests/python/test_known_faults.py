"""Inputs on which other grouped GEMM libraries have failed in public, each with its right answer."""

import random

import pytest
import raggedmm
import torch
from harness import NAN, Guarded, Product, assert_same, exact, reference, size_arguments
from raggedmm import Tuning

BF16 = torch.bfloat16


def tagged_weights(groups, k, n, device):
    """Against rows of ones, every output of group g is k * (g + 1)."""
    return torch.arange(1, groups + 1, dtype=BF16, device=device)[:, None, None].repeat(1, n, k).mT


@pytest.mark.parametrize("sizes", [[0, 16, 16], [16, 0, 16], [16, 16, 0]])
def test_backward_with_an_empty_expert(device, sizes):
    x = torch.ones(32, 64, dtype=BF16, device=device, requires_grad=True)
    w = tagged_weights(3, 64, 64, device).requires_grad_()
    raggedmm.grouped_mm(x, w, **size_arguments(sizes, "offs", device)).sum().backward()
    assert_same(w.grad, torch.tensor(sizes)[:, None, None].expand(3, 64, 64))


@pytest.mark.parametrize("max_sms", [1, None])
def test_an_empty_reduction_does_not_keep_the_last_tile_s_sums(device, max_sms):
    Product("depth", [0, 8, 8, 0, 16], m=16, n=16, tuning=Tuning(max_sms=max_sms)).check(device)


@pytest.mark.parametrize(("accumulate", "expected"), [(False, 0), (True, 7)])
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_an_empty_expert_s_gradient_buffer(device, dtype, accumulate, expected):
    rows = torch.ones(8, 64, dtype=BF16, device=device)
    grad = torch.full((2, 64, 64), 7, dtype=dtype, device=device)
    raggedmm.grouped_mm(rows.mT, rows, counts=[8, 0], out=grad, accumulate=accumulate)
    assert_same(grad, torch.tensor([expected + 8, expected])[:, None, None].expand(2, 64, 64))


def test_recycled_nan_never_reaches_a_result(device):
    x, grad = exact(2, 64, 64, dtype=BF16, device=device)
    x[32:] = grad[32:] = NAN
    x.requires_grad_()
    w = exact(2, 64, 64, dtype=BF16, device=device).requires_grad_()
    for _ in range(2):
        dirty = [torch.full_like(like, NAN) for like in (x, x, w)]
        del dirty
        y = raggedmm.grouped_mm(x, w, **size_arguments([16, 16], "offs", device))
        grad_x, grad_w = torch.autograd.grad(y, (x, w), grad)
        assert (y[32:] == 0).all()
        assert (grad_x[32:] == 0).all()
        assert_same(grad_w, reference(x.cpu().double().mT, grad.cpu().double(), [16, 16]))


@pytest.mark.parametrize("poison", [NAN, float("inf"), 1e30])
@pytest.mark.parametrize("form", ["rows", "depth"])
def test_one_group_s_values_stay_in_that_group(device, form, poison):
    product = Product(form, [5, 3, 70])
    a, b, _ = product.values()
    expected = reference(a, b, product.sizes)
    if form == "rows":
        a[5:8] = b[1] = poison
    else:
        a[:, 5:8] = b[5:8] = poison
    mat_a, mat_b, keywords = product.arguments((a, b, None), device)
    others = [0, 2] if form == "depth" else [*range(5), *range(8, 78)]
    assert_same(raggedmm.grouped_mm(mat_a, mat_b, **keywords)[others], expected[others])


@pytest.mark.parametrize("sizes", [[128, 130, 65], [1, 127, 129, 0, 63]])
def test_unaligned_boundaries_use_the_right_expert(device, sizes):
    x = torch.ones(sum(sizes), 128, dtype=BF16, device=device)
    y = raggedmm.grouped_mm(x, tagged_weights(len(sizes), 128, 128, device), counts=sizes)
    assert_same(y, 128 * (torch.repeat_interleave(torch.tensor(sizes)) + 1)[:, None].expand(-1, 128))


@pytest.mark.parametrize("capacity", [8, 16, 32])
def test_slabs_shorter_than_a_tile(device, capacity):
    Product("slabs", [8, 1, 0, 5], n=128, k=128, spare=capacity - 8).check(device)


@pytest.mark.parametrize(("sizes", "m", "n"), [([384, 256], 1408, 1408), ([128, 256], 192, 3072)])
@pytest.mark.sm90
def test_clusters_with_an_odd_number_of_tiles_in_a_group(device, sizes, m, n):
    Product(
        "depth", sizes, m=m, n=n, out_dtype=torch.float32, tuning=Tuning(variant="sm90_bf16_wgrad_pair")
    ).check(device)


@pytest.mark.parametrize("band", [1, 2, 4])
def test_bands_reach_the_last_tiles(device, band):
    Product("rows", [384, 512, 1300], n=384, tuning=Tuning(band=band)).check(device)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("product", "repeats"),
    [
        (
            Product(
                "depth", [128, 128, 256, 256, 128, 256, 256, 256], m=768, n=2048, out_dtype=torch.float32
            ),
            1000,
        ),
        (Product("rows", [1, 128] * 256, n=256, tuning=Tuning(max_sms=1)), 200),
        (Product("rows", [1, 128] * 256, n=256, tuning=Tuning(max_sms=2)), 200),
        (Product("rows", [1, 128] * 256, n=256), 10_000),
        (Product("rows", random.Random(0).choices([0, 1, 128], k=384), n=1024), 1000),
        (Product("rows", [700, 1, 1300] * 8, n=1000, k=136, tuning=Tuning(schedule="dynamic")), 1000),
    ],
)
def test_rare_races_between_tiles(product, repeats):
    product.check("cuda", repeats)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("form", ["rows", "depth"])
def test_the_scheduler_never_overwrites_a_tile_that_a_warp_is_still_reading(form):
    """A static schedule keeps the queue of tiles full, and tall tiles keep shared memory busy."""
    sizes = random.Random(0).choices(range(150, 1400), k=64)
    x, w = (
        torch.randn(sum(sizes), 768, device="cuda").to(BF16),
        torch.randn(64, 768, 2048, device="cuda").to(BF16),
    )
    offs = size_arguments(sizes, "offs", "cuda")
    a, b = (x, w) if form == "rows" else (raggedmm.grouped_mm(x, w, **offs).mT, x)
    expected = raggedmm.grouped_mm(a, b, **offs, tuning=Tuning(schedule="dynamic"))
    results = (raggedmm.grouped_mm(a, b, **offs, tuning=Tuning(schedule="static")) for _ in range(3000))
    assert sum((result != expected).any() for result in results) == 0


@pytest.mark.parametrize("groups", [1, 32, 33, 64, 65, 255, 256, 1023, 1024, 1025, 4096, 4097])
@pytest.mark.parametrize(
    ("form", "size_kind"),
    [("rows", "offs"), ("rows", "counts list"), ("depth", "counts"), ("slabs", "counts")],
)
def test_there_is_no_cap_on_groups(device, form, size_kind, groups):
    sizes = [*random.Random(groups).choices([0, 1], k=groups - 1), 1]
    Product(form, sizes, m=16, n=16, k=16, spare=1, size_kind=size_kind).check(device)


@pytest.mark.slow
def test_strides_past_32_bits(device):
    memory = torch.empty(2**31 + 64 * 64, dtype=BF16, device=device)  # mostly never touched
    experts = memory.as_strided((3, 64, 64), (2**30, 64, 1))
    experts.copy_(tagged_weights(3, 64, 64, device))
    x = torch.ones(3, 64, dtype=BF16, device=device)
    y = raggedmm.grouped_mm(x, experts.mT, counts=[1, 1, 1])
    assert_same(y, torch.tensor([[64], [128], [192]]).expand(3, 64))
    raggedmm.grouped_mm(y.mT, x, counts=[1, 1, 1], out=experts)
    assert_same(experts, torch.tensor([64, 128, 192])[:, None, None].expand(3, 64, 64))


@pytest.mark.gpu
@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    rows = 2**22 + 300
    x = torch.ones(rows, 512, dtype=BF16, device="cuda")
    x[-7:] = 2
    y = raggedmm.grouped_mm(x, tagged_weights(2, 512, 512, "cuda"), offs=[rows - 100, rows])
    assert (y[:-100] == 512).all()
    assert_same(y[-100:], torch.tensor([1024] * 93 + [2048] * 7)[:, None].expand(100, 512))
    grad = raggedmm.grouped_mm(x.mT, x, offs=[rows - 100, rows], out_dtype=torch.float32)
    assert_same(grad, torch.tensor([rows - 100, 93 + 28])[:, None, None].expand(2, 512, 512))


def test_odd_depth_and_a_misaligned_base(device):
    Product("rows", [2, 2, 2, 2], n=512, k=1025).check(device)
    Product("rows", [2, 2, 2, 2], a_layout="misaligned", b_layout="misaligned").check(device)


def test_an_output_with_the_experts_innermost(device):
    a, b = exact(2, 2, 128, 128)
    a[0] = NAN
    buffer = Guarded((128, 128, 2), BF16, device)
    out = raggedmm.grouped_mm(a.to(device, BF16), b.to(device, BF16), out=buffer.tensor.permute(2, 0, 1))
    assert_same(out, a @ b)
    buffer.assert_guards_intact()


def test_the_checker_fails_an_output_with_one_element_missing():
    expected = reference(exact(40, 64), exact(1, 64, 64), [40]) + 1000
    wrong = expected.to(BF16)
    wrong[17, 3] = 0
    with pytest.raises(AssertionError, match="Mismatched elements: 1 /"):
        assert_same(wrong, expected)
