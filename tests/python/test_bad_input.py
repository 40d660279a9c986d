"""Bad input gets a message with the argument, its value and what was expected, and nothing is written."""

import re

import pytest
import raggedmm
import torch
from harness import Guarded, Product, assert_same, exact, reference
from raggedmm import Tuning

BF16 = torch.bfloat16

# What to change in a good call, given a maker of tensors; the exception; and its message.
REFUSALS = [
    (lambda t: {"mat_a": [[1.0]]}, TypeError, "mat_a is list, expected a Tensor"),
    (lambda t: {"mat_b": None}, TypeError, "mat_b is NoneType, expected a Tensor"),
    (lambda t: {"bias": 1.0}, TypeError, "bias is float, expected a Tensor"),
    (lambda t: {"out": "here"}, TypeError, "out is str, expected a Tensor"),
    (lambda t: {"offs": 8}, TypeError, "offs is int, expected a Tensor or a list of integers"),
    (lambda t: {"offs": [4, 8.0]}, TypeError, "offs[1] is 8.0, expected an integer"),
    (lambda t: {"out_dtype": "float32"}, TypeError, "out_dtype is str, expected a dtype"),
    (lambda t: {"tuning": {"max_sms": 1}}, TypeError, "tuning is dict, expected a Tuning"),
    (lambda t: {"mat_a": t(16)}, ValueError, "mat_a has 1 dimensions, expected 2 or 3"),
    (lambda t: {"mat_b": t(1, 2, 16, 24)}, ValueError, "mat_b has 4 dimensions, expected 2 or 3"),
    (lambda t: {"out": t(1, 1, 8, 24)}, ValueError, "out has 4 dimensions, expected 2 or 3"),
    (
        lambda t: {"mat_a": t(8, 16).double()},
        ValueError,
        "mat_a has dtype torch.float64, expected bfloat16, ",
    ),
    (
        lambda t: {"mat_a": t(8, 16).int()},
        ValueError,
        "mat_a has dtype int32, expected bfloat16 or float16 or",
    ),
    (lambda t: {"mat_b": t(2, 16, 24).half()}, ValueError, "mat_b has dtype float16, expected bfloat16"),
    (lambda t: {"mat_a": t(8, 16).to_sparse()}, ValueError, "mat_a cannot be read"),
    (lambda t: {"mat_b": t(2, 17, 24)}, ValueError, "mat_b has shape [2, 17, 24], expected 16 rows to match"),
    (
        lambda t: {"mat_a": t(3, 8, 16), "offs": None},
        ValueError,
        "[2, 16, 24], expected 3 groups to match mat_a",
    ),
    (lambda t: {"offs": None}, ValueError, "offs and counts are both missing, expected one of them"),
    (lambda t: {"counts": [4, 4]}, ValueError, "offs and counts are both given, expected one of them"),
    (lambda t: {"offs": t(3).int()}, ValueError, "offs has shape [3], expected [2]"),
    (lambda t: {"offs": t(2, 1).int()}, ValueError, "offs has 2 dimensions, expected 1"),
    (lambda t: {"offs": t(2).float()}, ValueError, "offs has dtype float32, expected int32 or int64"),
    (lambda t: {"offs": [5, 4]}, ValueError, "offs[1] is 4, expected 5 to 8"),
    (lambda t: {"offs": [4, 2**40]}, ValueError, f"offs[1] is {2**40}, expected 4 to 8"),
    (lambda t: {"offs": [4, 2**70]}, ValueError, f"offs is [4, {2**70}], expected 64-bit integers"),
    (lambda t: {"offs": None, "counts": [-1, 4]}, ValueError, "counts[0] is -1, expected 0 to 8"),
    (lambda t: {"offs": None, "counts": [5, 4]}, ValueError, "counts[1] is 4, expected 0 to 3"),
    (lambda t: {"bias": t(24)}, ValueError, "bias has 1 dimensions, expected 2"),
    (lambda t: {"bias": t(2, 16)}, ValueError, "bias has shape [2, 16], expected [2, 24]"),
    (lambda t: {"bias": t(2, 24).half()}, ValueError, "bias has dtype float16, expected bfloat16 or float32"),
    (lambda t: {"out": t(8, 25)}, ValueError, "out has shape [8, 25], expected [8, 24]"),
    (lambda t: {"out": t(8, 24).half()}, ValueError, "out has dtype float16, expected bfloat16 or float32"),
    (
        lambda t: {"out": t(1, 24).expand(8, 24)},
        ValueError,
        "out has shape [8, 24] and strides [0, 1], expected",
    ),
    (
        lambda t: {"out": t(99).as_strided((8, 24), (8, 1))},
        ValueError,
        "strides [8, 1], expected strides under",
    ),
    (
        lambda t: {"out_dtype": torch.float16},
        ValueError,
        "out_dtype is torch.float16, expected torch.bfloat16",
    ),
    (lambda t: {"out_dtype": torch.float32}, ValueError, "expected None or torch.bfloat16, the dtype of out"),
    (lambda t: {"out": None, "accumulate": True}, ValueError, "accumulate is True and out is None, expected"),
    (
        lambda t: {"mat_a": t(8, 16).requires_grad_()},
        ValueError,
        "out is given and an argument requires grad",
    ),
    (lambda t: {"mat_b": t(2, 16, 24).to("meta")}, ValueError, "mat_b is on meta, expected c"),
    (
        lambda t: {"mat_a": t(8, 1).expand(8, 2**31)},
        ValueError,
        "[8, 2147483648], expected sizes from 0 to",
    ),
]


def good_call(device):
    def tensor(*shape):
        return torch.ones(shape, dtype=BF16, device=device)

    out = Guarded((8, 24), BF16, device)
    offs = torch.tensor([4, 8], dtype=torch.int32, device=device)
    return {"mat_a": tensor(8, 16), "mat_b": tensor(2, 16, 24), "offs": offs, "out": out.tensor}, out, tensor


@pytest.mark.parametrize(("change", "error", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refusals(device, change, error, message):
    call, out, tensor = good_call(device)
    with pytest.raises(error, match=re.escape(message)):
        raggedmm.grouped_mm(**call | change(tensor))
    out.assert_untouched()
    assert (raggedmm.grouped_mm(**call) == 16).all()
    if not any(name.startswith("out") for name in change(tensor)) and "out is given" not in message:
        with pytest.raises(error, match=re.escape(message)):  # a call without `out` takes a shorter path
            raggedmm.grouped_mm(**call | {"out": None} | change(tensor))


@pytest.mark.parametrize("name", ["mat_a", "mat_b", "bias"])
def test_out_may_not_overlap_an_input(device, name):
    call, out, _ = good_call(device)
    call[name] = {
        "mat_a": out.tensor[:, 8:],
        "mat_b": out.tensor[:1].expand(2, 16, 24),
        "bias": out.tensor[6:],
    }[name]
    with pytest.raises(ValueError, match=f"out at 0x.* overlaps {name} at 0x.*, expected separate memory"):
        raggedmm.grouped_mm(**call)
    out.assert_untouched()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mat_b", "bias", "out"])
def test_tensors_on_different_devices(name):
    call, out, tensor = good_call("cuda")
    call["bias"] = tensor(2, 24)
    with pytest.raises(ValueError, match=f"{name} is on cpu, expected cuda:0, where mat_a is"):
        raggedmm.grouped_mm(**call | {name: call[name].cpu()})
    out.assert_untouched()


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"max_sms": 0}, ValueError, "tuning.max_sms is 0, expected 1 to"),
        ({"band": 1.5}, TypeError, "tuning.band is float, expected an int"),
        ({"variant": 3}, TypeError, "tuning.variant is int, expected a str"),
        (
            {"l2_promotion_a": 32},
            ValueError,
            "tuning.l2_promotion_a is 32, expected one of (None, 0, 64, 128, 256)",
        ),
        ({"eviction_b": "never"}, ValueError, "tuning.eviction_b is 'never', expected one of"),
    ],
)
def test_bad_tuning(fields, error, message):
    with pytest.raises(error, match=re.escape(message)):
        Tuning(**fields)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("form", ["rows", "depth", "columns"])
@pytest.mark.parametrize(
    ("name", "values", "clamped_sizes"),
    [
        ("offs", [32, 16], [32, 0]),
        ("offs", [-1, 64], [0, 64]),
        ("offs", [32, 65], [32, 32]),
        ("offs", [32, 2**31 - 1], [32, 32]),
        ("offs", [2**32 + 5, 64], [64, 0]),
        ("offs", [1] * 40 + [0], [1] + [0] * 40),
        ("counts", [-3, 10], [0, 10]),
        ("counts", [60, 5], [60, 4]),
        ("counts", [2**63 - 1] * 2, [64, 0]),
    ],
)
def test_bad_sizes_in_a_tensor(device, form, dtype, name, values, clamped_sizes):
    product = Product(form, [64] + [0] * (len(values) - 1), dtype=dtype)
    operands = product.values()
    a, b, good = product.arguments(operands, device)
    expected = reference(*operands[:2], clamped_sizes)
    out = Guarded(expected.shape, dtype, device)
    bad = torch.tensor(values, dtype=torch.int64 if max(values) >= 2**31 else torch.int32, device=device)
    check_bad_sizes(a, b, {name: bad}, out, expected)
    assert_same(raggedmm.grouped_mm(a, b, **good), reference(*operands[:2], product.sizes))


@pytest.mark.parametrize(("counts", "clamped"), [([9, 3], [8, 3]), ([2, -1], [2, 0])])
def test_bad_counts_of_slabs(device, counts, clamped):
    a, b = exact(2, 8, 64), exact(2, 64, 64)
    out = Guarded((2, 8, 64), BF16, device)
    bad = {"counts": torch.tensor(counts, device=device)}
    check_bad_sizes(a.to(device, BF16), b.to(device, BF16), bad, out, reference(a, b, clamped))


def check_bad_sizes(a, b, sizes, out, clamped_result):
    """The CPU can see them and refuses. A GPU clamps them, and reports it once."""
    (name,) = sizes
    if a.is_cuda:
        assert_same(raggedmm.grouped_mm(a, b, out=out.tensor, **sizes), clamped_result)
        out.assert_guards_intact()
        with pytest.raises(RuntimeError, match=f"cuda:0 clamped bad group sizes. {name} "):
            raggedmm.raise_device_errors()
    else:
        with pytest.raises(ValueError, match=rf"{name}\[\d+\] is -?\d+, expected \d+ to \d+"):
            raggedmm.grouped_mm(a, b, out=out.tensor, **sizes)
        out.assert_untouched()
    raggedmm.raise_device_errors()
