"""PEFT's adapters on experts, inside the layer, against PEFT's own merged weights."""

import copy

import peft
import pytest
import raggedmm
import torch
from harness import assert_same
from language_models import FAMILIES, new_model, step, tokens
from raggedmm.integrations.transformers import experts as integration
from raggedmm.integrations.transformers import quantize_experts
from test_transformers_fp8 import fp8_model, tokens_for, values
from transformers_harness import assert_rows_close, output_and_gradients

BF16 = torch.bfloat16
TARGETS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture(autouse=True)
def ranks(monkeypatch):
    """Those of the adapters in each call of the layer."""

    def record(*arguments, **keywords):
        ranks.append(
            [keywords[name].a.shape[1] for name in ("gate_up_lora", "down_lora") if name in keywords]
        )
        return raggedmm.moe_experts(*arguments, **keywords)

    ranks = []
    monkeypatch.setattr(integration, "moe_experts", record)
    return ranks


def config(**fields):
    torch.manual_seed(2)
    defaults = {"r": 4, "target_modules": [], "target_parameters": TARGETS, "init_lora_weights": False}
    return peft.LoraConfig(**defaults | fields)


def adapted(model, **fields):
    return peft.get_peft_model(model, config(**fields))


def logits_of(model):
    with torch.no_grad():
        return {"logits": model(input_ids=tokens().to(next(model.parameters()).device)).logits}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"target_modules": ["q_proj"]}, [4, 4]),
        ({"use_rslora": True, "r": 3, "target_parameters": TARGETS[1:]}, [3]),
        ({"rank_pattern": {"down_proj": 7}}, [4, 7]),
    ],
    ids=str,
)
def test_a_step_is_peft_s_own(family, fields, expected, ranks, device):
    model = adapted(new_model(family, device=device), **fields)
    stock = adapted(new_model(family, "eager"), **fields)
    model.load_state_dict(stock.state_dict())
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_rows_close(step(model), step(stock), 1e-4)
    assert ranks == [expected] * 4


def test_several_adapters_are_summed_and_can_be_switched_off(ranks):
    results = []
    for implementation in ("raggedmm", "eager"):
        model = adapted(new_model("gpt_oss", implementation))
        model.add_adapter("second", config(r=2, lora_alpha=5))
        model.base_model.set_adapter(["default", "second"])
        results.append(step(model))
        with model.disable_adapter():
            assert_same(logits_of(model)["logits"], logits_of(new_model("gpt_oss", implementation))["logits"])
    assert_rows_close(*results, 1e-4)
    assert ranks[:4] == [[6, 6], [6, 6], [], []]


def test_a_batch_of_mixed_adapters_is_refused_as_ever():
    with pytest.raises(ValueError, match="mixed"):
        adapted(new_model("qwen3_moe")).eval()(input_ids=tokens(), adapter_names=["default", "__base__"])


def with_the_values_of(format, model):
    for module in (each for each in model.modules() if hasattr(each, "has_gate")):
        for weights in (module.gate_up_proj, module.down_proj):
            stored = weights.detach().mT if module.is_transposed else weights.detach()
            stored.copy_(raggedmm.quantize(stored, format).dequantize())
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("format", [None, "mxfp4", "fp8_128x128"])
def test_adapters_save_load_and_merge_with_stock_peft(family, format, tmp_path, ranks, device):
    # With every expert chosen, no rounding can change the routing.
    model, stock = (new_model(family, each, num_experts_per_tok=4) for each in ("raggedmm", "eager"))
    if format:
        quantize_experts(model, format)
        with_the_values_of(format, stock)
    model, tolerance = adapted(model).to(device), 0.05 if format else 1e-4
    model.save_pretrained(tmp_path)
    stock = peft.PeftModel.from_pretrained(stock, tmp_path, is_trainable=True, torch_device="cpu")
    assert_rows_close(step(model), step(stock), 2 * tolerance)
    assert ranks == [[4, 4]] * 2

    expected = logits_of(stock.merge_and_unload())
    assert_rows_close(logits_of(model), expected, tolerance)
    again = new_model(family, device=device, num_experts_per_tok=4)
    if format:
        quantize_experts(again, format)
    assert_rows_close(logits_of(peft.PeftModel.from_pretrained(again, tmp_path)), expected, tolerance)
    merged = model.merge_and_unload()
    assert_rows_close(logits_of(merged), expected, tolerance)
    assert merged.state_dict().keys() == new_model(family).state_dict().keys()


