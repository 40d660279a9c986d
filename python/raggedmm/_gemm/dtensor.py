"""A product of DTensors: each rank multiplies its own shards."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raggedmm._gemm.product import sizes_of
from raggedmm._gemm.slots import Call

# By the operands' ranks: the axes of mat_a, mat_b, the bias and the result, and those that may stay sharded.
# The groups' sizes count along a whole axis, so the one that they split is gathered.
_AXES = {
    (2, 3): ("mk", "gkn", "gn", "mn", "kn"),
    (2, 2): ("mk", "kn", "gn", "gmn", "mn"),
    (3, 2): ("gmk", "kn", "gm", "mn", "mk"),
    (3, 3): ("gmk", "gkn", "gn", "gmn", "gmkn"),
}


def is_dtensor(value: Any) -> bool:
    """It does not import torch.distributed.tensor, which is slow."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def sharded_product(call: Call, multiply: Callable[[Call], Tensor]) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    names = ["mat_a", "mat_b"] + ([] if call["bias"] is None else ["bias"])
    for name in names:
        if not is_dtensor(call[name]) or call[name].device_mesh != getattr(
            call["mat_a"], "device_mesh", None
        ):
            raise TypeError(
                f"{name} is {type(call[name]).__name__}, expected each operand as a DTensor on one mesh"
            )
    mat_a, mat_b = call["mat_a"], call["mat_b"]
    a_axes, b_axes, bias_axes, result_axes, shardable = _AXES[mat_a.dim(), mat_b.dim()]
    sizes = sizes_of(call)
    if sizes is not None and shardable == "gmkn":
        shardable = "kn"
    if call["bias"] is not None:  # every rank would add it to its partial sum
        shardable = shardable.replace("k", "")

    # For each dimension of the mesh, the axis that it shards, or "-".
    kept = []
    for of_a, of_b in zip(mat_a.placements, mat_b.placements, strict=True):
        # Dynamo cannot index a str in every release.
        own = [list(axes)[each.dim] for axes, each in ((b_axes, of_b), (a_axes, of_a)) if type(each) is Shard]
        kept.append([*[axis for axis in own if axis in shardable], "-"][0])

    def placements(axes: str, is_sum: bool) -> list[Any]:
        """A tensor that lacks a sharded axis is whole, and its gradient, like such a result, is a sum."""
        return [
            Shard(axes.index(axis)) if axis in axes else Partial() if is_sum and axis != "-" else Replicate()
            for axis in kept
        ]

    local = {name: call[name].full_tensor() for name in ("offs", "counts") if is_dtensor(call[name])}
    for name, axes in zip(names, (a_axes, b_axes, bias_axes), strict=False):
        moved = call[name].redistribute(placements=placements(axes, False))
        local[name] = moved.to_local(grad_placements=placements(axes, True))
    result = multiply({**call, **local})

    extents = dict(zip(a_axes + b_axes, (*mat_a.shape, *mat_b.shape), strict=True))
    if extents["k"] != mat_a.shape[-1]:
        raise ValueError(
            f"mat_b has shape {list(mat_b.shape)}, expected {mat_a.shape[-1]} rows to match mat_a"
        )
    shape = torch.Size([extents.get(axis, result.shape[0]) for axis in result_axes])
    strides = (shape[-2] * shape[-1], shape[-1], 1)[-len(shape) :]
    return DTensor.from_local(
        result, mat_a.device_mesh, placements(result_axes, True), shape=shape, stride=strides
    )
