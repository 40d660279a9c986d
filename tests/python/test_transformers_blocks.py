"""Whole blocks of Transformers as one call of moe_block, against the same models with eager experts."""

import copy
import functools
import inspect
import pickle
import sys
import textwrap

import peft
import pytest
import raggedmm
import torch
import transformers
from raggedmm.integrations.transformers import (
    accumulate_in_place,
    blocks,
    fuse_blocks,
    quantize_experts,
    unfuse_blocks,
)
from test_transformers_fp8 import fp8_model
from test_transformers_models import assert_models_close, token_ids
from tiny_models import EXPERTS, FAMILIES, HIDDEN, IS_LATER_RELEASE, LIMIT, tiny_model
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from transformers_harness import BF16, FP32, TOLERANCE, assert_rows_close, output_and_gradients, signs

UNKNOWN = "runs code that raggedmm does not know"
TWO_GATES = "do not have one activation"
FUSED = {
    "Afmoe", "AXK1", "Cohere2Moe", "DeepseekOcr2Text", "DeepseekV2", "DeepseekV3", "DeepseekV32",
    "DeepseekV4", "Dots1", "ExaoneMoe", "FlexOlmo", "Glm4Moe", "Glm4MoeLite", "Glm4vMoeText", "Glm5NextText",
    "GlmMoeDsa", "GptOss", "GraniteMoe", "GraniteMoeHybrid", "GraniteMoeShared", "GraniteMoeSWA",
    "HunYuanMoEV1", "HYV3", "Jamba", "KimiLinear", "Laguna", "Llama4Text", "Mellum", "MiMoV2Flash", "MiniMax",
    "MiniMaxM2", "MiniMaxM3VL", "Mistral4", "Mixtral", "NemotronH", "Olmoe", "OpenAIPrivacyFilter",
    "Qwen2Moe", "Qwen3_5Moe", "Qwen3Moe", "Qwen3Next", "Qwen3OmniMoeTalkerText", "Qwen3OmniMoeThinkerText",
    "Qwen3VLMoeText", "Qwen4ExpText", "SolarOpen",
    # After 5.17.
    "Aria", "Beam", "Dots3Note", "Flint", "LaraMini", "MiniCPM5Moe", "MistralLarge4Text", "Qwen4MoeText",
    "UnlimitedOcrText",
}  # fmt: skip
REFUSED = {
    "AXK2": "num_group=4",
    "DiffusionGemmaText": UNKNOWN,
    "Ernie4_5_Moe": "floor",
    "Ernie4_5_VLMoeMoe": "floor",
    "Gemma4Text": UNKNOWN,
    "HYV4": TWO_GATES,
    "Inkling": "weights the shared experts",
    "Lfm2Moe": "norm_topk_prob=True",
    "Phimoe": "two rounds",
    "Zaya": "an MLP",
    # After 5.17.
    "Ergo": "followed by a norm",
    "HYV4VL": TWO_GATES,
    **dict.fromkeys(("BailingHybrid", "Inkling2", "Inkling2Loop", "Kolibri1", "Kolibri1_1"), UNKNOWN),
    **dict.fromkeys(("LongcatFlash", "MuseSpark", "Step3p7"), UNKNOWN),
}
# No default hides a term: a scale of 1, a single group, or a limit that nothing reaches.
TELLING = {"num_group": 4, "topk_group": 2, "top_k": 3, "limit": LIMIT, "swiglu_limit": LIMIT}
TELLING |= {"routed_scaling_factor": 1.5, "router_scaling_factor": 1.5, "route_scale": 1.5}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The names of the keywords of each call of moe_block."""

    def record(x, **keywords):
        calls.append(list(keywords))
        return raggedmm.moe_block(x, **keywords)

    calls = []
    monkeypatch.setattr(blocks, "moe_block", record)
    return calls


def block_of(model):
    return next(each for each in model.modules() if "experts" in dict(each.named_children()))


def new_model(family, device="cpu", **settings):
    model = tiny_model(family, **settings)
    block = block_of(model)
    for module in (block, *(each for each in block.children() if each is not block.experts)):
        for name, value in TELLING.items():
            # PhiMoE's and Zaya's code fixes k, and a router without groups is a case of its own.
            is_fixed = (name == "top_k" and family in REFUSED) or (
                name == "num_group" and "n_group" in settings
            )
            if hasattr(module, name) and not is_fixed:
                setattr(module, name, value)
        if hasattr(module, "swiglu_alpha"):
            module.swiglu_alpha = block.experts.swiglu_alpha
    for name, tensor in block.state_dict().items():
        if name.endswith(("_correction_bias", "expert_bias", "router.bias")):
            tensor.normal_(std=0.2)
    return model.to(device)


def fuse(model):
    if model.config.model_type != "llama4_text":
        model.set_experts_implementation("raggedmm")
    return fuse_blocks(model)


def step(model, forward=None):
    """The outputs, and the gradients of a sum to which each of them contributes."""
    ids = token_ids(model.device)
    labels = {"labels": ids} if type(model).__name__.endswith("CausalLM") else {}
    # Granite's own loss fails in 5.17, if it is asked for the logits that it does not record.
    records = "router_logits" in model.can_record_outputs
    forward = model if forward is None else forward
    output = forward(input_ids=ids, use_cache=False, output_router_logits=records, **labels)
    results = {name: output.get(name) for name in ("logits", "last_hidden_state", "loss", "aux_loss")}
    results |= {f"router {index}": each for index, each in enumerate(output.get("router_logits") or ())}
    results = {name: torch.atleast_1d(each) for name, each in results.items() if torch.is_tensor(each)}
    joined = torch.cat(
        [each.flatten().float() * (30 if "loss" in name else 1) for name, each in results.items()]
    )
    leaves = {name: each for name, each in model.named_parameters() if each.requires_grad}
    total = joined @ signs(len(joined), seed=3).add(0.5).to(joined)
    gradients = torch.autograd.grad(total, list(leaves.values()), allow_unused=True)
    used = {name: each for name, each in zip(leaves, gradients, strict=True) if each is not None}
    return results, {"output": joined, **used}


def assert_steps_close(actual, expected, tolerance=1e-3):
    assert {name: each.dtype for name, each in actual[0].items()} == {
        name: each.dtype for name, each in expected[0].items()
    }
    assert_rows_close(actual[0], expected[0], tolerance)
    assert_models_close(actual[1], expected[1], tolerance)


def check_family(model, reason, calls):
    with torch.backends.cudnn.flags(enabled=False):  # It would run some families' convolutions in TF32.
        expected = step(model)
        report = fuse(model)
        assert_steps_close(step(model), expected)
    assert len(calls) == len(report.fused)
    assert report.fused or report.refused
    if not IS_LATER_RELEASE:  # which may have changed any block, and need only be right
        assert len(report.fused) == (reason is None), report.refused
        assert all(reason in each for each in report.refused.values()), report.refused
    return expected[0]


def require_fused(model):
    if (refused := fuse(model).refused) and IS_LATER_RELEASE:
        pytest.skip(f"this release has changed the block: {refused}")
    assert not refused
    return model


def test_every_family_is_listed():
    assert not FUSED & REFUSED.keys()
    assert IS_LATER_RELEASE or FAMILIES.keys() <= FUSED | REFUSED.keys()


@pytest.mark.parametrize("family", [*FAMILIES, "Llama4Text"])
def test_every_family_matches(device, calls, family):
    results = check_family(new_model(family, device), REFUSED.get(family), calls)
    assert family not in ("Mixtral", "Qwen3Moe", "GptOss") or {"aux_loss", "router 0"} <= results.keys()


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("Qwen3Moe", {"norm_topk_prob": True}, None),
        ("Qwen3Moe", {"hidden_act": "mish"}, None),
        ("DeepseekV2", {"topk_method": "group_limited_greedy"}, None),
        ("DeepseekV3", {"norm_topk_prob": False}, None),
        ("AXK2", {"n_group": None, "topk_group": None}, None),
        ("Cohere2Moe", {"num_shared_experts": 1, "shared_expert_combination_strategy": "average"}, None),
        (
            "Cohere2Moe",
            {
                "num_shared_experts": 1,
                "shared_expert_combination_strategy": "sum",
                "expert_selection_fn": "sigmoid",
            },
            None,
        ),
        ("Lfm2Moe", {"norm_topk_prob": False}, None),
        ("Lfm2Moe", {"norm_topk_prob": False, "use_expert_bias": False}, None),
        ("Qwen2Moe", {"hidden_act": "mish"}, TWO_GATES),
        ("DeepseekV2", {"mlp_bias": True}, "gate_proj has a bias"),
        ("DeepseekV4", {"scoring_func": "sigmoid"}, f"score_fn {UNKNOWN}"),
        ("Laguna", {"moe_router_logit_softcapping": 1.0}, "softcapping=1.0"),
        ("NemotronH", {"moe_latent_size": 32}, f"fc1_latent_proj {UNKNOWN}"),
    ],
    ids=str,
)
def test_settings_that_change_the_formula(device, calls, family, settings, reason):
    check_family(new_model(family, device, **settings), reason, calls)


def run_block(block, dtype=FP32):
    torch.manual_seed(4)  # for the jitter
    device = next(block.parameters()).device
    x = signs(2, 9, HIDDEN, seed=2)
    x[..., -1] = 1
    result = block(x.to(device, dtype))
    return {"output": result[0] if isinstance(result, tuple) else result}


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("family", ["Mixtral", "Qwen2Moe", "DeepseekV3", "GptOss", "Afmoe", "Llama4Text"])
def test_bf16(device, calls, family, is_autocast):
    def results():
        with torch.autocast(device, BF16, enabled=is_autocast):
            outputs = run_block(block, dtype)
            recorded = model(token_ids(device), use_cache=False, output_router_logits=True).get(
                "router_logits"
            )
        dtypes = [each.dtype for each in recorded or ()]
        return output_and_gradients(outputs["output"], dict(block.named_parameters())), dtypes

    dtype = FP32 if is_autocast else BF16
    model = new_model(family, device).to(dtype)
    block = block_of(model)
    # The logits are exact in BF16 and never equal, so that neither rounding nor a tie changes the choice.
    router = next(each for each in block.parameters() if each.shape == (EXPERTS, HIDDEN))
    router.data = torch.eye(EXPERTS, HIDDEN).to(router)
    router.data[:, -1] = torch.arange(EXPERTS) / EXPERTS
    expected, dtypes = results()
    require_fused(model)
    actual, own_dtypes = results()
    assert (own_dtypes, actual["output"].dtype, len(calls)) == (dtypes, dtype, 2)
    assert_models_close(actual, expected, 2 * TOLERANCE[BF16])


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Marked(torch.Tensor):
    pass


def doubling(forward):
    @functools.wraps(forward)
    def doubled(module, x):
        return forward(module, 2 * x)

    return doubled


def hook(module, _):
    module.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0], *inputs[1:]))


def forward_hook(module, _):
    module.register_forward_hook(lambda _, inputs, result: (result[0], 2 * result[1], result[2]))


def subclass(module, _):
    module.__class__ = type("Mine", (type(module),), {})


def patch(module, _):
    module.forward = doubling(type(module).forward).__get__(module)


def patch_class(module, monkeypatch):
    monkeypatch.setattr(type(module), "forward", doubling(type(module).forward))


def parametrize(module, _):
    nn.utils.parametrize.register_parametrization(module, "weight", Doubled())


def subclass_tensor(module, _):
    module.weight = nn.Parameter(module.weight.detach().as_subclass(Marked))


def keep_half(experts, _):
    """As expert parallelism does."""
    for name, weights in list(experts.named_parameters()):
        setattr(experts, name, nn.Parameter(weights[: EXPERTS // 2]))


@pytest.mark.parametrize("is_later", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    ("path", "change", "reason"),
    [
        *[
            (path, hook, "has a hook")
            for path in ("gate", "shared_expert", "shared_expert.up_proj", "shared_expert_gate", "experts")
        ],
        ("shared_expert.act_fn", hook, TWO_GATES),
        ("gate", forward_hook, "has a hook"),
        *[("gate", change, UNKNOWN) for change in (subclass, patch, patch_class, parametrize)],
        *[("shared_expert.down_proj", change, UNKNOWN) for change in (patch, parametrize)],
        ("shared_expert", patch_class, UNKNOWN),
        ("experts", subclass, UNKNOWN),
        ("experts", keep_half, "spread over ranks"),
        ("gate", subclass_tensor, "another subclass"),
    ],
)
def test_a_changed_part_runs_the_blocks_own_forward(calls, monkeypatch, path, change, reason, is_later):
    model = require_fused(new_model("Qwen2Moe"))
    if not is_later:
        unfuse_blocks(model)
    change(block_of(model).get_submodule(path), monkeypatch)
    assert_refused(model, reason, calls)


def assert_refused(model, reason, calls, dtype=FP32):
    calls.clear()
    as_it_was = run_block(block_of(model), dtype)
    assert reason in fuse_blocks(model).refused["model.layers.0.mlp"]
    actual = run_block(block_of(model), dtype)
    unfuse_blocks(model)
    expected = run_block(block_of(model), dtype)
    torch.testing.assert_close([as_it_was, actual], [expected, expected], rtol=0, atol=0)
    assert not calls


@pytest.mark.parametrize("change", [subclass, patch, patch_class])
def test_a_changed_block_runs_its_own_forward(calls, monkeypatch, change):
    model = new_model("Qwen2Moe")
    model.set_experts_implementation("raggedmm")
    change(block_of(model), monkeypatch)
    assert_refused(model, UNKNOWN, calls)


@pytest.mark.parametrize(("edit", "is_known"), [(("router_logits", "z"), True), (("dim=-1", "dim=0"), False)])
def test_another_releases_router_is_known_by_its_code(calls, monkeypatch, tmp_path, edit, is_known):
    model = require_fused(new_model("Mixtral"))
    router = type(block_of(model).gate)
    source = textwrap.dedent(inspect.getsource(router.forward)).replace(*edit, -1 if is_known else 1)
    (tmp_path / "release.py").write_text(source)
    scope = dict(vars(sys.modules[router.__module__]))
    exec(compile(source, tmp_path / "release.py", "exec"), scope)
    monkeypatch.setattr(router, "forward", scope["forward"])
    if is_known:
        assert fuse_blocks(model).fused == ["model.layers.0.mlp"]
    else:
        assert_refused(model, f"gate {UNKNOWN}", calls)


def test_under_fsdp_a_block_is_fused_once_its_weights_are_whole(calls):
    model = require_fused(new_model("Qwen2Moe"))
    expected = step(model)[0]
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = distributed.init_device_mesh("cpu", (1,))
        for module in (block_of(model), model):
            fully_shard(module, mesh=mesh)
        assert "sharded" in fuse_blocks(model).refused["model.layers.0.mlp"]
        with torch.no_grad():
            actual = model(token_ids("cpu"), use_cache=False).logits
    finally:
        distributed.destroy_process_group()
    assert_rows_close({"logits": actual}, {"logits": expected["logits"]}, TOLERANCE[FP32])
    assert len(calls) == 2


def test_a_hash_layer_keeps_its_router(calls):
    model = new_model("DeepseekV4", mlp_layer_types=["hash_moe"])
    block_of(model).gate.tid2eid.random_(EXPERTS)
    expected = {"logits": model(token_ids("cpu"), use_cache=False).logits}
    assert "is_hash=True" in fuse(model).refused["model.layers.0.mlp"] or IS_LATER_RELEASE
    assert_rows_close({"logits": model(token_ids("cpu"), use_cache=False).logits}, expected, TOLERANCE[FP32])
    assert not calls


def test_jitter_is_refused_only_in_training(calls):
    model = require_fused(new_model("Mixtral", router_jitter_noise=0.5))
    assert_refused(model.train(), "jitters", calls)


def test_a_hook_on_every_module_is_refused(calls):
    model = require_fused(new_model("Mixtral"))
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_refused(model, "every module has a hook", calls)


def test_a_hook_on_the_block_sees_both_its_results(calls):
    model, seen = require_fused(new_model("GptOss")), []
    block_of(model).register_forward_hook(lambda _, inputs, result: seen.append(result[1].shape))
    assert_refused(model, "second result", calls)
    assert seen == 3 * [(18, TELLING["top_k"])]


def test_another_implementation_switches_it_off(calls):
    model = require_fused(new_model("Mixtral"))
    model.set_experts_implementation("eager")
    torch.testing.assert_close(
        run_block(block_of(model)), run_block(block_of(new_model("Mixtral"))), rtol=0, atol=0
    )
    assert not calls
    with pytest.raises(ValueError, match='experts_implementation="raggedmm"'):
        fuse_blocks(model)
    with pytest.raises(TypeError, match="model is str"):
        fuse_blocks("a/path")


def test_the_model_stays_an_ordinary_one(calls, tmp_path):
    model = new_model("Qwen2Moe")
    stock, state, expected = type(block_of(model)), model.state_dict(), run_block(block_of(model))
    require_fused(model)
    assert [(name, each.data_ptr()) for name, each in model.state_dict().items()] == [
        (name, each.data_ptr()) for name, each in state.items()
    ]
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), state, rtol=0, atol=0)

    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    block_of(model).gate.weight.data.zero_()
    unfuse_blocks(model)
    assert type(block_of(model)) is stock
    for each in copies:
        assert_rows_close(run_block(block_of(each)), expected, TOLERANCE[FP32])
    assert run_block(block_of(copies[0].to(BF16)), BF16)["output"].dtype == BF16
    assert len(calls) == 3


def test_routing_is_returned_only_while_it_is_recorded(calls):
    model = require_fused(new_model("Qwen3Moe"))
    with torch.no_grad():
        for is_wanted in (False, True, False):
            output = model(token_ids("cpu"), output_router_logits=is_wanted)
            assert (output.router_logits is not None) == is_wanted
    assert ["return_routing" in each for each in calls] == [False, True, False]


def test_checkpointing_with_the_auxiliary_loss(device, calls):
    model = new_model("Qwen2Moe", device).train()
    expected = step(model)
    require_fused(model).gradient_checkpointing_enable({"use_reentrant": False})
    assert_steps_close(step(model), expected)
    assert len(calls) == 2


def test_gradients_accumulate_in_place(device, calls):
    def gradients(model):
        for _ in range(2):
            run_block(block_of(model))["output"].square().sum().backward()
        return {name: each.grad for name, each in block_of(model).named_parameters()}

    model = require_fused(new_model("GptOss", device))
    accumulate_in_place(model)
    assert_rows_close(gradients(model), gradients(new_model("GptOss", device)), 1e-3)
    assert ["grad_buffers" in each for each in calls] == [True, True]


def adapted(model, **targets):
    torch.manual_seed(2)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, init_lora_weights=False, **targets)
    ).get_base_model()


ON_EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def assert_same_as_unfused(model, calls, dtype, keyword):
    def results():
        return output_and_gradients(run_block(block, dtype)["output"], dict(block.named_parameters()))

    block = block_of(model)
    actual = results()
    unfuse_blocks(model)
    assert len(actual) > 1
    assert_rows_close(actual, results(), 2 * TOLERANCE[dtype])
    assert [keyword in each for each in calls] == [True]


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=["lora", "qlora"])
def test_adapters_on_the_experts(device, calls, dtype):
    model = require_fused(new_model("Qwen2Moe", device, moe_intermediate_size=32).to(dtype))
    if dtype == BF16:
        quantize_experts(model, "mxfp4")
    assert_same_as_unfused(adapted(model, **ON_EXPERTS), calls, dtype, "down_lora")


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": ["shared_expert_gate"]},
        {"target_modules": [], "target_parameters": ["mlp.gate.weight"]},
    ],
)
def test_adapters_elsewhere_are_refused(calls, targets):
    assert_refused(adapted(require_fused(new_model("Qwen2Moe")), **targets), UNKNOWN, calls)


def test_quantized_experts_in_an_fp32_model_are_refused(calls):
    model = require_fused(new_model("Qwen2Moe", moe_intermediate_size=32))
    quantize_experts(model, "mxfp4")
    assert_refused(model, "the experts in torch.bfloat16", calls)


def test_fp8_experts(device, calls):
    model = fp8_model(device)[0]
    block, x = block_of(model), signs(1, 5, 256, seed=2).to(device, BF16)
    nn.init.normal_(block.gate.weight, std=0.1)
    expected = block(x)
    assert fuse_blocks(model).fused or IS_LATER_RELEASE
    assert_rows_close({"output": block(x)}, {"output": expected}, TOLERANCE[BF16])
    assert ["activation_format" in each for each in calls] == [True] or IS_LATER_RELEASE


@pytest.mark.slow
def test_a_compiled_step_with_the_auxiliary_loss(device, calls):
    torch.compiler.reset()
    model = new_model("Qwen2Moe", device)
    expected = step(model)
    assert_steps_close(
        step(require_fused(model), torch.compile(model, fullgraph=True, backend="eager")), expected
    )
    assert len(calls) == 1


@pytest.mark.slow
def test_a_compiled_block_follows_a_change(device, calls):
    torch.compiler.reset()
    block = block_of(require_fused(new_model("MiniMaxM2", device))).requires_grad_(False)
    expected = run_block(block_of(new_model("MiniMaxM2", device)))
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for block.jitter_noise, block.training in ((0.0, False), (1e-9, True)):
        assert_rows_close(run_block(compiled), expected, TOLERANCE[FP32])
        assert len(calls) == 1


@pytest.mark.slow
def test_generate_with_a_static_cache(device, calls):
    def logits(model):
        result = model.generate(
            token_ids(device)[:1],
            max_new_tokens=2,  # Each further step would recompile, as `calls` grows.
            cache_implementation="static",
            compile_config=compiling,
            disable_compile=model is eager,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return {"logits": torch.stack(result.logits)}

    torch.compiler.reset()
    graphs, eager = [], new_model("DeepseekV3", device)
    compiling = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph, mode=None
    )
    compiling._compile_all_devices = True  # It would otherwise compile only on a GPU.
    assert_rows_close(logits(require_fused(new_model("DeepseekV3", device))), logits(eager), 1e-3)
    assert ["return_routing" in each for each in calls] == [False, False]
    assert ["raggedmm.block" in each for each in graphs] == [True]
