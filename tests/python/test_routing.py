"""The sort by expert and the combine, against PyTorch's own, at sizes that take each of their paths."""

import pytest
import torch
from harness import NAN, Guarded, assert_same, exact
from raggedmm import _native
from raggedmm._moe.dispatch import combine, dispatch


@pytest.mark.parametrize("experts", [1, 8, 512, 1023, 1024, 3000])
@pytest.mark.parametrize(
    ("tokens", "top_k"), [(0, 2), (1, 1), (1, 10), (43, 3), (2048, 8), (2049, 8), (60_001, 7)]
)
def test_the_sort_is_stable(tokens, top_k, experts, device):
    ids = torch.randint(-1, experts + 1, (tokens, top_k))
    x = exact(tokens, 8, dtype=torch.bfloat16)
    rows, row_of_pair, offs = dispatch(x.to(device), ids.to(device), None, experts)

    keys = torch.where(ids < 0, experts, ids).flatten()
    pair_of_row = keys.argsort(stable=True)
    expected = pair_of_row.argsort()
    assert_same(row_of_pair.flatten(), torch.where(keys < experts, expected, ~expected))
    assert_same(offs, keys.bincount(minlength=experts + 1).cumsum(0)[:experts])
    assert_same(rows, x[pair_of_row // top_k] * (keys[pair_of_row, None] < experts))


@pytest.mark.parametrize(("tokens", "top_k", "hidden"), [(2100, 2, 1096), (4200, 3, 2824)])
def test_large_batches_go_there_and_back(tokens, top_k, hidden, device):
    ids = torch.randint(-1, 6, (tokens, top_k))
    x = exact(tokens, hidden, dtype=torch.bfloat16)
    rows, row_of_pair, _ = dispatch(x.to(device), ids.to(device), None, 6)
    assert_same(combine(rows, row_of_pair, None), x * (ids >= 0).sum(1, keepdim=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("top_k", "hidden"), [(1, 5), (8, 2056), (19, 264), (32, 64), (33, 64), (3, 40_000)])
def test_the_combine_sums_in_fp32_in_order_of_slot(top_k, hidden, dtype, device):
    ids, weights = torch.randint(-1, 6, (21, top_k)), torch.randn(21, top_k)
    x = torch.randn(21, hidden).to(dtype)
    rows, row_of_pair, _ = dispatch(x.to(device), ids.to(device), weights.to(device), 6)
    actual = combine(rows, row_of_pair, weights.to(device))

    expected = torch.zeros(21, hidden)
    for weight in (weights * (ids >= 0)).mT[..., None]:
        expected += weight * (weight * x).to(dtype)
    assert_same(actual, expected)


def test_rows_outside_the_tensor_are_skipped(device):
    row_of_pair = torch.tensor([[0, 4], [2**31 - 1, -(2**31)]], dtype=torch.int32, device=device)
    x = torch.ones(2, 8, device=device)
    rows = Guarded((4, 8), torch.float32, device)
    _native.dispatch({"x": x, "rows": rows.tensor, "row_of_pair": row_of_pair})
    rows.assert_guards_intact()
    assert_same(rows.tensor[:, 0], torch.tensor([1, NAN, NAN, NAN]))
    assert_same(combine(rows.tensor, row_of_pair, None)[:, 0], torch.tensor([1, 0]))
