"""from_pretrained on quantized checkpoints, against eager experts on the values that those hold."""

import copy
import json

import pytest
import raggedmm
import torch
import transformers
from checkpoint_harness import SCHEMES, as_bytes, write
from language_models import new_model, tokens
from raggedmm.integrations.transformers import fuse_blocks, quantize_experts
from safetensors.torch import load_file

BF16 = torch.bfloat16
# Every token takes every expert, so that no rounding changes a choice.
SIZES = {"num_hidden_layers": 1, "num_experts_per_tok": 4, "hidden_size": 128, "head_dim": 64}


def quantized_checkpoint(folder, scheme, model=None, change=lambda tensors: tensors):
    """Of attention and experts. Returns an FP32 model of the same values."""
    (model or new_model("qwen3_moe", "eager", moe_intermediate_size=64, **SIZES)).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    values = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensors = dict(values)
    for name in [
        name for name in values if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))
    ]:
        parts, values[name] = SCHEMES[scheme].store(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    reference = load(write(folder / "plain", values, prefix="", **config), torch.float32, "eager")
    write(folder, change(tensors), SCHEMES[scheme].config, prefix="", **config)
    return reference


def load(folder, dtype=BF16, implementation="raggedmm", **keywords):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation=implementation, attn_implementation="eager", **keywords
    )


def experts_of(model):
    return next(each for each in model.modules() if hasattr(each, "has_gate"))


def assert_computes(model, reference):
    with torch.no_grad(), raggedmm.record_launches() as launches:
        actual, expected = model(tokens().to(model.device)).logits.float().cpu(), reference(tokens()).logits
    assert launches
    assert (actual - expected).norm() < 0.025 * expected.norm()


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        ("compressed nvfp4", BF16),
        ("compressed int4", BF16),
        ("modelopt fp8", torch.float32),
        ("modelopt nvfp4", BF16),
        ("gptq reordered", torch.float16),
        ("awq", BF16),
    ],
    ids=str,
)
def test_experts_stay_quantized(scheme, dtype, tmp_path, device):
    reference = quantized_checkpoint(tmp_path, scheme)
    model, report = load(tmp_path, dtype, device_map=device, output_loading_info=True)
    assert not any(report.values())
    assert experts_of(model).quantized_down_proj().format == SCHEMES[scheme].format
    assert experts_of(model).down_proj.numel() == 0
    assert {each.dtype for each in model.parameters()} == {dtype}
    assert_computes(model, reference)
    assert bool(fuse_blocks(model).fused) == (dtype != torch.float32)
    assert_computes(model, reference)
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path / "again")
    assert_computes(model.dequantize(), reference)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Transformers' own FP8 modules then hold them")
def test_fp8_stays_quantized_without_a_gpu_unless_asked(tmp_path):
    config = transformers.MixtralConfig(
        vocab_size=48,
        intermediate_size=192,
        num_local_experts=4,
        num_attention_heads=2,
        num_key_value_heads=2,
        **SIZES,
    )
    reference = quantized_checkpoint(tmp_path, "fp8", transformers.AutoModelForCausalLM.from_config(config))
    model = load(tmp_path)
    assert experts_of(model).quantized_down_proj().format == "fp8_128x128"
    assert_computes(model, reference)


def test_gpt_oss(tmp_path, device):
    reference = new_model("gpt_oss", "eager", **SIZES).eval()
    experts, prefix = experts_of(reference), "model.layers.0.mlp.experts."
    for bias in (experts.gate_up_proj_bias, experts.down_proj_bias):
        bias.data.normal_()
    tensors = {name: each.bfloat16() for name, each in reference.state_dict().items()}
    for name in ("gate_up_proj", "down_proj"):
        codes = raggedmm.quantize(tensors.pop(prefix + name).mT, "mxfp4")
        getattr(experts, name).data = codes.dequantize(torch.float32).mT
        tensors[f"{prefix}{name}_blocks"] = codes.data.unflatten(2, (-1, 16))
        tensors[f"{prefix}{name}_scales"] = as_bytes(codes.scale)
    write(tmp_path, tensors, {"quant_method": "mxfp4"}, prefix="", **reference.config.to_dict())
    model = load(tmp_path).to(device)
    quantize_experts(model, "mxfp4")
    assert experts_of(model).quantized_gate_up_proj().format == "mxfp4"
    assert_computes(model, reference)
    assert model.generate(tokens()[:1].to(device), max_new_tokens=2, min_new_tokens=2).shape == (1, 18)
    plain = load(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert experts_of(plain).down_proj.dim() == 3


def test_quantize_experts_takes_options_and_a_format_for_the_rows():
    model = new_model("qwen3_moe", dtype=BF16)
    for keywords, message in [
        ({"group_size": 64}, "64"),
        ({"activation_format": "fp8_row"}, "goes with int4"),
    ]:
        with pytest.raises(ValueError, match=message):
            quantize_experts(model, "int4", **keywords)
        assert experts_of(model).gate_up_proj.dim() == 3
    quantize_experts(model, "mxfp4")
    before = model(tokens()).logits
    quantize_experts(model, "mxfp4", activation_format="fp8_1x128")
    assert 0 < (model(tokens()).logits - before).norm() < 0.2 * before.norm()


def test_scales_that_config_json_does_not_mention_are_read(tmp_path):
    reference = quantized_checkpoint(tmp_path, "modelopt fp8")
    (tmp_path / "config.json").write_text((tmp_path / "plain/config.json").read_text())
    assert_computes(load(tmp_path), reference)


def test_adapters_train_and_merge_over_reordered_columns(tmp_path):
    peft = pytest.importorskip("peft")
    reference = quantized_checkpoint(tmp_path, "gptq reordered")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model, reference = (
        peft.get_peft_model(each, copy.deepcopy(config)) for each in (load(tmp_path), reference)
    )
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(reference))
    assert_computes(model, reference)
    model(input_ids=tokens(), labels=tokens()).loss.backward()
    assert all(each.grad.any() for each in model.parameters() if each.requires_grad)
    merged = model.merge_and_unload().dequantize()
    merged.save_pretrained(tmp_path / "merged")
    assert_computes(load(tmp_path / "merged"), reference)


ATTENTION = "model.layers.0.self_attn.o_proj."


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda own: own | {ATTENTION + "pre_quant_scale": torch.ones(128)},
            "o_proj.pre_quant_scale is there",
        ),
        (
            lambda own: {name: own[name] for name in own if name != ATTENTION + "weight_scale"},
            "weight_scale is missing",
        ),
        (lambda own: {name: own[name] for name in own if ".3." not in name}, "has 3 experts of 128 by 64"),
        (
            lambda own: {name: own[name] for name in own if "experts" not in name},
            "down_proj is not in the checkpoint",
        ),
    ],
)
def test_what_would_load_wrongly_is_refused(change, message, tmp_path):
    quantized_checkpoint(tmp_path, "modelopt fp8", change=change)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_offloading_and_unknown_methods_are_refused_and_other_implementations_are_left_alone(tmp_path):
    quantized_checkpoint(tmp_path, "modelopt fp8")
    with pytest.raises(ValueError, match="device_map offloads to the disk"):
        load(tmp_path, device_map={"model": "disk", "lm_head": "cpu"}, offload_folder=tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("modelopt", "novel"))
    with pytest.raises(ValueError, match="quant_method is 'novel', expected one of"):
        load(tmp_path)
    assert experts_of(load(tmp_path, implementation="eager")).down_proj.dim() == 3
