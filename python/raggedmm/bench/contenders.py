"""raggedmm and its peers, each set up to compute one case."""

import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import raggedmm
from raggedmm.bench.operands import Operands

OURS = "raggedmm"
_DEEPGEMM_ALIGNMENT = 128


@dataclass(frozen=True)
class Contender:
    run: Callable[[], Tensor]
    # Brings run()'s output into the common layout for the check. It is not timed.
    unpad: Callable[[Tensor], Tensor] = lambda out: out


class UnsuitableError(Exception):
    """A peer does not offer this product."""


def ours(operands: Operands) -> Contender:
    return Contender(lambda: raggedmm.grouped_mm(operands.mat_a, operands.mat_b, offs=operands.offs))


def peers(device: torch.device) -> dict[str, Callable[[Operands], Contender]]:
    """The peers that are installed, by name."""
    found: dict[str, Callable[[Operands], Contender]]
    found = {"torch": _torch, "cuBLAS loop" if device.type == "cuda" else "torch.mm loop": _loop}
    if device.type == "cuda" and deep_gemm() is not None:
        found |= {"DeepGEMM": _deep_gemm_contiguous, "DeepGEMM masked": _deep_gemm_masked}
    return found


def peer_versions(device: torch.device) -> dict[str, str]:
    versions = {"torch": str(torch.__version__)}
    if "DeepGEMM" in peers(device):
        versions["DeepGEMM"] = deep_gemm().__version__
    if importlib.util.find_spec("transformers") is not None:
        versions["Transformers"] = importlib.import_module("transformers").__version__
    for name, distribution in (("SonicMoE", "sonic-moe"), ("Liger", "liger-kernel")):
        for installed in importlib.metadata.distributions(name=distribution):
            versions.setdefault(name, installed.version)
    return versions


def _torch(operands: Operands) -> Contender:
    if operands.mat_a.is_cuda and operands.mat_a.dtype != torch.bfloat16:
        raise UnsuitableError("it reads the offsets on the host unless the dtype is BF16")
    return Contender(
        lambda: torch.nn.functional.grouped_mm(operands.mat_a, operands.mat_b, offs=operands.offs)
    )


def _loop(operands: Operands) -> Contender:
    """One dense product for each group, with the sizes known on the host."""
    out = operands.mat_a.new_empty(operands.out_shape)
    groups = list(operands.groups(out))

    def run() -> Tensor:
        for left, right, product in groups:
            torch.mm(left, right, out=product)
        return out

    return Contender(run)


@functools.cache
def imported(module: str) -> Any:
    """None if it does not import."""
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def deep_gemm() -> Any:
    return imported("deep_gemm")


def _require_deep_gemm_dtype(operands: Operands) -> None:
    if operands.mat_a.dtype != torch.bfloat16:
        raise UnsuitableError("it takes BF16 only")


def aligned(size: int) -> int:
    return -(-size // _DEEPGEMM_ALIGNMENT) * _DEEPGEMM_ALIGNMENT


class Padding:
    """Moves rows between the packed layout and one in which each group has a given capacity."""

    def __init__(self, sizes: Sequence[int], capacities: list[int], device: torch.device) -> None:
        self.sizes = torch.tensor(sizes, device=device)
        self.rows = sum(capacities)
        self.group_of_row = torch.repeat_interleave(self.sizes)
        spare = torch.tensor(capacities, device=device) - self.sizes
        self.places = torch.arange(sum(sizes), device=device) + (spare.cumsum(0) - spare)[self.group_of_row]

    def pad(self, packed: Tensor, fill: int = 0) -> Tensor:
        return packed.new_full((self.rows, *packed.shape[1:]), fill).index_copy_(0, self.places, packed)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, -2)[self.places]


def writing_into(out: Tensor, call: Callable[[], object]) -> Callable[[], Tensor]:
    def run() -> Tensor:
        call()
        return out

    return run


def contiguous_layout(operands: Operands) -> tuple[Padding, Tensor]:
    """DeepGEMM's groups of whole tiles, and each row's group."""
    sizes = operands.case.sizes
    padding = Padding(sizes, [aligned(size) for size in sizes], operands.offs.device)
    return padding, padding.pad(padding.group_of_row.int(), fill=-1)


def masked_layout(operands: Operands) -> tuple[Padding, Tensor, int]:
    """DeepGEMM's slabs, their counts, and the typical count."""
    sizes = operands.case.sizes
    padding = Padding(sizes, [aligned(max(sizes))] * len(sizes), operands.offs.device)
    return padding, padding.sizes.int(), -(-sum(sizes) // len(sizes))


def _deep_gemm_contiguous(operands: Operands) -> Contender:
    """Groups padded to 128 rows, which is done beforehand and not timed."""
    _require_deep_gemm_dtype(operands)
    padding, groups = contiguous_layout(operands)
    if operands.case.work == "weight_grad":
        capacities = [aligned(size) for size in operands.case.sizes]
        # Its one form of this product takes sizes from the host, and adds to an FP32 output.
        left, right = padding.pad(operands.mat_a.mT), padding.pad(operands.mat_b)
        sums = left.new_zeros(operands.out_shape, dtype=torch.float32)
        on_device = operands.offs.new_tensor(capacities)
        add = deep_gemm().k_grouped_bf16_gemm_tn_contiguous
        return Contender(writing_into(sums, lambda: add(left, right, sums, capacities, on_device, sums)))
    rows = padding.pad(operands.mat_a)
    out = rows.new_empty((padding.rows, operands.out_shape[1]))
    multiply = deep_gemm().m_grouped_bf16_gemm_nt_contiguous
    weights = operands.mat_b.mT
    return Contender(writing_into(out, lambda: multiply(rows, weights, out, groups)), padding.unpad)


def _deep_gemm_masked(operands: Operands) -> Contender:
    """A slab for each group, filled beforehand."""
    _require_deep_gemm_dtype(operands)
    if operands.case.work != "forward":
        raise UnsuitableError("it has the forward product only")
    padding, counts, typical = masked_layout(operands)
    slabs = padding.pad(operands.mat_a).unflatten(0, (len(counts), -1))
    out = slabs.new_empty((*slabs.shape[:2], operands.out_shape[1]))
    multiply = deep_gemm().m_grouped_bf16_gemm_nt_masked
    weights = operands.mat_b.mT
    return Contender(writing_into(out, lambda: multiply(slabs, weights, out, counts, typical)), padding.unpad)
