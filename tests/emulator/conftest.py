"""`make emulate` runs these with the emulator preloaded, so that CPU tensors go through the GPU's kernels."""

import ctypes
import os
import zlib

import pytest
import raggedmm

pytest.register_assert_rewrite(
    "block_harness", "harness", "layer_harness", "quantized_harness", "recipe_harness", "training_harness"
)


def pytest_configure():
    if not hasattr(ctypes.CDLL(None), "emulator_seed"):
        raise pytest.UsageError("the emulator is not loaded: run these tests with `make emulate`")


@pytest.fixture(autouse=True)
def _seeded(request):
    """EMULATOR_SEED gives every test other orders."""
    seed = zlib.crc32(request.node.name.encode(), int(os.environ.get("EMULATOR_SEED", "0")))
    ctypes.CDLL(None).emulator_seed(ctypes.c_uint64(seed))
    yield
    raggedmm.raise_device_errors()
