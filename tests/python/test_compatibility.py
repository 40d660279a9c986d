"""A program written against a release keeps working: the interface may grow, and nothing in it may change."""

import argparse
import json

import pytest
import raggedmm
from interface import HEADER, PINNED, all_facts, breaks, c_facts, command_facts, signature_facts


def test_nothing_released_has_changed():
    pinned = json.loads(PINNED.read_text())
    if not raggedmm.variants():
        pinned = {name: fact for name, fact in pinned.items() if not name.startswith("variant ")}
    assert breaks(pinned, all_facts()) == []


@pytest.mark.parametrize(
    ("old", "new", "is_break"),
    [
        ("} raggedmm_tuning;", "  int32_t later;\n} raggedmm_tuning;", False),
        ("RAGGEDMM_NVFP4 = 7", "RAGGEDMM_NVFP4 = 7, RAGGEDMM_LATER = 8", False),
        ("RAGGEDMM_API const char* raggedmm_version", "RAGGEDMM_API int raggedmm_later(void);\n&", False),
        ("} raggedmm_tensor;", "  int64_t later;\n} raggedmm_tensor;", True),
        ("  int32_t copy_a;", "  int32_t earlier;\n&", True),
        ("  float alpha;", "  int32_t alpha;", True),
        ("RAGGEDMM_NVFP4 = 7", "RAGGEDMM_NVFP4 = 8", True),
        ("ALIGNMENT 128", "ALIGNMENT 256", True),
        ("raggedmm_variant_name(int32_t", "raggedmm_variant_name(int64_t", True),
        ("raggedmm_version(", "raggedmm_release(", True),
    ],
)
def test_changes_to_the_header(old, new, is_break):
    header = HEADER.read_text()
    assert old in header
    assert bool(breaks(c_facts(header), c_facts(header.replace(old, new.replace("&", old))))) == is_break


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda a, b=1, later=2, *, c=None, last=3: 0, False),
        (lambda a, b=1, *, c=None, needed: 0, True),
        (lambda a, earlier=0, b=1, *, c=None: 0, True),
        (lambda a, b=2, *, c=None: 0, True),
        (lambda a, *, b=1, c=None: 0, True),
        (lambda a, b=1: 0, True),
    ],
)
def test_changes_to_a_signature(changed, is_break):
    before = signature_facts("f", lambda a, b=1, *, c=None: 0)
    assert bool(breaks(before, signature_facts("f", changed))) == is_break


@pytest.mark.parametrize(
    ("flags", "is_break"),
    [
        ({"--mode": {"choices": "abc"}, "--later": {}}, False),
        ({"--mode": {"choices": "a"}}, True),
        ({"--mode": {"choices": "ab", "default": "a"}}, True),
        ({"--mode": {"choices": "ab"}, "--later": {"required": True}}, True),
        ({}, True),
    ],
)
def test_changes_to_flags(flags, is_break):
    def facts_of(flags):
        parser = argparse.ArgumentParser(prog="tool")
        for flag, keywords in flags.items():
            parser.add_argument(flag, **keywords)
        return command_facts(parser)

    assert bool(breaks(facts_of({"--mode": {"choices": "ab"}}), facts_of(flags))) == is_break
