"""The `check` command: its flags, and its report."""

import argparse
import os
import platform
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

import torch

import raggedmm
from raggedmm.check import children, hardware, kernels
from raggedmm.check.reference import MismatchError

SUMMARY = "Run every kernel that this machine can against a reference, and print what a bug report needs."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    parser.add_argument("--only", metavar="NAME", help="run one check, named as in the report")


def run(options: argparse.Namespace) -> int:
    device = _device_named(options.device)
    for name, value in _facts(device):
        print(f"{name + ':':18}{value}")
    try:
        backend = raggedmm.backend(device)
    except RuntimeError as error:
        print(f"\nFAILED  {error}")
        return 1
    print(f"{'Back end:':18}{backend}\n")
    start = time.perf_counter()
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        outcomes = [_passes(check, device) for check in _checks(backend, device, options.only, pool)]
    print(f"\n{sum(outcomes)} of {len(outcomes)} checks passed, in {time.perf_counter() - start:.0f} s.")
    return 0 if all(outcomes) else 1


def _checks(backend: str, device: torch.device, only: str | None, pool: Executor) -> list[kernels.Check]:
    def of(backend: str) -> dict[str, Callable[[torch.device], None]]:
        return dict([*kernels.checks(backend), *hardware.checks(backend)])

    own = of(backend)
    if only is not None:
        if only not in own:
            raise ValueError(f"--only is {only!r}, expected one of: {'; '.join(own)}")
        return [(only, own[only])]
    if not _is_blackwell(device):
        return list(own.items())
    untried = [name for name in of("sm100") if not name.startswith("portable")]
    here = [check for check in own.items() if backend != "sm100" or check[0] not in untried]
    return [*here, *children.start(untried, device, pool)]


def _is_blackwell(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 10


def _device_named(name: str | None) -> torch.device:
    kind, _, index = (
        name or ("cuda" if torch.cuda.is_available() and raggedmm.variants() else "cpu")
    ).partition(":")
    if (kind, index) == ("cpu", ""):
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise ValueError(f"--device is {name!r}, expected cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"--device is {name!r}, but PyTorch finds {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index or 0))


def _facts(device: torch.device) -> Iterator[tuple[str, str]]:
    count = len(raggedmm.variants())
    yield (
        "raggedmm",
        f"{raggedmm.__version__}, " + (f"with {count} GPU kernels" if count else "built without nvcc"),
    )
    yield "PyTorch", f"{torch.__version__}, for CUDA {torch.version.cuda}"
    yield "Python", f"{platform.python_version()}, on {platform.platform()}"
    yield from ((name, value) for name, value in os.environ.items() if name.startswith("RAGGEDMM_"))
    if device.type == "cpu":
        yield "Device", f"the CPU; PyTorch finds {torch.cuda.device_count()} GPUs"
        return
    gpu = torch.cuda.get_device_properties(device)
    yield "Device", f"{device}, {gpu.name}, sm_{gpu.major}{gpu.minor}, with {gpu.multi_processor_count} SMs"
    yield "Driver", _driver()


def _driver() -> str:
    try:
        with open("/proc/driver/nvidia/version") as file:
            return " ".join(file.readline().removeprefix("NVRM version:").split())
    except OSError:
        return "unknown"


def _passes(check: kernels.Check, device: torch.device) -> bool:
    name, function = check
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            function(device)
        raggedmm.raise_device_errors()
    except (MismatchError, RuntimeError, ValueError) as error:
        print(f"FAILED  {name}: {error}", flush=True)
        return False
    print(f"ok      {name}", flush=True)
    return True
