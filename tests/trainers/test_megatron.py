"""Megatron-Core's MoE layer and DDP on two Gloo ranks, with its own experts and with raggedmm's.

`make megatron` runs this inside each release. Megatron expects a GPU, so the CPU is given that name.
"""

import contextlib
import importlib
import math
import re
from importlib import metadata
from unittest import mock

import pytest
import raggedmm
import torch
from harness import watching_casts
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.activations import squared_relu
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.transformer_config import TransformerConfig
from raggedmm.integrations import megatron as integration
from ranks import assert_rows_near, on_two_ranks
from torch.nn import functional

BF16 = torch.bfloat16
HIDDEN, EXPERTS = 32, 8
CASES = [
    {},
    {
        "moe_token_dispatcher_type": "allgather",
        "moe_router_dtype": "fp64",
        "activation_func_clamp_value": 0.5,
    },
    {"add_bias_linear": True, "activation_func": quick_gelu, "glu_linear_offset": 1.0},
    {"gated_linear_unit": False, "activation_func": squared_relu},
    {
        "activation_func": functional.gelu,
        "moe_router_topk": 1,
        "moe_apply_probs_on_input": True,
        "moe_router_pre_softmax": True,
    },
    {"params_dtype": BF16, "bf16": True, "moe_router_dtype": "fp32"},
]
if integration.RELEASE != "0.16.1":
    CASES.append({"activation_func_tanh_clamp_scale": 0.7, "activation_func_tanh_clamp_scale_linear": 0.9})


def cpu_as_gpu():
    stack = contextlib.ExitStack()
    for name in ("Stream", "Event", "current_stream", "stream", "synchronize"):
        stack.enter_context(mock.patch.object(torch.cuda, name, mock.MagicMock()))
    stack.enter_context(mock.patch.object(torch.cuda, "current_device", return_value="cpu"))
    # 0.16.1 forgets to define this if Transformer Engine is missing.
    stack.enter_context(mock.patch.object(moe_utils, "te_general_gemm", None, create=True))
    # It turns a GPU's split sizes into arrays, and leaves the CPU's as tensors.
    exchange = torch.distributed.all_to_all_single

    def with_lists(*arguments, **keywords):
        sizes = {name: each.tolist() for name, each in keywords.items() if torch.is_tensor(each)}
        return exchange(*arguments, **keywords | sizes)

    stack.enter_context(mock.patch.object(torch.distributed, "all_to_all_single", with_lists))
    return stack


def new_config(**fields):
    defaults = {
        "num_layers": 1, "hidden_size": HIDDEN, "num_attention_heads": 2, "num_moe_experts": EXPERTS,
        "moe_ffn_hidden_size": 24, "moe_router_topk": 2, "gated_linear_unit": True,
        "activation_func": functional.silu,
        "add_bias_linear": False, "expert_model_parallel_size": 2, "moe_token_dispatcher_type": "alltoall",
        "use_cpu_initialization": True, "moe_router_load_balancing_type": "none",
    }  # fmt: skip
    return TransformerConfig(**defaults | fields)


def new_layer(config, is_ours, seed, recipe=None):
    spec = get_gpt_layer_local_spec(num_experts=EXPERTS, moe_grouped_gemm=False)
    builder = (integration.use_in(spec, recipe) if is_ours else spec).submodules.mlp
    layer = (
        build_module(builder, config=config) if integration.RELEASE == "0.16.1" else builder(config=config)
    )
    layer.set_layer_number(1)
    assert isinstance(layer.experts, integration.Experts) == is_ours
    for name, parameter in layer.named_parameters():
        torch.manual_seed(
            seed
            + len(name)
            + (0 if "router" in name else 100 * torch.distributed.get_rank() + sum(name.encode()))
        )
        parameter.data.normal_(std=0.2)
    return layer


def two_micro_batches(layer, rank, **options):
    config = layer.config
    model = DistributedDataParallel(
        config, DistributedDataParallelConfig(grad_reduce_in_fp32=True, **options), layer
    )
    model.zero_grad_buffer()
    losses = []
    with raggedmm.record_launches() as launches:
        for turn in range(2):
            torch.manual_seed(2 * rank + turn)
            x = torch.randn(11, 2, HIDDEN).to(config.params_dtype).requires_grad_()
            with model.no_sync() if turn == 0 else contextlib.nullcontext():
                losses.append(model(x)[0].float().square().mean())
                losses[-1].backward()
                if options.get("delay_wgrad_compute") and isinstance(layer.experts, integration.Experts):
                    assert len(layer.experts.delayed) == 1
                    assert turn == 1 or not layer.experts.local_experts[0].linear_fc1.weight.main_grad.any()
                    layer.backward_dw()
    model.finish_grad_sync()
    assert all(each.grad is None for each in layer.parameters())
    assert bool(launches) == isinstance(layer.experts, integration.Experts)
    return {"losses": torch.stack(losses), "x": x.grad} | {
        name: each.main_grad for name, each in layer.named_parameters()
    }


