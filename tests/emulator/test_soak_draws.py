"""The soak test's random calls, which reach combinations that no table of cases lists."""

import ctypes

import pytest
from emulated import on_hopper
from harness import Product
from raggedmm import Tuning
from test_soak import KINDS, Case, assert_all_were_right

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS * 3)))
def test_a_random_call(seed, kind):
    assert_all_were_right([Case(kind, seed, "cpu")])


@on_hopper
def test_a_pair_waits_for_every_phase_of_short_tiles():
    tuning = Tuning(variant="sm90_bf16_nt_pair", max_sms=2, schedule="static")
    for seed in range(100):
        ctypes.CDLL(None).emulator_seed(ctypes.c_uint64(seed))
        Product("rows", [20] * 6, n=256, k=640, tuning=tuning).check("cpu")