@pytest.mark.parametrize(
    "fields",
    [{"scheme": "static"}, {}, {"features": 64}, {"expert_dtype": "fp4", "scale_fmt": "ue8m0"}],
    ids=str,
)
def test_transformers_own_quantized_experts(fields, ranks, device):
    model, experts = fp8_model(device, **fields)
    plain = new_model(
        "qwen3_moe", "eager", hidden_size=256, moe_intermediate_size=fields.get("features", 128)
    )
    for name in ("gate_up_proj", "down_proj"):
        getattr(plain.model.layers[0].mlp.experts, name).data.copy_(values(experts, name))
    model, plain = adapted(model), adapted(plain)
    ours, stock = (each.base_model.model.model.layers[0].mlp.experts for each in (model, plain))
    ours.load_state_dict(
        {name: each for name, each in stock.state_dict().items() if "lora_" in name}, strict=False
    )

    x, ids, weights = tokens_for("cpu")
    expected = output_and_gradients(stock(x.float(), ids, weights), dict(stock.named_parameters()))
    found = output_and_gradients(ours(*tokens_for(device)), dict(ours.named_parameters()))
    assert_rows_close(found, expected, 0.04 if fields else 0.2)
    assert ranks == [[4, 4]]
    with pytest.raises(ValueError, match="is quantized, expected values to merge an adapter into"):
        model.merge_and_unload()


@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", None), ("gpt_oss", "mxfp4")])
def test_it_compiles_whole_and_once(family, format, monkeypatch, device):
    monkeypatch.setattr(integration, "moe_experts", raggedmm.moe_experts)
    torch.compiler.reset()
    model = new_model(family, device=device, num_hidden_layers=1)
    if format:
        quantize_experts(model, format)
    model = adapted(model)
    expected = step(copy.deepcopy(model))
    model.base_model.model.model.layers[0].mlp.compile(fullgraph=True, backend="aot_eager")
    assert_rows_close(step(model), expected, 1e-5)
    with torch.compiler.set_stance("fail_on_recompile"):
        step(model, 1)


def test_no_copy_of_the_experts_is_kept():
    model = adapted(new_model("qwen3_moe", dtype=BF16, hidden_size=256, moe_intermediate_size=128))
    experts, kept = model.base_model.model.model.layers[0].mlp.experts, []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        experts(*tokens_for("cpu"))
    own = {each.untyped_storage().data_ptr() for each in model.parameters()}
    assert sum(each.nbytes for each in kept if each.untyped_storage().data_ptr() not in own) < 40_000


def test_quantized_experts_are_smaller_and_keep_their_codes_when_the_model_is_cast():
    model = new_model("granitemoe", dtype=BF16)
    size = sum(each.nbytes for name, each in model.state_dict().items() if ".experts." in name)
    quantize_experts(model, "nvfp4")
    assert sum(each.nbytes for name, each in model.state_dict().items() if ".experts." in name) < 0.3 * size
    expected = logits_of(model)["logits"]
    assert_same(logits_of(model.float().bfloat16())["logits"], expected)
    with pytest.raises(RuntimeError, match="size mismatch"):
        new_model("granitemoe").load_state_dict(model.state_dict(), strict=False)


def test_a_model_that_cannot_be_quantized_is_left_as_it_was():
    with pytest.raises(ValueError, match="has no experts that run on raggedmm"):
        quantize_experts(new_model("qwen3_moe", "eager"))
    model = new_model("qwen3_moe", moe_intermediate_size=24)
    with pytest.raises(ValueError, match=r"down_proj holds values .* multiple of 32"):
        quantize_experts(model)
    assert model.model.layers[0].mlp.experts.gate_up_proj.shape == (4, 48, 64)
    quantize_experts(model, "fp8_row")
    with pytest.raises(ValueError, match="is already quantized"):
        quantize_experts(model)
