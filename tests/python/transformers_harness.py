"""Runs Transformers' experts with two implementations, and records which gate raggedmm was asked for."""

import pytest
import raggedmm
import torch
from raggedmm.integrations.transformers import experts as integration
from tiny_models import ALPHA, EXPERTS, HIDDEN, IS_LATER_RELEASE, LIMIT, TOP_K

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCE = {FP32: 1e-4, FP16: 4e-3, BF16: 2e-2}
TOKENS = 37

SWIGLU = {"activation": "swiglu", "gate_up_order": "gate_first"}
GEGLU_TANH = SWIGLU | {"activation": "geglu_tanh"}
GPT_OSS = SWIGLU | {"activation": "gpt_oss", "alpha": ALPHA, "limit": LIMIT}
UNFUSED = {"activation": "callable"}
# Every other family has plain SwiGLU.
GATES = {
    "DeepseekV4": SWIGLU | {"limit": LIMIT},
    "DiffusionGemmaText": GEGLU_TANH,
    "Gemma4Text": GEGLU_TANH,
    "Glm5NextText": SWIGLU | {"limit": LIMIT},
    "GptOss": GPT_OSS | {"gate_up_order": "interleaved"},
    "HYV4": SWIGLU | {"limit": LIMIT},
    "MiniMaxM3VL": GPT_OSS,
    "NemotronH": {"activation": "relu2"},
    "OpenAIPrivacyFilter": GPT_OSS,
}
# The families that came after 5.17.
LATER_GATES = {
    "BailingHybrid": UNFUSED,
    "Beam": UNFUSED,
    "Ergo": {"activation": "relu2"},
    "HYV4VL": SWIGLU | {"limit": LIMIT},
    "Inkling2": UNFUSED,
    "Inkling2Loop": UNFUSED,
    "Step3p7": UNFUSED,
}


def assert_gate_of(family, gates):
    """A release that is later than these tables may have other families, and need only have run ours."""
    assert len(gates) == 1
    assert IS_LATER_RELEASE or gates[0] == (GATES | LATER_GATES).get(family, SWIGLU)


@pytest.fixture(autouse=True)
def gates(monkeypatch):
    """The gate of each call of the layer."""

    def record(layer, *arguments, **keywords):
        gate = {key: value for key, value in keywords.items() if not key.endswith(("bias", "offs"))}
        gates.append(gate if isinstance(gate["activation"], str) else gate | UNFUSED)
        return layer(*arguments, **keywords)

    gates = []
    raggedmm.register_transformers()
    monkeypatch.setattr(
        integration, "moe_experts", lambda *given, **named: record(raggedmm.moe_experts, *given, **named)
    )
    monkeypatch.setattr(
        integration, "grouped_mlp", lambda *given, **named: record(raggedmm.grouped_mlp, *given, **named)
    )
    return gates


def assert_rows_close(actual, expected, tolerance):
    """Compares named tensors. A row whose terms cancel is allowed the error of a typical row."""
    assert actual.keys() == expected.keys()
    for name in expected:
        ours, theirs = (each[name].detach().cpu().double() for each in (actual, expected))
        assert ours.shape == theirs.shape, name
        norms = theirs.norm(dim=-1)
        allowed = tolerance * norms.clamp(min=norms.square().mean().sqrt())
        excess = (ours - theirs).norm(dim=-1) / allowed
        assert (excess <= 1).all(), f"a row of {name} has {excess.max():.3g} times the error allowed"


def signs(*shape, seed):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(seed)).float()


def output_and_gradients(output, leaves):
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    upstream = signs(*output.shape, seed=1).to(output)
    gradients = torch.autograd.grad(output, list(leaves.values()), upstream, allow_unused=True)
    used = {name: each for name, each in zip(leaves, gradients, strict=True) if each is not None}
    return {"output": output, **used}


def routed_tokens():
    """Tokens, ids and router weights, all exact in BF16. The last expert gets no token."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.rand(TOKENS, EXPERTS - 1, generator=generator).topk(TOP_K).indices
    return signs(TOKENS, HIDDEN, seed=2), ids, torch.randint(2, 9, ids.shape, generator=generator) / 8


def run_experts(experts, implementation, x, ids, weights, forward=None):
    experts.config._experts_implementation = implementation
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    output = (experts if forward is None else forward)(x, ids, weights)
    assert output.dtype == x.dtype
    return output_and_gradients(output, {"x": x, "weights": weights, **dict(experts.named_parameters())})


def check_experts(experts, device, dtype=BF16, reference="eager", forward=None):
    """The reference runs in FP32 on the CPU."""
    x, ids, weights = routed_tokens()
    expected = run_experts(experts.to("cpu", FP32), reference, x, ids, weights)
    inputs = x.to(device, dtype), ids.to(device), weights.to(device, dtype)
    actual = run_experts(experts.to(device, dtype), "raggedmm", *inputs, forward)
    assert_rows_close(actual, expected, TOLERANCE[dtype])
