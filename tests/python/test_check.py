"""`raggedmm check`."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import raggedmm
import torch
from raggedmm.check import children, command, kernels
from raggedmm.check.reference import MismatchError
from raggedmm.cli import main


@pytest.mark.slow
def test_it_passes_and_describes_the_machine(device, capsys):
    assert main(["check", "--device", device]) == 0
    report = capsys.readouterr().out
    assert f"{raggedmm.__version__}, " in report
    assert re.search(rf"Back end: +{raggedmm.backend(device)}\n", report)
    passed, everything = re.search(r"(\d+) of (\d+) checks passed", report).groups()
    assert int(passed) == int(everything) == report.count("\nok ") >= 8


def test_it_has_a_check_for_every_variant():
    assert set(raggedmm.variants()) <= {name for gpu in ("sm90", "sm100") for name, _ in kernels.checks(gpu)}
    assert not [name for name, _ in kernels.checks("portable") if name.startswith("sm")]


@pytest.mark.parametrize(("function", "failures"), [("grouped_mm", 6), ("moe_experts", 5)])
def test_one_wrong_element_fails_every_check_that_sees_it(function, failures, monkeypatch, capsys):
    right = getattr(raggedmm, function)

    def wrong(*arguments, **keywords):
        result = right(*arguments, **keywords)
        result.detach().view(-1)[5] += 64
        return result

    monkeypatch.setattr(raggedmm, function, wrong)
    assert main(["check", "--device", "cpu"]) == 1
    assert len(re.findall(r"FAILED .* 1 of \d+ elements are wrong", capsys.readouterr().out)) == failures


@pytest.mark.parametrize("name", ["tpu", "cuda:x", "cuda:999", "cpu:1"])
def test_a_bad_device_is_refused(name, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--device", name])
    assert f"--device is '{name}'" in capsys.readouterr().err


def test_one_check_can_run_alone(capsys):
    assert main(["check", "--device", "cpu", "--only", "the layer"]) == 0
    assert "ok      the layer\n\n1 of 1 checks" in capsys.readouterr().out


@pytest.mark.slow
def test_a_child_passes_or_says_why_not_and_has_a_time_limit(monkeypatch):
    cpu = torch.device("cpu")
    with ThreadPoolExecutor() as pool:
        (_, passing), (_, failing) = children.start(["the layer", "no such check"], cpu, pool)
        passing(cpu)
        with pytest.raises(MismatchError, match=r"--only is 'no such check', expected one of.*status 2"):
            failing(cpu)
        monkeypatch.setattr(children, "MAX_SECONDS", 0.01)
        with pytest.raises(MismatchError, match=r"did not end within 0.01 s"):
            children.start(["the layer"], cpu, pool)[0][1](cpu)


@pytest.mark.parametrize("backend", ["portable", "sm100"])
def test_blackwell_s_kernels_run_only_in_children(backend, monkeypatch):
    monkeypatch.setattr(command, "_is_blackwell", lambda _: True)
    monkeypatch.setattr(children, "start", lambda names, *_: [(name, None) for name in names])
    checks = command._checks(backend, torch.device("cpu"), None, None)
    in_children = {name for name, function in checks if function is None}
    here = {name for name, function in checks if function is not None}
    assert {"the layer", *(name for name in raggedmm.variants() if name.startswith("sm100"))} <= in_children
    assert not [name for name in here if name.startswith("sm")]
    assert ("the layer" in here) == (backend == "portable")
