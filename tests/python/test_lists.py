"""Lists of weights, lists of outputs, and grouped_mm_list."""

import random
import re

import pytest
import raggedmm
import torch
from harness import LAYOUTS, PLAIN_VARIANTS, Guarded, Product, assert_same, exact, placed, reference
from raggedmm import Tuning

BF16 = torch.bfloat16
DTYPES = [BF16, torch.float16, torch.float32]
SIZES = [1, 127, 0, 300, 17]
SHAPES = [
    (300, 264, 200),
    (1, 8, 8),
    (0, 16, 8),
    (17, 0, 8),
    (40, 72, 0),
    (129, 520, 1000),
    (700, 64, 64),
    (1, 1, 1),
]


def listed(product, device, layouts=("padded column", "column")):
    """The call of a Product with its weights, or its outputs, each in a buffer of its own."""
    torch.manual_seed(0)
    values = product.values()
    expected = reference(*values[:2], product.sizes, values[2])
    a, b, keywords = product.arguments(values, device)
    dtype = product.out_dtype or product.dtype
    if product.form == "rows":
        b = [
            placed(each, product.dtype, device, layouts[i % len(layouts)]) for i, each in enumerate(values[1])
        ]
        buffers = [Guarded(expected.shape, dtype, device)]
    else:
        buffers = [
            Guarded(each.shape, dtype, device, layouts[i % len(layouts)]) for i, each in enumerate(expected)
        ]
    return a, b, keywords, buffers, expected


def check_listed(product, device, layouts=("padded column", "column"), repeats=1):
    a, b, keywords, buffers, expected = listed(product, device, layouts)
    outs = [buffer.tensor for buffer in buffers]

    def run():
        torch._foreach_zero_(outs)
        torch._foreach_add_(outs, 7)
        raggedmm.grouped_mm(
            a, b, out=outs[0] if product.form == "rows" else outs, accumulate=product.accumulate, **keywords
        )
        return torch.stack(outs).view_as(expected)

    first = run()
    assert_same(first, expected + 7 * product.accumulate)
    assert sum((run() != first).any() for _ in range(repeats - 1)) == 0
    for buffer in buffers:
        buffer.assert_guards_intact()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "layouts", [("row", "padded row"), ("padded column", "column"), LAYOUTS], ids=["row", "column", "mixed"]
)
@pytest.mark.parametrize("form", ["rows", "depth"])
def test_a_list_of_weights_or_of_gradients(device, form, layouts, dtype):
    product = Product(form, SIZES, m=136, n=328, k=200, spare=11, dtype=dtype)
    check_listed(product, device, layouts)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("bias_dtype", [None, BF16], ids=str)
@pytest.mark.parametrize("form", ["rows", "depth"])
def test_fp32_outputs_overwritten_or_accumulated(device, form, bias_dtype, accumulate):
    fields = {
        "out_dtype": torch.float32,
        "bias_dtype": bias_dtype,
        "accumulate": accumulate,
        "size_kind": "counts list",
    }
    check_listed(Product(form, SIZES, m=300, n=72, spare=3, **fields), device, ("row", "padded row"))


@pytest.mark.parametrize("form", ["rows", "depth"])
def test_there_is_no_cap_on_a_list(device, form):
    check_listed(Product(form, random.Random(0).choices([0, 1, 2], k=1500), m=8, n=8, k=8), device, ("row",))


def test_a_list_gives_the_same_bits_as_a_stack(device):
    x, w = torch.randn(500, 1000).to(device, BF16), torch.randn(3, 200, 1000).to(device, BF16)
    weights = [each.clone().mT for each in w]
    stacked = raggedmm.grouped_mm(x, w.mT, counts=[3, 200, 297])
    assert_same(raggedmm.grouped_mm(x, weights, counts=[3, 200, 297]), stacked)
    assert_same(torch.cat(raggedmm.grouped_mm_list(x.split([3, 200, 297]), weights)), stacked)


def check_problems(shapes, device, a_layouts, b_layouts, dtype=BF16, **keywords):
    values = [(exact(m, k), exact(k, n)) for m, n, k in shapes]
    mats_a = [placed(a, dtype, device, a_layouts[i % len(a_layouts)]) for i, (a, _) in enumerate(values)]
    mats_b = [placed(b, dtype, device, b_layouts[i % len(b_layouts)]) for i, (_, b) in enumerate(values)]
    results = raggedmm.grouped_mm_list(mats_a, mats_b, **keywords)
    for result, (a, b) in zip(results, values, strict=True):
        assert result.dtype == keywords.get("out_dtype", dtype)
        assert result.is_contiguous()
        assert_same(result, a @ b)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_problems_of_any_shapes_and_strides(device, dtype):
    check_problems([*SHAPES, (33, 21, 77)], device, LAYOUTS, LAYOUTS[::-1], dtype)
    check_problems(SHAPES[:-1], device, ("row",), ("column",), dtype, out_dtype=torch.float32)


