"""scikit-build-core's build back end, with nvcc from PyPI if this machine has no recent one."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403 (the hooks that stay as they are)

# They work only as a set.
_COMPILER = [
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + (_COMPILER if _needs_compiler() else [])


def build_wheel(*arguments: Any, **keywords: Any) -> str:
    # Without build isolation it may be missing, and CMake then reports what it finds.
    installed = [path for entry in sys.path if (path := Path(entry, "nvidia/cu13/bin/nvcc")).exists()]
    if _needs_compiler() and installed:
        os.environ["CUDACXX"] = str(installed[0])
        os.environ["CUDAFLAGS"] = f"{os.environ.get('CUDAFLAGS', '')} -L{installed[0].parents[1] / 'lib'}"
    return build.build_wheel(*arguments, **keywords)


def _needs_compiler() -> bool:
    if "CUDACXX" in os.environ or os.environ.get("RAGGEDMM_CUDA") == "OFF":
        return False
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which(
        "nvcc", path=f"{home}/bin" if home else f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin"
    )
    if nvcc is None:
        return True
    release = re.search(
        r"release (\d+)", subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    )
    return release is None or int(release[1]) < 13
