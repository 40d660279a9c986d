"""raggedmm in Transformers' registry of FP8 experts, against its own plain experts on the same values."""

import re

import pytest
import raggedmm
import torch
from harness import assert_same
from layer_harness import TOLERANCES, assert_rows_close
from quantized_harness import E8M0, values_of
from raggedmm.integrations.transformers import experts as integration
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Qwen3MoeConfig
from transformers.integrations.finegrained_fp8 import FP8Experts, replace_with_fp8_linear

raggedmm.register_transformers()
EXPERTS, HIDDEN = 4, 256


def fp8_model(device, features=128, block=(128, 128), scheme="dynamic", scale_fmt="float", **fields):
    config = Qwen3MoeConfig(
        vocab_size=32, num_hidden_layers=1, hidden_size=HIDDEN, num_attention_heads=2, num_key_value_heads=2,
        moe_intermediate_size=features, num_experts=EXPERTS, num_experts_per_tok=2, **fields,
    )  # fmt: skip
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="raggedmm")
    quantization = FineGrainedFP8Config(
        activation_scheme=scheme, weight_block_size=block, scale_fmt=scale_fmt
    )
    quantization.expert_dtype = fields.get("expert_dtype", "fp8")  # where later releases look for it
    replace_with_fp8_linear(model, ["lm_head", ".*self_attn.*"], quantization)
    experts = model.model.layers[0].mlp.experts.to_empty(device="cpu").requires_grad_(False)
    assert isinstance(experts, FP8Experts)
    for name, parameter in experts.named_parameters():
        if parameter.dtype == torch.int8:
            parameter.random_(-128, 128)
        else:
            parameter.copy_(
                (1 + 3 * torch.rand(parameter.shape)) / 64
                if "scale" in name
                else torch.randn(parameter.shape)
            )
    return model.to(device), experts


def values(experts, name):
    data, scale = getattr(experts, name).cpu(), getattr(experts, f"{name}_scale_inv").cpu()
    if data.dtype == torch.int8:
        return values_of(raggedmm.QuantizedTensor(data.view(torch.uint8), scale, "mxfp4"))
    for dim in (1, 2):
        scale = scale.float().repeat_interleave(data.shape[dim] // scale.shape[dim], dim)
    return data.double() * scale


@pytest.mark.parametrize(
    ("fields", "activation", "activation_format"),
    [
        ({}, "swiglu", "fp8_1x128"),
        ({"scale_fmt": "ue8m0"}, "swiglu", "fp8_1x128"),
        ({"scheme": "static"}, "swiglu", None),
        ({"block": None}, "swiglu", "fp8_row"),
        ({"features": 64}, "swiglu", None),
        ({"block": (1, 32), "scale_fmt": "ue8m0"}, "swiglu", None),
        ({"expert_dtype": "fp4", "scale_fmt": "ue8m0", "swiglu_limit": 2.0}, "swiglu", None),
        ({"swiglu_alpha": 1.5, "swiglu_limit": 2.0}, "gpt_oss", "fp8_1x128"),
        ({"hidden_act": "gelu"}, "geglu", "fp8_1x128"),
    ],
    ids=str,
)
def test_every_kind_of_fp8_experts(fields, activation, activation_format, device, monkeypatch):
    experts = fp8_model(device, **fields)[1]
    calls = []
    monkeypatch.setattr(
        integration,
        "moe_experts",
        lambda *given, **keywords: calls.append(keywords) or raggedmm.moe_experts(*given, **keywords),
    )
    x, ids, weights = torch.randn(20, HIDDEN).bfloat16(), torch.randint(EXPERTS, (20, 2)), torch.rand(20, 2)
    pre = torch.einsum("th,tkih->tki", x.double(), values(experts, "gate_up_proj")[ids])
    expected = torch.einsum(
        "tki,tkhi,tk->th", experts._apply_gate(pre), values(experts, "down_proj")[ids], weights.double()
    )
    actual = experts(x.to(device), ids.to(device), weights.to(device))
    assert_rows_close(actual, expected, 0.08 if activation_format else TOLERANCES[torch.bfloat16])
    assert [(each["activation"], each.get("activation_format")) for each in calls] == [
        (activation, activation_format)
    ]


def test_a_whole_model_generates_and_trains_its_router(device):
    model, experts = fp8_model(device)
    experts.requires_grad_(True)  # as Transformers leaves them
    tokens = torch.arange(6, device=device)[None]
    assert model.generate(tokens, max_new_tokens=3, min_new_tokens=3).shape == (1, 9)
    model(tokens, labels=tokens).loss.backward()
    assert model.model.layers[0].mlp.gate.weight.grad.abs().sum() > 0
    assert experts.down_proj.grad is None


@pytest.mark.slow
def test_compile(device):
    experts = fp8_model(device)[1]
    inputs = [
        each.to(device)
        for each in (torch.randn(5, HIDDEN).bfloat16(), torch.randint(EXPERTS, (5, 2)), torch.rand(5, 2))
    ]
    assert_same(torch.compile(experts, fullgraph=True, backend="aot_eager")(*inputs), experts(*inputs))


def test_other_blocks_are_refused():
    experts = fp8_model("cpu", block=(64, 64))[1]
    with pytest.raises(ValueError, match=re.escape("scales in blocks of (64, 64), expected FP8 with")):
        experts(torch.ones(1, HIDDEN), torch.zeros(1, 2, dtype=torch.int64), torch.ones(1, 2))


def tokens_for(device):
    torch.manual_seed(1)
    x, ids, weights = torch.randn(20, HIDDEN).bfloat16(), torch.randint(EXPERTS, (20, 2)), torch.rand(20, 2)
    return x.to(device), ids.to(device), weights.to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, E8M0, torch.uint8], ids=str)
