"""Transformers' experts that add to `.grad` in place: alone, in the Trainer, and under DDP and FSDP2."""

import contextlib
import itertools
import os
from unittest import mock

import pytest
import torch
import transformers
from language_models import gradients_of, loss_of, new_model, step, tokens
from raggedmm._moe import passes
from raggedmm.integrations.transformers import accumulate_in_place
from ranks import on_two_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers_harness import assert_rows_close


@contextlib.contextmanager
def counting_additions():
    """Gives, for each backward pass of a layer, whether it added to buffers."""
    added, backward = [], passes.backward

    def record(call, *arguments):
        added.append(call.get("gate_up_buffer") is not None and call.get("down_buffer") is not None)
        return backward(call, *arguments)

    with mock.patch.object(passes, "backward", record):
        yield added


def accumulating(family="qwen3_moe", **keywords):
    model = new_model(family, **keywords)
    accumulate_in_place(model)
    return model


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_later_micro_batches_add_in_place(family, reentrant, device):
    model, stock = accumulating(family, device=device), new_model(family, "eager")
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with counting_additions() as added:
        found, expected = ([step(each, seed) for seed in range(3)][-1] for each in (model, stock))
    assert_rows_close(found, expected, 1e-4)
    assert added == [False] * 2 + [True] * 4


def test_autograd_adds_wherever_that_could_differ():
    model, expected = accumulating(), step(new_model("qwen3_moe", "eager"), 1)
    weights = model.model.layers[0].mlp.experts.down_proj
    step(model)
    loss = loss_of(model, 1)
    model.zero_grad()
    loss.backward()
    assert_rows_close({"loss": loss[None]} | gradients_of(model), expected, 1e-4)

    before = weights.grad.clone()
    assert torch.equal(torch.autograd.grad(loss_of(model, 1), weights)[0], before)
    loss_of(model).backward(inputs=[model.model.embed_tokens.weight])
    weights.requires_grad_(False)
    step(model)
    assert torch.equal(weights.grad, before)

    weights.requires_grad_().register_hook(torch.neg)
    step(model, 1)
    assert not weights.grad.any()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_autograd_adds_to_a_gradient_of_another_dtype(dtype):
    models = accumulating(), new_model("qwen3_moe")
    weights = [model.model.layers[0].mlp.experts.down_proj for model in models]
    for model, own in zip(models, weights, strict=True):
        own.grad_dtype = dtype
        for seed in range(2):
            loss_of(model, seed).backward()
    assert weights[0].grad.dtype == dtype
    assert torch.equal(weights[0].grad, weights[1].grad)


def trained(model, folder, **fields):
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, per_device_train_batch_size=2, gradient_accumulation_steps=3, optim="sgd",
        learning_rate=0.5, use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True, **fields,
    )  # fmt: skip
    data = [{"input_ids": each, "labels": each} for each in tokens(sequences=24)]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    return dict(model.named_parameters())


def check_the_trainer(folder, **fields):
    expected = trained(new_model("gpt_oss", "eager"), folder, **fields)
    with counting_additions() as added:
        assert_rows_close(trained(accumulating("gpt_oss"), folder, **fields), expected, 1e-4)
    assert added == ([False] * 2 + [True] * 4) * 2


def test_the_trainer(tmp_path):
    check_the_trainer(tmp_path)


def mean_gradients(family):
    """Over both ranks, of three micro-batches each."""
    model = new_model(family, "eager")
    for seed in range(6):
        (loss_of(model, seed) / 2).backward()
    return gradients_of(model)


def check_ddp(rank, family, skips_syncs, **options):
    model = DistributedDataParallel(accumulating(family), **options)
    with counting_additions() as added:
        for keeps_grad in (False, True):
            model.zero_grad(set_to_none=not keeps_grad)
            for turn in range(3):
                with model.no_sync() if skips_syncs and turn < 2 else contextlib.nullcontext():
                    loss_of(model, 3 * rank + turn).backward()
            assert_rows_close(gradients_of(model.module), mean_gradients(family), 1e-4)
    assert added == [False] * 2 + [True] * 10


def check_fsdp2(rank, family, skips_syncs, reduce_dtype):
    model, mesh = accumulating(family), init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=reduce_dtype))
    with counting_additions() as added:
        for turn in range(3):
            model.set_requires_gradient_sync(not skips_syncs or turn == 2)
            loss_of(model, 3 * rank + turn).backward()
    found = {name: each.full_tensor() for name, each in gradients_of(model).items()}
    assert_rows_close(found, mean_gradients(family), 1e-4)
    # Otherwise FSDP has taken the last gradient away.
    assert sum(added) == (4 if skips_syncs and reduce_dtype is None else 0)


def check_every_wrapper(rank, folder):
    for family, skips_syncs in (("qwen3_moe", False), ("gpt_oss", True)):
        for options in ({}, {"gradient_as_bucket_view": True, "find_unused_parameters": True}):
            check_ddp(rank, family, skips_syncs, **options)
    for skips_syncs, reduce_dtype in itertools.product((False, True), (None, torch.float64)):
        check_fsdp2(rank, "gpt_oss", skips_syncs, reduce_dtype)
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    check_the_trainer(folder, ddp_backend="gloo")


@pytest.mark.slow
def test_two_ranks_reduce_what_was_added(tmp_path):
    on_two_ranks(check_every_wrapper, tmp_path)