def test_no_problems_only_empty_ones_and_very_many(device):
    assert raggedmm.grouped_mm_list([], []) == []
    check_problems([(0, 8, 8), (8, 0, 8)], device, ("row",), ("row",))
    check_problems([(8, 8, 0)], device, ("row",), ("row",))
    check_problems([(1 + i % 5, 8, 8 + i % 3 * 8) for i in range(1000)], device, ("row",), ("row",))


def check_lists_on_variant(tuning, device, **gradient_shape):
    _, dtype_name, layout, _ = tuning.variant.split("_")
    dtype = BF16 if dtype_name == "bf16" else torch.float16
    if layout == "wgrad":
        product = Product("depth", dtype=dtype, tuning=tuning, **gradient_shape)
        check_listed(product, device, ("row", "padded row"))
    else:
        a_layout, b_layout = ("padded row" if letter == "n" else "padded column" for letter in layout)
        check_problems(SHAPES[:-1] * 2, device, (a_layout,), (b_layout,), dtype, tuning=tuning)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", PLAIN_VARIANTS)
def test_every_variant_takes_lists(variant):
    for max_sms, schedule in [(2, "static"), (None, "dynamic")]:
        tuning = Tuning(variant=variant, max_sms=max_sms, schedule=schedule)
        check_lists_on_variant(tuning, "cuda", sizes=SIZES * 3, m=264, n=328)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("product", "repeats"),
    [
        (
            Product(
                "depth", [128, 128, 256, 256, 128, 256, 256, 256], m=768, n=2048, out_dtype=torch.float32
            ),
            1000,
        ),
        (Product("depth", [1, 128] * 256, m=128, n=256, tuning=Tuning(max_sms=1)), 1000),
        (Product("depth", [1, 128] * 256, m=128, n=256, tuning=Tuning(max_sms=2)), 1000),
        (Product("depth", [1, 128] * 256, m=128, n=256), 10_000),
        (Product("rows", [1, 128] * 256, n=256, tuning=Tuning(max_sms=1)), 1000),
        (Product("rows", [1, 128] * 256, n=256, tuning=Tuning(max_sms=2)), 1000),
        (Product("rows", [1, 128] * 256, n=256), 10_000),
    ],
)
def test_maps_are_never_changed_under_a_load_or_a_store(product, repeats):
    """Replays a graph, so that the GPU is never idle between calls."""
    a, b, keywords, buffers, expected = listed(product, "cuda", ("row", "padded row"))
    outs, wrong = [buffer.tensor for buffer in buffers], torch.zeros((), device="cuda")
    expected = expected.to("cuda", outs[0].dtype)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        raggedmm.grouped_mm(a, b, out=outs[0] if product.form == "rows" else outs, **keywords)
        wrong += (torch.stack(outs).view_as(expected) != expected).any()
    for _ in range(repeats):
        graph.replay()
    assert wrong == 0
    for buffer in buffers:
        buffer.assert_guards_intact()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("streams", [1, 2])
def test_unsynchronised_calls_that_alternate_their_tensors(streams):
    """On one stream the calls share a workspace, since the allocator hands the same block back."""
    calls = [
        listed(Product("rows", sizes, n=n, k=k), "cuda")
        for sizes, n, k in [([64, 192], 256, 64), ([200, 7, 49], 136, 128)]
    ]
    expected = [call[4].to("cuda", BF16) for call in calls]
    pool, wrong = [torch.cuda.Stream() for _ in range(streams)], torch.zeros(2, device="cuda")
    torch.cuda.synchronize()
    for turn in range(2000):
        a, b, keywords, _, _ = calls[turn % 2]
        with torch.cuda.stream(pool[turn % streams]):
            wrong[turn % 2] += (raggedmm.grouped_mm(a, b, **keywords) != expected[turn % 2]).any()
    torch.cuda.synchronize()
    assert wrong.tolist() == [0, 0]


