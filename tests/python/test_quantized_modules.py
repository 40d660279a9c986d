"""A QuantizedTensor as a pytree, and inside a module."""

import copy

import pytest
import raggedmm
import torch
from harness import assert_same
from quantized_harness import FORMATS
from raggedmm import QuantizedTensor, QuantizedWeights, quantize
from safetensors.torch import load_model, save_model
from torch.utils import _pytree as pytree


class InBuffer(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.register_buffer("weights", weights)

    def forward(self, x):
        return raggedmm.grouped_mm(x, self.weights.mT, counts=[2, 4])


class InSubmodule(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = QuantizedWeights(weights)

    def forward(self, x):
        return raggedmm.grouped_mm(x, self.weights().mT, counts=[2, 4])


def drawn(format):
    return quantize(torch.randn(2, 16, 64), format)


def rows(device="cpu"):
    return torch.randn(6, 64, device=device).bfloat16()


@pytest.mark.parametrize("format", FORMATS)
def test_it_is_a_pytree(format):
    weights = drawn(format).prepare().mT
    leaves, spec = pytree.tree_flatten(weights)
    assert len(leaves) == (3 if format == "nvfp4" else 2)
    spec = pytree.treespec_loads(pytree.treespec_dumps(spec))
    rebuilt = pytree.tree_unflatten([each.clone() for each in leaves], spec)
    assert_same(rebuilt.dequantize(), weights.dequantize())


@pytest.mark.parametrize("holder", [InBuffer, InSubmodule])
@pytest.mark.parametrize("format", FORMATS)
def test_a_module_moves_saves_and_loads_it(format, holder, device, tmp_path):
    weights, x = drawn(format).prepare(), rows(device)
    expected = raggedmm.grouped_mm(x, weights.to(device).mT, counts=[2, 4])
    module = holder(weights).to(device, torch.float16).bfloat16().float()
    torch.save(module.state_dict(), tmp_path / "state.pt")

    other = holder(drawn(format).prepare()).to(device)
    empty = holder(drawn(format).prepare()).to("meta").to_empty(device=device)
    assigned = holder(drawn(format).prepare())
    assert not torch.equal(other(x), expected)
    for each in (other, empty, assigned):
        each.load_state_dict(torch.load(tmp_path / "state.pt"), assign=each is assigned)
    for each in (module, other, empty, assigned, copy.deepcopy(module), module.cpu().to(device)):
        assert_same(each(x), expected)


def test_a_buffer_prepares_what_it_loads_and_refuses_what_differs():
    stored, x = InBuffer(drawn("mxfp4")), rows()
    prepared = InBuffer(drawn("mxfp4").prepare())
    prepared.load_state_dict(stored.state_dict())
    assert_same(prepared(x), stored(x))
    for module, message in (
        (InBuffer(drawn("mxfp4")), "is_prepared"),
        (InBuffer(drawn("nvfp4")), "format mxfp4"),
    ):
        before = module(x)
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(prepared.state_dict())
        assert_same(module(x), before)


@pytest.mark.parametrize(
    ("saved", "own"),
    [
        (drawn("mxfp4").prepare(), drawn("mxfp4")),
        (drawn("fp8_1x128"), drawn("fp8_row")),
        (quantize(torch.ones(2, 1, 32), "fp8_1x128"), quantize(torch.ones(2, 1, 32), "mxfp8")),
    ],
)
def test_a_submodule_refuses_another_layout(saved, own):
    with pytest.raises(RuntimeError, match=r"Missing key|size mismatch|scale has dtype"):
        InSubmodule(own).load_state_dict(InSubmodule(saved).state_dict())


def test_a_submodule_goes_through_safetensors(tmp_path):
    module, other, x = InSubmodule(drawn("mxfp4")), InSubmodule(drawn("mxfp4")), rows()
    save_model(module, tmp_path / "model.safetensors")
    load_model(other, tmp_path / "model.safetensors")
    assert_same(other(x), module(x))


@pytest.mark.slow
def test_a_submodule_compiles(device):
    torch.compiler.reset()
    module, x = InSubmodule(drawn("nvfp4")).to(device), rows(device)
    assert_same(torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x))


@pytest.mark.slow
def test_export_takes_a_submodule_and_an_argument():
    class Taking(torch.nn.Module):
        def forward(self, x, weights):
            return raggedmm.grouped_mm(x, weights.mT, counts=[2, 4])

    weights, x = drawn("nvfp4"), rows()
    module = InSubmodule(weights)
    assert_same(torch.export.export(module, (x,)).module()(x), module(x))
    assert_same(torch.export.export(Taking(), (x, drawn("nvfp4"))).module()(x, weights), module(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_scales_are_widened(dtype):
    weights = drawn("fp8_128x128")
    scale = weights.scale.to(dtype)
    expected = QuantizedTensor(weights.data, scale.float(), "fp8_128x128").dequantize()
    assert_same(QuantizedTensor(weights.data, scale, "fp8_128x128").dequantize(), expected)


def test_prepared_scales_stay_padded_when_their_module_moves(device):
    codes = raggedmm.quantize(torch.randn(2, 8, 96), "mxfp4").prepare()
    module = raggedmm.QuantizedWeights(codes).to_empty(device=device)
    assert module().scale.stride() == codes.scale.stride() != codes.scale.contiguous().stride()
