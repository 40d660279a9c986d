"""SGLang's own layer, filled by its own weight loaders, through the plug-in. tests/engines/run.sh starts it.

The tensors are on the CPU, but SGLang's CPU engine is off: the layer keeps a GPU's conventions.
"""

import dataclasses
import os

import pytest
import torch
from checkpoints import (
    EXPERTS,
    GPTQ,
    HIDDEN,
    INTERMEDIATE,
    PREFIX,
    SCHEMES,
    TOP_K,
    Checkpoint,
    Scheme,
    deepseek_fp4,
)
from engine_harness import (
    ACTIVATIONS,
    FEW_SCHEMES,
    assert_near,
    batch,
    expecting_our_layer,
    gpt_oss,
    in_forks,
    on_cpu,
    our_lines,
    routing,
)
from sglang.srt import distributed, runtime_context
from sglang.srt.layers.moe import utils as moe_settings
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopK
from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

pytestmark = on_cpu
ENGINES_INIT = FusedMoE.__init__
OWN_SCHEMES = {
    name: each for name, each in SCHEMES.items() if name not in ("awq", "compressed-int4-asymmetric")
}
OWN_SCHEMES["deepseek-fp4"] = Scheme(SCHEMES["fp8-block"].config, deepseek_fp4, "mxfp4")
SHARDS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def configure(rank=0, **arguments):
    server = ServerArgs(model_path="dummy", device="cpu", **arguments)
    runtime_context.publish(server, role="test", ranks=runtime_context.SpawnRanks(rank))
    moe_settings.initialize_moe_config()


def switch_on(folder, rank=0, **arguments):
    os.environ["RAGGEDMM_SGLANG"] = "1"
    os.environ["SGLANG_NCCL_SO_PATH"] = os.devnull  # so that its groups sum through Gloo
    load_plugins()
    configure(rank, **arguments)
    address = (folder / "ranks").as_uri()
    distributed.init_distributed_environment(arguments.get("tp_size", 1), rank, address, rank, "gloo")
    distributed.initialize_model_parallel("gloo")


@pytest.fixture(scope="class")
def _switched_on(tmp_path_factory):
    switch_on(tmp_path_factory.mktemp("ranks"))
    yield
    torch.distributed.destroy_process_group()


def build(scheme, cls=FusedMoE, **keywords):
    if scheme.config is not None:
        # What SGLang's launcher picks on a GPU.
        method = scheme.config["quant_method"].replace("gptq", "gptq_marlin")
        parser = Mxfp4Config if method == "mxfp4" else get_quantization_config(method)
        keywords["quant_config"] = parser.from_config(scheme.config | {"packed_modules_mapping": {}})
        if scheme.matrix is deepseek_fp4:  # as its loader does
            keywords["quant_config"].is_fp4_experts = True
    sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE}
    rest = {"layer_id": 0, "prefix": PREFIX, "params_dtype": torch.bfloat16, "reduce_results": True}
    rest["serves_fused_mxfp4"] = (
        scheme is not SCHEMES["compressed-mxfp4"]
    )  # the model says which names it has
    return cls(**sizes | rest | keywords)


def load(layer, checkpoint):
    for (expert, projection, name), tensor in checkpoint.tensors.items():
        full_name = f"w2_{name}" if projection == "down_proj" else f"w13_{name}"
        parameter = getattr(layer, full_name)
        parameter.weight_loader(parameter, tensor, full_name, shard_id=SHARDS[projection], expert_id=expert)


def loaded(checkpoint, **keywords):
    layer = build(checkpoint.scheme, **keywords)
    load(layer, checkpoint)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def forward(layer, x, weights, ids):
    with torch.inference_mode():
        return layer(x, StandardTopKOutput(weights, ids, None))


def check(layer, checkpoint, factor=1, **keywords):
    """The last tokens are padding."""
    x, logits = batch(dtype=layer.params_dtype)
    weights, ids = routing(logits, layer.top_k)
    ids[-2:] = -1
    with expecting_our_layer(checkpoint.scheme.format, checkpoint.scheme.rows):
        result = forward(layer, x, weights, ids)
    assert_near(result, factor * checkpoint.reference(x, weights, ids, **keywords), checkpoint.scheme.rows)


