"""What the tests of both engines share."""

import contextlib
import logging
import multiprocessing
import os
import traceback
from unittest import mock

import pytest
import raggedmm
import torch
from checkpoints import EXPERTS, HIDDEN, TOP_K
from raggedmm.integrations import engines
from raggedmm.integrations.engines import experts
from torch.nn import functional

DEVICE = torch.device("cuda" if raggedmm.variants() and torch.cuda.device_count() else "cpu")
on_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
on_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="its ranks are forks, which cannot use a GPU")
# One of each way that weights are converted, for the tests that need not run every scheme.
FEW_SCHEMES = ("bf16", "fp8-block", "fp8-tensor", "mxfp4", "modelopt-nvfp4", "compressed-int4", "awq")


def batch(tokens=9, seed=1, dtype=torch.bfloat16):
    """Rows, and their router's logits."""
    generator = torch.Generator().manual_seed(seed)
    x, logits = (torch.randn(tokens, width, generator=generator) for width in (HIDDEN, EXPERTS))
    return x.to(DEVICE, dtype), logits.to(DEVICE)


def routing(logits, top_k=TOP_K):
    weights, ids = logits.softmax(1).topk(top_k)
    return weights, ids.int()


def gpt_oss(gate, up, alpha=1.702, limit=7):
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


ACTIVATIONS = {
    "clamped": lambda gate, up: functional.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5),
    "step": lambda gate, up: functional.silu(gate).clamp(max=0.5) * up.clamp(-0.5, 0.5),
    "offset": lambda gate, up: gpt_oss(gate, up, 1.3, 0.5),
    "situ": lambda gate, up: 0.5 * (gate / 0.5).tanh() * gate.sigmoid() * 2 * (up / 2).tanh(),
    "geglu": lambda gate, up: functional.gelu(gate) * up,
    "geglu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "relu2": lambda up: up.relu().square(),
    "silu": functional.silu,
    "gelu": functional.gelu,
}


def assert_near(result, reference, rows=None):
    """Row by row. FP8 rows keep only four bits."""
    errors = (result.float().cpu() - reference).norm(dim=1)
    assert result.shape == reference.shape
    assert (errors <= (0.08 if rows else 0.012) * reference.norm(dim=1)).all(), errors / reference.norm(dim=1)


@contextlib.contextmanager
def expecting_our_layer(format, rows=None):
    with mock.patch.object(experts, "moe_experts", wraps=raggedmm.moe_experts) as layer:
        yield layer
    layer.assert_called_once()
    given = layer.call_args.kwargs
    assert (getattr(given["down"], "format", None), given["activation_format"]) == (format, rows)


@contextlib.contextmanager
def our_lines(engine):
    """What the plug-in hands to the engine's logger."""
    lines = []
    handler, logger = logging.Handler(), logging.getLogger(engine)
    handler.emit = lambda record: record.name.endswith("raggedmm") and lines.append(record.getMessage())
    engines.log_once.cache_clear()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def in_forks(function, count=1):
    """Calls `function(rank)` in processes that need not import the engine again."""

    def run(rank):
        try:
            function(rank)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    forks = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(count)]
    for each in forks:
        each.start()
    for each in forks:
        each.join(120)
        each.kill()
    assert [each.exitcode for each in forks] == [0] * count


def assert_graph_follows_its_inputs(forward):
    inputs = batch(seed=2)
    forward(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = forward(*inputs)
    for own, new in zip(inputs, batch(), strict=True):
        own.copy_(new)
    graph.replay()
    assert torch.equal(result, forward(*batch()))
