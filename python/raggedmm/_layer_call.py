"""One call of the experts layer, in the flat form that the C library and the operators both take."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from raggedmm import _native
from raggedmm._launch import Stack, is_column_major, new_workspace, readable_stack

BY_IDS, BY_OFFS, BY_COUNTS = range(3)
STACKED = -1

Parameters = Sequence[Stack | None]  # gate_up, up, down, and then their biases


class Settings(NamedTuple):
    """All of a call that is not a tensor."""

    grouping: int  # BY_IDS, BY_OFFS or BY_COUNTS
    listed_sizes: list[int] | None
    lengths: list[int]  # of each parameter: STACKED, that of its list, or zero if there is none
    options: list[int]  # the integer fields of raggedmm_layer_args, in order
    alpha: float
    limit: float
    variant: str | None
    knobs: list[int] | None


SETTINGS_SCHEMA = (
    "int grouping, SymInt[]? listed_sizes, int[] lengths, int[] options, float alpha, float limit, "
    "str? variant, int[]? knobs"
)


def flatten(parameters: Parameters) -> tuple[list[Tensor], list[int]]:
    """The tensors, and the lengths that tell them apart."""
    tensors, lengths = [], []
    for each in parameters:
        if isinstance(each, list):
            tensors.extend(each)
            lengths.append(len(each))
        elif each is None:
            lengths.append(0)
        else:
            tensors.append(each)
            lengths.append(STACKED)
    return tensors, lengths


def unflatten(tensors: Sequence[Tensor], lengths: Sequence[int]) -> list[Stack | None]:
    parameters: list[Stack | None] = []
    start = 0
    for length in lengths:
        if length == STACKED:
            parameters.append(tensors[start])
        else:
            parameters.append(list(tensors[start : start + length]) if length else None)
        start += abs(length)
    return parameters


class LayerCall(NamedTuple):
    x: Tensor
    groups: Tensor | None  # the ids, or the sizes unless those are listed
    router_weights: Tensor | None
    tensors: Sequence[Tensor]
    settings: Settings

    def new_results(self, keeps_preactivations: bool) -> list[Tensor]:
        """The output, and then the pre-activations if they are kept."""
        x = self.x
        if not keeps_preactivations:
            return [x.new_empty(x.shape)]
        gate_up, up, *_ = unflatten(self.tensors, self.settings.lengths)
        width = sum(_first_of(each).shape[-2] for each in (gate_up, up) if each is not None)
        pairs = (
            self.groups.numel()
            if self.groups is not None and self.settings.grouping == BY_IDS
            else x.shape[0]
        )
        return [x.new_empty(x.shape), x.new_empty((pairs, width))]

    def forward(self, keeps_preactivations: bool) -> list[Tensor]:
        results = self.new_results(keeps_preactivations)
        self._launch(results[1] if keeps_preactivations else None, results[0], None)
        return results

    def new_gradients(self, wanted: Sequence[bool]) -> list[Tensor]:
        """Those that are wanted of x, the router weights and each parameter. A list's are stacked."""
        owners = (self.x, self.router_weights, *unflatten(self.tensors, self.settings.lengths))
        return [
            _new_gradient(owner)
            for owner, is_wanted in zip(owners, wanted, strict=True)
            if is_wanted and owner is not None
        ]

    def backward(self, grad: Tensor, preactivations: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
        gradients = self.new_gradients(wanted)
        remaining = iter(gradients)
        placed = [next(remaining) if is_wanted else None for is_wanted in wanted]
        self._launch(preactivations, None, (grad, placed[0], placed[1], placed[2:]))
        return gradients

    def _launch(
        self,
        preactivations: Tensor | None,
        out: Tensor | None,
        gradients: tuple[Tensor, Tensor | None, Tensor | None, Parameters] | None,
    ) -> None:
        """Copies any weights that the GPU cannot read in place."""
        grouping, listed_sizes, lengths, options, alpha, limit, variant, knobs = self.settings
        sizes = self.groups if listed_sizes is None else listed_sizes
        parameters = unflatten(self.tensors, lengths)
        while copies := _native.layer(
            self.x,
            self.groups if grouping == BY_IDS else None,
            sizes if grouping == BY_OFFS else None,
            sizes if grouping == BY_COUNTS else None,
            self.router_weights,
            parameters,
            options,
            alpha,
            limit,
            variant,
            knobs,
            preactivations,
            out,
            gradients,
            new_workspace,
        ):
            for index, is_copied in enumerate((copies[0], *copies)):
                if is_copied and (weights := parameters[index]) is not None:
                    parameters[index] = readable_stack(weights)


def _first_of(stack: Stack) -> Tensor:
    return stack[0] if isinstance(stack, list) else stack


def _new_gradient(owner: Stack) -> Tensor:
    """Weights' gradients get the weights' own layout, which spares autograd a copy."""
    first = _first_of(owner)
    shape = (len(owner), *first.shape) if isinstance(owner, list) else first.shape
    if len(shape) == 3 and is_column_major(first):
        return first.new_empty((shape[0], shape[2], shape[1])).mT
    return first.new_empty(shape)
