"""`raggedmm check`."""

import re

import pytest
import raggedmm
from raggedmm.check import kernels
from raggedmm.cli import main


def test_it_passes_and_describes_the_machine(device, capsys):
    assert main(["check", "--device", device]) == 0
    report = capsys.readouterr().out
    assert f"{raggedmm.__version__}, " in report
    assert re.search(rf"Back end: +{raggedmm.backend(device)}\n", report)
    passed, everything = re.search(r"(\d+) of (\d+) checks passed", report).groups()
    assert int(passed) == int(everything) == report.count("\nok ") >= 8


def test_it_has_a_check_for_every_variant():
    assert set(raggedmm.variants()) <= {name for name, _ in kernels.checks("sm90")}
    assert not [name for name, _ in kernels.checks("portable") if name.startswith("sm90")]


@pytest.mark.parametrize(("function", "failures"), [("grouped_mm", 6), ("moe_experts", 2)])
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
