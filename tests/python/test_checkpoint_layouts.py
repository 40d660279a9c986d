"""load_experts with convention="auto": each layout, each rank's share of it, and what is refused."""

import ctypes
import json
import re
from pathlib import Path

import pytest
import raggedmm
import torch
from checkpoint_harness import (
    APART,
    EXPERTS,
    FEATURES,
    FP8,
    HIDDEN,
    INT4,
    PREFIX,
    SCHEMES,
    compressed,
    each_expert,
    gptq,
    values_in,
    write,
    write_scheme,
)
from layer_harness import TOLERANCES, activate, assert_rows_close
from raggedmm import load_experts
from torch.utils._pytree import tree_leaves


def assert_holds(loaded, gate_up, down):
    torch.testing.assert_close(values_in(loaded), (gate_up, down), rtol=1e-6, atol=0)


def assert_shares_add_up(folder, ranks, gate, up, down, device="cpu", activation="swiglu", biases=(0, 0, 0)):
    x, ids = torch.randn(EXPERTS, HIDDEN).bfloat16(), torch.arange(EXPERTS)[:, None]
    pre = [
        (each @ x.float()[..., None])[..., 0] + bias for each, bias in zip((gate, up), biases, strict=False)
    ]
    expected = (down @ activate(activation, *pre)[..., None])[..., 0] + biases[2]
    shares = [load_experts(folder, PREFIX, shard=(rank, ranks), device=device) for rank in range(ranks)]
    assert {each["down"].shape[2] for each in shares} == {down.shape[2] // ranks}
    actual = sum(raggedmm.moe_experts(x.to(device), ids.to(device), None, **each).float() for each in shares)
    assert_rows_close(actual, expected, TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_loads_exactly(scheme, tmp_path, device):
    gate, up, down = write_scheme(tmp_path, scheme)
    loaded = load_experts(tmp_path, PREFIX, device=device)
    assert getattr(loaded["down"], "format", None) == SCHEMES[scheme].format
    assert isinstance(loaded["gate_up"], tuple) == ("nvfp4" in scheme or scheme == "gptq reordered")
    assert ("column_order" in loaded) == ("reordered" in scheme)
    assert_holds(loaded, torch.cat([gate, up], 1), down)
    assert_shares_add_up(tmp_path, 2, gate, up, down, device)
    if "reordered" not in scheme:
        loaded = load_experts(tmp_path, PREFIX, experts=[2, 0], shard=(1, 2), device=device)
        assert_holds(loaded, torch.cat([gate[:, 128:], up[:, 128:]], 1)[[2, 0]], down[[2, 0], :, 128:])


def test_symmetric_weights_keep_no_zero_points(tmp_path):
    write_scheme(tmp_path, "gptq symmetric rows")
    assert load_experts(tmp_path, PREFIX)["down"].zero_point is None


def stacked(scheme, features=FEATURES, is_transposed=False):
    """As Transformers joins gate above up, each with its own scales."""
    apart, values = each_expert(scheme, features=features)
    tensors = {}
    for name, parts in {"gate_up_proj": APART[:2], "down_proj": APART[2:]}.items():
        for suffix in {each.split(".")[2] for each in apart}:
            joined = [
                torch.cat([apart[f"{each}.{part}.{suffix}"] for part in parts]) for each in range(EXPERTS)
            ]
            whole = torch.stack(joined)
            tensors[name + suffix.removeprefix("weight")] = whole.mT if is_transposed else whole
    return tensors, values


@pytest.mark.parametrize(
    ("scheme", "features", "is_transposed"),
    [
        ("bf16", 64, False),
        ("bf16", 64, True),
        ("bf16", 128, True),
        ("fp8", 256, False),
        ("fp8", 256, True),
        ("fp8", 96, False),
        ("fp8", 192, False),
        ("fp8 tensor", 64, False),
    ],
)
def test_stacked_experts(scheme, features, is_transposed, tmp_path):
    tensors, (gate, up, down) = stacked(scheme, features, is_transposed)
    write(tmp_path, tensors, SCHEMES[scheme].config)
    assert_holds(load_experts(tmp_path, PREFIX), torch.cat([gate, up], 1), down)
    assert_shares_add_up(tmp_path, 1 if features in (96, 192) else 2, gate, up, down)


def test_a_block_may_span_gate_and_up(tmp_path):
    tensors, (_, _, down) = stacked("fp8", 192)
    both = raggedmm.quantize(torch.randn(EXPERTS, 384, HIDDEN), "fp8_128x128")
    write(tmp_path, tensors | {"gate_up_proj": both.data, "gate_up_proj_scale_inv": both.scale}, FP8)
    assert_holds(load_experts(tmp_path, PREFIX), both.dequantize(torch.float32), down)


def test_each_expert_may_have_gate_and_up_in_one_matrix(tmp_path):
    tensors, (gate, up, down) = stacked("fp8")
    names = {name: re.sub("_proj", "_proj.weight", name) for name in tensors}
    apart = {f"{each}.{names[name]}": tensors[name][each] for name in tensors for each in range(EXPERTS)}
    assert_shares_add_up(write(tmp_path, apart, FP8), 2, gate, up, down)


def test_granite_s_names(tmp_path):
    tensors, (gate, up, down) = stacked("bf16")
    named = {"input_linear.weight": tensors["gate_up_proj"], "output_linear.weight": tensors["down_proj"]}
    write(tmp_path, named | {"router.layer.weight": torch.ones(EXPERTS, HIDDEN)})
    assert_holds(load_experts(tmp_path, PREFIX), torch.cat([gate, up], 1), down)


def test_only_one_rank_adds_the_bias_of_down(tmp_path, device):
    tensors, values = each_expert("gptq")
    biases = [torch.randn(each.shape[:2]).half() for each in values]
    for name, own in zip(APART, biases, strict=True):
        tensors |= {f"{expert}.{name}.bias": each for expert, each in enumerate(own)}
    assert_shares_add_up(write(tmp_path, tensors, gptq(64)), 4, *values, device, biases=biases)


def test_only_its_config_says_that_a_plain_gpt_oss_is_interleaved(tmp_path):
    tensors, (first, second, down) = stacked("bf16", is_transposed=True)
    both, bias, down_bias = (
        torch.cat([first, second], 1),
        torch.randn(EXPERTS, 512),
        torch.randn(EXPERTS, HIDDEN),
    )
    tensors |= {"gate_up_proj_bias": bias, "down_proj_bias": down_bias}
    write(tmp_path, tensors, model_type="gpt_oss")
    biases = bias[:, ::2], bias[:, 1::2], down_bias
    assert_shares_add_up(tmp_path, 2, both[:, ::2], both[:, 1::2], down, activation="gpt_oss", biases=biases)
    with pytest.raises(ValueError, match="down_proj_bias is there, expected none"):
        load_experts(write(tmp_path, tensors), PREFIX)


@pytest.mark.parametrize(
    ("names", "config", "keywords"),
    [
        (APART, {"hidden_act": "silu"}, {}),
        (APART, {"text_config": {"hidden_activation": "gelu_pytorch_tanh"}}, {"activation": "geglu_tanh"}),
        (APART, {"swiglu_limit": 10}, {"limit": 10}),
        (
            APART,
            {"swiglu_alpha": 1.5, "swiglu_limit": 7},
            {"activation": "gpt_oss", "alpha": 1.5, "limit": 7},
        ),
        (APART, {"hidden_act": "xielu"}, {"activation": "xielu"}),
        (APART[1:], {"mlp_hidden_act": "relu2"}, {"activation": "relu2"}),
        (APART[1:], {"hidden_act": "silu"}, {}),
    ],
)
def test_the_activation_is_the_config_s(names, config, keywords, tmp_path):
    loaded = load_experts(write(tmp_path, each_expert("bf16", names, features=8)[0], **config), PREFIX)
    assert {key: value for key, value in loaded.items() if key not in ("gate_up", "down")} == keywords


def test_projections_may_differ_and_modelopt_may_say_so_in_its_own_file(tmp_path):
    (first, values), (second, others) = each_expert("modelopt nvfp4"), each_expert("modelopt fp8")
    tensors = {name: each for name, each in first.items() if "down" not in name}
    write(tmp_path, tensors | {name: each for name, each in second.items() if "down" in name})
    layers = {f"{PREFIX}.0.{name}": {"quant_algo": "FP8" if "down" in name else "NVFP4"} for name in APART}
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_shares_add_up(tmp_path, 2, *values[:2], others[2])
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings).replace('"FP8"', '"NVFP4"'))
    with pytest.raises(
        ValueError, match=r"0\.down_proj\.weight looks like .* FP8, expected .*quant_algo='NVFP4'"
    ):
        load_experts(tmp_path, PREFIX)


