from collections.abc import Sequence

from torch import Tensor

def use_tensor_type(tensor_type: type, /) -> None: ...
def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    out: Tensor,
    offs: Tensor | list[int] | None,
    counts: Tensor | list[int] | None,
    bias: Tensor | None,
    accumulate: bool,
    variant: str | None,
    knobs: Sequence[int] | None,
    workspace: Tensor | None,
    /,
) -> tuple[bool, bool, int] | None: ...
def raise_device_errors() -> None: ...
def variant_names() -> list[str]: ...
def version() -> str: ...
