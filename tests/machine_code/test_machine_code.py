"""What the compiler made of the Hopper and Blackwell kernels. `make inspect` runs these."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import raggedmm
from mutation import ROOT, compile_variant

TOOLS = os.pathsep.join([*(f"{entry}/nvidia/cu13/bin" for entry in sys.path), os.environ["PATH"]])
NVCC = [shutil.which("nvcc"), "-O3", "-fmad=false", "--expt-relaxed-constexpr"]
TUNED = [name for name in raggedmm.variants() if name.startswith("sm")]
ISSUED = r"[HQ]GMMA|UTC(\w?MMA|BAR|CP)"  # MMAs, commits and copies of scales

MMAS = {
    r"sm90_(bf16|w.a16|int4)_streaming": r"HMMA\.16816\.F32\.BF16",
    "sm90_(int4)?fp16_streaming": r"HMMA\.16816\.F32",
    r"sm90_(bf16|w.a16|int4)_(?!streaming)": r"HGMMA\.64x\d+x16\.F32\.BF16",
    "sm90_(int4)?fp16_(?!streaming)": r"HGMMA\.64x\d+x16\.F32",
    "sm90_(fp8|w4a8)": r"QGMMA\.64x\d+x32\.F32\.E4M3\.E4M3",
    r"sm100_(bf16|fp16|wxa16|int4fp16)": "UTCHMMA{pair}",
    "sm100_mxfp8": "UTCQMMA{pair}",
    "sm100_mxfp4": "UTCOMMA{pair}",
    "sm100_nvfp4": r"UTCOMMA{pair}\.4X",
}


def dumped(flag, path):
    return subprocess.run(
        ["cuobjdump", flag, path],
        env=os.environ | {"PATH": TOOLS},
        capture_output=True,
        text=True,
        check=True,
    ).stdout


def disassemble(path):
    """Each instruction, by its address."""
    listing = dumped("-sass", path)
    return {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.+?) *;", listing)}


@functools.cache
def built(variant):
    return disassemble(ROOT / f"build/CMakeFiles/{variant.split('_')[0]}_kernels.dir/variants/{variant}.cu.o")


def compiled(variant, folder, changes=(), output="-cubin"):
    target = {"sm90": "90a", "sm100": "100f"}[variant.split("_")[0]]
    code = "sm" if output == "-cubin" else "compute"
    return compile_variant(
        [*NVCC, f"-gencode=arch=compute_{target},code={code}_{target}", output], variant, folder, changes
    )


def addresses_of(code, pattern):
    return [at for at, text in code.items() if re.search(rf"\b({pattern})", text)]


def loops_in(code, branch="BRA"):
    """The first and the last address of each."""
    jumps = [(int(code[at].split()[-1], 16), at) for at in addresses_of(code, branch)]
    return [(target, at) for target, at in jumps if target <= at]


def electing_loops_round_issues(code):
    """Unsure that only one lane issues, ptxas lets them do so in turn."""
    issues = addresses_of(code, ISSUED)
    return [loop for loop in loops_in(code, r"BRA\.U\.ANY") if any(loop[0] <= at <= loop[1] for at in issues)]


def length_of_issue_loop(code):
    first, *_, last = addresses_of(code, r"UTC\wMMA")
    return min(end - start for start, end in loops_in(code) if start <= first and last <= end) // 16 + 1


def documented_lengths():
    page = (ROOT / "docs/blackwell.md").read_text()
    rows = re.findall(r"^\| `(sm100_\w+)` \| (\d+) \|$", page, re.M)
    assert rows
    return [pytest.param(name, int(length), id=name) for name, length in rows]


@pytest.mark.parametrize("variant", TUNED)
def test_it_has_its_own_mmas_and_no_others(variant):
    (expected,) = (pattern for family, pattern in MMAS.items() if re.match(family, variant))
    expected = expected.format(pair=r"\.2CTA" if variant.endswith("pair") else "")
    code = built(variant)
    mmas = [code[at] for at in addresses_of(code, r"\w+MMA\b") if "gdesc[URZ]" not in code[at]]
    assert len(mmas) >= 4
    assert [text for text in mmas if not re.search(rf"{expected} ", text)] == []


@pytest.mark.parametrize("variant", TUNED)
def test_nothing_spills_and_no_lanes_take_turns_to_issue(variant):
    assert not addresses_of(built(variant), r"(STL|LDL)\b")
    assert not electing_loops_round_issues(built(variant))


@pytest.mark.parametrize("variant", TUNED)
def test_each_barrier_is_initialised_by_an_instruction_of_its_own(variant):
    """compute-sanitizer sizes its table of barriers by their number."""
    code = built(variant)
    first, *_, last = addresses_of(code, r"SYNCS\.EXCH")
    assert [(start, end) for start, end in loops_in(code) if start <= last and first <= end] == []


@pytest.mark.parametrize(
    "variant", ["sm90_fp8_tall_pair", "sm100_bf16_nt_single", "sm100_mxfp8_single", "sm100_nvfp4_pair"]
)
def test_the_ptx_carries_predicates_and_cache_policies(variant, tmp_path):
    statements = compiled(variant, tmp_path, output="-ptx").read_text().split(";")
    copies = [each for each in statements if ".bulk.tensor" in each]
    assert copies
    assert all(".L2::cache_hint" in each for each in copies)
    issues = [each.strip() for each in statements if re.search(r"tcgen05\.(mma|commit|cp)", each)]
    assert bool(issues) == variant.startswith("sm100")
    assert all(each.startswith("@p ") for each in issues)


@pytest.mark.parametrize(("variant", "documented"), documented_lengths())
def test_the_issue_loop_is_no_longer_than_documented(variant, documented):
    assert length_of_issue_loop(built(variant)) <= documented


def test_lanes_that_take_turns_would_be_noticed(tmp_path):
    lead = "      const bool issues = "  # the one in the loop
    change = "kernels/gemm/sm100/issuer.cuh", lead + "isa::elect_one()", lead + "isa::lane_index() == 0"
    assert electing_loops_round_issues(disassemble(compiled("sm100_bf16_nt_single", tmp_path, [change])))


def test_the_library_has_code_for_every_gpu_that_the_docs_name():
    library = Path(raggedmm._native.__file__).with_name("libraggedmm.so")
    page = (ROOT / "docs/installing.md").read_text()
    for flag, kind in (("-lelf", "For"), ("-lptx", "PTX for")):
        named = set(re.findall(rf"\| {kind} (sm_\w+)", page))
        assert named
        assert {each.removesuffix("f") for each in named} <= set(
            re.findall(r"sm_\d+a?", dumped(flag, library))
        )