def check_training(rank, fields, **options):
    config = new_config(**fields)
    expected = two_micro_batches(new_layer(config, False, 0), rank, **options)
    config.delay_wgrad_compute = options.get("delay_wgrad_compute", False)
    layer = new_layer(config, True, 0)
    assert_rows_near(two_micro_batches(layer, rank, **options), expected, 0.04 if config.bf16 else 1e-4)
    assert layer.experts.local_experts[0].linear_fc2.weight.grad_added_to_main_grad


def check_fp8(rank):
    config = new_config(params_dtype=BF16, bf16=True, moe_router_dtype="fp32")
    expected = two_micro_batches(new_layer(config, False, 0), rank)
    for recipe in (raggedmm.BlockFP8(), None):
        layer = new_layer(config, True, 0, recipe)
        with watching_casts() as cast:
            assert_rows_near(two_micro_batches(layer, rank), expected, 0.25)
        assert cast.called == (recipe is not None)


def check_mxfp8(rank):
    """Scales that are powers of two round all but tiny values alike, whatever their blocks."""
    config = new_config(params_dtype=BF16, bf16=True, moe_router_dtype="fp32", moe_ffn_hidden_size=32)
    found, expected = (
        two_micro_batches(new_layer(config, True, 0, recipe), rank)
        for recipe in (raggedmm.MXFP8(), raggedmm.BlockFP8(power_of_two_scales=True))
    )
    assert_rows_near(found, expected, 0.01)


def check_checkpoints(rank, folder):
    for saves_ours in (False, True):
        saver, loader = new_layer(new_config(), saves_ours, 1), new_layer(new_config(), not saves_ours, 2)
        (path := folder / f"checkpoint-{saves_ours}").mkdir(exist_ok=True)
        torch.distributed.barrier()
        dist_checkpointing.save(saver.sharded_state_dict(), path)
        loader.load_state_dict(dist_checkpointing.load(loader.sharded_state_dict(), path))
        assert_rows_near(two_micro_batches(loader, rank), two_micro_batches(saver, rank), 1e-4)


def check_that_hooks_of_the_linears_run():
    """DDP waits in those for the weights that it gathers."""
    experts, called = new_layer(new_config(), True, 0).experts, []
    experts.local_experts[3].linear_fc2.register_forward_pre_hook(lambda module, _: called.append(module))
    experts(torch.ones(4, HIDDEN), torch.tensor([1, 1, 2, 0]), torch.ones(4))
    assert called == [experts.local_experts[3].linear_fc2]


def with_expert_parallelism(rank, folder):
    with cpu_as_gpu():
        parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
        for fields in CASES:
            check_training(rank, fields)
        check_fp8(rank)
        check_mxfp8(rank)
        check_checkpoints(rank, folder)
        check_that_hooks_of_the_linears_run()


def with_data_parallelism(rank, folder):
    with cpu_as_gpu():
        parallel_state.initialize_model_parallel()
        for options in (
            {},
            {"overlap_grad_reduce": True},
            {"overlap_grad_reduce": True, "delay_wgrad_compute": True},
        ):
            check_training(rank, {"expert_model_parallel_size": 1}, **options)


@pytest.mark.parametrize("check", [with_expert_parallelism, with_data_parallelism])
def test_two_ranks(check, tmp_path):
    on_two_ranks(check, tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("fp8", "e4m3", "config.fp8 is 'e4m3'"),
        ("activation_func", math.tanh, "config.activation_func is tanh"),
    ],
)
def test_what_the_layer_would_not_compute_is_refused(name, value, message):
    config = new_config()
    setattr(config, name, value)
    with pytest.raises(ValueError, match=re.escape(message)):
        integration.Experts(4, config)


def test_a_spec_without_experts_is_refused():
    with pytest.raises(ValueError, match="with no MoE layer"):
        integration.use_in(get_gpt_layer_local_spec())


def test_an_unknown_release_is_refused(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "0.99.0")
    with pytest.raises(
        ImportError, match=re.escape("megatron-core is release 0.99.0, expected 0.16.1 or 0.21.0")
    ):
        importlib.reload(integration)
