"""MXFP4 weights by FP8 rows. On Hopper, scales go into E4M3 codes, relative to the largest so far."""

import dataclasses
import functools

import pytest
import raggedmm
import torch
from harness import assert_same, kernels_of
from layer_harness import poison_free_memory
from quantized_harness import E4M3, values_of
from raggedmm import QuantizedTensor, Tuning, grouped_mm
from test_quantized_layer import QuantizedLayer, check_fusion_with_expanded_weights

COLUMNS, DEPTH = 72, 512
EXACT_BITS = 12  # below the largest scale so far


def expanded_and_stored(exponents, device, is_prepared, tuning):
    """A product with the identity gives the very weights that the kernel has expanded."""
    data = torch.randint(256, (1, COLUMNS, DEPTH // 2), dtype=torch.uint8)
    stored = QuantizedTensor(data, exponents[None].to(torch.uint8), "mxfp4")
    eye = QuantizedTensor(torch.eye(DEPTH).to(E4M3), torch.ones(DEPTH, DEPTH // 128), "fp8_1x128")
    weights = stored.to(device).prepare() if is_prepared else stored.to(device)
    found = grouped_mm(eye.to(device), weights.mT, offs=[DEPTH], out_dtype=torch.bfloat16, tuning=tuning)
    return found.mT.cpu(), values_of(stored)[0]


def check_scales(device, is_prepared, tuning=None):
    blocks = (COLUMNS, DEPTH // 32)
    tops = torch.linspace(20, 200, COLUMNS).long()[:, None]
    drops = torch.randint(EXACT_BITS + 1, blocks)
    steps = torch.randint(15, (COLUMNS, DEPTH // 128)).cumsum(1).repeat_interleave(4, 1).clamp(max=45)
    for exponents in (tops - drops, tops - drops // 3 + steps):
        assert_same(*expanded_and_stored(exponents, device, is_prepared, tuning))

    exponents = (tops - torch.randint(40, blocks)).clamp(min=0)
    found, values = expanded_and_stored(exponents, device, is_prepared, tuning)
    largest = (exponents.amax(1, keepdim=True) - 127).double().exp2()
    assert ((found - values).abs() <= largest * 2**-14).all()


@pytest.mark.parametrize("is_prepared", [False, True])
def test_scales_are_exact_within_their_range_and_near_beyond_it(is_prepared, device):
    check_scales(device, is_prepared)
    if raggedmm.backend(device) == "sm90":
        check_scales(device, is_prepared, Tuning(variant="sm90_w4a8_streaming"))


def test_a_nan_scale_stays_in_its_column(device):
    exponents = torch.full((COLUMNS, DEPTH // 32), 120)
    exponents[3, 9], exponents[12, 0] = 255, 255
    found, _ = expanded_and_stored(exponents, device, False, None)
    assert found.isnan().any(1).nonzero().flatten().tolist() == [3, 12]


def check_quantizing_activation(device):
    for fields in (
        {"order": "interleaved", "activation": "gpt_oss", "bias_dtype": torch.float32, "features": 544},
        {"order": "up_first", "size_kind": "counts"},
        {"activation": "gelu", "features": 32},
        {"pair": ("fp8_1x128", "fp8_128x128"), "features": 77, "order": "interleaved"},
    ):
        layer = QuantizedLayer(**{"tokens": 100, "pair": ("fp8_1x128", "mxfp4")} | fields)
        function, keywords = layer.call(device)
        poison_free_memory(device)
        with raggedmm.record_launches() as launches:
            found = function(**keywords)
        assert [each.kernel for each in launches].count("quantize") == 1
        assert_same(found, function(**keywords | {"tuning": Tuning(fuse_activation=False)}))


@pytest.mark.gpu
def test_the_activation_quantizes_to_the_bits_of_the_separate_kernels():
    check_quantizing_activation("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("is_prepared", [False, True])
def test_fusing_the_activation_gives_the_bits_of_the_separate_kernels(is_prepared):
    check_fusion_with_expanded_weights("mxfp4", is_prepared, "cuda", "fp8_1x128")


def check_that_large_groups_fuse_if_asked_and_never_stream(device):
    layer = QuantizedLayer(pair=("fp8_1x128", "mxfp4"), tokens=150, experts=2)
    for fuses, first in ((None, "sm90_w4a8_pair"), (True, "sm90_w4a8_activation_pair")):
        function, keywords = dataclasses.replace(layer, tuning=Tuning(fuse_activation=fuses)).call(device)
        found = kernels_of(functools.partial(function, **keywords))
        assert [each for each in found if each.startswith("sm90")] == [first, "sm90_w4a8_pair"]


@pytest.mark.gpu
@pytest.mark.sm90
def test_large_groups_fuse_the_activation_if_asked_and_never_stream():
    check_that_large_groups_fuse_if_asked_and_never_stream("cuda")
