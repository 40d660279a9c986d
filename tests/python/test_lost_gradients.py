"""A gradient arrives, or something raises: through torch.export, and past quantize."""

import warnings

import pytest
import raggedmm
import torch
from harness import assert_same
from raggedmm import QuantizedTensor, grouped_mlp, grouped_mm, moe_experts, quantize


def operands(device):
    torch.manual_seed(0)
    shapes = {"x": (6, 32), "weights": (6, 2), "gate_up": (2, 64, 32), "down": (2, 32, 32), "bias": (2, 32)}
    leaves = {name: torch.randn(shape, device=device).bfloat16() for name, shape in shapes.items()}
    return leaves, torch.randint(2, (6, 2), device=device)


def halved(pre):
    return pre[:, :32].tanh()


def frozen(weights):
    return quantize(weights.detach(), "mxfp8")


CALLS = {
    "product": lambda ids, x, down, bias, **_: grouped_mm(x, down.mT, counts=[2, 4], bias=bias),
    "listed product": lambda ids, x, down, **_: grouped_mm(x, list(down), offs=ids.new_full((2,), 3)),
    "list of products": lambda ids, x, down, **_: raggedmm.grouped_mm_list([x], [down[1]])[0],
    "quantized product": lambda ids, x, down, bias, **_: grouped_mm(
        x, frozen(down).mT, counts=[2, 4], bias=bias
    ),
    "layer": lambda ids, x, weights, gate_up, down, bias: moe_experts(
        x, ids, weights, gate_up, down, down_bias=bias
    ),
    "sorted layer": lambda ids, x, gate_up, down, **_: grouped_mlp(x, list(gate_up), down, counts=[2, 4]),
    "unfused layer": lambda ids, x, weights, gate_up, down, **_: moe_experts(
        x, ids, weights, gate_up, down, activation=halved
    ),
    "quantized layer": lambda ids, x, weights, gate_up, down, **_: moe_experts(
        x, ids, weights, frozen(gate_up), frozen(down), activation_format="mxfp8"
    ),
    "unfused quantized layer": lambda ids, x, weights, gate_up, down, **_: moe_experts(
        x, ids, weights, frozen(gate_up), frozen(down), activation=halved, activation_format="mxfp8"
    ),
}


class Residual(torch.nn.Module):
    """The sum has a gradient even if the call has lost its own."""

    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, ids, leaves):
        return leaves["x"] + self.call(ids, **leaves)


def trained(leaves):
    return {name: each.detach().requires_grad_() for name, each in leaves.items()}


@pytest.mark.parametrize(
    ("is_traced_with_gradients", "strict"), [(False, False), (True, False), (True, True)]
)
@pytest.mark.parametrize("name", CALLS)
def test_an_exported_call_has_its_gradients(name, is_traced_with_gradients, strict, device):
    (leaves, ids), module = operands(device), Residual(CALLS[name])
    examples = ids, trained(leaves) if is_traced_with_gradients else leaves
    exported = torch.export.export(module, examples, strict=strict).module()
    leaves = trained(leaves)
    actual, expected = (
        torch.autograd.grad(
            each(ids, leaves).float().square().sum(), list(leaves.values()), materialize_grads=True
        )
        for each in (exported, module)
    )
    for found, wanted in zip(actual, expected, strict=True):
        assert_same(found, wanted)


@pytest.mark.parametrize(
    "call",
    [
        lambda ids, x, down, **_: grouped_mm(x, down, counts=[2, 4], out=torch.empty_like(x)),
        lambda ids, x, **_: quantize(x, "mxfp8").dequantize(),
    ],
    ids=["out", "quantize"],
)
def test_an_exported_call_that_has_no_gradient_raises(call):
    leaves, ids = operands("cpu")
    exported = torch.export.export(Residual(call), (ids, leaves)).module()
    assert_same(exported(ids, leaves), Residual(call)(ids, leaves))
    with pytest.raises(RuntimeError, match="has no gradient and an argument requires grad"):
        exported(ids, trained(leaves))


def test_an_exported_call_does_not_drop_a_tangent():
    leaves, ids = operands("cpu")
    exported = torch.export.export(Residual(CALLS["layer"]), (ids, leaves)).module()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        exported(ids, leaves | {"x": torch.autograd.forward_ad.make_dual(leaves["x"], leaves["x"])})


USES = {
    "product": lambda x, ids, weights: grouped_mm(x, weights.mT, counts=[2, 4]),
    "a list, moved and prepared": lambda x, ids, weights: grouped_mm(
        x, [each.to(x.device).prepare().mT for each in weights], counts=[2, 4]
    ),
    "layer": lambda x, ids, weights: moe_experts(x, ids, None, (weights, weights), weights),
    "unfused layer": lambda x, ids, weights: moe_experts(x, ids, None, weights, weights, activation=halved),
}


@pytest.mark.parametrize("name", USES)
def test_quantized_trainable_weights_serve_inference_and_refuse_a_backward_pass(name, device, tmp_path):
    leaves, ids = operands(device)
    x, down = leaves["x"].requires_grad_(), leaves["down"].requires_grad_()
    with pytest.warns(UserWarning, match="x requires grad, and will get no gradient"):
        weights = quantize(down, "mxfp8")
    result, expected = (USES[name](x, ids, each) for each in (weights, frozen(down)))
    assert_same(result, expected)
    with pytest.raises(RuntimeError, match=r"quantize has no gradient.*expected quantize\(x.detach"):
        result.sum().backward()
    torch.save(weights, tmp_path / "weights.pt")
    USES[name](x, ids, torch.load(tmp_path / "weights.pt")).sum().backward()
    assert x.grad.any()


def test_weights_that_are_frozen_on_purpose_draw_no_warning():
    down = operands("cpu")[0]["down"].requires_grad_()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with torch.no_grad():
            weights = quantize(down, "fp8_row")
    with pytest.warns(UserWarning, match="scale requires grad"):
        QuantizedTensor(weights.data, torch.nn.Parameter(weights.scale), "fp8_row")


@pytest.mark.slow
def test_a_compiled_step_refuses_to_quantize_trainable_weights():
    def step(x, down):
        return grouped_mm(x, quantize(down, "mxfp8").mT, counts=[2, 4])

    leaves = trained(operands("cpu")[0])
    with pytest.raises(RuntimeError, match="quantize has no gradient"):
        torch.compile(step, backend="aot_eager")(leaves["x"], leaves["down"]).sum().backward()
