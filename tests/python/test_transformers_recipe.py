"""set_recipe, against the same models in BF16."""

import copy

import pytest
import raggedmm
import torch
from harness import watching_casts
from raggedmm import MXFP8, BlockFP8
from raggedmm.integrations.transformers import accumulate_in_place, fuse_blocks, quantize_experts, set_recipe
from test_transformers_models import token_ids
from tiny_models import tiny_model

BF16 = torch.bfloat16


def new_model(family, device, **settings):
    raggedmm.register_transformers()
    model = tiny_model(family, num_hidden_layers=1, **settings).to(device)
    model.set_experts_implementation("raggedmm")
    return model


def step(model):
    """The experts' gradients, and whether any weight was cast."""
    ids = token_ids(model.device)
    model.zero_grad()
    with watching_casts() as cast, torch.autocast(model.device.type, BF16):
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    gradients = [each.grad.clone() for name, each in model.named_parameters() if ".experts." in name]
    return gradients, cast.called


@pytest.mark.parametrize(
    ("family", "dtype", "prepare", "recipe"),
    [
        ("Qwen3Moe", torch.float32, None, BlockFP8),
        ("GptOss", BF16, accumulate_in_place, BlockFP8),
        ("DeepseekV3", BF16, fuse_blocks, BlockFP8),
        ("NemotronH", BF16, None, BlockFP8),
        ("Qwen3Moe", BF16, fuse_blocks, MXFP8),
    ],
)
def test_the_switch_goes_both_ways_and_follows_a_copy(family, dtype, prepare, recipe, device):
    settings = {"moe_intermediate_size": 32} if recipe is MXFP8 else {}
    model = new_model(family, device, **settings).to(dtype)
    names = list(model.state_dict())
    if prepare:
        prepare(model)
    expected, has_casts = step(model)
    assert expected
    assert not has_casts

    set_recipe(model, recipe(cache_weights=True))
    for each in (model, copy.deepcopy(model)):
        found, has_casts = step(each)
        assert has_casts
        for gradient, wanted in zip(found, expected, strict=True):
            assert 0 < (gradient - wanted).norm() < wanted.norm() / 6
    assert list(model.state_dict()) == names

    set_recipe(model, None)
    assert all(map(torch.equal, step(model)[0], expected))


def test_what_would_not_train_in_fp8_is_refused():
    model = new_model("Qwen3Moe", "cpu").to(BF16)
    with pytest.raises(TypeError, match="recipe is str"):
        set_recipe(model, "fp8")
    with pytest.raises(ValueError, match="raggedmm"):
        set_recipe(tiny_model("Qwen3Moe"), BlockFP8())
    set_recipe(model, BlockFP8())
    quantize_experts(model, "fp8_row")
    with pytest.raises(ValueError, match="recipe is given and gate_up is already quantized"):
        step(model)
