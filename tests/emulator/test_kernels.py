"""Every GEMM kernel's own source, on small ragged cases whose sums are exact."""

import dataclasses
import itertools
import os
import re
import subprocess
import sys

import pytest
import raggedmm
import torch
from emulated import GPU, on_blackwell, on_hopper, own, variants
from harness import (
    FUSED_VARIANTS,
    PLAIN_VARIANTS,
    PORTABLE_FUSED_VARIANTS,
    STREAMING_VARIANTS,
    Product,
    assert_same,
    fusing,
    kernels_of,
)
from layer_harness import Layer, assert_same_results
from quantized_harness import PAIRS, QuantizedProduct
from raggedmm import Tuning
from raggedmm.check import hardware, kernels
from raggedmm.check.reference import MismatchError
from test_calibrated_nvfp4 import FUSIONS as CALIBRATED_FUSIONS
from test_calibrated_nvfp4 import check_bad_scales_are_reported, check_by_the_rule
from test_calibrated_nvfp4 import check_fusion as check_calibrated_fusion
from test_int4 import check_values
from test_layer import ACTIVATIONS
from test_lists import check_lists_on_variant
from test_lora import check_fused_adapters
from test_mxfp4_by_fp8 import (
    check_quantizing_activation,
    check_scales,
    check_that_large_groups_fuse_if_asked_and_never_stream,
)
from test_portable import check_fusion as check_portable_fusion
from test_quantized_gradients import FORCED, check_variant
from test_quantized_layer import (
    QuantizedLayer,
    by_steps,
    check_fusion_of_large_fp8_groups,
    check_fusion_with_expanded_weights,
)
from test_quantized_products import SERVED
from test_variants import (
    DTYPES,
    EVERY_HEIGHT,
    check_accumulating_at_every_height,
    check_contiguous_columns,
    products_for,
)
from training_harness import Accumulation, Adapted

CPU = "cpu"
SIZES = [3, 0, 270, 1, 130]
PLAIN = own(PLAIN_VARIANTS)
UNLIKE = [name for name in PLAIN if re.search("bf16|nt_pair", name)]  # FP16 kernels are twins of these
PORTABLE = variants(r"portable_((bf16|fp16)_(short|tall)|fp32)")
FUSED = own(FUSED_VARIANTS)
FUSED_PORTABLE = own(PORTABLE_FUSED_VARIANTS)
FUSED_BLOCK_SCALED = variants("(mx|nv)fp._activation")
FUSED_FP8 = variants("fp8_tall_activation")
FUSED_EXPANDING = variants("(w.a16|w4a8|int4.*)_activation")
ACROSS = variants("(w.a16|int4.*)_nn")
QUANTIZED = [
    name
    for name in variants("")
    if name.split("_")[1] in SERVED and not re.search("activation|_nn|wgrad|streaming", name)
]
UNFUSED = Tuning(fuse_activation=False)


def tunings(variant):
    """One cluster then turns every ring many times."""
    return [
        Tuning(variant=variant, max_sms=2 if variant.endswith("pair") else 1, schedule="static"),
        Tuning(variant=variant, schedule="dynamic"),
    ]


def test_no_variant_escapes_these_tests():
    tested = [
        *PLAIN,
        *PORTABLE,
        *FUSED,
        *FUSED_PORTABLE,
        *FUSED_BLOCK_SCALED,
        *FUSED_FP8,
        *FUSED_EXPANDING,
        *QUANTIZED,
        *ACROSS,
        *variants("fp8_wgrad"),
        *own(STREAMING_VARIANTS),
    ]
    assert sorted(tested) == sorted(variants(""))


@pytest.mark.parametrize("variant", PLAIN)
def test_every_height(variant):
    sizes = EVERY_HEIGHT if "_n" in variant else SIZES
    for tuning, out_dtype in zip(tunings(variant), [None, torch.float32], strict=True):
        fields = {"m": 328, "n": 200, "k": 136, "spare": 9, "tuning": tuning, "out_dtype": out_dtype}
        products_for(variant, sizes, **fields)[0].check(CPU)


@pytest.mark.parametrize("variant", UNLIKE)
def test_every_store_path(variant):
    paths = itertools.product(
        [(None, "padded row"), (torch.float32, "padded row"), (None, "spread")], [False, True]
    )
    for ((out_dtype, out_layout), accumulate), m in zip(paths, [60, 128, 184, 256, 8, 264], strict=True):
        fields = {"out_dtype": out_dtype, "out_layout": out_layout, "accumulate": accumulate}
        for product in products_for(
            variant, [130, 0, 5], m=m, n=264, spare=9, bias_dtype=torch.float32, **fields
        ):
            product.check(CPU)


