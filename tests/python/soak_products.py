"""Random products and casts for the soak test, each with the exact result that it must give."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import raggedmm
import torch
from harness import FORMS, LAYOUTS, NAN, SIZE_KINDS, Guarded, Product, exact, reference, size_arguments
from quantized_harness import (
    FORMATS,
    FP16_INTEGER_FORMATS,
    INTEGER_FORMATS,
    PAIRS,
    QuantizedProduct,
    exact_quantized,
    quantized_as,
    values_of,
)
from raggedmm import Tuning
from recipe_harness import BF16, FP32, ROWS, SQUARES

EVERY_PAIR = [*PAIRS, *[(None, each) for each in (*INTEGER_FORMATS[1:], *FP16_INTEGER_FORMATS)]]


@dataclass
class Call:
    """`run` reads nothing on the host, and returns tensors that must equal those in `expected`."""

    run: Callable
    expected: list
    keywords: dict = field(default_factory=dict)
    guarded: tuple = ()
    has_backward: bool = False


def random_sizes(draw):
    return [draw.choice([0, 1, draw.randrange(20), draw.randrange(300)]) for _ in range(draw.randint(1, 6))]


def random_tuning(draw, sm_counts=(1, 2, 7), **fields):
    return Tuning(
        max_sms=draw.choice([None, None, *sm_counts]),
        schedule=draw.choice([None, "static", "dynamic"]),
        **fields,
    )


def _product_call(draw, device, a, b, keywords, expected, dtype):
    dtype, accumulate = draw.choice([dtype, FP32]), draw.random() < 0.3
    out = Guarded(expected.shape, dtype, device, draw.choice(["row", "row", "padded row", "column"]))
    old = 5 * exact(*expected.shape) if accumulate else torch.full_like(expected, NAN)
    old_on_device = old.to(device, dtype)

    def run():
        out.tensor.copy_(old_on_device)
        return [raggedmm.grouped_mm(a, b, out=out.tensor, accumulate=accumulate, **keywords)]

    return Call(run, [(expected + old if accumulate else expected).to(dtype).to(device)], guarded=(out,))


def plain_product(draw, device):
    product = Product(
        draw.choice(FORMS),
        random_sizes(draw),
        *[draw.choice([1, 8]) * draw.randint(1, 50) for _ in "mnk"],
        spare=draw.randrange(5),
        dtype=draw.choice([BF16, BF16, torch.float16, FP32]),
        a_layout=draw.choice([None, *LAYOUTS]),
        b_layout=draw.choice([None, *LAYOUTS]),
        bias_dtype=draw.choice([None, FP32]),
        tuning=random_tuning(draw),
    )
    values = product.values()
    a, b, keywords = product.arguments(values, device)
    if product.form == "rows":
        b = list(b) if draw.random() < 0.3 else b
        del keywords["offs"]
        keywords |= size_arguments(product.sizes, draw.choice(SIZE_KINDS), device)
    expected = reference(*values[:2], product.sizes, values[2])
    return _product_call(draw, device, a, b, keywords, expected, product.dtype)


def quantized_product(draw, device):
    grouping = draw.choice(["stacked", "stacked", "slabs", "list"])
    product = QuantizedProduct(
        draw.choice(EVERY_PAIR),
        tuple(random_sizes(draw)),
        n=draw.randint(1, 400),
        k=32 * draw.randint(1, 20),
        is_slabs=grouping == "slabs",
        is_list=grouping == "list",
        is_prepared=draw.random() < 0.5,
        layout=draw.choice(["dense", "padded", "odd"]),
        tuning=random_tuning(draw),
    )
    a, b = product.operands()
    expected = reference(
        a.double() if product.pair[0] is None else values_of(a), values_of(b).mT, product.sizes
    )
    return _product_call(draw, device, *product.arguments(a, b, device), expected, product.dtype)


def fp8_gradient(draw, device):
    """A weight's, over a ragged reduction, or the input's, across the weights' blocks."""
    sizes, (m, n) = random_sizes(draw), [draw.choice([1, 8]) * draw.randint(1, 40) for _ in "mn"]
    if draw.random() < 0.7:
        a, b = (
            exact_quantized(draw.choice([ROWS, SQUARES]), lines, sum(sizes) + 8, is_small=True)
            for lines in (m, n)
        )
        expected, b = reference(values_of(a), values_of(b).mT, sizes), b.mT
    else:
        a, b = exact_quantized(ROWS, sum(sizes), m, is_small=True), exact_quantized(SQUARES, len(sizes), m, n)
        expected = reference(values_of(a), values_of(b), sizes)
    keywords = size_arguments(sizes, draw.choice(SIZE_KINDS), device) | {"tuning": random_tuning(draw)}
    return _product_call(draw, device, a.to(device), b.to(device), keywords, expected, BF16)


def product_with_bad_offsets(draw, device):
    """A kernel clamps each offset to lie between the last end and the tensor's size."""
    rows, groups = 200, draw.randint(2, 6)
    ends = [draw.randrange(-50, 300) for _ in range(groups - 1)] + [rows + 1]
    clamped = [0, *itertools.accumulate((min(max(end, 0), rows) for end in ends), max)]
    product = Product(
        "rows", [end - start for start, end in itertools.pairwise(clamped)], tuning=random_tuning(draw)
    )
    values = product.values()
    a, b, keywords = product.arguments(values, device)
    keywords["offs"] = torch.tensor(ends, device=device)
    return _product_call(draw, device, a, b, keywords, reference(*values[:2], product.sizes), BF16)


def cast(draw, device):
    """A GPU must write the CPU's bytes."""
    sizes = random_sizes(draw)
    format, of_columns = draw.choice([*FORMATS, *INTEGER_FORMATS]), draw.choice([ROWS, SQUARES])
    in_powers = draw.random() < 0.5

    def casts(x, offs):
        columns, ends = raggedmm.quantize_columns(x, of_columns, offs=offs, power_of_two_scales=in_powers)
        rows = quantized_as(x, format)
        return [ends, columns.dequantize(FP32), rows.data.view(torch.uint8), rows.prepare().dequantize(FP32)]

    given = torch.randn(sum(sizes) + 1, 32 * draw.randint(1, 12)).to(BF16), torch.tensor(sizes).cumsum(0)
    on_device = [each.to(device) for each in given]
    return Call(lambda: casts(*on_device), [each.to(device) for each in casts(*given)])
