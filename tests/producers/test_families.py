"""A quantized checkpoint of every family of Transformers keeps its codes, and computes their values."""

import json
import re

import pytest
import raggedmm
import torch
from checkpoint_harness import SCHEMES, write
from raggedmm._quant.checkpoint.files import Files
from raggedmm._quant.checkpoint.survey import layer_prefixes
from raggedmm.integrations.transformers.modules import experts_in
from safetensors.torch import load_file
from tiny_models import FAMILIES, VOCABULARY, tiny_model

raggedmm.register_transformers()


def load(model, folder, implementation):
    keywords = {"experts_implementation": implementation, "attn_implementation": "eager"}
    return type(model).from_pretrained(folder, dtype=torch.float32, **keywords)


def quantized(tensors):
    """Every expert and attention projection, with a scale for each row. Also the values that they hold."""
    stored, values = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        is_stack = tensor.dim() == 3 and re.search(r"\bexperts\.|(in|out)put_linear", name)
        if is_stack or (
            tensor.dim() == 2 and re.search(r"(experts\.\d+\.\w+|self_attn\.o_proj)\.weight$", name)
        ):
            codes = raggedmm.quantize(tensor, "fp8_tensor")
            values[name] = codes.dequantize(torch.float32)
            stored |= {name: codes.data, f"{name}_scale": codes.scale}
    return stored, values


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_every_family(family, tmp_path):
    original = tiny_model(family)
    if is_talker := hasattr(original, "codec_embedding"):  # tiny_model lends it a table
        del original.embed_tokens
    original.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    stored, values = quantized(load_file(tmp_path / "model.safetensors"))
    reference = load(original, write(tmp_path / "plain", values, prefix="", **config), "eager")
    folder = write(tmp_path / "quantized", stored, SCHEMES["modelopt fp8"].config, prefix="", **config)
    model = load(original, folder, "raggedmm")
    assert all(each.quantized_down_proj().format == "fp8_row" for each in experts_in(model))
    if is_talker:
        model.embed_tokens, reference.embed_tokens = model.codec_embedding, reference.codec_embedding
    tokens = torch.randint(1, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
    actual, expected = (each(input_ids=tokens, use_cache=False)[0] for each in (model, reference))
    assert (actual - expected).norm() < 0.01 * expected.norm()

    # With no model to ask, load_experts must find the gate in the config. Large inputs reach its limits.
    loaded = raggedmm.load_experts(folder, layer_prefixes(Files(folder))[0])
    eager = next(each for each in reference.modules() if hasattr(each, "has_gate"))
    x, ids = 8 * torch.randn(8, loaded["down"].shape[1]).bfloat16(), torch.arange(8)[:, None]
    expected = eager(x.float(), ids, torch.ones(8, 1))
    assert (raggedmm.moe_experts(x, ids, None, **loaded) - expected).norm() < 0.015 * expected.norm()
