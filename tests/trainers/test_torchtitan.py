"""torchtitan's debug models on two Gloo ranks with expert parallelism, before and after `enable()`.

`make torchtitan` runs this inside each release. The models keep one layer, and lose their attention, whose
kernels need a GPU.
"""

import contextlib
import copy
import functools
import importlib
import re
import sys
from importlib import metadata

import pytest
import raggedmm
import torch
import torch.distributed.checkpoint as dcp
from harness import watching_casts
from raggedmm.integrations import torchtitan as integration
from ranks import assert_rows_near, on_two_ranks
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

RELEASE = metadata.version("torchtitan")
FLAVORS = {"qwen3": "debugmodel_moe", "gpt_oss": "debugmodel"}
KEYWORDS = {
    "0.2.2": {"attention_masks": {"sliding_window_mask": "unused"}},
    "0.4.0": {"aux_loss_denominators": torch.tensor([512.0])},
}
DEGREES = {"dp_replicate": 1, "dp_shard": 2, "cp": 1, "tp": 1, "pp": 1, "ep": 2, "world_size": 2}


def on_the_cpu():
    """It takes a machine without a GPU to have one."""
    importlib.import_module("torchtitan.tools.utils")
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan") and vars(module).get("device_type") == "cuda":
            module.device_type, module.device_module = "cpu", torch.cpu
    # The CPU has no histogram of integers, and Gloo's exchange of lists takes only equal sizes.
    histogram = torch.histc
    torch.histc = lambda values, **keywords: histogram(values.float(), **keywords).to(values.dtype)
    torch.distributed.all_to_all = exchange_lists


def exchange_lists(outputs, inputs, group):
    received, sizes = torch.cat(outputs), [len(each) for each in outputs]
    torch.distributed.all_to_all_single(
        received, torch.cat(inputs), sizes, [len(each) for each in inputs], group
    )
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.copy_(part)


@functools.cache
def meshes():
    if RELEASE == "0.4.0":
        from torchtitan.distributed import ParallelismContext

        return ParallelismContext(**DEGREES, enable_sequence_parallel=False)
    from torchtitan.distributed import ParallelDims

    return ParallelDims(**DEGREES, **{"etp": 1} if RELEASE == "0.2.2" else {})


def build_0_2(family):
    from torchtitan.config import JobConfig
    from torchtitan.models.moe import kernels, utils

    utils.generate_permute_indices = functools.partial(kernels.generate_permute_indices, use_cpu=True)
    spec, job = importlib.import_module(f"torchtitan.models.{family}").get_train_spec(), JobConfig()
    arguments = copy.deepcopy(spec.model_args[FLAVORS[family]])
    arguments.n_layers, job.parallelism.expert_parallel_degree, job.activation_checkpoint.mode = 1, 2, "full"
    arguments.moe_inter_dim, arguments.dim = 64, 64  # this PyTorch's BF16 is slow on a CPU
    return spec.parallelize_fn(spec.model_cls(arguments), meshes(), job), contextlib.nullcontext


def build_0_3(family):
    from torchtitan.distributed import utils
    from torchtitan.distributed.activation_checkpoint import SelectiveAC
    from torchtitan.trainer import Trainer

    spec = importlib.import_module(f"torchtitan.models.{family}").model_registry(FLAVORS[family])
    job = Trainer.Config(model_spec=spec)
    job.parallelism.expert_parallel_degree, spec.model.layers = 2, spec.model.layers[:1]
    spec.model.update_from_config(config=job)
    model = spec.parallelize_fn(
        spec.model.build(), parallel_dims=meshes(), training=job.training, parallelism=job.parallelism,
        compile_config=job.compile, ac_config=SelectiveAC.Config(), dump_folder="",
    )  # fmt: skip
    return model, utils.get_spmd_context(parallel_dims=meshes())


