"""Which GPU is emulated, and the variants that are tested on it."""

import os
import re

import pytest
import raggedmm

GPU = os.environ["EMULATED_GPU"]
on_hopper = pytest.mark.skipif(GPU != "sm90", reason="runs on the emulated Hopper")
on_blackwell = pytest.mark.skipif(GPU != "sm100", reason="runs on the emulated Blackwell")


def own(variants):
    """Blackwell is given the portable ones, as it depends on them."""
    return [name for name in variants if re.match(GPU if GPU == "sm90" else "sm100|portable", name)]


def variants(pattern):
    return own(name for name in raggedmm.variants() if re.search(pattern, name))
