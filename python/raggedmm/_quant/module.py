"""A module that holds a QuantizedTensor."""

import torch
from torch import Tensor

from raggedmm._bridge.checks import check_type
from raggedmm._bridge.layouts import readable
from raggedmm._bridge.torch_private import DtypeKeepingModule
from raggedmm._quant.tensor import QuantizedTensor, from_parts, names_of_parts, traits_of


class QuantizedWeights(DtypeKeepingModule):
    """Holds a `QuantizedTensor` in plain buffers, and gives it back when called.

    Its `state_dict` has only tensors, as safetensors needs, and torch.compile takes no other buffers.
    Casting it changes nothing.
    Prepared codes are named `prepared_data` rather than `data`, so that neither loads in the other's place.
    """

    scale: Tensor
    global_scale: Tensor | None
    zero_point: Tensor | None

    def __init__(self, weights: QuantizedTensor) -> None:
        super().__init__()
        check_type("weights", weights, QuantizedTensor)
        self.traits = traits_of(weights)
        self.data_name = "prepared_data" if weights.is_prepared else "data"
        self.register_buffer(self.data_name, weights.data)
        is_e8m0 = weights.scale.dtype == torch.float8_e8m0fnu  # which few of PyTorch's functions know
        self.register_buffer("scale", weights.scale.view(torch.uint8) if is_e8m0 else weights.scale)
        self.register_buffer("global_scale", weights.global_scale)
        self.register_buffer("zero_point", weights.zero_point)
        self.register_load_state_dict_pre_hook(_refuse_other_dtypes)

    def forward(self) -> QuantizedTensor:
        last = getattr(self, names_of_parts(self.traits[0])[2])
        return from_parts([getattr(self, self.data_name), self.scale, last], self.traits)

    def after_moving(self) -> None:
        """Prepared weights get their padding back, or each call would copy their scales."""
        if self.data_name == "prepared_data" and self.scale.itemsize == 1 and not self.scale.is_meta:
            self.scale = readable(self.scale)

    def extra_repr(self) -> str:
        return repr(self.forward())


def _refuse_other_dtypes(module: QuantizedWeights, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Loading would convert their values, where it is their bits that count."""
    for name, own in module.named_buffers():
        given = state.get(prefix + name, own)
        if given.dtype != own.dtype:
            raise RuntimeError(f"{prefix}{name} has dtype {given.dtype}, expected {own.dtype}")
