"""Runs a function on two Gloo ranks."""

import datetime
import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # before any group is made: see examples/expert_parallel.py
from layer_harness import assert_rows_close


def on_two_ranks(function, folder, *arguments):
    """Calls function(rank, folder, *arguments)."""
    torch.multiprocessing.spawn(_run, (function, folder, arguments), 2)


def _run(rank, function, folder, arguments):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), 2, rank)
    function(rank, folder, *arguments)
    dist.barrier()
    dist.destroy_process_group()


def assert_rows_near(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name in expected:
        assert_rows_close(torch.atleast_1d(found[name]), torch.atleast_1d(expected[name]), tolerance, name)
