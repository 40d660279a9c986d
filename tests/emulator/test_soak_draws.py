"""The soak test's random calls, which reach combinations that no table of cases lists."""

import ctypes

import pytest
from emulated import GPU, on_hopper
from harness import Product
from raggedmm import Tuning
from test_soak import KINDS, Case, assert_all_were_right

pytestmark = pytest.mark.slow

# docs/testing.md explains it.
KNOWN_REPORT = "nobody waited for the last phase of slot.empty"


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS * 3)))
def test_a_random_call(seed, kind):
    try:
        case = Case(kind, seed, "cpu")
    except RuntimeError as error:
        if GPU == "sm90" and KNOWN_REPORT in str(error):
            pytest.xfail(KNOWN_REPORT)
        raise
    assert_all_were_right([case])


@on_hopper
@pytest.mark.xfail(raises=RuntimeError, reason=KNOWN_REPORT, strict=True)
def test_a_pair_waits_for_every_phase_of_short_tiles():
    tuning = Tuning(variant="sm90_bf16_nt_pair", max_sms=2, schedule="static")
    for seed in range(100):
        ctypes.CDLL(None).emulator_seed(ctypes.c_uint64(seed))
        Product("rows", [20] * 6, n=256, k=640, tuning=tuning).check("cpu")
