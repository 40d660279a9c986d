"""The layer of layer_harness under a recipe, and that recipe again from the public products."""

from dataclasses import dataclass, replace

import raggedmm
import torch
from harness import assert_same, spans
from layer_harness import NAMES, Layer, assert_rows_close, assert_same_results, differentiate
from raggedmm import MXFP8, BlockFP8, Tuning, grouped_mm, quantize, quantize_columns
from training_harness import FACTORS, Adapted

BF16, FP32 = torch.bfloat16, torch.float32
ROWS, SQUARES, MX = "fp8_1x128", "fp8_128x128", "mxfp8"
DEFAULT = BlockFP8()
SIZES = (0, 1, 127, 129, 300)


class _WithRecipe:
    def tolerance(self):
        """For a row. Up to six operands have each lost all but 4 bits."""
        return 2**-2

    def check(self, device, wanted=(*NAMES, *FACTORS)):
        """A whole tensor is nearer than its worst row. A row that is one sum, or its multiple, may cancel."""
        values, grad = self.values()
        expected, actual = differentiate(self.reference, values, grad, wanted), self.run(device, wanted)
        for name, reference in expected.items():
            assert (actual[name].cpu() - reference).norm() <= reference.norm() / 8, name
            if name != "weights" and self.tokens > 1:
                assert_rows_close(actual[name], reference, self.tolerance(), name)
        return actual

    def arguments(self, leaves):
        function, keywords = super().arguments(leaves)
        return function, keywords | {"recipe": self.recipe}

    def check_with_and_without_fusion(self, device, *wanted):
        fused = self.check(device, *wanted)
        assert_same_results(replace(self, tuning=Tuning(fuse_activation=False)).run(device, *wanted), fused)


@dataclass(frozen=True)
class Trained(_WithRecipe, Layer):
    hidden: int = 136
    features: int = 128
    recipe: BlockFP8 | MXFP8 = DEFAULT


@dataclass(frozen=True)
class TrainedWithAdapters(_WithRecipe, Adapted):
    recipe: BlockFP8 | MXFP8 = DEFAULT


def sorted_inputs(device, sizes=SIZES, hidden=200, features=192, grad_size=1):
    """x, the rows' weights, gate_up and down, and then the output's gradient."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, size=1):
        return (size * torch.randn(shape, generator=generator)).to(device, BF16)

    rows, experts = sum(sizes), len(sizes)
    inputs = [
        normal(rows, hidden),
        normal(rows).float(),
        normal(experts, 2 * features, hidden, size=hidden**-0.5),
        normal(experts, hidden, features, size=features**-0.5),
    ]
    return inputs, normal(rows, hidden, size=grad_size)


def step(inputs, grad, sizes=SIZES, function=raggedmm.grouped_mlp, **keywords):
    """The output, and the gradient of each input."""
    x, weights, gate_up, down = leaves = [each.detach().requires_grad_() for each in inputs]
    counts = torch.tensor(sizes, device=x.device)
    out = function(x, gate_up, down, counts=counts, row_weights=weights, **keywords)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad, allow_unused=True)]


def exact_step(inputs, grad, sizes):
    """As `step`, in FP64."""
    x, weights, gate_up, down = leaves = [each.to("cpu", torch.float64).requires_grad_() for each in inputs]
    gate, up = torch.cat([rows @ own.mT for rows, own in zip(x.split(sizes), gate_up, strict=True)]).chunk(
        2, 1
    )
    activations = (torch.nn.functional.silu(gate) * up).split(sizes)
    out = weights[:, None] * torch.cat([rows @ own.mT for rows, own in zip(activations, down, strict=True)])
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out))]


def step_by_products(inputs, grad, sizes, recipe):
    is_mx = isinstance(recipe, MXFP8)
    of_rows, of_weights = (MX, MX) if is_mx else (ROWS, SQUARES)
    options = {} if is_mx else {"power_of_two_scales": recipe.power_of_two_scales}

    def by(rows, stored):
        codes = quantize(stored, of_weights, **options)
        return grouped_mm(quantize(rows, of_rows, **options), codes.mT, counts=sizes)

    def summed(own_grad, rows):
        if recipe.bf16_weight_gradients:
            return grouped_mm(own_grad.mT, rows, counts=sizes)
        a, ends = quantize_columns(own_grad, of_rows, counts=sizes, **options)
        return grouped_mm(a.mT, quantize_columns(rows, of_weights, counts=sizes, **options)[0], offs=ends)

    def kept(pre):
        return pre if is_mx or not recipe.fp8_preactivations else quantize(pre, ROWS, **options).dequantize()

    return step_from(by, summed, inputs, grad, kept)


def step_from(by, summed, inputs, grad, kept=lambda pre: pre):
    """For "reglu2", which FP32 computes to the same bits everywhere.

    by(rows, weights) is each expert's rows @ weights.T, and summed(grad, rows) its grad.T @ rows.
    """
    x, weights, gate_up, down = inputs

    def activated(pre):
        gate, up = pre.float().chunk(2, 1)
        gate = gate.clamp(min=0)
        return (gate * gate * up).to(BF16), 2 * gate * up, gate * gate

    pre, scale = by(x, gate_up), weights[:, None]
    out = (by(activated(pre)[0], down) * scale).to(BF16)
    activations, *slopes = activated(kept(pre))
    through_down = by(grad, down.mT).float()
    grad_pre = torch.cat([scale * through_down * slope for slope in slopes], 1).to(BF16)
    return [
        out,
        by(grad_pre, gate_up.mT),
        (through_down * activations).sum(1),
        summed(grad_pre, x),
        summed(grad, (scale * activations).to(BF16)),
    ]


def check_against_products(device, recipe, sizes=SIZES, tuning=None, **fields):
    inputs, grad = sorted_inputs(device, sizes, **fields)
    found = step(inputs, grad, sizes, activation="reglu2", recipe=recipe, tuning=tuning)
    expected = step_by_products(inputs, grad, sizes, recipe)
    assert_rows_close(found.pop(2)[None], expected.pop(2)[None], 2**-18)  # a sum in another order
    for actual, wanted in zip(found, expected, strict=True):
        assert_same(actual, wanted)


def of_experts_but(results, expert, sizes=SIZES):
    start, end = spans(sizes)[expert]
    return [
        torch.cat((each[:expert], each[expert + 1 :]) if each.dim() == 3 else (each[:start], each[end:]))
        for each in results
    ]
