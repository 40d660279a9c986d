"""A tiny random-weight model of each family that Transformers' experts interface serves."""

import dataclasses
import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, VOCABULARY = 64, 40, 8, 2, 96
# Neither is any model's default, and many pre-activations lie beyond the limit.
ALPHA, LIMIT = 1.25, 2.25


def _discover():
    decorated = re.compile(r"^@use_experts_implementation\b.*?^class (\w+)", re.MULTILINE | re.DOTALL)
    return {
        name.removesuffix("Experts"): f"transformers.models.{path.parent.name}.{path.stem}"
        for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
        for name in decorated.findall(path.read_text(encoding="utf-8"))
    }


# Each family is named after its experts class, and maps to the module that defines it.
FAMILIES = _discover()
# Its experts do not take experts_implementation, but its block can be fused.
_MODULES = FAMILIES | {"Llama4Text": "transformers.models.llama4.modeling_llama4"}

# The newest release whose families have their settings here, and their gates in transformers_harness.py.
IS_LATER_RELEASE = Version(transformers.__version__) > Version("5.27.1")

# The model that holds a family's experts, unless that is its ForCausalLM or its TextModel.
_MODEL_CLASSES = {
    "DiffusionGemmaText": "DiffusionGemmaEncoderTextModel",
    "OpenAIPrivacyFilter": "OpenAIPrivacyFilterForTokenClassification",
    "Qwen3OmniMoeTalkerText": "Qwen3OmniMoeTalkerModel",
    "Qwen3OmniMoeThinkerText": "Qwen3OmniMoeThinkerTextModel",
}

# A config takes those of these settings that it has. With one layer the router's input does not depend on
# any experts, so two implementations route alike however close the scores are.
_SHARED_SETTINGS = {
    name: value
    for value, names in [
        (HIDDEN, "hidden_size moe_hidden_size"),
        (INTERMEDIATE, "intermediate_size moe_intermediate_size shared_intermediate_size"),
        (INTERMEDIATE, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
        (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
        (TOP_K, "num_experts_per_tok top_k_experts moe_k moe_topk"),
        (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
        (1, "num_hidden_layers n_group topk_group expert_layer_period"),
        (0, "first_k_dense_replace num_dense_layers moe_layer_start_index expert_layer_offset"),
        (0, "pad_token_id bos_token_id"),
        (4, "num_attention_heads num_key_value_heads index_n_heads linear_num_heads"),
        (4, "linear_num_key_heads linear_num_value_heads swa_num_attention_heads swa_num_key_value_heads"),
        (8, "qk_rope_head_dim qk_nope_head_dim"),
        (16, "head_dim v_head_dim swa_head_dim index_head_dim kv_lora_rank q_lora_rank o_lora_rank"),
        (16, "linear_head_dim linear_key_head_dim linear_value_head_dim"),
        (0.0, "router_jitter_noise"),
        (False, "use_mamba_kernels"),
        (None, "eos_token_id"),
        (["sparse"], "mlp_layer_types"),
    ]
    for name in names.split()
}

_GEMMA = {"layer_types": ["full_attention"], "global_head_dim": 16}


def _multimodal_rope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


_OWN_SETTINGS = {
    "DeepseekV4": {"mlp_layer_types": ["moe"]},
    "DiffusionGemmaText": _GEMMA,
    "Dots1": {"n_shared_experts": 1},
    "Ernie4_5_VLMoeMoe": {"moe_intermediate_size": [INTERMEDIATE, 24], **_multimodal_rope(3, 3, 2)},
    "Flint": {"mlp_only_layers": []},
    "Gemma4Text": {"enable_moe_block": True, **_GEMMA},
    "Glm4vMoeText": _multimodal_rope(2, 1, 1),
    "Glm5NextText": {"qk_rope_head_dim": 0},
    "GraniteMoeHybrid": {"layer_types": ["attention"]},
    "HYV4VL": _multimodal_rope(2, 1, 1),
    "Kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": []},
    "Lfm2Moe": {"layer_types": ["full_attention"]},
    "LongcatFlash": {
        "num_layers": 1,
        "head_dim": 8,
        "ffn_hidden_size": INTERMEDIATE,
        "expert_ffn_hidden_size": INTERMEDIATE,
        "zero_expert_num": 2,
    },
    "NemotronH": {"layers_block_type": ["moe"]},
    "Qwen3OmniMoeTalkerText": {"shared_expert_intermediate_size": INTERMEDIATE},
    "Step3p7": {"sliding_window": 8},
    "Zaya": {"num_experts_per_tok": 1},
}


def tiny_model(family, **settings):
    """An FP32 model on the CPU, with eager experts and the same weights every time."""
    if not IS_LATER_RELEASE:
        return _built(family, settings)
    try:
        model = _built(family, settings)
        model(input_ids=torch.ones(1, 4, dtype=torch.int64), use_cache=False)
        assert _experts_modules(model) or family not in FAMILIES
    except Exception as error:  # raggedmm has no part in this
        pytest.skip(f"{family} needs settings of its own: {error!r}")
    return model


def _built(family, settings):
    module = importlib.import_module(_MODULES[family])
    names = [
        name for ending in ("ForCausalLM", "TextModel") for name in module.__all__ if name.endswith(ending)
    ]
    model_class = getattr(module, _MODEL_CLASSES.get(family) or names[0])
    fields = {field.name for field in dataclasses.fields(model_class.config_class)}
    shared = {name: value for name, value in _SHARED_SETTINGS.items() if name in fields}
    config = model_class.config_class(
        **shared | _OWN_SETTINGS.get(family, {}) | settings,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    torch.manual_seed(0)
    model = model_class(config).eval()
    if hasattr(model, "codec_embedding"):  # The talker looks its tokens up in a table that it lacks.
        model.embed_tokens = model.codec_embedding
    for parameter in model.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=HIDDEN**-0.5)
    for experts in _experts_modules(model):
        _make_the_gate_matter(experts)
    return model


def tiny_experts(family, **settings):
    return _experts_modules(tiny_model(family, **settings))[0]


def _experts_modules(model):
    return [module for module in model.modules() if hasattr(module, "is_concatenated")]


@torch.no_grad()
def _make_the_gate_matter(experts):
    """For inputs of -1, 0 and 1, pre-activations are multiples of 0.5: exact in BF16, and never at LIMIT.

    So rounding cannot move one across the clamp, where the gradient jumps.
    """
    for name, parameter in experts.named_parameters():
        if name.endswith("bias"):
            parameter.copy_(torch.randint_like(parameter, -2, 3) / 2)
        elif name.endswith("up_proj"):
            parameter.copy_(torch.randint_like(parameter, -1, 2) / 2)
        else:
            parameter.copy_(parameter.bfloat16())
    for name, value in {"alpha": ALPHA, "limit": LIMIT}.items():
        for attribute in (name, f"swiglu_{name}"):
            if hasattr(experts, attribute):
                setattr(experts, attribute, value)
