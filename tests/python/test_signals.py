"""A long call on the CPU hears signals."""

import os
import signal
import threading
import time

import pytest
import torch
from harness import assert_same, exact
from raggedmm import grouped_mlp, grouped_mm, quantize
from test_odd_tensors import BF16, huge


@pytest.mark.parametrize(
    "call",
    [
        lambda: grouped_mm(huge(2**14, 2**20), huge(1, 2**20, 64), counts=[2**14]),
        lambda: grouped_mm(huge(1, 2**30), [huge(2**30, 1)], counts=[1]),
        lambda: grouped_mm(huge(1, 2**30), huge(2**30, 1), counts=[*[0] * 2000, 2**30]),
        lambda: grouped_mlp(huge(2**10, 2**12), huge(1, 2**15, 2**12), huge(1, 2**12, 2**14), counts=[2**10]),
        lambda: quantize(huge(2**16, 2**16), "fp8_tensor"),
    ],
    ids=["many tiles", "one tile", "a late tile", "layer", "quantize"],
)
def test_ctrl_c_ends_a_long_call_on_the_cpu(call):
    """Each would take a minute or more."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    start = time.monotonic()
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert time.monotonic() - start < 10


def test_a_signal_handler_may_call_the_library_and_let_the_call_go_on():
    def handle(*_):
        inner.append(grouped_mm(exact(2, 8, dtype=BF16), [exact(8, 8, dtype=BF16)] * 300, offs=[2] * 300))

    inner, handler = [], signal.signal(signal.SIGUSR1, handle)
    x, weights = torch.ones(256, 2**15), [torch.ones(2**15, 256), -torch.ones(2**15, 256)]
    timer = threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGUSR1))
    try:
        timer.start()
        result = grouped_mm(x, weights, counts=[128, 128])
        timer.join()
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert len(inner) == 1
    assert_same(result, torch.tensor([2.0**15, -(2.0**15)]).repeat_interleave(128)[:, None].expand(-1, 256))
