"""vLLM's own layer, filled by its own weight loaders, through the plug-in. tests/engines/run.sh starts it."""

import functools
import os

import pytest
import torch
import vllm
from checkpoints import (
    EXPERTS,
    GPTQ,
    HIDDEN,
    INTERMEDIATE,
    SCHEMES,
    TOP_K,
    Checkpoint,
    Scheme,
    compressed_4bit,
)
from engine_harness import (
    ACTIVATIONS,
    DEVICE,
    FEW_SCHEMES,
    assert_graph_follows_its_inputs,
    assert_near,
    batch,
    expecting_our_layer,
    gpt_oss,
    in_forks,
    on_cpu,
    on_gpu,
    our_lines,
    routing,
)
from raggedmm.bench import vllm_operands, vllm_race
from raggedmm.bench.vllm_layer import VllmLayer, new_config, process_groups
from raggedmm.bench.workloads import Layer
from raggedmm.integrations import engines
from vllm import envs
from vllm.config import LoRAConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import reload
from vllm.plugins import load_general_plugins

IS_OLDEST = vllm.__version__.startswith("0.26.")
newest_only = pytest.mark.skipif(IS_OLDEST, reason="release 0.26 lacks it")
ENGINES_CHOICE = RoutedExperts._get_quant_method
UNGATED = {"ckpt_names": ("up_proj", "down_proj", None)}


def switch_on():
    os.environ["RAGGEDMM_VLLM"] = "1"
    load_general_plugins()


@pytest.fixture(scope="class")
def _one_rank(tmp_path_factory):
    switch_on()
    with process_groups(tmp_path_factory.mktemp("ranks"), DEVICE):
        yield


def route(hidden_states, gating_output, topk, renormalize):
    return routing(gating_output, topk)


def build(scheme, config=None, **keywords):
    sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE}
    # vLLM's routers are compiled kernels.
    router = {"renormalize": False, "custom_routing_function": route if DEVICE.type == "cpu" else None}
    return VllmLayer(config or new_config(DEVICE), scheme.config, **sizes | router | keywords)


def load(layer, checkpoint):
    layer.load((".".join(map(str, key)), each) for key, each in checkpoint.tensors.items())


def loaded(checkpoint, config=None, **keywords):
    layer = build(checkpoint.scheme, config, **keywords)
    load(layer, checkpoint)
    layer.finish_loading()
    return layer


def forward(layer, x, logits):
    with layer.running():
        return layer.runner(x, logits)


def check(layer, checkpoint, dtype=torch.bfloat16, **keywords):
    x, logits = batch(dtype=dtype)
    with expecting_our_layer(checkpoint.scheme.format, checkpoint.scheme.rows):
        result = forward(layer, x, logits)
    reference = checkpoint.reference(x, *routing(logits, layer.experts.top_k), **keywords)
    assert_near(result, reference, checkpoint.scheme.rows)