@on_hopper
def test_an_output_with_contiguous_columns():
    check_contiguous_columns("sm90_bf16_nt_pair", CPU, SIZES)


@pytest.mark.parametrize("variant", variants("(bf16_nt|fp16_wgrad)_(single|pair)"))
def test_accumulating(variant):
    check_accumulating_at_every_height(variant, CPU, [*SIZES, 250], tuning=tunings(variant)[0])


@pytest.mark.parametrize("variant", UNLIKE)
def test_lists(variant):
    for tuning in tunings(variant):
        check_lists_on_variant(tuning, CPU, sizes=SIZES * 3, m=72, n=136)


@pytest.mark.parametrize("variant", PORTABLE)
def test_a_portable_kernel(variant):
    dtype = DTYPES.get(variant.split("_")[1], torch.float32)
    for form in ["rows", "slabs", "columns", "depth"][: 2 if "short" in variant else 4]:
        tuning = Tuning(variant=variant, max_sms=2)
        Product(form, [3, 0, 136], 72, 136, 200, 5, dtype, bias_dtype=dtype, tuning=tuning).check(CPU)


@pytest.mark.parametrize("variant", QUANTIZED)
def test_quantized_operands(variant):
    for pair, is_prepared in SERVED[variant.split("_")[1]]:
        few, many = tunings(variant)
        product = QuantizedProduct(pair, (3, 0, 40), n=136, k=288, is_prepared=is_prepared, tuning=many)
        if variant.startswith("portable"):
            product.check(CPU)
            continue
        for fields in (
            {"sizes": SIZES, "n": 264, "k": 1312, "tuning": few, "layout": "padded"},
            {"is_slabs": True, "bias_dtype": torch.float32, "layout": "odd"},
            {"is_list": True, "sizes": [20, 0, 1] * 4},
        ):
            dataclasses.replace(product, **fields).check(CPU)


@pytest.mark.parametrize(
    ("variant", "pair", "is_prepared"), [each for each in FORCED if each.values[0] in ACROSS + QUANTIZED]
)
def test_the_input_gradient_from_quantized_weights(variant, pair, is_prepared):
    if variant.startswith("portable"):
        fields = {"n": 136, "k": 160, "is_prepared": is_prepared, "tuning": Tuning(variant=variant)}
        assert variant in QuantizedProduct(pair, (3, 0, 40), **fields).check_input_gradient(CPU)
    else:
        check_variant(variant, pair, is_prepared, CPU, SIZES)


@pytest.mark.parametrize("variant", variants("(mx|nv)fp._(single|pair)"))
def test_a_block_scaled_kernel_at_every_height_and_with_any_scales(variant):
    ((pair, _),) = SERVED[variant.split("_")[1]]
    product = QuantizedProduct(pair, tuning=tunings(variant)[0])
    for fields in (
        {"sizes": EVERY_HEIGHT, "k": 256},
        {"layout": "column", "out_dtype": torch.float32, "accumulate": True},
        {"k": 32, "n": 1, "out_layout": "spread"},
        {"k": 0},
    ):
        dataclasses.replace(product, **fields).check(CPU)


@on_blackwell
@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_blackwell_gets_every_pair_of_formats_right(pair):
    """Most of these FP32 scales are no powers of two, so rounding one would show."""
    for is_prepared in (False, True):
        QuantizedProduct(
            pair, (3, 0, 20), n=72, k=288, is_prepared=is_prepared, out_dtype=torch.float32
        ).check(CPU)


@pytest.mark.parametrize("variant", FUSED)
def test_a_fused_kernel_gives_the_bits_of_the_unfused_path(variant):
    _, dtype, layout, fusion, cluster = variant.split("_")
    forms = {}, {"order": "interleaved"}, {"order": "two tensors", "is_list": True}
    for fields in forms if dtype == "bf16" else forms[:1]:
        layer = Layer(
            tokens=150,
            experts=3,
            features=136,
            dtype=DTYPES[dtype],
            layout="row" if (layout == "nt") == (fusion == "activation") else "column",
            bias_dtype=torch.float32,
            **fields,
        )
        with fusing():
            expected = dataclasses.replace(layer, tuning=UNFUSED).check(CPU)
        tuning = Tuning(variant=variant, max_sms=2, fuse_gather=cluster == "single")
        assert_same_results(dataclasses.replace(layer, tuning=tuning).run(CPU), expected)


@pytest.mark.parametrize("variant", FUSED_PORTABLE)
def test_a_fused_portable_kernel_gives_the_bits_of_the_unfused_path(variant):
    check_portable_fusion(variant, CPU, 100)


