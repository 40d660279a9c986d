"""One call of the experts layer, in the flat form that the C library and the operators both take."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from raggedmm import _native
from raggedmm._launch import new_workspace
from raggedmm._layouts import Stack, is_column_major
from raggedmm._operand import Operand, unflatten, unflatten_operands
from raggedmm._operators import require_one_device, unless_by_value

BY_IDS, BY_OFFS, BY_COUNTS = range(3)

Parameters = Sequence[Stack | None]  # gate_up, up, down, and then their biases


class Settings(NamedTuple):
    """All of a call that is not a tensor."""

    grouping: int  # BY_IDS, BY_OFFS or BY_COUNTS
    listed_sizes: list[int] | None
    lengths: list[int]  # of each parameter, from flatten()
    # Of gate_up, up and down, from flatten_operands(), if any is quantized. Their tensors follow the others.
    quantized: list[int]
    options: list[int]  # the integer fields of raggedmm_layer_args, in order
    alpha: float
    limit: float
    variant: str | None
    knobs: list[int] | None


SETTINGS_SCHEMA = (
    "int grouping, SymInt[]? listed_sizes, int[] lengths, int[] quantized, int[] options, "
    "float alpha, float limit, str? variant, int[]? knobs"
)


class LayerCall(NamedTuple):
    x: Tensor
    groups: Tensor | None  # the ids, or the sizes unless those are listed
    router_weights: Tensor | None
    tensors: Sequence[Tensor]
    settings: Settings

    def weights(self) -> list[Operand | None]:
        """gate_up, up and down."""
        lengths = self.settings.lengths
        plain = [None if each is None else Operand(each) for each in unflatten(self.tensors, lengths[:3])]
        if not self.settings.quantized:
            return plain
        others = self.tensors[sum([abs(length) for length in lengths]) :]
        return [
            other if own is None else own
            for own, other in zip(plain, unflatten_operands(others, self.settings.quantized), strict=True)
        ]

    def biases(self) -> list[Stack | None]:
        return unflatten(self.tensors, self.settings.lengths)[3:]

    def require_one_device(self) -> None:
        """For calls that the library does not see whole."""
        x, groups = self.x, self.groups
        if self.settings.grouping == BY_IDS:
            require_one_device("x", x, topk_ids=[groups], topk_weights=[self.router_weights])
        else:
            require_one_device("x", x, sizes=[unless_by_value(groups, x)], row_weights=[self.router_weights])
        require_one_device("x", x, experts=self.tensors)

    def new_results(self, keeps_preactivations: bool) -> list[Tensor]:
        """The output, and then the pre-activations if they are kept."""
        x = self.x
        if not keeps_preactivations:
            return [x.new_empty(x.shape)]
        width = sum(each.shape()[-2] for each in self.weights()[:2] if each is not None)
        pairs = (
            self.groups.numel()
            if self.groups is not None and self.settings.grouping == BY_IDS
            else x.shape[0]
        )
        return [x.new_empty(x.shape), x.new_empty((pairs, width))]

    def forward(self, keeps_preactivations: bool) -> list[Tensor]:
        results = self.new_results(keeps_preactivations)
        self._launch(self.weights(), results[1] if keeps_preactivations else None, results[0], None)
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
        weights = [None if each is None else Operand(each.dequantized()) for each in self.weights()]
        self._launch(weights, preactivations, None, (grad, placed[0], placed[1], placed[2:]))
        return gradients

    def _launch(
        self,
        weights: list[Operand | None],
        preactivations: Tensor | None,
        out: Tensor | None,
        gradients: tuple[Tensor, Tensor | None, Tensor | None, Parameters] | None,
    ) -> None:
        """Copies any weights that the GPU cannot read in place."""
        grouping, listed_sizes, _, _, options, alpha, limit, variant, knobs = self.settings
        sizes = self.groups if listed_sizes is None else listed_sizes
        while copies := _native.layer(
            self.x,
            self.groups if grouping == BY_IDS else None,
            sizes if grouping == BY_OFFS else None,
            sizes if grouping == BY_COUNTS else None,
            self.router_weights,
            [None if each is None else each.data for each in weights] + self.biases(),
            [None if each is None else each.scales for each in weights],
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
                if is_copied and (own := weights[index]) is not None:
                    weights[index] = own.readable()


def _new_gradient(owner: Stack) -> Tensor:
    """Weights' gradients get the weights' own layout, which spares autograd a copy."""
    first = owner[0] if isinstance(owner, list) else owner
    shape = (len(owner), *first.shape) if isinstance(owner, list) else first.shape
    if len(shape) == 3 and is_column_major(first):
        return first.new_empty((shape[0], shape[2], shape[1])).mT
    return first.new_empty(shape)
