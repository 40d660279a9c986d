"""Includes and imports run one way, and PyTorch's private names stay in one module."""

import ast
import graphlib
import re
import runpy
from pathlib import Path

import pytest
import torch
from raggedmm._bridge import torch_private

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python/raggedmm"

# What each folder may include, beside itself, `core` and the public headers. A kernel's .cuh is for kernels.
GEMM = ["kernels/isa", "kernels/device", "kernels/gemm/pipeline", "kernels/gemm", "kernels"]
STREAMING = "kernels/gemm/sm90/streaming"
INCLUDES = {
    "core": [],
    "validate": [],
    "kernels/isa": [],
    "kernels/device": ["kernels/isa"],
    "kernels": ["kernels/isa", "kernels/device"],
    "kernels/moe": ["kernels/isa", "kernels/device"],
    "kernels/quantize": ["kernels/isa", "kernels/device"],
    "kernels/gemm/pipeline": ["kernels/isa", "kernels/device"],
    "kernels/gemm/portable": GEMM,
    "kernels/gemm/sm90": GEMM,
    STREAMING: [*GEMM, "kernels/gemm/sm90"],
    "kernels/gemm/sm100": [*GEMM, "kernels/gemm/portable"],
    "kernels/gemm": ["kernels/gemm/pipeline", "kernels/gemm/portable", STREAMING],
    "plan": ["kernels/gemm", "kernels/gemm/pipeline", STREAMING],
    "backends/cpu": ["backends"],
    "backends/gpu": ["backends", "plan", *GEMM[2:], "kernels/moe", "kernels/quantize"],
    "backends": ["validate", "plan", "backends/cpu", "backends/gpu"],
    "layer": ["validate", "plan", "backends"],
    "api": ["validate", "layer", "backends", "backends/cpu", "backends/gpu"],
}
# Each may import those before it. The last few are users of the whole package.
IMPORTS = ["_native", "_bridge", "_quant", "_gemm", "_moe", "integrations", "_quantized", "_tuning"]
IMPORTS += ["__init__", "bench", "check", "inspection", "cli", "__main__"]


def includes_in_source():
    sources = [path for path in (ROOT / "src").rglob("*") if re.fullmatch(r"\.(.pp|cuh?)", path.suffix)]
    return {
        str(path.relative_to(ROOT / "src")): re.findall(r'#include "(?!raggedmm/)(.+)"', path.read_text())
        for path in sources
    }


def wrong_includes(includes):
    def is_allowed(source, header):
        own, other = str(Path(source).parent), str(Path(header).parent)
        is_for_host = source.endswith("pp") and header.endswith(".cuh")
        return other in (own, "core", *INCLUDES[own]) and not is_for_host

    return [
        (source, each) for source, own in includes.items() for each in own if not is_allowed(source, each)
    ]


def test_includes_run_one_way():
    includes = includes_in_source()
    assert wrong_includes(includes) == []
    graphlib.TopologicalSorter(includes).prepare()
    assert wrong_includes({"plan/a.cpp": ["backends/step.hpp", "kernels/gemm/pipeline/layout.cuh"]}) == [
        ("plan/a.cpp", "backends/step.hpp"),
        ("plan/a.cpp", "kernels/gemm/pipeline/layout.cuh"),
    ]


def imports_in(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def place_of(module):
    part = [*module.split("."), ""][1]
    return IMPORTS.index(part if part in IMPORTS else "__init__")


def test_imports_run_one_way():
    modules = list(PACKAGE.rglob("*.py"))
    assert len(modules) > 40
    for path in modules:
        own = IMPORTS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        names = [name for name in imports_in(path.read_text()) if name.startswith("raggedmm")]
        assert [name for name in names if place_of(name) > own] == [], path


def private_names_in(text):
    of_modules = r"\._(?:parameters|buffers|modules|schema|apply|\w+_hooks|current_level)\b"
    imported = [name for name in imports_in(text) if re.match(r"torch.*\._[^_]", name)]
    return imported + re.findall(rf"\btorch(?:\.\w+)*\._[A-Za-z]\w*|{of_modules}", text)


def test_private_names_of_pytorch_are_in_one_module():
    found = {path.name: private_names_in(path.read_text()) for path in PACKAGE.rglob("*.py")}
    assert [name for name, own in found.items() if own] == ["torch_private.py"]
    binding = "".join(path.read_text() for path in (ROOT / "python/binding").glob("*.?pp"))
    assert re.findall(r'attr\(.*"_[A-Za-z]\w*"', binding) == []


def test_this_pytorch_has_every_private_name():
    """A name that the library needs fails its import. These are the others."""
    assert torch_private.missing_optional_names == []
    module = torch.nn.Linear(1, 1)
    assert [name for name, _ in torch_private.own_tensors(module)] == ["weight", "bias"]
    assert not torch_private.has_hooks(module)
    assert not torch_private.has_parametrization(module, "weight")
    module.register_forward_hook(print)
    torch.nn.utils.parametrize.register_parametrization(module, "weight", torch.nn.Identity())
    assert torch_private.has_hooks(module)
    assert torch_private.has_parametrization(module, "weight")


def test_a_private_name_that_is_gone_is_named(monkeypatch):
    monkeypatch.delattr(torch._C, "_increment_version")
    with pytest.raises(ImportError, match=r"has no torch:_C\._increment_version"):
        runpy.run_path(torch_private.__file__)
