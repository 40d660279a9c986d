from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor, dtype

_Experts: TypeAlias = Sequence[Tensor | list[Tensor] | None]
_Stack: TypeAlias = Tensor | list[Tensor]
_Scales: TypeAlias = tuple[int, int, _Stack, _Stack | None] | None

MAX_EXTENT: int
MAX_GROUPS: int

def check_memory(tensor: Tensor, name: str, /) -> None: ...
def start_recording() -> int: ...
def stop_recording(start: int, /) -> list[tuple[str, int]]: ...
def use_tensor_type(tensor_type: type, /) -> None: ...
def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor | list[Tensor],
    out: Tensor | list[Tensor],
    offs: Tensor | list[int] | None,
    counts: Tensor | list[int] | None,
    bias: Tensor | None,
    accumulate: bool,
    variant: str | None,
    knobs: Sequence[int] | None,
    scales_a: _Scales,
    scales_b: _Scales,
    new_workspace: Callable[[Tensor, int], Tensor],
    /,
) -> tuple[bool, bool] | None: ...
def grouped_mm_list(
    mats_a: list[Tensor],
    mats_b: list[Tensor],
    outs: list[Tensor],
    variant: str | None,
    knobs: Sequence[int] | None,
    new_workspace: Callable[[Tensor, int], Tensor],
    /,
) -> tuple[bool, bool] | None: ...
def layer(
    x: Tensor,
    topk_ids: Tensor | None,
    offs: Tensor | list[int] | None,
    counts: Tensor | list[int] | None,
    router_weights: Tensor | None,
    experts: _Experts,
    scales: Sequence[_Scales],
    options: Sequence[int],
    alpha: float,
    limit: float,
    variant: str | None,
    knobs: Sequence[int] | None,
    preactivations: Tensor | None,
    out: Tensor | None,
    gradients: tuple[Tensor, Tensor | None, Tensor | None, _Experts] | None,
    new_workspace: Callable[[Tensor, int], Tensor],
    /,
) -> tuple[bool, bool] | None: ...
def dispatch(
    tokens: Tensor,
    rows: Tensor,
    row_of_pair: Tensor,
    router_weights: Tensor | None,
    topk_ids: Tensor | None,
    offs: Tensor | None,
    new_workspace: Callable[[Tensor, int], Tensor],
    /,
) -> None: ...
def combine(tokens: Tensor, rows: Tensor, row_of_pair: Tensor, router_weights: Tensor | None, /) -> None: ...
def dot_pairs(tokens: Tensor, rows: Tensor, row_of_pair: Tensor, out: Tensor, /) -> None: ...
def quantize(
    x: Tensor,
    data: Tensor,
    scales: _Scales,
    counts: Tensor | None,
    floors_scales: bool,
    has_global_scale: bool,
    new_workspace: Callable[[Tensor, int], Tensor],
    /,
) -> None: ...
def dequantize(values: Tensor, data: Tensor, scales: _Scales, /) -> None: ...
def prepare(data: Tensor, out: Tensor, /) -> None: ...
def swizzle_scales(scale: Tensor, offs: Tensor | None, out: Tensor, /) -> None: ...
def transform_and_load(
    transform: int, tensors: list[Tensor], int64: dtype, uint8: dtype, /
) -> tuple[Tensor, Tensor]: ...
def load_value(data: bytes, out: Tensor, /) -> None: ...
def load_data_ptrs(tensors: list[Tensor], int64: dtype, /) -> Tensor: ...
def try_plain_forward(
    mat_a: object,
    mat_b: object,
    offs: object,
    counts: object,
    bias: object,
    new_workspace: Callable[[Tensor, int], Tensor],
    /,
) -> Tensor | None: ...
def new_vector(like: Tensor, length: int, dtype: dtype, /) -> Tensor: ...
def new_matrix(like: Tensor, rows: int, columns: int, dtype: dtype, /) -> Tensor: ...
def raise_device_errors() -> None: ...
def backend(device: int, /) -> str: ...
def variant_names() -> list[str]: ...
def version() -> str: ...
