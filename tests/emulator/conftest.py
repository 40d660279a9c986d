"""`make emulate` runs these with the emulator preloaded, so that CPU tensors go through the GPU's kernels."""

import ctypes
import os
import re
import zlib

import pytest
import raggedmm

pytest.register_assert_rewrite(
    "block_harness", "harness", "layer_harness", "quantized_harness", "recipe_harness", "training_harness"
)


def pytest_configure():
    if not hasattr(ctypes.CDLL(None), "emulator_seed"):
        raise pytest.UsageError("the emulator is not loaded: run these tests with `make emulate`")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A quick run leaves out FP16's twins, and the kernels that combine parts which it tests apart."""
    for item in items:
        if re.search("fp16|fused_expanding|fused_portable.*tall|streaming.*(int4|w4a8)", item.name):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _seeded(request):
    """EMULATOR_SEED gives every test other orders."""
    seed = zlib.crc32(request.node.name.encode(), int(os.environ.get("EMULATOR_SEED", "0")))
    ctypes.CDLL(None).emulator_seed(ctypes.c_uint64(seed))
    yield
    raggedmm.raise_device_errors()
