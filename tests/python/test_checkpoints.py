"""load_experts, on small files in each convention's layout."""

import json
import re
from pathlib import Path

import pytest
import raggedmm
import torch
from harness import assert_same
from layer_harness import TOLERANCES, activate, assert_rows_close
from quantized_harness import E8M0, values_of
from raggedmm import load_experts, quantize
from safetensors.torch import save_file

PREFIX = "model.layers.1.mlp.experts"
EXPERTS, HIDDEN = 11, 160


def each_expert(format, features=128, names=("gate_proj", "up_proj", "down_proj"), global_scale=None):
    """The tensors, and the values of gate, up and down."""
    torch.manual_seed(0)
    tensors, values = {}, []
    for name, shape in zip(names, [(features, HIDDEN), (features, HIDDEN), (HIDDEN, features)], strict=True):
        stored = [
            quantize(torch.randn(shape) / 12, format, global_scale=global_scale) for _ in range(EXPERTS)
        ]
        values.append(torch.stack([values_of(each) for each in stored]))
        for expert, each in enumerate(stored):
            parts = {"weight": each.data, "weight_scale_inv": each.scale}
            if format == "nvfp4":
                parts = {
                    "weight": each.data,
                    "weight_scale": each.scale,
                    "weight_scale_2": each.global_scale,
                    "input_scale": torch.ones(()),
                }
            tensors |= {f"{PREFIX}.{expert}.{name}.{part}": tensor for part, tensor in parts.items()}
    return tensors, values


def gpt_oss(names=("gate_up_proj", "down_proj", "_blocks", "_scales", "_bias")):
    """The same, and then the biases of the three."""
    torch.manual_seed(0)
    tensors, values, biases = {}, [], []
    for name, shape in zip(names, [(EXPERTS, 192, HIDDEN), (EXPERTS, HIDDEN, 96)], strict=False):
        stored = quantize(torch.randn(shape) / 4, "mxfp4")
        values.append(values_of(stored))
        biases.append(torch.randn(shape[:2]).bfloat16())
        parts = stored.data.unflatten(2, (-1, 16)), stored.scale.view(torch.uint8), biases[-1]
        tensors |= {f"{PREFIX}.{name}{suffix}": part for suffix, part in zip(names[2:], parts, strict=True)}
    return tensors, [
        part for first, down in (values, biases) for part in (first[:, ::2], first[:, 1::2], down)
    ]


CHECKPOINTS = {
    "fp8": ("block_fp8", lambda: each_expert("fp8_128x128")),
    "fp8 whose halves share no square": (
        "block_fp8",
        lambda: each_expert("fp8_128x128", 192, ("w1", "w3", "w2")),
    ),
    "nvfp4 with unequal global scales": ("modelopt_nvfp4", lambda: each_expert("nvfp4")),
    "nvfp4": ("modelopt_nvfp4", lambda: each_expert("nvfp4", 48, global_scale=2e-4)),
    "gpt-oss": ("gpt_oss_mxfp4", gpt_oss),
    "gpt-oss from OpenAI": (
        "gpt_oss_mxfp4",
        lambda: gpt_oss(("mlp1_", "mlp2_", "weight.blocks", "weight.scales", "bias")),
    ),
}


