"""`raggedmm inspect`, and `raggedmm bench --checkpoint`."""

import pytest
import raggedmm
import torch
from checkpoint_harness import SCHEMES, each_expert, write
from raggedmm.bench.workloads import Layer, layers_in_checkpoint
from raggedmm.cli import main


def write_layers(folder, schemes, change=None, **config):
    tensors = {
        f"{layer}.mlp.experts.{name}": each
        for layer, scheme in schemes.items()
        for name, each in each_expert(scheme)[0].items()
    }
    quantization = SCHEMES[next(iter(schemes.values()))].config | {"modules_to_not_convert": ["mtp"]}
    return str(write(folder, tensors | (change or {}), quantization, prefix="model.layers.", **config))


def printed(capsys):
    return " ".join(capsys.readouterr().out.split())


def test_it_groups_layers_and_names_their_formats_kernels_and_faults(tmp_path, capsys):
    schemes = dict.fromkeys((1, 2, 3, 10, 11), "gptq reordered") | {4: "bf16"}
    path = write_layers(tmp_path, schemes, {"11.mlp.experts.0.up_proj.smooth": torch.ones(1)})
    assert main(["inspect", path]) == 1
    text = printed(capsys)
    for words in (
        "model.layers.{1-3,10}.mlp.experts Loads: yes",
        "Experts: 3, hidden size 128, intermediate size 256, swiglu",
        "int4, from GPTQ with blocks of 1 by 32, zero points, reordered columns",
        "Ranks for shard=: 1, 2, 4, 8 ",
        "model.layers.4.mlp.experts Loads: yes",
        "NO: model.layers.11.mlp.experts.0.up_proj.smooth is there",
        "5 of 6 layers load",
    ):
        assert words in text
    if "sm90_bf16_nt_single" in raggedmm.variants():
        quantized, plain = text.split("model.layers.4")
        assert "sm90, float16 rows:" in quantized
        assert "sm90_bf16_nt_single" in plain
        assert "sm90_bf16_nt_single" not in quantized


def test_it_runs_the_layers_on_request(tmp_path, capsys, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    assert main(["inspect", write_layers(tmp_path, {0: "fp8"}), "--run"]) == 0
    assert f"Ran 1 token on {raggedmm.backend(device)}: " in printed(capsys)


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "expected a folder or a file that exists"), ("", "has no tensors of experts")],
)
def test_what_is_no_checkpoint_of_experts_gets_a_message(name, message, tmp_path, capsys):
    write(tmp_path, {"weight": torch.ones(1)}, prefix="lm_head.")
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", str(tmp_path / name)])
    assert message in capsys.readouterr().err


def test_bench_takes_a_checkpoint_s_shapes(tmp_path, capsys):
    path = write_layers(tmp_path, {0: "awq", 1: "awq"}, model_type="tiny", num_experts_per_tok=2)
    assert layers_in_checkpoint(tmp_path, print) == (Layer("tiny", 3, 2, 128, 256),)
    write_layers(tmp_path, {0: "awq"})
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--checkpoint", path, "--tokens", "4"])
    assert "num_experts_per_tok is missing, expected 1 to 3" in capsys.readouterr().err
