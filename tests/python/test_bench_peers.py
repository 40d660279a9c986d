"""The other libraries' layers in `raggedmm bench`. Each test needs its package."""

import json
import os

import pytest
from harness import run_python
from raggedmm.cli import main

pytestmark = pytest.mark.slow

INTERPRETED = """
import torch
from raggedmm.bench import layer_contenders, layer_measure, timing, workloads

layer_contenders.peers = lambda device: {"Liger": layer_contenders.liger}
layers = [workloads.routed(workloads.Layer("small", 4, 2, 64, 32), "train", 70, 0.5)]
for case in workloads.cases_of(layers, workloads.LAYER_WORKS, None, True):
    result = layer_measure.measure_layer(case, torch.float16, torch.device("cpu"), timing.Rates(1, 1), 1)
    print(case.work, *result.seconds, *result.skipped.values())
"""


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize(("name", "module"), [("SonicMoE", "sonicmoe"), ("Liger", "liger_kernel")])
def test_a_peer_passes_the_check_and_is_timed(name, module, tmp_path):
    pytest.importorskip(module)
    layer = ["--layer", "8", "2", "512", "256", "--tokens", "300", "--rounds", "1"]
    works = ["--work", "layer_forward", "--work", "layer_step"]
    assert main(["bench", *layer, *works, "--json", str(tmp_path / "report.json")]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert name in report["versions"]
    assert [result["skipped"].get(name) for result in report["results"]] == [None, None]
    assert all(name in result["seconds"] for result in report["results"])


def test_liger_passes_the_check_in_triton_s_interpreter():
    """Which has no BF16, and cannot time the candidates of an autotuner."""
    pytest.importorskip("liger_kernel")
    printed = run_python(
        INTERPRETED, env=os.environ | {"TRITON_INTERPRET": "1", "LIGER_FUSED_MOE_AUTOTUNE": "0"}
    )
    assert printed.splitlines() == ["layer_forward raggedmm Liger", "layer_step raggedmm Liger"]
