"""A whole vLLM engine, with its own process, compiler and CUDA graphs, on a small random model."""

import pytest
import torch
from engine_harness import on_gpu
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from vllm import LLM, SamplingParams

pytestmark = on_gpu


@pytest.mark.timeout(600)
def test_it_generates_what_transformers_does(tmp_path, monkeypatch, capfd):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 8, "num_experts_per_tok": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
    # Every expert is chosen, so no near tie can part the two.
    config = Qwen3MoeConfig(vocab_size=512, num_hidden_layers=2, initializer_range=0.08, **sizes, **heads)
    model = Qwen3MoeForCausalLM(config).bfloat16()
    model.save_pretrained(tmp_path)
    monkeypatch.setenv("RAGGEDMM_VLLM", "1")
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "0")
    engine = LLM(
        str(tmp_path),
        skip_tokenizer_init=True,
        max_model_len=128,
        max_num_seqs=4,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=2**26,
        attention_backend="TRITON_ATTN",
    )
    prompts = [{"prompt_token_ids": torch.randint(512, (length,)).tolist()} for length in (5, 40, 17)]
    results = engine.generate(
        prompts, SamplingParams(temperature=0, max_tokens=8, logprobs=0, detokenize=False)
    )
    assert "raggedmm runs 16-bit experts" in "".join(capfd.readouterr())
    for result in results:
        (new,) = result.outputs
        with torch.no_grad():
            logits = model.float()(torch.tensor([[*result.prompt_token_ids, *new.token_ids[:-1]]])).logits
        expected = logits[0, -len(new.token_ids) :].log_softmax(1).gather(1, torch.tensor([new.token_ids]).T)
        found = [each[token].logprob for each, token in zip(new.logprobs, new.token_ids, strict=True)]
        torch.testing.assert_close(torch.tensor(found), expected[:, 0], atol=0.15, rtol=0)