@pytest.mark.parametrize(
    ("scheme", "quantization", "message"),
    [
        ("fp8", {"quant_method": "hqq"}, "quant_method is 'hqq', expected one of ('fp8',"),
        ("fp8", {"bits": 4}, "quant_method is missing"),
        ("fp8", "fp8", "quantization_config is 'fp8', expected an object"),
        ("fp8", FP8 | {"weight_block_size": [64, 64]}, "expected [4, 2], as "),
        ("fp8", FP8 | {"weight_block_size": "128"}, "weight_block_size is '128', expected two positive"),
        ("fp8", FP8 | {"expert_dtype": "fp4"}, "looks like Transformers FP8, expected what"),
        ("fp8", gptq(128), "0.gate_proj.weight looks like Transformers FP8, expected what"),
        ("bf16", FP8, "0.down_proj.weight is plain torch.bfloat16, expected codes"),
        ("gptq", None, "has no quantization_config, expected one"),
        ("gptq", gptq(32), "0.gate_proj.scales has shape [2, 256], expected [4, 256], as "),
        ("gptq", gptq("64"), "group_size is '64', expected an integer"),
        ("gptq", gptq(64, bits=8), "bits=8, group_size=64, sym=False for "),
        ("gptq", gptq(64, checkpoint_format="marlin"), "checkpoint_format='marlin'"),
        ("gptq", gptq(64, sym=True), "expected zero points of 8, as the config says"),
        ("gptq", SCHEMES["awq"].config, "0.gate_proj.scales has shape [2, 256], expected"),
        ("gptq symmetric rows", gptq(-1, sym=True, format="gptq_v2"), "0.gate_proj.qzeros holds 7, expected"),
        ("awq", SCHEMES["awq"].config | {"version": "gemv"}, "version='gemv'"),
        ("compressed int4", compressed(**INT4, symmetric=False), "0.gate_proj.weight_zero_point is missing"),
        ("compressed int4", compressed(**INT4 | {"num_bits": 8}), "has num_bits=8, type='int'"),
        (
            "compressed int4",
            compressed(**INT4) | {"transform_config": {"config_groups": {"R1": {}}}},
            "does not rotate activations",
        ),
    ],
)
def test_a_config_that_is_unknown_or_contradicts_the_tensors(scheme, quantization, message, tmp_path):
    write(tmp_path, each_expert(scheme, experts=1)[0], quantization)
    with pytest.raises(ValueError, match=re.escape(message)):
        load_experts(tmp_path, PREFIX)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_experts": 4}, r"has 3 experts, expected 4, as .*config.json says: expert 3 is missing"),
        ({"text_config": {"n_routed_experts": 2}}, "has 3 experts, expected 2"),
        ({"hidden_size": 64}, "has a hidden size of 128, expected 64"),
        ({"moe_intermediate_size": 64}, "has an intermediate size of 8, expected 64"),
    ],
)
def test_the_config_s_sizes_are_checked(config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_experts(write(tmp_path, each_expert("bf16", features=8)[0], **config), PREFIX)


@pytest.mark.parametrize(
    ("scheme", "start", "change", "message"),
    [
        ("gptq", "1.", None, "experts.1 is missing, expected every expert up to 2"),
        ("gptq", "2.up_proj.qzeros", None, "2.up_proj.qzeros is missing"),
        ("gptq", "2.up_proj.g_idx", torch.zeros_like, "2.up_proj.g_idx has groups of other sizes"),
        ("gptq", "2.up_proj.scales", torch.Tensor.float, "expected torch.float16 for every expert"),
        ("compressed int4", "0.up_proj.weight_shape", lambda shape: shape // 2, "holds [128, 64], expected"),
        ("modelopt fp8", "0.up_proj.weight_scale", None, "0.up_proj.weight_scale is missing"),
        ("modelopt nvfp4", "0.up_proj.weight_scale_2", None, "0.up_proj.weight_scale_2 is missing"),
    ],
)
def test_a_missing_or_damaged_tensor_is_named(scheme, start, change, message, tmp_path):
    tensors = each_expert(scheme)[0]
    own = {name: tensors.pop(name) for name in list(tensors) if name.startswith(start)}
    write(
        tmp_path,
        tensors | {name: change(each) for name, each in own.items() if change},
        SCHEMES[scheme].config,
    )
    with pytest.raises(ValueError, match=re.escape(message)):
        load_experts(tmp_path, PREFIX)


@pytest.mark.parametrize(
    ("scheme", "shard", "error", "message"),
    [
        ("fp8", (0, 4), ValueError, "multiples of 128: one of 64 would cut a block of"),
        ("gptq", (0, 8), ValueError, "multiples of 64: one of 32 would cut a block of"),
        ("bf16", (0, 3), ValueError, "intermediate size of 256, expected a number of ranks that divides it"),
        ("bf16", (2, 2), ValueError, "shard is (2, 2), expected (rank, ranks)"),
        ("bf16", 2, TypeError, "shard is 2, expected two integers"),
        ("bf16", (0.0, 2), TypeError, "expected two integers"),
    ],
)
def test_a_bad_shard_is_refused(scheme, shard, error, message, tmp_path):
    write_scheme(tmp_path, scheme, experts=1)
    with pytest.raises(error, match=re.escape(message)):
        load_experts(tmp_path, PREFIX, shard=shard)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_and_an_index_as_windows_saves_them(encoding, tmp_path):
    tensors, (gate, up, down) = each_expert("gptq")
    write(tmp_path, tensors)
    index = {"weight_map": {f"{PREFIX}.{name}": "model.safetensors" for name in tensors}}
    files = {"config.json": {"quantization_config": gptq(64.0)}, "model.safetensors.index.json": index}
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content, indent=2), encoding, newline="\r\n")
    with torch.device("meta"):
        loaded = load_experts(tmp_path, PREFIX)
    assert_holds(loaded, torch.cat([gate, up], 1), down)
    (tmp_path / "config.json").write_text("{,}", encoding)
    with pytest.raises(ValueError, match=r"config\.json cannot be read .*line 1 column 2.*, expected JSON"):
        load_experts(tmp_path, PREFIX)


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize(
    ("scheme", "share"),
    [("fp8", {"experts": range(0, 48, 2)}), ("awq", {}), ("gptq reordered", {}), ("bf16", {"shard": (1, 4)})],
    ids=str,
)
def test_loading_takes_little_more_memory_than_its_result(scheme, share, tmp_path):
    """The pages of the files count too."""
    one = each_expert(scheme, experts=1, hidden=1024, features=512)[0]
    tensors = {f"{expert}{name[1:]}": each for expert in range(48) for name, each in one.items()}
    write(tmp_path, tensors, SCHEMES[scheme].config)
    load_experts(tmp_path, PREFIX, experts=[0])  # pages in PyTorch's own code
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_bytes("VmHWM")
    except (OSError, AttributeError, TypeError):
        pytest.skip("needs a peak of memory that can be reset")
    loaded = load_experts(tmp_path, PREFIX, **share)
    peak = resident_bytes("VmHWM") - before
    result = sum(each.nbytes for each in tree_leaves(loaded) if each is not None)
    assert peak <= 1.2 * result