def gradients_of(function, *lists):
    leaves = [
        [each.clone().requires_grad_(index != 1) for index, each in enumerate(tensors)] for tensors in lists
    ]
    sum(result.float().sum() for result in function(*leaves)).backward()
    return [each.grad for tensors in leaves for each in tensors]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients_reach_each_tensor_that_asks(device, compiled):
    def ours(rows, weights):
        transposed = [weight.mT for weight in weights]
        return [
            raggedmm.grouped_mm(torch.cat(rows), transposed, counts=SIZES),
            *raggedmm.grouped_mm_list(rows, transposed),
        ]

    def plain(rows, weights):
        return [2 * a @ weight.mT for a, weight in zip(rows, weights, strict=True)]

    values = [exact(size, 24) for size in SIZES], [exact(40, 24) for _ in SIZES]
    torch.compiler.reset()
    function = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    actual = gradients_of(
        function, *([each.to(device, torch.float16) for each in tensors] for tensors in values)
    )
    for grad, expected in zip(actual, gradients_of(plain, *values), strict=True):
        assert (grad is None) == (expected is None)
        if grad is not None:
            assert_same(grad, expected)


def test_autocast_and_a_parameter_list(device):
    weights = torch.nn.ParameterList([torch.ones(8, 16, device=device) for _ in range(2)])
    x = torch.ones(4, 8, device=device)
    with torch.autocast(device, dtype=BF16):
        results = [raggedmm.grouped_mm(x, weights, offs=[1, 4]), *raggedmm.grouped_mm_list([x, x], weights)]
    assert all(result.dtype == BF16 and (result == 8).all() for result in results)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda each: each[:, :8], ValueError, "[2] has shape [16, 8], expected [16, 16]"),
        (lambda each: each.half(), ValueError, "[2] has dtype float16, expected bfloat16"),
        (lambda each: each.double(), ValueError, "[2] has dtype torch.float64, expected"),
        (lambda each: each[None], ValueError, "[2] has 3 dimensions, expected 2"),
        (lambda each: each.cpu() if each.is_cuda else each.to("meta"), ValueError, "[2] is on "),
        (lambda each: None, TypeError, "[2] is NoneType, expected a Tensor"),
    ],
)
@pytest.mark.parametrize("name", ["mat_b", "out"])
def test_every_tensor_of_a_list_is_checked(device, name, spoil, error, message):
    a, b, keywords, buffers, _ = listed(
        Product("rows" if name == "mat_b" else "depth", [4] * 3, 16, 16, 16), device, ("row",)
    )
    outs = [buffer.tensor for buffer in buffers]
    spoilt = b if name == "mat_b" else outs
    spoilt[2] = spoil(spoilt[2])
    with pytest.raises(error, match=re.escape(name + message)):
        raggedmm.grouped_mm(a, b, out=outs[0] if name == "mat_b" else outs, **keywords)
    for buffer in buffers:
        buffer.assert_untouched()


def test_lists_that_do_not_fit(device):
    x = torch.ones(8, 8, dtype=BF16, device=device)
    buffer = Guarded((32, 8), BF16, device)
    parts = [buffer.tensor[start : start + 8] for start in (0, 20, 7)]
    refusals = [
        (lambda: raggedmm.grouped_mm(x, [], offs=[]), "mat_b is an empty list"),
        (lambda: raggedmm.grouped_mm(x, [x, x], offs=[8]), r"offs has shape \[1\], expected \[2\]"),
        (lambda: raggedmm.grouped_mm(x[None], [x]), "expected 2 dimensions when mat_b is a list"),
        (lambda: raggedmm.grouped_mm(x, [x], offs=[8], out=parts[:1]), "out is a list, expected a tensor"),
        (lambda: raggedmm.grouped_mm(x, x, offs=[8], out=parts[:2]), "out has 2 tensors, expected 1"),
        (lambda: raggedmm.grouped_mm(x, x, offs=[1, 2, 8], out=parts), r"out\[0\] at .* overlaps out\[2\]"),
        (
            lambda: raggedmm.grouped_mm(x, parts[2], offs=[1, 8], out=parts[:2]),
            r"out\[0\] at .* overlaps mat_b",
        ),
        (lambda: raggedmm.grouped_mm_list([x, x], [x]), "mats_b has 1 tensors, expected 2"),
        (
            lambda: raggedmm.grouped_mm_list([x, x], [x, x[:4]]),
            r"mats_b\[1\] has shape \[4, 8\], expected 8 rows",
        ),
        (
            lambda: raggedmm.grouped_mm_list([x, x.half()], [x, x]),
            r"mats_a\[1\] has dtype float16, expected bfloat16",
        ),
    ]
    for call, message in refusals:
        with pytest.raises(ValueError, match=message):
            call()
    buffer.assert_untouched()
