"""The router's kernels, the streaming ones, and what engines ask of the others."""

import pytest
import test_route
import test_serving
from block_harness import DEEPSEEK, SCORES, Block
from emulated import on_hopper
from test_block import FORMATS, FORMS
from test_streaming import FORMS as FUSED_FORMS
from test_streaming import SERVES, check_fusion, check_products

CPU = "cpu"
pytestmark = on_hopper


@pytest.mark.parametrize(("tokens", "experts", "top_k"), test_route.SHAPES)
def test_routing(tokens, experts, top_k):
    test_route.check_shape(min(tokens, 70), experts, top_k, CPU)


def test_groups_odd_logits_and_the_gradient():
    for rule in test_route.RULES:
        test_route.check_rule(rule, CPU)
    test_route.check_odd_logits(CPU)
    for index, score in enumerate(SCORES):
        test_route.check_gradient(score, index == 1, CPU)


@pytest.mark.parametrize("fields", FORMS[1:], ids=str)
def test_the_block(fields):
    Block(**fields | {"features": 16}).check(CPU)


@pytest.mark.parametrize("formats", FORMATS[:3], ids=str)
def test_the_fused_router_gives_the_bits_of_a_larger_batch(formats):
    kernels = Block(65, 4, 2, 1024 if formats[1] is None else 64, 32, formats=formats).check_any_batch(
        CPU, (35, 1, 3)
    )
    assert kernels[0] == "router"
    assert sum("streaming" in name for name in kernels) == 2


def test_a_router_that_is_too_large_for_one_cluster():
    block = Block(17, 96, 2, 4096 + 64, 0, None, keywords=DEEPSEEK)
    assert block.check_any_batch(CPU, (2,))[:2] == ["router", "route"]


@pytest.mark.parametrize(("variant", "pair", "is_prepared"), SERVES, ids=str)
def test_a_streaming_kernel(variant, pair, is_prepared):
    index = SERVES.index((variant, pair, is_prepared))
    check_products(variant, pair, is_prepared, CPU, (288, 544))
    check_fusion(variant, pair, is_prepared, CPU, FUSED_FORMS if index == 2 else [FUSED_FORMS[index % 5]])


@pytest.mark.parametrize("fields", test_serving.SHARES[1:4], ids=str)
def test_an_expert_map_and_a_capacity(fields):
    test_serving.check_share(fields, CPU)


def test_addends_codes_slabs_and_reports():
    for fields in ({"tokens": 9}, {"tokens": 9, "size_kind": "counts", "hidden": 37}):
        test_serving.check_addend(fields, CPU)
    test_serving.check_codes(FORMATS[1], CPU)
    test_serving.check_slabs({"hidden": 8, "features": 8}, CPU)
    test_serving.check_reports("cuda", emulated=CPU)
