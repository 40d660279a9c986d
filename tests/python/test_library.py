"""The built library: what it exports and links, what importing it does, and what the build refuses."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import raggedmm
import torch
from harness import kernels_of, run_python
from raggedmm import _native

ROOT = Path(__file__).parents[2]
LIBRARY = Path(_native.__file__).with_name("libraggedmm.so")


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_it_exports_exactly_the_functions_of_its_header():
    declared = re.findall(
        r"^RAGGEDMM_API [^(]*?(raggedmm_\w+)\(", (ROOT / "include/raggedmm/raggedmm.h").read_text(), re.M
    )
    exported = output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", LIBRARY).split()
    assert sorted(exported) == sorted(declared)


@pytest.mark.parametrize("path", [LIBRARY, Path(_native.__file__)], ids=["library", "binding"])
def test_it_links_neither_pytorch_nor_cuda(path):
    needed = re.findall(r"\(NEEDED\).*\[(.+)\]", output_of("readelf", "--dynamic", path))
    assert "libc.so.6" in needed
    assert not [name for name in needed if re.search("torch|c10|cuda|cublas", name)]


def test_kernels_reach_the_hardware_only_through_isa():
    built_in = re.compile(
        r"\basm\b|\b(threadIdx|blockIdx|blockDim|gridDim|atomic[A-Z]\w*|__shared__)\b|\b__[a-z0-9_]+[a-z0-9]\("
    )
    users = {
        path.parent.name
        for path in [*ROOT.glob("src/**/*.cu*"), *ROOT.glob("include/**/*.cu*")]
        if built_in.search(path.read_text())
    }
    assert users == {"isa"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "first", ["import torch", f"import ctypes; ctypes.CDLL('{LIBRARY}')"], ids=["torch", "library"]
)
def test_importing_starts_no_cuda_context_and_a_forked_child_can_work(first, tmp_path):
    code = f"""
{first}
import os, raggedmm, torch
raggedmm.raise_device_errors()
assert not torch.cuda.is_initialized()
if os.fork() == 0:
    device = "cuda" if {_native.variants() != []} and torch.cuda.is_available() else "cpu"
    x = torch.ones(2, 8, 8, device=device).bfloat16()
    os._exit(0 if (raggedmm.grouped_mm(x, x) == 8).all() else 1)
assert os.wait()[1] == 0
"""
    run_python(code, cwd=tmp_path)


WGMMA = r"""
float sums[8] = {};
raggedmm::isa::wgmma_fence();
for (int i = 0; i < 4; ++i) raggedmm::isa::wgmma<raggedmm::DType::kBFloat16, false, false>(sums, i, i);
raggedmm::isa::wgmma_commit();
raggedmm::isa::wgmma_wait<0>();
raggedmm::isa::pin(sums);
for (int i = 0; i < 8; ++i) out[i] = sums[i];
"""
SPILL = r"""
float values[64];
for (int i = 0; i < 64; ++i) values[i] = out[i];
asm volatile("" ::: "memory");
for (int i = 0; i < 64; ++i) out[i] = values[63 - i];
"""


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (WGMMA, None),
        (WGMMA + 'printf("a call");', "serialized"),
        (SPILL.replace("out[i]", "((volatile float*)out)[i]"), "spill"),
    ],
    ids=["clean", "serialised", "spilled"],
)
def test_a_strict_build_fails_on_slow_code_and_another_warns(body, complaint, tmp_path):
    source = tmp_path / "kernel.cu"
    source.write_text(
        f'#include <cstdio>\n#include "kernels/isa/wgmma.cuh"\n__global__ void kernel(float* out) {{{body}}}'
    )
    flags = "-std=c++20 -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr"
    flags += " -maxrregcount=48 -Xptxas=-v -cubin"
    command = [
        "nvcc",
        *flags.split(),
        f"-I{ROOT}/src",
        f"-I{ROOT}/include",
        source,
    ]
    for severity in ("error", "warning"):
        check = ["sh", ROOT / "cmake/check_ptxas.sh", severity]
        result = subprocess.run([*check, *command], capture_output=True, text=True, cwd=tmp_path)
        assert (result.returncode == 0) == (complaint is None or severity == "warning"), result.stderr
        assert (complaint or "") in result.stderr


@pytest.mark.slow
def test_the_readme_s_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert run_python(example + "print(*y.shape, *w.grad.shape)").split() == ["300", "256", "4", "256", "512"]


@pytest.mark.slow
def test_eight_processes_start_together_with_no_compiler_and_no_home(device, tmp_path):
    code = f"""
import raggedmm, torch
x = torch.ones(2, 8, 8, device="{device}").bfloat16()
assert (raggedmm.grouped_mm(x, x) == 8).all()
"""
    bare = os.environ | {"PATH": "", "HOME": "/nonexistent"}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: run_python(code, cwd=tmp_path, env=bare), range(8)))
    assert not list(tmp_path.iterdir())


def test_recordings_of_launches_nest_and_end(device):
    def multiply():
        raggedmm.grouped_mm(*[torch.ones(1, 8, 8, dtype=torch.bfloat16, device=device)] * 2)

    with raggedmm.record_launches() as outer:
        (kernel,) = kernels_of(multiply)
        multiply()
    multiply()
    assert [each.kernel for each in outer] == [kernel, kernel]
    assert kernel.startswith(raggedmm.backend(device))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "program", ["examples/experts_example", "examples/layer_example", "tests/gpu/context_test"]
)
def test_c_programs_on_the_gpu(program):
    """`make build` compiles them."""
    result = subprocess.run([ROOT / "build" / program], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    assert "cpu" not in result.stdout
