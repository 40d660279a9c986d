"""Host values and addresses sent to a device."""

import array
import random
import re

import numpy as np
import pytest
import raggedmm
import torch
from harness import Product, assert_same, exact


def content_of(tensor):
    return tensor.cpu().numpy().tobytes()


@pytest.mark.parametrize("length", [0, 1, 15, 16, 17, 48, 49, 1008, 1009, 4080, 4081, 32736, 32737, 100_001])
def test_any_length_at_any_alignment(device, length):
    data = random.Random(length).randbytes(length)
    assert content_of(raggedmm.load_value_on_device(data, device=device)) == data
    for start in (16, 17, 24, 31):
        buffer = torch.full((start + length + 32,), 0xAB, dtype=torch.uint8, device=device)
        out = buffer[start : start + length]
        assert raggedmm.load_value_on_device(data, device=device, out=out) is out
        assert content_of(buffer) == b"\xab" * start + data + b"\xab" * 32


def test_kinds_of_host_data(device):
    values = np.arange(12, dtype=np.int16)
    spread = np.repeat(values, 2)
    for data in (
        values,
        spread[::2],
        array.array("h", values),
        bytearray(values),
        torch.from_numpy(spread)[::2],
    ):
        assert content_of(raggedmm.load_value_on_device(data, device=device)) == values.tobytes()


@pytest.mark.parametrize("count", [1, 64, 5000])
def test_addresses_of_tensors_of_any_kind(device, count):
    dtypes = (torch.bfloat16, torch.float64, torch.uint8, torch.float8_e4m3fn)
    tensors = [torch.empty((2,) * (1 + i % 5), dtype=dtypes[i % 4], device=device)[1:] for i in range(count)]
    pointers = raggedmm.load_data_ptrs_on_device(tensors)
    assert (pointers.dtype, pointers.device) == (torch.int64, tensors[0].device)
    assert pointers.tolist() == [tensor.data_ptr() for tensor in tensors]


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 5000])
def test_a_graph_keeps_what_it_captured(count):
    data = bytearray(random.Random(0).randbytes(8 * count))
    weights = list(exact(count, 8, 8, dtype=torch.bfloat16, device="cuda"))
    x = torch.eye(8, dtype=torch.bfloat16, device="cuda")
    captured = bytes(data), [weight.data_ptr() for weight in weights], weights[-1]

    def calls():
        product = raggedmm.grouped_mm(x, weights, counts=[0] * (count - 1) + [8])
        return (
            raggedmm.load_value_on_device(data, device="cuda"),
            raggedmm.load_data_ptrs_on_device(weights),
            product,
        )

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        value, pointers, product = calls()
    data.reverse()
    weights.reverse()
    calls()
    Product("rows", [5, 9]).check("cuda")
    graph.replay()
    assert (content_of(value), pointers.tolist()) == captured[:2]
    assert_same(product, captured[2])


def test_refusals(device):
    out = torch.zeros(8, dtype=torch.uint8, device=device)
    other = "cpu" if device == "cuda" else "cuda"
    refusals = [
        (
            lambda: raggedmm.load_value_on_device("text", device=device),
            TypeError,
            "data is str, expected bytes",
        ),
        (
            lambda: raggedmm.load_value_on_device(b"abc", device=device, out=out),
            ValueError,
            "out has shape [8], expected [3]",
        ),
        (
            lambda: raggedmm.load_value_on_device(b"abcd", device=device, out=out[::2]),
            ValueError,
            "strides [2], expected [1]",
        ),
        (
            lambda: raggedmm.load_value_on_device(b"ab", device=device, out=out.view(torch.int32)),
            ValueError,
            "expected uint8",
        ),
        (
            lambda: raggedmm.load_value_on_device(b"12345678", device=other, out=out),
            ValueError,
            f"expected {other}",
        ),
        (lambda: raggedmm.load_data_ptrs_on_device([]), ValueError, "tensors is empty"),
        (lambda: raggedmm.load_data_ptrs_on_device(out), TypeError, "tensors is Tensor, expected a list"),
        (
            lambda: raggedmm.load_data_ptrs_on_device([out, 3]),
            TypeError,
            "tensors[1] is int, expected a Tensor",
        ),
        (
            lambda: raggedmm.load_data_ptrs_on_device([out, out.cpu() if out.is_cuda else out.to("meta")]),
            ValueError,
            "tensors[1] ",
        ),
    ]
    for call, error, message in refusals:
        with pytest.raises(error, match=re.escape(message)):
            call()
    assert not out.any()
