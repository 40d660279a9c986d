"""What programs and files of earlier releases do with today's library. tests/released has them."""

import os
import subprocess
from pathlib import Path

import pytest
import raggedmm
import torch
from harness import assert_same, exact
from raggedmm import QuantizedTensor, _native
from raggedmm.bench.workloads import Workload, read_workloads
from safetensors.torch import load_file

FIRST = Path(__file__).parents[1] / "released/1"
SECOND = FIRST.with_name("2")
STORED = load_file(FIRST / "tensors.safetensors")


def test_a_c_program_of_the_first_release_runs(tmp_path):
    library = Path(_native.__file__).parent
    linking = [f"-L{library}", f"-Wl,-rpath,{library}", "-lraggedmm"]
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-std=c99", FIRST / "program.c", *linking, "-o", tmp_path / "old"], check=True)
    result = subprocess.run([tmp_path / "old"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def assert_holds(weights, values):
    """As it dequantizes, and as a product reads it."""
    assert_same(weights.dequantize(torch.float32), values)
    x = exact(6, 64, dtype=torch.bfloat16, device=weights.device)
    product = raggedmm.grouped_mm(x, weights.mT, counts=[2, 4], out_dtype=torch.float32)
    expected = torch.cat([x[:2].cpu().float() @ values[0].mT, x[2:].cpu().float() @ values[1].mT])
    torch.testing.assert_close(product.cpu(), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_prepared_weights_open_and_are_still_written_so(format, device):
    data, scale, values = (STORED[f"{format}.{part}"] for part in ("prepared", "scale", "values"))
    stored = QuantizedTensor(data, scale, format, STORED.get(f"{format}.global_scale"), is_prepared=True)
    assert_holds(stored.to(device), values)
    assert torch.equal(raggedmm.quantize(STORED["weights"], format).prepare().data, data)


@pytest.mark.parametrize("weights_only", [True, False])
def test_pickled_tensors_open(weights_only, device):
    stored = torch.load(FIRST / "quantized.pt", weights_only=weights_only)
    assert_holds(stored["mxfp4"].mT.to(device), STORED["mxfp4.values"])  # it was saved transposed
    assert_holds(stored["nvfp4"].to(device), STORED["nvfp4.values"])


@pytest.mark.parametrize("source", ["pickle", "state_dict"])
def test_prepared_int4_weights_open_and_are_still_written_so(source, device):
    saved = load_file(SECOND / "int4.safetensors")
    weights = saved.pop("weights")  # INT4 holds them exactly
    if source == "pickle":
        stored = torch.load(SECOND / "int4.pt", weights_only=True)
    else:
        blank = raggedmm.quantize(torch.zeros_like(weights), "int4", symmetric=False).prepare()
        model = torch.nn.ModuleDict({"module": raggedmm.QuantizedWeights(blank)})
        model.load_state_dict(saved)
        stored = model["module"]()
    assert_holds(stored.to(device), weights.float())
    assert torch.equal(raggedmm.quantize(weights, "int4", symmetric=False).prepare().data, stored.data)


def test_swizzled_scales_are_still_written_so(device):
    scales = STORED["scales"].to(device)
    assert_same(raggedmm.swizzle_scales(scales), STORED["scales.swizzled"])
    assert_same(raggedmm.swizzle_scales(scales, offs=[3, 3, 130]), STORED["scales.swizzled_by_group"])


def test_workloads_open():
    assert read_workloads(FIRST / "workloads.json") == [
        Workload("mine", "train", 32, 16, (2, 1, 3), top_k=2),
        Workload("a share", "prefill", 32, 16, (5, 0)),
    ]
    assert read_workloads(SECOND / "workloads.json") == [
        Workload("plain", "decode", 32, 16, (1, 3), gated=False, top_k=2)
    ]
