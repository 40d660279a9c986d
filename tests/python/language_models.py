"""Tiny language models for the tests of training, and a step of one."""

import raggedmm
import torch
import transformers

raggedmm.register_transformers()
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32, "head_dim": 16},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "sliding_window": 8},
    "granitemoe": {"num_local_experts": 4},
}
VOCABULARY = 48


def new_model(family, implementation="raggedmm", device="cpu", dtype=torch.float32, **fields):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_experts_per_tok": 2,
        "use_cache": False,
    }
    config = transformers.AutoConfig.for_model(
        family, initializer_range=0.1, **sizes | FAMILIES[family] | fields
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation, attn_implementation="eager"
    )
    return model.to(device, dtype).train()


def tokens(seed=0, sequences=2):
    return torch.randint(VOCABULARY, (sequences, 16), generator=torch.Generator().manual_seed(seed))


def loss_of(model, seed=0):
    ids = tokens(seed).to(next(model.parameters()).device)
    return model(input_ids=ids, labels=ids).loss


def gradients_of(model):
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def step(model, seed=0):
    loss = loss_of(model, seed)
    loss.backward()
    return {"loss": loss.detach()[None]} | gradients_of(model)
