"""C functions that the benchmark calls directly: raggedmm's own, the driver's and cuBLAS's."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_int, c_int32, c_int64, c_size_t, c_uint, c_void_p
from pathlib import Path

import torch
from torch import Tensor

import raggedmm
from raggedmm import _native

_EMPTY_KERNEL = b".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry nothing() { ret; }"


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype_memory_device_rank", c_int32 * 4),
        ("shape", c_int64 * 3),
        ("strides", c_int64 * 3),
    )


class _Args(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("tensors", POINTER(_Tensor) * 6),
        ("unused", c_int64 * 4),
        ("stream", c_void_p),
        ("counts", c_int64 * 2),
        ("scales", c_void_p * 2),
    )


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid_and_block", c_uint * 6),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


def _checked(call: Callable[[], int], what: str) -> Callable[[], int]:
    """Makes the call once, so that a failing one is never timed."""
    if (status := call()) != 0:
        raise RuntimeError(f"{what} failed with status {status}")
    return call


def c_grouped_mm(mat_a: Tensor, mat_b: Tensor, out: Tensor, offs: Tensor) -> Callable[[], int]:
    """raggedmm_grouped_mm on tensors that the caller keeps alive, in a product that needs no workspace."""
    dtypes, cuda = {torch.bfloat16: 1, torch.float16: 2, torch.int32: 4}, 2
    args = _Args(struct_size=ctypes.sizeof(_Args), stream=torch.cuda.current_stream().cuda_stream)
    for index, each in enumerate((mat_a, mat_b, out, offs)):
        kind = (dtypes[each.dtype], cuda, each.device.index, each.dim())
        args.tensors[index] = ctypes.pointer(_Tensor(each.data_ptr(), kind, tuple(each.shape), each.stride()))
    library = ctypes.CDLL(str(Path(_native.__file__).with_name("libraggedmm.so")))
    return _checked(functools.partial(library.raggedmm_grouped_mm, byref(args)), "raggedmm_grouped_mm")


def empty_launch() -> Callable[[], int]:
    """A kernel with no arguments and no work, launched straight through the driver."""
    driver, module, function = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_void_p()
    _checked(lambda: driver.cuModuleLoadData(byref(module), _EMPTY_KERNEL), "cuModuleLoadData")
    _checked(lambda: driver.cuModuleGetFunction(byref(function), module, b"nothing"), "cuModuleGetFunction")
    config = _LaunchConfig((1,) * 6, stream=torch.cuda.current_stream().cuda_stream)
    return _checked(
        functools.partial(driver.cuLaunchKernelEx, byref(config), function, None, None), "cuLaunchKernelEx"
    )


def cublas_grouped(
    mats_a: Sequence[Tensor], weights: Sequence[Tensor], outs: Sequence[Tensor]
) -> Callable[[], int]:
    """cublasGemmGroupedBatchedEx for outs[i] = mats_a[i] @ weights[i].T, all contiguous."""
    library = ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}")
    count = len(outs)
    dtype, compute_fp32 = {torch.bfloat16: 14, torch.float16: 2}[outs[0].dtype], 68
    tables = [raggedmm.load_data_ptrs_on_device(each) for each in (weights, mats_a, outs)]

    def ints(values: Sequence[int]) -> object:
        return (c_int * count)(*values)

    def floats(value: float) -> object:
        return (ctypes.c_float * count)(*[value] * count)

    # cuBLAS is column-major, so it computes the transpose: weights @ a.T.
    rows, columns = ints([out.shape[0] for out in outs]), ints([out.shape[1] for out in outs])
    depths, ones, zeros = ints([a.shape[1] for a in mats_a]), ints([1] * count), ints([0] * count)
    alphas, betas = floats(1), floats(0)

    def run() -> int:
        first, second, third = (c_void_p(table.data_ptr()) for table in tables)
        sizes = (c_void_p(torch.cuda.current_blas_handle()), ones, zeros, columns, rows, depths)
        operands = (alphas, first, dtype, depths, second, dtype, depths, betas, third, dtype, columns)
        status: int = library.cublasGemmGroupedBatchedEx(*sizes, *operands, count, ones, compute_fp32)
        return status

    return _checked(run, "cublasGemmGroupedBatchedEx")
