"""Rounding, and the same bits in every run and in any batch. Exact data would hide all of these."""

import pytest
import raggedmm
import torch
from harness import FORMS, Product, assert_same, placed, reference

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def normal(*shape, dtype, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_sums_are_fp32_and_rounded_once(device, form, dtype):
    product = Product(form, [900, 0, 33], k=2048, dtype=dtype, bias_dtype=dtype)
    values = [normal(*each.shape, dtype=dtype, device="cpu").double() for each in product.values()]
    a, b, keywords = product.arguments(values, device)
    wide = raggedmm.grouped_mm(a, b, out_dtype=torch.float32, **keywords)
    torch.testing.assert_close(
        wide.cpu().double(), reference(*values[:2], product.sizes, values[2]), rtol=0, atol=1e-3
    )
    assert_same(raggedmm.grouped_mm(a, b, **keywords), wide)

    old = normal(*wide.shape, dtype=dtype, device=device)
    for out in (old.clone(), old.float().clone()):
        assert_same(raggedmm.grouped_mm(a, b, out=out, accumulate=True, **keywords), wide + old.float())


@pytest.mark.parametrize("layout", ["row", "spread"])
def test_accumulation_keeps_subnormal_numbers(device, layout):
    tiny = torch.full((1, 8, 8), 2.0**-140, dtype=torch.float64)
    zeros = torch.zeros(8, 8, dtype=torch.bfloat16, device=device)
    out = placed(tiny, torch.float32, device, layout)
    assert_same(raggedmm.grouped_mm(zeros.mT, zeros, offs=[8], out=out, accumulate=True), tiny)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_s_bits_do_not_depend_on_its_batch(device, dtype):
    x, w = normal(1000, 4096, dtype=dtype, device=device), normal(2, 136, 4096, dtype=dtype, device=device).mT
    whole = raggedmm.grouped_mm(x, w, offs=[300, 1000], out_dtype=torch.float32)
    for start, end in [(299, 301), (290, 340), (100, 555)]:
        part = raggedmm.grouped_mm(x[start:end], w, offs=[300 - start, end - start], out_dtype=torch.float32)
        assert_same(part, whole[start:end])
    copied = raggedmm.grouped_mm(placed(x, dtype, device, "misaligned"), w.contiguous(), offs=[300, 1000])
    assert_same(copied, whole)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_weight_gradient_s_bits_do_not_depend_on_other_groups(device, dtype):
    grad, x = normal(1000, 72, dtype=dtype, device=device), normal(1000, 136, dtype=dtype, device=device)
    among_others = raggedmm.grouped_mm(grad.mT, x, offs=[37, 700, 1000], out_dtype=torch.float32)
    alone = raggedmm.grouped_mm(grad[37:700].mT, x[37:700], offs=[663], out_dtype=torch.float32)
    assert_same(alone[0], among_others[1])


@pytest.mark.slow
def test_every_run_gives_the_same_bits(device):
    x = normal(2048, 4096, dtype=torch.bfloat16, device=device)
    w = normal(8, 128, 4096, dtype=torch.bfloat16, device=device).mT
    tuning = raggedmm.Tuning(schedule="dynamic")
    first, *others = (
        raggedmm.grouped_mm(x, w, counts=[256] * 8, tuning=tuning) for _ in range(100 if x.is_cuda else 3)
    )
    assert all(torch.equal(first, other) for other in others)
