"""DTensors, on two ranks."""

import itertools
import os

import pytest
import raggedmm
import torch
import torch.distributed as dist
from harness import FORMS, Product, assert_same
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh


def step(a, b, keywords):
    leaves = [each.requires_grad_() for each in (a, b, keywords.get("bias")) if each is not None]
    result = raggedmm.grouped_mm(a, b, **keywords)
    return result, *torch.autograd.grad((result * result).sum(), leaves)


def check_every_placement(mesh):
    for form, bias_dtype in itertools.product(FORMS, (None, torch.float32)):
        torch.manual_seed(0)
        product = Product(form, [2, 0, 3], m=3, n=5, k=3, dtype=torch.float32, bias_dtype=bias_dtype)
        a, b, keywords = product.arguments(product.values(), "cpu")
        if a.dim() == b.dim() == 3 and bias_dtype is None:
            a, keywords = a.nan_to_num(), {}
        expected = step(a, b, keywords)
        choices = ([Replicate(), *map(Shard, range(each.dim()))] for each in (a, b))
        for of_a, of_b in itertools.product(*choices):
            spread = {
                name: distribute_tensor(each.detach(), mesh, [Replicate()])
                for name, each in keywords.items()
                if isinstance(each, torch.Tensor)
            }
            shards = (distribute_tensor(each.detach(), mesh, [own]) for each, own in ((a, of_a), (b, of_b)))
            for found, wanted in zip(step(*shards, spread), expected, strict=True):
                assert_same(found.full_tensor(), wanted)


def check_that_shards_stay_where_they_are(mesh):
    x, w = torch.randn(6, 4), torch.randn(2, 4, 8)
    for of_x, of_w, placement, local_shape in [
        (Replicate(), Shard(2), "S(1)", (6, 4)),
        (Shard(1), Shard(1), "P(sum)", (6, 8)),
    ]:
        operands = distribute_tensor(x, mesh, [of_x]), distribute_tensor(w, mesh, [of_w])
        compiled = torch.compile(raggedmm.grouped_mm, fullgraph=True, backend="aot_eager")
        result = raggedmm.grouped_mm(*operands, offs=[2, 6])
        assert (str(result.placements[0]), result.to_local().shape) == (placement, local_shape)
        assert_same(compiled(*operands, offs=[2, 6]).to_local(), result.to_local())


def check_refusals(mesh):
    x, w = torch.randn(6, 4), distribute_tensor(torch.randn(2, 4, 4), mesh, [Shard(0)])
    with pytest.raises(TypeError, match="mat_a is Tensor, expected each operand as a DTensor"):
        raggedmm.grouped_mm(x, w, offs=[2, 6])
    with pytest.raises(TypeError, match="out is given with a DTensor"):
        raggedmm.grouped_mm(x, w, offs=[2, 6], out=torch.empty(6, 4))
    with pytest.raises(TypeError, match=r"gate_up is a DTensor.*gate_up\.to_local\(\)"):
        raggedmm.grouped_mlp(x, w, w, offs=[2, 6], activation="relu2")
    w.requires_grad_()
    for weights, offs in ((w.to_local(), [6]), (w.full_tensor(), [2, 6])):
        out = raggedmm.grouped_mlp(x, weights, weights, offs=offs, activation="gelu")
        assert torch.autograd.grad(out.sum(), w)[0].to_local().any()


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(store), 2), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for check in (check_every_placement, check_that_shards_stay_where_they_are, check_refusals):
        check(mesh)
    dist.destroy_process_group()


@pytest.mark.slow
def test_products_of_dtensors_are_those_of_their_full_tensors(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), 2)