@pytest.mark.parametrize(
    ("features", "are_apart"), [*[(each, True) for each in (48, 96, 128, 192, 224, 320, 704)], (192, False)]
)
def test_blocks_lie_where_the_checkpoint_had_them(features, are_apart, dtype, device):
    """Transformers joins the codes and the scales of gate and up, if the checkpoint has those apart."""

    def drawn(rows, columns):
        codes = torch.randn(EXPERTS, rows, columns).to(torch.float8_e4m3fn)
        scale = 2.0 ** torch.randint(-6, -2, (EXPERTS, -(-rows // 128), -(-columns // 128)))
        stored = scale.to(E8M0).view(dtype) if dtype.itemsize == 1 else scale.to(dtype)
        return codes, stored, values_of(raggedmm.QuantizedTensor(codes, scale, "fp8_128x128"))

    experts, dense = fp8_model("cpu", features, scheme="static")[1], {}
    for name, parts in {
        "gate_up_proj": [drawn(features, HIDDEN) for _ in range(2)]
        if are_apart
        else [drawn(2 * features, HIDDEN)],
        "down_proj": [drawn(HIDDEN, features)],
    }.items():
        codes, scale, dense[name] = (torch.cat(each, 1) for each in zip(*parts, strict=True))
        setattr(experts, name, torch.nn.Parameter(codes, requires_grad=False))
        setattr(experts, f"{name}_scale_inv", torch.nn.Parameter(scale, requires_grad=False))
    x, ids, weights = tokens_for("cpu")
    expected = raggedmm.moe_experts(x.float(), ids, weights, *[each.float() for each in dense.values()])
    for experts.activation_scheme, tolerance in (("static", TOLERANCES[torch.bfloat16]), ("dynamic", 0.08)):
        assert_rows_close(experts.to(device)(*tokens_for(device)), expected, tolerance)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("activation_scheme", "per_group"),
        ("is_transposed", True),
        ("has_smoothing", True),
        ("down_proj_bias", torch.nn.Parameter(torch.ones(EXPERTS, HIDDEN))),
    ],
)
def test_what_fp8_experts_may_gain_is_refused(name, value):
    experts = fp8_model("cpu")[1]
    setattr(experts, name, value)
    with pytest.raises(ValueError, match=f"FP8Experts has .*{name}"):
        experts(*tokens_for("cpu"))


def test_a_parametrization_of_the_codes_is_refused():
    experts = fp8_model("cpu")[1]
    torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", torch.nn.Identity())
    with pytest.raises(ValueError, match=r"parametrization on the codes of down_proj"):
        experts(*tokens_for("cpu"))
