"""A call is a dict from the names of its slots to their values. The binding reads it as it is.

One table of those slots gives an operator's schema, its arguments, and the tensors that autograd keeps.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from raggedmm._gemm.operands import flatten, unflatten

Call = dict[str, Any]

# The kinds of slot that hold tensors, and tuning's. Any other kind is a type of an operator's schema.
TENSOR, OPERAND, SIZES, TUNING = "tensor", "operand", "sizes", "tuning"
# What a backward pass adds to. Autograd must not keep it: it would refuse one that changed, or keep a copy.
BUFFER = "buffer"
_SCHEMAS = {
    TENSOR: "Tensor? {0}",
    OPERAND: "Tensor[] {0}, str {0}_form",
    BUFFER: "Tensor[] {0}, str {0}_form",
    SIZES: "Tensor? {0}, SymInt[]? listed_{0}",
    TUNING: "str? variant, int[]? knobs",
}

# A call's other values, and for each slot that had tensors its name, their place, and its form.
Skeleton = tuple[Call, list[tuple[str, slice, str]]]


class Slots:
    def __init__(self, **kinds: str) -> None:
        self.kinds = tuple(kinds.items())
        self.tensor_slots = tuple(name for name, kind in self.kinds if kind in (TENSOR, OPERAND, SIZES))
        self.sizes_slots = tuple(name for name, kind in self.kinds if kind == SIZES)
        self.schema = ", ".join(_SCHEMAS.get(kind, kind + " {0}").format(name) for name, kind in self.kinds)

    def __or__(self, other: "Slots") -> "Slots":
        return Slots(**dict(self.kinds) | dict(other.kinds))

    def without(self, *names: str) -> "Slots":
        return Slots(**{name: kind for name, kind in self.kinds if name not in names})

    def schema_that_changes_buffers(self) -> str:
        schema = self.schema
        for index, name in enumerate(name for name, kind in self.kinds if kind == BUFFER):
            schema = schema.replace(f"Tensor[] {name},", f"Tensor(buffer{index}!)[] {name},")
        return schema

    def arguments(self, call: Call) -> list[Any]:
        """For an operator."""
        fields: list[Any] = []
        for name, kind in self.kinds:
            value = call.get(name)
            if kind == OPERAND:
                fields.extend(flatten(value))
            elif kind == BUFFER:
                fields.extend(flatten(None if callable(value) else value))
            elif kind == SIZES:
                fields.extend((None, value) if isinstance(value, list) else (value, None))
            elif kind == TUNING:
                fields.extend((None, None) if value is None else value)
            else:
                fields.append(value)
        return fields

    def call(self, arguments: Sequence[Any]) -> Call:
        call: Call = {}
        fields = iter(arguments)
        for name, kind in self.kinds:
            value = next(fields)
            if kind in (OPERAND, BUFFER):
                value = unflatten(value, next(fields))
            elif kind == SIZES:
                listed = next(fields)
                value = listed if value is None else value
            elif kind == TUNING:
                knobs = next(fields)
                value = None if knobs is None else (value, knobs)
            call[name] = value
        return call

    def split(self, call: Call) -> tuple[list[Tensor], Skeleton]:
        tensors: list[Tensor] = []
        others, places = dict(call), []
        for name in self.tensor_slots:
            value = call.get(name)
            if value is None:
                continue
            if isinstance(value, list) and name in self.sizes_slots:
                others[name] = list(value)
                continue
            own, form = flatten(value)
            places.append((name, slice(len(tensors), len(tensors) + len(own)), form))
            tensors += own
            others[name] = None
        return tensors, (others, places)

    def named_tensors(self, call: Call) -> list[tuple[str, list[Tensor]]]:
        tensors, (_, places) = self.split(call)
        return [(name, tensors[place]) for name, place, _ in places]


def join(tensors: Sequence[Any], skeleton: Skeleton) -> Call:
    """The opposite of Slots.split."""
    others, places = skeleton
    return others | {name: unflatten(tensors[place], form) for name, place, form in places}
