"""Exact data in poisoned, guarded buffers, and a reference to compare with element by element."""

import contextlib
import itertools
import math
import subprocess
import sys
from dataclasses import dataclass
from unittest import mock

import raggedmm
import torch
from raggedmm._bridge.library import abilities

FORMS = ("rows", "depth", "columns", "slabs")
# The first two are dense, and the next two have padded lines that TMA can read. It cannot read the rest.
LAYOUTS = ("row", "column", "padded row", "padded column", "misaligned", "spread")
SIZE_KINDS = (
    "offs",
    "counts",
    "offs int64",
    "counts int64",
    "offs strided",
    "counts strided",
    "offs list",
    "counts list",
)
STREAMING_VARIANTS = [each.name for each in abilities() if each.streams]
_TUNED = [each for each in abilities() if each.backend != "portable" and not each.streams]
PLAIN_VARIANTS = [each.name for each in _TUNED if not each.formats and not each.is_fused]
FUSED_VARIANTS = [each.name for each in _TUNED if not each.formats and each.is_fused]
QUANTIZED_VARIANTS = [each.name for each in _TUNED if each.formats and "nt" in each.layouts]
ACROSS_VARIANTS = [each.name for each in abilities() if each.formats and "nn" in each.layouts]
_PORTABLE = [each for each in abilities() if each.backend == "portable" and each.dtype != torch.float32]
PORTABLE_VARIANTS = [each.name for each in _PORTABLE if not each.is_fused]
PORTABLE_FUSED_VARIANTS = [each.name for each in _PORTABLE if each.is_fused]
NAN = float("nan")
_GUARD = 256


