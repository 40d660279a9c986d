"""examples/finetune_qlora.py, on a tiny Granite whose tokens are characters."""

import re
import runpy
import sys
from pathlib import Path

import peft
import pytest
import raggedmm
import tokenizers
import transformers
from language_models import VOCABULARY, new_model

EXAMPLE = Path(__file__).parents[2] / "examples/finetune_qlora.py"
TEXT = "the experts learn this line by heart.\n" * 20


@pytest.fixture
def run(tmp_path, monkeypatch):
    new_model("granitemoe").save_pretrained(tmp_path / "model")
    characters = dict(zip(["?", *sorted(set(TEXT))], range(VOCABULARY), strict=False))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(characters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)

    def run(content, *flags, name="mine.txt"):
        if content is not None:
            Path(name).write_bytes(content)
        monkeypatch.setattr(sys, "argv", ["example", name, "--model", "model", "--length", "32", *flags])
        runpy.run_path(EXAMPLE, run_name="__main__")

    return run


def test_it_learns_and_writes_adapters_that_stock_peft_loads(run, device, capsys):
    with raggedmm.record_launches() as launches:
        run(
            TEXT.encode(),
            "--steps",
            "30",
            "--learning-rate",
            "0.01",
            "--device",
            device,
            name=r"$\nosuch$.txt",
        )
    assert launches
    output = capsys.readouterr().out
    before, after = map(float, re.search(r"Held-out loss: (\S+) before, (\S+) after", output).groups())
    assert after < 0.7 * before
    assert "30/30" in output
    assert Path("adapters/loss.png").read_bytes().startswith(b"\x89PNG")
    loaded = peft.PeftModel.from_pretrained(new_model("granitemoe", "eager"), "adapters")
    assert [bool(each.any()) for name, each in loaded.named_parameters() if "lora_B" in name] == [True] * 4


def test_a_file_from_windows_reads_as_a_clean_one(run, capsys):
    losses = []
    for index, content in enumerate((TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig"))):
        run(content, "--steps", "1", "--device", "cpu", "--output", str(index))
        losses.append(re.search("Held-out loss.*", capsys.readouterr().out)[0])
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "No such file or directory: 'mine.txt'"),
        (b"short", [], "mine.txt has 5 tokens, expected twice --length, 64, or more"),
        (TEXT.encode("utf-16"), [], "mine.txt is not UTF-8 at byte 0"),
        (TEXT.encode("utf-16-le"), [], "mine.txt holds NUL characters"),
        (TEXT.encode(), ["--output", "model"], "--output is model, expected a new or empty folder"),
        (TEXT.encode(), ["--steps", "0"], "--steps is 0, expected 1 or more"),
    ],
    ids=range(6),
)
def test_bad_input_gets_a_message_and_writes_nothing(content, flags, message, run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(content, *flags)
    assert message in capsys.readouterr().err
    assert not Path("adapters").exists()