def runner_for(name):
    """What SGLang picks by itself on Hopper."""
    return {"moe_runner_backend": "marlin"} if name == "modelopt-nvfp4" else {}


def test_it_is_off_until_switched_on():
    def run(_):
        os.environ.pop("RAGGEDMM_SGLANG", None)
        load_plugins()
        assert FusedMoE.__init__ is ENGINES_INIT

    in_forks(run)


@pytest.mark.parametrize("ep_size", [1, 2])
def test_two_ranks(tmp_path, ep_size, monkeypatch):
    def run(rank):
        ranks = {"tp_size": 2, "ep_size": ep_size}
        switch_on(tmp_path, rank, **ranks)
        for name, scheme in OWN_SCHEMES.items():
            print(name)
            configure(rank, **ranks, **runner_for(name))
            checkpoint = Checkpoint(scheme)
            layer = loaded(checkpoint)
            assert layer.num_local_experts == EXPERTS // ep_size
            assert layer.intermediate_size_per_partition == INTERMEDIATE * ep_size // 2
            check(layer, checkpoint)

    # It asks where to put its map of the experts, and knows only accelerators.
    monkeypatch.setattr("sglang.srt.layers.moe.token_dispatcher.standard.get_device", lambda: "cpu")
    in_forks(run, 2)