class Guarded:
    """A tensor in the middle of a buffer of 0xFF bytes, which are NaN in every floating-point dtype."""

    def __init__(self, shape, dtype, device, layout="row"):
        *slabs, lines, width = (*shape[:-2], shape[-1], shape[-2]) if "column" in layout else shape
        step = 2 if layout == "spread" else 1
        pitch = (width // 8 + 2) * 8 if "padded" in layout else width * step
        slab = (lines + ("padded" in layout)) * pitch
        self._view = (
            (*slabs, lines, width),
            (*[slab for _ in slabs], pitch, step),
            _GUARD + (layout == "misaligned"),
        )
        elements = math.prod(slabs) * slab + 2 * _GUARD + 1
        self._bytes = torch.full((elements * dtype.itemsize,), 0xFF, dtype=torch.uint8, device=device)
        self.tensor = self._bytes.view(dtype).as_strided(*self._view)
        if "column" in layout:
            self.tensor = self.tensor.mT

    def assert_guards_intact(self):
        dtype = torch.int16 if self.tensor.itemsize == 2 else torch.int32
        words = self._bytes.cpu().clone().view(dtype)
        words.as_strided(*self._view).fill_(-1)
        assert (words == -1).all(), "something was written outside the tensor"

    def assert_untouched(self):
        assert (self._bytes == 0xFF).all(), "something was written"


def exact(*shape, dtype=torch.float64, device="cpu"):
    """Values from -1, 0 and 1, whose sums FP32 holds exactly."""
    return torch.randint(-1, 2, shape).to(dtype).to(device)


def assert_same(actual, expected):
    """Equal in every element. `expected` is rounded once, to the dtype of `actual`."""
    expected = expected.detach().cpu().to(actual.dtype)
    torch.testing.assert_close(actual.detach().cpu(), expected, rtol=0, atol=0, equal_nan=True)


def spans(sizes):
    return list(itertools.pairwise([0, *itertools.accumulate(sizes)]))


def reference(a, b, sizes, bias=None):
    """The product by its definition, from differentiable PyTorch operations."""
    if a.dim() == 3 and b.dim() == 2:
        return reference(b.mT, a.mT, sizes, bias).mT
    out = a.new_zeros(
        (a.shape[-2], b.shape[-1]) if a.dim() != b.dim() else (len(sizes), a.shape[-2], b.shape[-1])
    )
    for group, (start, end) in enumerate(spans(sizes)):
        addend = 0 if bias is None else bias[group]
        if a.dim() == 3:
            out[group, : end - start] = a[group, : end - start] @ b[group] + addend
        elif b.dim() == 3:
            out[start:end] = a[start:end] @ b[group] + addend
        else:
            out[group] = a[:, start:end] @ b[start:end] + addend
    return out


def size_arguments(sizes, kind, device):
    """`offs` or `counts`, as a keyword argument."""
    name, _, style = kind.partition(" ")
    values = list(itertools.accumulate(sizes)) if name == "offs" else list(sizes)
    if style == "list":
        return {name: values}
    tensor = torch.tensor(values, dtype=torch.int64 if style == "int64" else torch.int32, device=device)
    if style == "strided":
        tensor = torch.stack([tensor, torch.full_like(tensor, -7)], dim=1)[:, 0]
    return {name: tensor}


@dataclass(frozen=True)
class Product:
    """A call to check. The groups set the dimension that they split, and `spare` more hold NaN."""

    form: str
    sizes: list
    m: int = 64
    n: int = 64
    k: int = 64
    spare: int = 0
    dtype: torch.dtype = torch.bfloat16
    out_dtype: torch.dtype | None = None
    # By default, the layouts that run at full speed.
    a_layout: str | None = None
    b_layout: str | None = None
    out_layout: str = "row"
    bias_dtype: torch.dtype | None = None
    accumulate: bool = False
    size_kind: str | None = None
    tuning: raggedmm.Tuning | None = None

    def values(self):
        """Both operands and the bias, in FP64 on the CPU."""
        groups, used, m, n, k = len(self.sizes), sum(self.sizes), self.m, self.n, self.k
        total = used + self.spare
        if self.form == "rows":
            a, b = exact(total, k), exact(groups, k, n)
            a[used:] = NAN
        elif self.form == "depth":
            a, b = exact(m, total), exact(total, n)
            a[:, used:] = b[used:] = NAN
        elif self.form == "columns":
            a, b = exact(groups, m, k), exact(k, total)
            b[:, used:] = NAN
        else:
            a, b = exact(groups, max(self.sizes, default=0) + self.spare, k), exact(groups, k, n)
            for slab, size in zip(a, self.sizes, strict=True):
                slab[size:] = NAN
        bias = 3 * exact(groups, m if self.form == "columns" else n) if self.bias_dtype else None
        return a, b, bias

    def arguments(self, values, device):
        """The operands and the keyword arguments of the call."""
        a, b, bias = values
        a_layout = self.a_layout or ("column" if self.form == "depth" else "row")
        b_layout = self.b_layout or ("row" if self.form == "depth" else "column")
        keywords = size_arguments(
            self.sizes, self.size_kind or ("counts" if self.form == "slabs" else "offs"), device
        )
        keywords["bias"] = None if bias is None else placed(bias, self.bias_dtype, device, "spread")
        keywords["tuning"] = self.tuning
        return placed(a, self.dtype, device, a_layout), placed(b, self.dtype, device, b_layout), keywords

    def check(self, device, repeats=1):
        torch.manual_seed(0)
        values = self.values()
        expected = reference(*values[:2], self.sizes, values[2])
        a, b, keywords = self.arguments(values, device)
        out = Guarded(expected.shape, self.out_dtype or self.dtype, device, self.out_layout)
        check_product(a, b, keywords, out, expected, self.accumulate, repeats)


def check_product(a, b, keywords, out, expected, accumulate, repeats):
    """Every repeat must write the same bits into `out`, and nothing beside it."""
    old = 5 * exact(*expected.shape) if accumulate else torch.full_like(expected, NAN)
    old_on_device = old.to(out.tensor.device)

    def run():
        out.tensor.copy_(old_on_device)
        return raggedmm.grouped_mm(a, b, out=out.tensor, accumulate=accumulate, **keywords)

    first = run().clone()
    assert_same(first, expected + old if accumulate else expected)
    assert sum((run() != first).any() for _ in range(repeats - 1)) == 0
    out.assert_guards_intact()


def placed(values, dtype, device, layout):
    return Guarded(values.shape, dtype, device, layout).tensor.copy_(values)


def watching_casts():
    """A context that gives a spy on FP8 training's cast of weights, which is no launch on the CPU."""
    return mock.patch.object(raggedmm._native, "cast_weights", wraps=raggedmm._native.cast_weights)


def kernels_of(function):
    with raggedmm.record_launches() as launches:
        function()
    return [each.kernel for each in launches]


@contextlib.contextmanager
def fusing(*expected):
    """Asserts which of "activation" and "gradient" a product fused. Portable kernels may fuse less."""
    with raggedmm.record_launches() as launches:
        yield
    products = [each.kernel for each in launches if each.kernel in raggedmm.variants()]
    assert products
    fused = {word for name in products for word in name.split("_")} & {"activation", "gradient"}
    # A streaming kernel has one name either way, so the forward pass must show what it did.
    forward = itertools.takewhile(lambda name: name != "combine", (each.kernel for each in launches))
    if products[0] in STREAMING_VARIANTS and "activation" not in forward:
        fused.add("activation")
    assert fused <= set(expected) if products[0].startswith("portable") else fused == set(expected), products


def run_python(code, **keywords):
    """Runs code in a fresh process, which must succeed."""
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=200, **keywords
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