def build_0_4(family):
    from torchtitan.config import TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.distributed.activation_remat import DefaultActivationRematConfig

    parallelism = ParallelismConfig(expert_parallel_degree=2, enable_sequence_parallel=False)
    flavors = importlib.import_module(f"torchtitan.models.{family}.flavors")
    config = flavors.build_model_config(FLAVORS[family], parallelism=parallelism, seq_len=128)
    config.layers = config.layers[:1]
    model = config.build().parallelize(
        parallelism_context=meshes(), training=TrainingConfig(), parallelism=parallelism,
        local_compile_regions=[], activation_remat=DefaultActivationRematConfig(), dump_folder="",
    )  # fmt: skip
    return model, meshes().activate_spmd


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Run:
    def __init__(self, family, seed):
        self.model, self.context = {"0.2.2": build_0_2, "0.3.0": build_0_3, "0.4.0": build_0_4}[RELEASE](
            family
        )
        torch.manual_seed(seed + torch.distributed.get_rank())
        for name, parameter in self.model.named_parameters():
            size = 1 if parameter.dim() == 1 or "embeddings" in name else 2 * parameter.shape[-1] ** -0.5
            local(parameter.detach()).normal_(std=size)
        for name, module in self.model.named_modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # Gloo has no other kind
            if name.endswith(".attention"):
                module.forward = lambda x, *_, **__: torch.zeros_like(x)

    def two_micro_batches(self, is_ours, is_fp8=False):
        self.model.zero_grad()
        losses, keywords = [], KEYWORDS.get(RELEASE, {})
        with raggedmm.record_launches() as launches, watching_casts() as cast, self.context():
            for turn in range(2):
                torch.manual_seed(2 * torch.distributed.get_rank() + turn)
                tokens = torch.randint(2000, (128,) if RELEASE == "0.4.0" else (1, 128))
                losses.append(self.model(tokens, **keywords).float().square().mean())
                losses[-1].backward()
        assert (bool(launches), cast.called) == (is_ours, is_fp8)
        gradients = {
            name: local(each.grad) for name, each in self.model.named_parameters() if each.grad is not None
        }
        assert sum("experts" in name and each.dim() > 2 for name, each in gradients.items()) >= 2
        # An expert's gradient counts as one row.
        return {"losses": torch.stack(losses)} | {
            name: each.flatten(min(each.dim() - 1, 1)) for name, each in gradients.items()
        }

    def load(self, path):
        dcp.load(state := self.model.state_dict(), checkpoint_id=path)
        self.model.load_state_dict(state)


def with_expert_parallelism(rank, folder, family):
    on_the_cpu()
    stock = Run(family, 0)
    expected = stock.two_micro_batches(False)
    dcp.save(stock.model.state_dict(), checkpoint_id=folder / "stock")
    classes = {type(each): type(each).forward for each in stock.model.modules()}

    integration.enable(raggedmm.BlockFP8(cache_weights=True))
    ours = Run(family, 10)
    ours.load(folder / "stock")
    assert_rows_near(ours.two_micro_batches(True, is_fp8=True), expected, 0.25)
    integration.enable()
    assert_rows_near(ours.two_micro_batches(True), expected, 0.05)
    other = Run(family, 20)
    found = other.two_micro_batches(True)
    dcp.save(other.model.state_dict(), checkpoint_id=folder / "ours")

    for owner, forward in classes.items():
        if owner.forward is not forward:
            owner.forward = forward
    stock.load(folder / "ours")
    assert_rows_near(stock.two_micro_batches(False), found, 0.05)


@pytest.mark.parametrize("family", FLAVORS)
def test_two_ranks(family, tmp_path):
    on_two_ranks(with_expert_parallelism, tmp_path, family)


def with_other_parts(rank, folder):
    from torchtitan.models.common.activation import SiTUGLU, SwiGLU
    from torchtitan.models.common.linear import GroupedLinear

    class Doubled(SwiGLU):
        def _activation_fn(self, gate, up):
            return 2 * super()._activation_fn(gate, up)

    class OwnProduct(GroupedLinear):
        pass

    def run(activation, is_ours, linear=GroupedLinear):
        own = Run("qwen3", 0)
        (experts,) = (each for each in own.model.modules() if hasattr(each, "token_dispatcher"))
        experts.activation_fn, experts.w2.__class__ = activation, linear
        return own.two_micro_batches(is_ours)

    on_the_cpu()
    activations = [SiTUGLU.Config(beta=2.0, linear_beta=3.0).build(), SiTUGLU.Config().build(), Doubled(None)]
    expected = [run(each, False) for each in activations]
    integration.enable()
    for activation, each in zip(activations, expected, strict=True):
        assert_rows_near(run(activation, True), each, 0.05)
    assert_rows_near(run(activations[0], False, OwnProduct), expected[0], 0)


@pytest.mark.skipif(RELEASE != "0.4.0", reason="earlier experts are not made of parts")
def test_other_activations_are_served_and_other_products_are_kept(tmp_path):
    on_two_ranks(with_other_parts, tmp_path)


def test_an_unknown_release_is_refused(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "0.9.0")
    with pytest.raises(
        ImportError, match=re.escape("torchtitan is release 0.9.0, expected 0.2.2 or 0.3.0 or 0.4.0")
    ):
        integration.enable()
