import os
import re

import pytest
import raggedmm
import torch

pytest.register_assert_rewrite(
    "block_harness",
    "harness",
    "layer_harness",
    "quantized_harness",
    "recipe_harness",
    "training_harness",
    "transformers_harness",
)

NO_GPU = "needs a GPU"
HAS_GPU = (
    bool(raggedmm.variants()) and torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
)
BACKEND = raggedmm.backend("cuda") if HAS_GPU else None


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _no_device_errors_left():
    yield
    raggedmm.raise_device_errors()


def pytest_configure(config):
    # Parallel workers inherit these. If each took every core, they would mostly wait for one another.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_collection_modifyitems(items):
    for item in (each for each in items if each.get_closest_marker("gpu")):
        named = re.search(r"(sm\d+)_", item.name)
        needed = "sm90" if item.get_closest_marker("sm90") else named and named[1]
        if not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason=NO_GPU))
        elif needed and needed != BACKEND:
            item.add_marker(pytest.mark.skip(reason=f"needs the {needed} back end"))


def pytest_terminal_summary(terminalreporter):
    skipped = sum(NO_GPU in str(report.longrepr) for report in terminalreporter.stats.get("skipped", []))
    terminalreporter.write_line(f"{skipped} tests were skipped for lack of a GPU")
