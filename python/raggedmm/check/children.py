"""Checks in child processes, with Blackwell's kernels enabled. Those may hang, or spoil their process."""

import functools
import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import Executor, Future

import torch

from raggedmm.check.kernels import Check
from raggedmm.check.reference import MismatchError

MAX_SECONDS = 60.0


def start(names: Iterable[str], device: torch.device, pool: Executor) -> list[Check]:
    """Each of the checks that it returns waits for its child."""
    return [
        (f"{name}, with RAGGEDMM_SM100=1", functools.partial(_outcome, pool.submit(_run, name, device)))
        for name in names
    ]


def _outcome(child: Future[None], _: torch.device) -> None:
    child.result()


def _run(name: str, device: torch.device) -> None:
    try:
        child = subprocess.run(
            [sys.executable, "-m", "raggedmm", "check", "--device", str(device), "--only", name],
            env=os.environ | {"RAGGEDMM_SM100": "1", "RAGGEDMM_BACKEND": ""},
            capture_output=True,
            text=True,
            timeout=MAX_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise MismatchError(f"it did not end within {MAX_SECONDS:g} s") from None
    if child.returncode != 0:
        _, _, complaint = child.stdout.partition(f"FAILED  {name}: ")
        lines = complaint.splitlines()[:1] or child.stderr.splitlines()[-1:]
        raise MismatchError(" ".join([*lines, f"(status {child.returncode})"]))