def check_gpt_oss(config=None, rank=0, ranks=1):
    """The model cuts these tensors itself, in whole blocks."""
    scheme = Scheme({"quant_method": "gpt_oss_mxfp4"}, SCHEMES["mxfp4"].matrix, "mxfp4")
    checkpoint = Checkpoint(scheme, intermediate=96).add_biases()
    layer = build(scheme, config, intermediate_size=96, activation="swigluoai", has_bias=True)
    share = 32 * -(-3 // ranks)
    for name, unit in (("weight", 2), ("weight_scale", 32), ("bias", None)):
        first, second = checkpoint.stacked(name)
        first = first[:, 2 * rank * share : 2 * (rank + 1) * share]
        second = (
            second[..., rank * share // unit : (rank + 1) * share // unit] if unit else second * (rank == 0)
        )
        for full_name, tensor in ((f"w13_{name}", first), (f"w2_{name}", second)):
            parameter = getattr(layer.experts, full_name)
            parameter.weight_loader(parameter, tensor, weight_name=full_name, shard_id=None, expert_id=None)
    layer.finish_loading()
    check(layer, checkpoint, activation=gpt_oss)


@on_cpu
class TestInFreshProcesses:
    @pytest.mark.parametrize("value", ["", "0"])
    def test_it_is_off_until_switched_on(self, value):
        def run(_):
            os.environ["RAGGEDMM_VLLM"] = value
            load_general_plugins()
            assert RoutedExperts._get_quant_method is ENGINES_CHOICE

        in_forks(run)

    def test_an_unknown_release_is_left_alone(self, monkeypatch):
        def run(_):
            with our_lines("vllm") as lines:
                switch_on()
            assert RoutedExperts._get_quant_method is ENGINES_CHOICE
            assert len(lines) == 1
            assert f"vllm is release {vllm.__version__}, expected 0.1" in lines[0]

        monkeypatch.setitem(engines.RELEASES, "vllm", ["0.1"])
        in_forks(run)

    def test_two_ranks(self, tmp_path):
        def run(rank):
            switch_on()
            with process_groups(tmp_path, DEVICE, rank, 2):
                for name, scheme in SCHEMES.items():
                    for shares_experts in (False, True):
                        print(name, shares_experts)
                        config, checkpoint = new_config(DEVICE), Checkpoint(scheme)
                        config.parallel_config.enable_expert_parallel = shares_experts
                        layer = loaded(checkpoint, config)
                        assert layer.experts.local_num_experts == EXPERTS // (1 + shares_experts)
                        check(layer, checkpoint)
                check_padding(layer, checkpoint)
                check_gpt_oss(rank=rank, ranks=2)
                config = new_config(DEVICE)
                config.parallel_config.enable_expert_parallel = True
                assert_left_to_vllm("tokens travel", SCHEMES["bf16"], config, is_sequence_parallel=True)

        in_forks(run, 2)


def check_padding(layer, checkpoint):
    x, logits = batch()
    weights, ids = routing(logits)
    ids[-2:] = -1
    with layer.running():
        result = vllm.distributed.tensor_model_parallel_all_reduce(
            layer.experts.forward_modular(x, weights, ids)
        )
    assert_near(result, checkpoint.reference(x, weights, ids), checkpoint.scheme.rows)


def assert_left_to_vllm(reason, scheme, config=None, **keywords):
    """Two layers give one line, and each ends as without the plug-in: on a CPU, perhaps in an error."""

    def outcome():
        if config is not None:
            config.compilation_config.static_forward_context.clear()
        try:
            experts = build(scheme, config, **keywords).experts
        except Exception as error:
            return repr(error)
        return type(experts.quant_method), {name: each.shape for name, each in experts.named_parameters()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RoutedExperts, "_get_quant_method", ENGINES_CHOICE)
        expected = outcome()
    with our_lines("vllm") as lines:
        assert [outcome(), outcome()] == [expected] * 2
    assert len(lines) == 1
    assert reason in lines[0]


@pytest.mark.usefixtures("_one_rank")
class TestOnOneRank:
    @pytest.mark.parametrize("name", SCHEMES)
    def test_scheme(self, name):
        checkpoint = Checkpoint(SCHEMES[name])
        with our_lines("vllm") as lines:
            layer = loaded(checkpoint)
        assert len(lines) == 1
        assert lines[0].startswith("raggedmm runs")
        check(layer, checkpoint)
        check_padding(layer, checkpoint)
        layer.finish_loading()
        check(layer, checkpoint)
        x, logits = batch(0)
        assert layer.experts.forward_modular(x, *routing(logits)).shape == (0, HIDDEN)

    @on_gpu
    @pytest.mark.parametrize("name", SCHEMES)
    def test_graph(self, name):
        assert_graph_follows_its_inputs(functools.partial(forward, loaded(Checkpoint(SCHEMES[name]))))

    @pytest.mark.parametrize("name", FEW_SCHEMES)
    def test_batch_invariant_mode(self, name, monkeypatch):
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        assert envs.VLLM_BATCH_INVARIANT
        checkpoint = Checkpoint(SCHEMES[name])
        layer = loaded(checkpoint)
        check(layer, checkpoint)
        x, logits = batch(1000 if DEVICE.type == "cuda" else 20)
        whole = forward(layer, x, logits)
        for tokens in (1, 7, len(x) // 8):
            assert torch.equal(forward(layer, x[-tokens:], logits[-tokens:]), whole[-tokens:])

    @pytest.mark.parametrize("name", ["bf16", "compressed-int4", "gptq", "awq"])
    def test_fp16(self, name):
        checkpoint = Checkpoint(SCHEMES[name])
        check(loaded(checkpoint, params_dtype=torch.float16), checkpoint, torch.float16)

    def test_gpt_oss(self):
        check_gpt_oss()

    def test_mxfp4_by_fp8_rows(self, monkeypatch):
        monkeypatch.setenv("RAGGEDMM_MXFP4_ROWS", "fp8")
        scheme = SCHEMES["mxfp4"]
        checkpoint = Checkpoint(Scheme(scheme.config, scheme.matrix, "mxfp4", "fp8_1x128"))
        check(loaded(checkpoint), checkpoint)

    @pytest.mark.parametrize(
        ("expected", "keywords"),
        [
            ("clamped", {"swiglu_limit": 0.5}),
            ("step", {"activation": "swiglustep", "swiglu_limit": 0.5}),
            (
                "offset",
                {
                    "activation": "swigluoai_uninterleave",
                    "swiglu_alpha": 1.3,
                    "swiglu_beta": 1.0,
                    "swiglu_limit": 0.5,
                },
            ),
            ("geglu", {"activation": "gelu"}),
            ("geglu_tanh", {"activation": "gelu_tanh"}),
            *[
                pytest.param(name, keywords, marks=newest_only)
                for name, keywords in [
                    (
                        "situ",
                        {
                            "activation": "situ",
                            "activation_situ_beta": 0.5,
                            "activation_situ_linear_beta": 2.0,
                        },
                    ),
                    *[
                        (name, {"activation": f"{name}_no_mul"} | UNGATED)
                        for name in ("relu2", "silu", "gelu")
                    ],
                ]
            ],
        ],
    )
    def test_activation(self, expected, keywords):
        checkpoint = Checkpoint(SCHEMES["bf16"], is_gated="ckpt_names" not in keywords)
        check(loaded(checkpoint, **keywords), checkpoint, activation=ACTIVATIONS[expected])

    @newest_only
    @pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-nvfp4"])
    def test_quantized_experts_with_no_gate(self, name):
        checkpoint = Checkpoint(SCHEMES[name], is_gated=False)
        layer = loaded(checkpoint, activation="relu2_no_mul", **UNGATED)
        check(layer, checkpoint, activation=ACTIVATIONS["relu2"])

    def test_router_weight_on_input(self):
        checkpoint = Checkpoint(SCHEMES["bf16"])
        check(
            loaded(checkpoint, top_k=1, apply_router_weight_on_input=True), checkpoint, weight_on_input=True
        )

    def test_shared_expert(self):
        checkpoint, (x, logits) = Checkpoint(SCHEMES["bf16"]), batch()
        with expecting_our_layer(None):
            result = forward(loaded(checkpoint, shared_experts=torch.nn.Tanh()), x, logits)
        assert_near(result, checkpoint.reference(x, *routing(logits)) + x.tanh().cpu())

    @pytest.mark.parametrize("mode", ["layerwise", pytest.param("direct", marks=newest_only)])
    @pytest.mark.parametrize("name", FEW_SCHEMES)
    def test_reloading_keeps_every_address(self, name, mode):
        def addresses():
            with expecting_our_layer(new.scheme.format, new.scheme.rows) as calls:
                forward(layer, *batch())
            weights = [calls.call_args.kwargs[each] for each in ("gate_up", "down")]
            return [each.data_ptr() for each in torch.utils._pytree.tree_leaves(weights)]

        layer, new = build(SCHEMES[name]), Checkpoint(SCHEMES[name], seed=5)
        with torch.device(DEVICE):
            reload.record_metadata_for_reloading(layer.runner)
        load(layer, Checkpoint(SCHEMES[name]))
        if mode == "direct":
            reload.direct.record_checkpoint_layout(layer.runner)
        layer.finish_loading()
        before = addresses()
        with set_current_vllm_config(layer.config):
            if mode == "direct":
                reload.direct.begin_direct_reload(layer.runner)
                load(layer, new)
                layer.finish_loading()
            else:
                reload.initialize_layerwise_reload(layer.runner)
                load(layer, new)
                reload.finalize_layerwise_reload(layer.runner, None)
        check(layer, new)
        assert addresses() == before

    @pytest.mark.parametrize("name", ["fp8-tensor", "mxfp4", "awq"])
    def test_loading_over_converted_weights_fails(self, name):
        checkpoint = Checkpoint(SCHEMES[name])
        layer = loaded(checkpoint)
        with pytest.raises((RuntimeError, IndexError, ValueError)):
            load(layer, checkpoint)

    @pytest.mark.parametrize(
        ("reason", "scheme", "keywords"),
        [
            ("the activation is relu2", SCHEMES["bf16"], {"activation": "relu2"}),
            ("beta 0.5", SCHEMES["bf16"], {"swiglu_beta": 0.5}),
            ("torch.float16, expected torch.bfloat16", SCHEMES["fp8-block"], {"params_dtype": torch.float16}),
            ("expected multiples of 32", SCHEMES["mxfp4"], {"intermediate_size": 48}),
            ("8 bits", Scheme(GPTQ | {"bits": 8}, None), {}),
            ("groups of 256", Scheme(compressed_4bit("pack-quantized", "int", 256), None), {}),
            ("[64, 64]", Scheme(SCHEMES["fp8-block"].config | {"weight_block_size": [64, 64]}, None), {}),
            (
                "experts of its own",
                SCHEMES["bf16"],
                {"routed_experts_cls": type("Own", (RoutedExperts,), {})},
            ),
            ("load balancing", SCHEMES["bf16"], {"enable_eplb": True}),
        ],
    )
    def test_the_rest_stays_with_vllm(self, reason, scheme, keywords):
        config = new_config(DEVICE)
        config.parallel_config.enable_eplb = "enable_eplb" in keywords
        assert_left_to_vllm(reason, scheme, config, **keywords)

    def test_a_chosen_kernel_and_lora_stay_with_vllm(self):
        assert_left_to_vllm("--moe-backend is triton", SCHEMES["bf16"], new_config(DEVICE, "triton"))
        config = new_config(DEVICE)
        config.lora_config = LoRAConfig()
        assert_left_to_vllm("LoRA", SCHEMES["bf16"], config)

    @on_gpu
    @pytest.mark.parametrize("format", vllm_operands.FORMATS)
    def test_the_race_checks_and_times_both(self, format):
        (only,) = vllm_race.race(Layer("small", 8, 2, 512, 256), format, [16], DEVICE, rounds=1, trials=0)
        assert {"raggedmm", "vLLM"} <= set(only.seconds)

    def test_compiled_graphs_are_cached_apart(self):
        assert "RAGGEDMM_VLLM" in envs.compile_factors()