def saved(tensors, folder, shards=1, has_index=True):
    tensors = tensors | {"model.layers.10.mlp.experts.0.gate_proj.weight": torch.ones(1)}
    files = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name].contiguous() for name in files if files[name] == file}, folder / file)
    if shards > 1 and has_index:
        files["model.layers.2.mlp.experts.0.w1.weight"] = "not-downloaded.safetensors"
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def assert_computes(loaded, values, expert, own_id, device):
    x = torch.randn(5, HIDDEN).bfloat16()
    gate, up, down, *biases = [each[expert].double() for each in values]
    gate_bias, up_bias, down_bias = biases or (0, 0, 0)
    name = "gpt_oss" if biases else "swiglu"
    expected = (
        activate(name, x.double() @ gate.mT + gate_bias, x.double() @ up.mT + up_bias) @ down.mT + down_bias
    )
    actual = raggedmm.moe_experts(x.to(device), torch.full((5, 1), own_id, device=device), None, **loaded)
    assert_rows_close(actual, expected, TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize(("shards", "has_index"), [(1, False), (3, True), (3, False)])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_loaded_layer_computes_what_its_files_hold(name, shards, has_index, tmp_path, device):
    convention, build = CHECKPOINTS[name]
    tensors, values = build()
    loaded = load_experts(
        saved(tensors, tmp_path, shards, has_index), PREFIX, convention=convention, device=device
    )
    assert isinstance(loaded["gate_up"], tuple) == ("unequal" in name or "no square" in name)
    assert_same(loaded["down"].dequantize(torch.float32), values[2])
    for expert in (0, 2, 10):
        assert_computes(loaded, values, expert, expert, device)


@pytest.mark.parametrize("name", ["fp8", "gpt-oss"])
def test_some_experts_from_a_file_or_an_index(name, tmp_path):
    convention, build = CHECKPOINTS[name]
    tensors, values = build()
    for shards, file in [(1, "model-0.safetensors"), (2, "model.safetensors.index.json")]:
        path = str(saved(tensors, tmp_path, shards) / file)
        loaded = load_experts(path, PREFIX + ".", convention=convention, experts=range(4, 7))
        assert len(loaded["down"]) == 3
        assert_computes(loaded, values, 5, 1, "cpu")
    with pytest.raises(ValueError, match="11"):
        load_experts(path, PREFIX, convention=convention, experts=[11])


@pytest.mark.parametrize("dtype", [torch.bfloat16, E8M0])
def test_narrow_block_scales_are_widened(dtype, tmp_path):
    tensors = {
        name: each.to(dtype) if "scale" in name else each
        for name, each in each_expert("fp8_128x128")[0].items()
    }
    loaded = load_experts(saved(tensors, tmp_path), PREFIX, convention="block_fp8")
    assert_same(loaded["down"].scale[3], tensors[f"{PREFIX}.3.down_proj.weight_scale_inv"].float())


@pytest.mark.parametrize(
    ("checkpoint", "name", "change", "message"),
    [
        ("fp8", "3.up_proj.weight_scale_inv", None, "is missing"),
        ("fp8", "10.down_proj.weight", None, "is missing"),
        ("fp8", "3.down_proj.weight_scale_inv", lambda scale: scale.mT, "has shape [1, 2], expected [2, 1]"),
        ("fp8", "3.down_proj.weight", lambda data: data.bfloat16(), "has dtype torch.bfloat16, expected"),
        (
            "fp8",
            "3.down_proj.weight",
            lambda data: data[:-1],
            "has shape [159, 128], expected a matrix of the same",
        ),
        ("nvfp4", "0.gate_proj.weight_scale_2", None, "is missing"),
        (
            "nvfp4",
            "0.gate_proj.weight_scale_2",
            lambda scale: scale.repeat(2),
            "has shape [2], expected a scalar",
        ),
        (
            "nvfp4",
            "0.gate_proj.weight_scale",
            lambda scale: scale.float(),
            "has dtype torch.float32, expected",
        ),
        ("nvfp4", "4.up_proj.weight_scale_2", lambda scale: -scale, "holds -0.000"),
        ("gpt-oss", "down_proj_scales", None, "is missing"),
        (
            "gpt-oss",
            "down_proj_scales",
            lambda scale: scale[..., :2],
            "has shape [11, 160, 2], expected [11, 160, 3]",
        ),
        (
            "gpt-oss",
            "down_proj_blocks",
            lambda data: data.flatten(2),
            "has shape [11, 160, 48], expected [E, N, K / 32, 16]",
        ),
        ("gpt-oss", "gate_up_proj_bias", lambda bias: bias[:, 1:], "has shape [11, 191], expected [11, 192]"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(checkpoint, name, change, message, tmp_path):
    convention, build = CHECKPOINTS[checkpoint]
    tensors, name = build()[0], f"{PREFIX}.{name}"
    old = tensors.pop(name)
    with pytest.raises(ValueError, match=re.escape(f"{name} {message}")):
        load_experts(
            saved(tensors | ({name: change(old)} if change else {}), tmp_path), PREFIX, convention=convention
        )


def test_no_convention_is_guessed(tmp_path):
    saved(each_expert("nvfp4")[0], tmp_path)
    for convention, message in [
        ("block_fp8", "0.gate_proj.weight has dtype torch.uint8, expected"),
        ("gpt_oss_mxfp4", "gate_up_proj_blocks is missing"),
        ("nvfp4", "convention is 'nvfp4', expected one of"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            load_experts(tmp_path, PREFIX, convention=convention)


def test_bad_paths_and_prefixes(tmp_path):
    with pytest.raises(ValueError, match=re.escape("has no .safetensors file")):
        load(tmp_path)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "model.safetensors")
    for name, message in [("junk.bin", "expected a safetensors file"), ("config.json", "is no index")]:
        (tmp_path / name).write_text("{}")
        with pytest.raises(ValueError, match=message):
            load(tmp_path / name)
    with pytest.raises(
        ValueError, match=re.escape("prefix is 'model.layers.7', expected the start of some names")
    ):
        load_experts(saved(gpt_oss()[0], tmp_path), "model.layers.7", convention="block_fp8")


def load(path, convention="block_fp8", **keywords):
    return load_experts(path, PREFIX, convention=convention, **keywords)


def test_block_scales_in_plain_bytes_are_exponents(tmp_path):
    tensors = each_expert("fp8_128x128")[0]
    tensors |= {
        name: torch.full(each.shape, 120, dtype=torch.uint8)
        for name, each in tensors.items()
        if "scale" in name
    }
    assert (load(saved(tensors, tmp_path))["down"].scale == 2.0**-7).all()


@pytest.mark.parametrize(
    ("checkpoint", "name"),
    [
        ("nvfp4", "3.down_proj.pre_quant_scale"),
        ("fp8", "3.up_proj.bias"),
        ("fp8", "3.norm.weight"),
        ("fp8", "3.w1.weight"),
        ("fp8", "03.up_proj.weight"),
        ("fp8", "gate_up_proj_bias"),
        ("gpt-oss", "down_proj_zeros"),
        ("gpt-oss", "norm.scale"),
    ],
)
def test_an_unknown_tensor_is_refused(checkpoint, name, tmp_path):
    convention, build = CHECKPOINTS[checkpoint]
    with pytest.raises(ValueError, match=re.escape(f"{PREFIX}.{name} is there, expected none")):
        load(saved(build()[0] | {f"{PREFIX}.{name}": torch.ones(8)}, tmp_path, 3), convention)


def test_openai_s_router_and_norm_are_no_part_of_the_experts(tmp_path):
    convention, build = CHECKPOINTS["gpt-oss from OpenAI"]
    tensors, values = build()
    tensors |= {f"{PREFIX}.{name}": torch.ones(8) for name in ("gate.weight", "gate.bias", "norm.scale")}
    assert_computes(load(saved(tensors, tmp_path), convention), values, 3, 3, "cpu")


def in_two_shards(folder, has_index):
    """The second has the experts from 6 on."""
    tensors, shards = (
        each_expert("fp8_128x128")[0],
        [f"model-0000{each}-of-00002.safetensors" for each in (1, 2)],
    )
    files = {name: shards[int(name.split(".")[5]) >= 6] for name in tensors}
    for shard in shards:
        save_file({name: tensors[name] for name in tensors if files[name] == shard}, folder / shard)
    if has_index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return [folder / each for each in shards]


@pytest.mark.parametrize("has_index", [False, True])
def test_a_missing_shard_is_refused_unless_its_experts_are_not_wanted(has_index, tmp_path):
    first, last = in_two_shards(tmp_path, has_index)
    with pytest.raises(ValueError, match=f"is in {last} and not in {first}"):
        load(first)
    last.unlink()
    with pytest.raises(FileNotFoundError, match=f"{last} is missing"):
        load(tmp_path)
    with pytest.raises(ValueError, match="and not in") if has_index else pytest.warns(match="may hold more"):
        load(first)
    assert len(load(tmp_path, experts=range(6))["down"]) == 6


def test_a_shard_that_lacks_what_its_index_lists_is_refused(tmp_path):
    last = in_two_shards(tmp_path, True)[1]
    save_file({"other": torch.ones(1)}, last)
    with pytest.raises(ValueError, match=rf"6.gate_proj.weight cannot be read .* expected it in {last}"):
        load(tmp_path)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_loaded_experts_do_not_map_their_file(name, tmp_path):
    convention, build = CHECKPOINTS[name]
    tensors, values = build()
    loaded = load(saved(tensors, tmp_path), convention)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    (tmp_path / "model-0.safetensors").write_bytes(b"")
    assert_computes(loaded, values, 10, 10, "cpu")


def test_a_message_lists_the_names_that_are_nearest(tmp_path):
    tensors = each_expert("fp8_128x128")[0]
    tensors[f"{PREFIX}.3.up_proj.weight_scale"] = tensors.pop(f"{PREFIX}.3.up_proj.weight_scale_inv")
    with pytest.raises(ValueError, match=re.escape("Names near it: [") + ".*'weight_scale'"):
        load(saved(tensors, tmp_path))
    with pytest.raises(ValueError, match=re.escape(f"such as ['{PREFIX}'")):
        load_experts(tmp_path, "model.layers.1.moe.experts", convention="block_fp8")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("path", None),
        ("prefix", None),
        ("convention", []),
        ("experts", 3),
        ("experts", ["0"]),
        ("device", 1.0),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(name, value, tmp_path):
    with pytest.raises(TypeError, match=f"^{name} is"):
        load_experts(**{"path": tmp_path, "prefix": PREFIX, "convention": "block_fp8", name: value})
