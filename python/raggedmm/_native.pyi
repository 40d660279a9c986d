from collections.abc import Callable, Sequence

from torch import Tensor, dtype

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
def variant_names() -> list[str]: ...
def version() -> str: ...