def check_block_scaled_fusion(tuning):
    """The tokens take one `quantize`. So do the activations, if they lack a gate or their global scale."""
    format = tuning.variant.split("_")[1]
    for fields in (
        {"order": "up_first", "features": 160, "bias_dtype": torch.float32, "tokens": 300},
        {"order": "interleaved", "activation": "gpt_oss", "features": 96},
        {"order": "two tensors", "features": 32, "size_kind": "counts"},
        {"activation": "gelu", "features": 64},
    ):
        function, keywords = QuantizedLayer(pair=(format, format), experts=2, **fields).call(CPU)
        with raggedmm.record_launches() as launches:
            found = function(**keywords | {"tuning": tuning})
        assert_same(found, function(**keywords | {"tuning": UNFUSED}))
        names = [each.kernel for each in launches]
        is_apart = format == "nvfp4" or fields.get("activation") == "gelu"
        assert ("quantize" in names[names.index(tuning.variant) :]) == is_apart


@pytest.mark.parametrize("variant", FUSED_BLOCK_SCALED)
def test_a_fused_block_scaled_kernel_gives_the_bits_of_the_unfused_path(variant):
    check_block_scaled_fusion(Tuning(variant=variant, max_sms=2))


@pytest.mark.parametrize("fields", CALIBRATED_FUSIONS, ids=str)
def test_calibrated_nvfp4_has_the_bits_of_the_unfused_path(fields):
    names = check_calibrated_fusion(CPU, Tuning(max_sms=2, fuse_activation=True), **fields)
    if GPU == "sm100":
        assert "quantize" not in names[names.index("sm100_nvfp4_activation_pair") :]


def test_calibrated_nvfp4_follows_the_rule_and_reports_bad_scales():
    check_by_the_rule(CPU)
    check_bad_scales_are_reported(CPU)


@on_blackwell
@pytest.mark.parametrize("format", ["fp8_128x128", "fp8_row"])
def test_blackwell_expands_fp32_scales_only_into_an_input_gradient(format):
    product = QuantizedProduct((None, format), (3, 0, 140), n=136, k=288)
    assert [each for each in product.check_input_gradient(CPU) if "sm100" in each] == [
        "sm100_wxa16_nn_single"
    ]


@on_blackwell
def test_the_kernels_of_a_step_on_blackwell():
    own = Accumulation(Layer(tokens=100, experts=2, hidden=136, features=136), CPU, torch.bfloat16)
    assert [each.removeprefix("sm100_bf16_") for each in kernels_of(own.step)] == [
        *("sort", "nt_activation_single", "nt_pair", "combine"),
        *("sort", "nn_gradient_pair", "wgrad_pair", "gather", "wgrad_pair", "nn_pair", "combine"),
    ]


@on_hopper
@pytest.mark.parametrize("pair", [("fp8_1x128", "fp8_128x128"), ("fp8_tensor", "fp8_row")], ids=str)
def test_the_fused_fp8_kernel_gives_the_bits_of_the_unfused_path(pair):
    check_fusion_of_large_fp8_groups(pair, CPU)


@pytest.mark.parametrize(
    ("pair", "is_prepared"),
    [
        ((None, "mxfp4"), True),
        *[((None, format), False) for format in ("nvfp4", "mxfp8")],
        *[SERVED[kind][0] for kind in ("int4", "int4fp16")],
        pytest.param((None, "fp8_128x128"), False, marks=on_hopper),
        pytest.param(*SERVED["w4a8"][0], marks=on_hopper),
    ],
    ids=str,
)
def test_the_fused_expanding_kernels_give_the_bits_of_the_unfused_path(pair, is_prepared):
    check_fusion_with_expanded_weights(pair[1], is_prepared, CPU, pair[0])


@on_hopper
@pytest.mark.parametrize(
    ("variant", "is_prepared"), [("sm90_w4a8_pair", False), ("sm90_w4a8_streaming", True)]
)
def test_mxfp4_scales_go_into_fp8_codes(variant, is_prepared):
    check_scales(CPU, is_prepared, Tuning(variant=variant))


@on_hopper
def test_the_activation_quantizes():
    check_quantizing_activation(CPU)
    check_that_large_groups_fuse_if_asked_and_never_stream(CPU)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_int4_values_are_rounded_once(dtype):
    for is_transposed in (False, True):
        check_values(dtype, CPU, is_transposed=is_transposed)


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "callable"])
def test_every_activation_is_fused(activation):
    with fusing("activation", "gradient"):
        Layer(tokens=20, experts=2, **ACTIVATIONS[activation]).check(CPU)


