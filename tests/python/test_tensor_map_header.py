"""raggedmm/tensor_map.cuh: what it compiles to, what it refuses to compile, and its programs on a GPU."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KERNEL = """
#include "raggedmm/tensor_map.cuh"
using namespace raggedmm::tma;
__global__ void kernel(const __grid_constant__ ConstantMap pattern, Slots<1> slots, void* address,
                       unsigned n) {
  MutableMap map(pattern, slots, 0);
  %s
}
"""

pytestmark = pytest.mark.slow
needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


def compile_to_ptx(body, folder, target="90a"):
    (folder / "kernel.cu").write_text(KERNEL % body)
    command = ["nvcc", "-std=c++17", f"-arch=compute_{target}", f"-I{ROOT}/include", "-ptx", "kernel.cu"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    return (folder / "kernel.ptx").read_text() if result.returncode == 0 else None, result.stderr


@needs_nvcc
@pytest.mark.parametrize(
    ("fields", "replaced"),
    [
        ("Address{address}", ["address"]),
        ("Extent<1>{n}", ["dim"]),
        ("Stride<2>{n}, Address{address}", ["stride", "address"]),
        ("Address{address}, Extent<0>{n}, Extent<4>{n}, Stride<1>{n}", ["address", "dim", "dim", "stride"]),
    ],
)
def test_an_update_drains_rewrites_only_the_fields_named_publishes_and_acquires(fields, replaced, tmp_path):
    ptx, errors = compile_to_ptx(f"map.update({fields});", tmp_path)
    assert ptx, errors
    steps = re.findall(
        r"(commit)_group|wait_group\.(read) 0|tensormap\.replace\.tile\.global_(\w+)|generic\.(\w+)\.gpu", ptx
    )
    publishing = ["release", "acquire", "commit", "read"]
    assert ["".join(step) for step in steps] == [*publishing, "commit", "read", *replaced, *publishing]


@needs_nvcc
@pytest.mark.parametrize(
    ("body", "target", "message"),
    [
        ("pattern.update(Address{address});", "90a", 'ConstantMap" has no member "update"'),
        ("map.update(Stride<0>{n});", "90a", "only dimensions 1 to 4 have a stride"),
        ("", "80", "Updating a tensor map needs Hopper or later"),
        ("", "90", "Updating a tensor map needs Hopper or later"),
    ],
)
def test_what_does_not_compile(body, target, message, tmp_path):
    ptx, errors = compile_to_ptx(body, tmp_path, target)
    assert ptx is None
    assert message in errors


@pytest.mark.gpu
@pytest.mark.parametrize("program", ["examples/pack_rows_example", "tests/gpu/tensor_map_test"])
@pytest.mark.sm90
def test_its_programs(program):
    """`make build` compiles them."""
    result = subprocess.run([ROOT / "build" / program], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout
