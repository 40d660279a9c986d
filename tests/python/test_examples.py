"""The Python examples, run for a few steps."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import raggedmm
from harness import watching_casts
from raggedmm.integrations.transformers import blocks
from raggedmm.integrations.transformers import experts as integration
from tiny_models import tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.slow
def test_both_runs_learn_alike_and_are_plotted(device, monkeypatch, capsys, tmp_path):
    def count(*arguments, **keywords):
        nonlocal calls
        calls += 1
        return raggedmm.moe_experts(*arguments, **keywords)

    calls, steps, picture = 0, 12, tmp_path / "curves.png"
    monkeypatch.setattr(integration, "moe_experts", count)
    example = run_example(
        monkeypatch, "train_moe.py", "--steps", steps, "--device", device, "--output", picture
    )

    printed = capsys.readouterr().out
    lines = re.findall(r"(\w+): loss ([\d.]+) to ([\d.]+), median step", printed)
    losses = {name: (float(first), float(last)) for name, first, last in lines}
    first, last = losses["raggedmm"]
    assert last < first - 0.3
    assert (first, last) == pytest.approx(losses["default"], rel=1e-3 if device == "cpu" else 3e-2)
    assert calls == steps * example["RECIPES"][device].layers  # and so none in the default run
    assert printed.count("peak memory") == (2 if device == "cuda" else 0)
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_fp8_learns_as_bf16_does(device, monkeypatch, capsys, tmp_path):
    picture = tmp_path / "curves.png"
    with watching_casts() as cast:
        run_example(monkeypatch, "train_fp8.py", "--steps", 4, "--device", device, "--output", picture)
    lines = re.findall(r"(\w+), seed \d: loss ([\d.]+) at first, and ([\d.]+)", capsys.readouterr().out)
    assert [name for name, *_ in lines] == ["BF16", "FP8"] * 2
    for (_, first, last), (*_, in_fp8) in zip(lines[::2], lines[1::2], strict=True):
        assert float(last) < float(first) - 0.1
        assert float(in_fp8) == pytest.approx(float(last), rel=0.02)
    assert cast.call_count == 2 * 4 * (4 + 4) * 2  # seeds, layers, batches and matrices
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["train_moe.py", "train_fp8.py"])
@pytest.mark.parametrize(("flag", "value"), [("--steps", 0), ("--output", "missing/curves.png")])
def test_a_bad_flag_is_refused_before_training(monkeypatch, capsys, tmp_path, name, flag, value):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        run_example(monkeypatch, name, flag, value)
    assert f"error: {flag} is" in capsys.readouterr().err


@pytest.mark.slow
def test_generate_is_timed_in_each_way(monkeypatch, capsys, tmp_path):
    def spy(module, name):
        def record(*arguments, **keywords):
            calls.append(name)
            return getattr(raggedmm, name)(*arguments, **keywords)

        monkeypatch.setattr(module, name, record)

    calls = []
    spy(integration, "moe_experts")
    spy(blocks, "moe_block")
    config = tiny_model("GraniteMoe").config
    config.save_pretrained(tmp_path)
    run_example(monkeypatch, "time_generate.py", "--model", tmp_path, "--tokens", 2, "--device", "cpu")

    assert len(re.findall(r": [\d,]+ tokens a second", capsys.readouterr().out)) == 3
    each = 5 * 2 * config.num_hidden_layers
    assert calls == ["moe_experts"] * each + ["moe_block"] * each