class TestOnOneRank:
    @pytest.fixture(autouse=True)
    def _default_arguments(self, _switched_on):
        configure()

    @pytest.mark.parametrize("name", OWN_SCHEMES)
    def test_scheme(self, name):
        configure(**runner_for(name))
        checkpoint = Checkpoint(OWN_SCHEMES[name])
        with our_lines("sglang") as lines:
            layer = loaded(checkpoint, routed_scaling_factor=2.5)
        assert len(lines) == 1
        assert lines[0].startswith("raggedmm runs")
        assert layer.runner_backend.value == "raggedmm"
        # For that one, SGLang tells the router to scale.
        factor = 1 if name == "compressed-mxfp4" else 2.5
        check(layer, checkpoint, factor)
        layer.quant_method.process_weights_after_loading(layer)
        check(layer, checkpoint, factor)
        x, logits = batch(0)
        assert forward(layer, x, *routing(logits)).shape == (0, HIDDEN)

    @pytest.mark.parametrize("runner", ["auto", "marlin"])
    def test_gpt_oss(self, runner):
        configure(moe_runner_backend=runner)
        checkpoint = Checkpoint(SCHEMES["mxfp4"], intermediate=96).add_biases()
        rule = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True}
        layer = build(checkpoint.scheme, intermediate_size=96, **rule)
        for name, own in (("weight", "weight"), ("weight_scale", "weight_scale"), ("bias", "weight_bias")):
            for full_name, tensor in zip((f"w13_{own}", f"w2_{own}"), checkpoint.stacked(name), strict=True):
                parameter = getattr(layer, full_name)
                parameter.weight_loader(parameter, tensor, full_name, shard_id=None, expert_id=None)
        layer.quant_method.process_weights_after_loading(layer)
        check(layer, checkpoint, activation=gpt_oss)

    @pytest.mark.parametrize("name", [each for each in FEW_SCHEMES if each in OWN_SCHEMES])
    def test_deterministic_mode(self, name):
        configure(enable_deterministic_inference=True, **runner_for(name))
        layer, (x, logits) = loaded(Checkpoint(SCHEMES[name])), batch(20)
        with expecting_our_layer(SCHEMES[name].format, SCHEMES[name].rows):
            whole = forward(layer, x, *routing(logits))
        assert torch.equal(forward(layer, x[-1:], *routing(logits[-1:])), whole[-1:])

    @pytest.mark.parametrize("name", ["bf16", "gptq"])
    def test_fp16(self, name):
        checkpoint = Checkpoint(SCHEMES[name])
        check(loaded(checkpoint, params_dtype=torch.float16), checkpoint)

    @pytest.mark.parametrize(
        ("expected", "keywords"),
        [
            ("clamped", {"swiglu_limit": 0.5}),
            ("step", {"gemm1_clamp_limit": 0.5}),
            ("offset", {"gemm1_alpha": 1.3, "gemm1_clamp_limit": 0.5, "gate_up_interleaved": False}),
            ("situ", {"activation": "situ", "gemm1_alpha": 0.5, "gemm1_clamp_limit": 2.0}),
            ("geglu", {"activation": "gelu"}),
            ("geglu_tanh", {"activation": "gelu_tanh"}),
            *[(name, {"activation": name, "is_gated": False}) for name in ("relu2", "silu", "gelu")],
        ],
    )
    def test_activation(self, expected, keywords):
        checkpoint = Checkpoint(SCHEMES["bf16"], is_gated=keywords.get("is_gated", True))
        check(loaded(checkpoint, **keywords), checkpoint, activation=ACTIVATIONS[expected])

    def test_sglangs_router_takes_our_runner(self):
        checkpoint, (x, logits) = Checkpoint(SCHEMES["bf16"]), batch()
        layer, router = loaded(checkpoint), TopK(TOP_K, layer_id=0, renormalize=False)
        router.bind_runner_backend(layer.runner_backend)
        with expecting_our_layer(None):
            result = layer(x, router.forward_native(x, logits))
        assert_near(result, checkpoint.reference(x, *routing(logits)))

    def test_router_weight_on_input(self):
        checkpoint = Checkpoint(SCHEMES["bf16"])
        check(
            loaded(checkpoint, top_k=1, apply_router_weight_on_input=True), checkpoint, weight_on_input=True
        )

    @pytest.mark.parametrize("name", ["bf16", "fp8-block", "compressed-fp8-channel"])
    def test_weights_that_were_not_converted_take_updates(self, name):
        layer, new = loaded(Checkpoint(SCHEMES[name])), Checkpoint(SCHEMES[name], seed=5)
        load(layer, new)
        check(layer, new)

    @pytest.mark.parametrize("name", ["fp8-tensor", "compressed-mxfp4", "compressed-int4"])
    def test_loading_over_converted_weights_fails(self, name):
        checkpoint = Checkpoint(SCHEMES[name])
        layer = loaded(checkpoint)
        with pytest.raises((RuntimeError, IndexError, ValueError)):
            load(layer, checkpoint)

    @pytest.mark.parametrize(
        ("reason", "name", "keywords", "arguments"),
        [
            ("the activation is relu2", "bf16", {"activation": "relu2", "gemm1_clamp_limit": 1.0}, {}),
            ("output apart", "bf16", {"no_combine": True, "inplace": False}, {}),
            ("experts of its own", "bf16", {"cls": type("Own", (FusedMoE,), {})}, {}),
            ("expected torch.bfloat16", "fp8-block", {"params_dtype": torch.float16}, {}),
            ("interleaved", "compressed-int4", {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}, {}),
            ("reordered", "reordered", {}, {}),
            ("zero points", "compressed-int4-asymmetric", {}, {}),
            ("LoRA", "bf16", {}, {"enable_lora": True}),
            ("load balancing", "bf16", {}, {"enable_eplb": True}),
            ("the runner is deep_gemm", "bf16", {}, {"moe_runner_backend": "deep_gemm"}),
        ],
    )
    def test_the_rest_stays_with_sglang(self, reason, name, keywords, arguments):
        configure(**arguments)
        scheme = SCHEMES.get(name) or dataclasses.replace(SCHEMES["gptq"], config=GPTQ | {"desc_act": True})
        with our_lines("sglang") as lines:
            layers = [build(scheme, **keywords) for _ in range(2)]
        assert len(lines) == 1
        assert reason in lines[0]
        for layer in layers:
            assert type(layer.quant_method).__module__.startswith("sglang.")
            assert layer.runner_backend.value != "raggedmm"
