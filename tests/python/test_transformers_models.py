"""Whole models of Transformers with raggedmm's experts, against the same with eager ones."""

import pytest
import torch
import transformers
from tiny_models import FAMILIES, VOCABULARY, tiny_model
from transformers_harness import (
    BF16,
    FP32,
    GATES,
    SWIGLU,
    TOLERANCE,
    assert_gate_of,
    assert_rows_close,
    output_and_gradients,
)
from transformers_harness import gates as gates


def token_ids(device):
    return torch.randint(1, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0)).to(device)


def run_model(model, implementation, forward=None):
    model.set_experts_implementation(implementation)
    output = (model if forward is None else forward)(input_ids=token_ids(model.device), use_cache=False)[0]
    return output_and_gradients(output, dict(model.named_parameters()))


def assert_models_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    assert any(name.endswith("experts.down_proj") for name in expected)
    assert_rows_close({"output": actual.pop("output")}, {"output": expected.pop("output")}, tolerance)
    # Some gradients, such as that of a bias before a softmax, are nothing but rounding.
    norms = {name: gradient.float().norm() for name, gradient in expected.items()}
    floor = 0.05 * torch.stack(list(norms.values())).median()
    for name, gradient in expected.items():
        assert (actual[name] - gradient).float().norm() <= tolerance * max(norms[name], floor), name


@pytest.mark.parametrize("family", FAMILIES)
def test_every_familys_model_matches(device, gates, family):
    model = tiny_model(family).to(device)
    with torch.backends.cudnn.flags(enabled=False):  # It would run some families' convolutions in TF32.
        expected = run_model(model, "eager")
        assert not gates
        assert_models_close(run_model(model, "raggedmm"), expected, 1e-3)
    assert_gate_of(family, gates)


def test_a_model_under_autocast(device, gates):
    model = tiny_model("Qwen3Moe").to(device)
    forward = torch.autocast(device, BF16)(model.forward)
    actual, expected = (run_model(model, name, forward) for name in ("raggedmm", "eager"))
    assert_models_close(actual, expected, 2 * TOLERANCE[BF16])
    assert gates == [SWIGLU]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_changes_no_bit_of_the_experts_gradients(device, gates, use_reentrant):
    def gradients():
        model.zero_grad()
        model(input_ids=token_ids(device), labels=token_ids(device), use_cache=False).loss.backward()
        return [parameter.grad for parameter in model.model.layers[0].mlp.experts.parameters()]

    model = tiny_model("GptOss").to(device, BF16).train()
    model.set_experts_implementation("raggedmm")
    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    torch.testing.assert_close(gradients(), expected, rtol=0, atol=0)
    assert gates == 3 * [GATES["GptOss"]]


@pytest.mark.slow
def test_a_compiled_model(device, gates):
    torch.compiler.reset()
    model = tiny_model("Qwen3Moe").to(device)
    actual = run_model(model, "raggedmm", torch.compile(model, fullgraph=True, backend="aot_eager"))
    assert_models_close(actual, run_model(model, "eager"), 1e-3)
    assert gates == [SWIGLU]


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_generate_from_a_checkpoint(device, gates, tmp_path, family, dtype):
    def logits(implementation):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, dtype=dtype, attn_implementation="eager", experts_implementation=implementation
        ).to(device)
        result = model.generate(
            token_ids(device)[:1],
            max_new_tokens=steps,
            # Both runs continue with the same tokens, whichever of two close logits is the larger.
            prefix_allowed_tokens_fn=lambda _, tokens: [len(tokens)],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return {"logits": torch.stack(result.logits)}

    steps = 5
    tiny_model(family).save_pretrained(tmp_path)
    assert_rows_close(logits("raggedmm"), logits("eager"), 2 * TOLERANCE[dtype])
    assert [gate["activation"] for gate in gates] == steps * [GATES.get(family, SWIGLU)["activation"]]
