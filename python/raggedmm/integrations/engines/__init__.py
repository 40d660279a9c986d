"""The entry points that vLLM and SGLang call in each of their processes. Neither acts until switched on."""

import functools
import importlib
import logging
import os

from raggedmm.integrations.releases import known_release

RELEASES = {"vllm": ("0.26.0", "0.36.0"), "sglang": ("1.0.1",)}


def register_vllm() -> None:
    _register("vllm")


def register_sglang() -> None:
    _register("sglang")


@functools.cache
def log_once(engine: str, level: int, message: str) -> None:
    """A model's layers are alike, so they share their line."""
    logging.getLogger(f"{engine}.raggedmm").log(level, "raggedmm %s", message)


def log_refusal(engine: str, reason: object) -> None:
    log_once(engine, logging.WARNING, f"leaves experts to the engine's own kernel: {reason}")


def _register(engine: str) -> None:
    switch = f"RAGGEDMM_{engine.upper()}"
    value = os.environ.get(switch) or "0"
    if value not in ("0", "1"):
        raise ValueError(f"{switch} is {value!r}, expected 0 or 1")
    if value == "0":
        return
    try:
        known_release(engine, RELEASES[engine])
    except ImportError as error:
        log_refusal(engine, error)
    else:
        importlib.import_module(f"{__name__}.{engine}").install()