@on_hopper
def test_a_check_and_a_test_fail_if_other_kernels_ran(monkeypatch):
    variant, run = FUSED[0], raggedmm.moe_experts
    monkeypatch.setattr(
        raggedmm, "moe_experts", lambda *given, **named: run(*given, **named | {"tuning": UNFUSED})
    )
    with pytest.raises(AssertionError, match=variant):
        Layer(tuning=Tuning(variant=variant)).run(CPU)
    with pytest.raises(MismatchError, match="other kernels ran"):
        dict(kernels.checks(GPU))[variant](torch.device(CPU))


@on_hopper
@pytest.mark.parametrize("fields", [{"tokens": 8500}, {"tokens": 600, "size_kind": "counts"}], ids=str)
def test_max_sms_holds_for_every_kernel(fields):
    with raggedmm.record_launches() as launches:
        Layer(hidden=8, features=12, tuning=Tuning(max_sms=3), **fields).check(CPU)
    assert {"activation", "combine", "dot", "label" if "size_kind" in fields else "count"} <= {
        each.kernel for each in launches
    }
    assert max(each.blocks for each in launches) == 3


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tokens": 1, "top_k": 4, "routing": "skewed"},
        {"is_list": True, "tokens": 200},
        {"size_kind": "counts"},
    ],
    ids=str,
)
def test_the_layer_and_its_gradients(fields):
    with fusing("activation", "gradient"):
        Layer(bias_dtype=torch.bfloat16, **fields).check(CPU)


@pytest.mark.parametrize(
    "fields",
    [
        {"scale": 2},
        {"rank": 5, "factor_dtype": torch.float32, "factor_layout": "peft", "dtype": torch.float16},
        {"tokens": 1, "routing": "skewed", "targets": ("down",), "factor_layout": "column"},
        {"format": "mxfp4", "hidden": 64, "features": 96, "activation": "reglu2", "size_kind": "counts"},
    ],
    ids=str,
)
def test_adapters(fields):
    with raggedmm.record_launches() as launches:
        Adapted(**fields).check(CPU)
    assert "copy" in [each.kernel for each in launches]


@pytest.mark.parametrize(
    "fields",
    [{"rank": 80, "scale": 2, "order": "up_first", "tokens": 150}, {"layout": "column", "tokens": 9}],
    ids=str,
)
def test_adapters_beside_a_fused_activation(fields):
    check_fused_adapters(CPU, experts=3, **fields)


@pytest.mark.parametrize(("dtype", "is_delayed"), [(torch.bfloat16, False), (torch.float32, True)])
def test_gradient_buffers(dtype, is_delayed):
    own, delay = (
        Accumulation(Layer(routing="odd experts", order="two tensors"), CPU, dtype),
        raggedmm.DelayedGradients(),
    )
    own.step(delay=delay if is_delayed else None)
    delay.run()
    own.assert_added()


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_the_block_scaled_layer_is_its_steps(format):
    layer = QuantizedLayer(pair=(format, format), activation="relu2")
    function, keywords = layer.call(CPU)
    assert_same(function(**keywords), by_steps(layer, keywords))


def test_the_variants_of_a_gpu_give_the_same_bits():
    a, b = torch.randn(2, 200, 328).bfloat16(), torch.randn(2, 328, 200).bfloat16()
    results = []
    for variant in variants(f"{GPU}_bf16_[nt]+_[a-z]+$"):
        layouts = zip((a, b), variant.split("_")[2], strict=True)
        operands = [each.mT.contiguous().mT if letter == "t" else each for each, letter in layouts]
        results.append(
            raggedmm.grouped_mm(*operands, out_dtype=torch.float32, tuning=Tuning(variant=variant))
        )
    assert len(results) == 8
    for result in results[1:]:
        assert_same(result, results[0])


CHECKS = {name: check for name, check in hardware.checks(GPU) if "graph" not in name}
CHECKS |= {
    name: check
    for name, check in kernels.checks(GPU)
    if re.match(
        r"sm100_(bf16|..fp|wxa16)|quantize|portable_bf16_gradient|sm90_(bf16_nt|w4a16)_activation_pair", name
    )
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_what_raggedmm_check_would_run(name):
    CHECKS[name](torch.device(CPU))


@on_blackwell
def test_without_the_setting_blackwell_gets_portable_kernels_and_one_notice():
    code = "import raggedmm; print(raggedmm.backend(0), raggedmm.backend(0))"
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"RAGGEDMM_SM100": ""}, capture_output=True, text=True
    )
    assert result.stdout == "portable portable\n"
    assert result.stderr.count("RAGGEDMM_SM100=1 enables them") == 1
