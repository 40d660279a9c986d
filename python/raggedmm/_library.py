"""What the library says of itself and of its GPUs."""

import torch

from raggedmm import _native

version = _native.version


def variants() -> list[str]:
    """The names of the GPU kernels in this build. A CPU-only build has none."""
    return _native.variant_names()


def backend(device: torch.device | str | int) -> str:
    """Which kernels a device gets: "cpu", "sm90", "sm100" or "portable".

    Raises:
        RuntimeError: The GPU is too old or missing, or this build has no GPU kernels.
    """
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device}, expected the CPU or a CUDA GPU")
    if device.type == "cpu":
        return "cpu"
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return _native.backend(current if device.index is None else device.index)


def raise_device_errors() -> None:
    """Waits for every GPU that raggedmm has used, then raises and clears what its kernels found wrong.

    Raises:
        RuntimeError: Since the last check, a kernel clamped offsets or counts that did not fit.
    """
    _native.raise_device_errors()
