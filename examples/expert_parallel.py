"""Trains one MoE layer whose experts are sharded over the ranks, to imitate a fixed random map.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

Each rank uses its own GPU if there are enough, and otherwise the CPU.
"""

import argparse
import os

import raggedmm
import torch
import torch.distributed as dist

# The optimizer imports this. Any later than here, it would keep Gloo's threads alive, to abort at exit.
import torch.distributed.nn
from torch import Tensor, nn

HIDDEN, FEATURES, EXPERTS_ON_RANK, TOP_K, TOKENS = 64, 128, 4, 2, 256


class ShardedMoe(nn.Module):
    """Every rank has the whole router, and its own experts."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.router = nn.Linear(HIDDEN, EXPERTS_ON_RANK * dist.get_world_size(), bias=False)
        torch.manual_seed(1 + dist.get_rank())
        self.gate_up = nn.Parameter(torch.randn(EXPERTS_ON_RANK, 2 * FEATURES, HIDDEN) / HIDDEN**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS_ON_RANK, HIDDEN, FEATURES) / FEATURES**0.5)

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = self.router(x).float().softmax(-1).topk(TOP_K)
        return raggedmm.sharded_moe_experts(x, ids, weights, self.gate_up, self.down)


def train(steps: int, device: torch.device) -> None:
    target = torch.randn(HIDDEN, HIDDEN, generator=torch.Generator().manual_seed(0)).to(device) / HIDDEN**0.5
    model = ShardedMoe().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(steps):
        x = torch.randn(TOKENS, HIDDEN, device=device)
        with torch.autocast(device.type, torch.bfloat16):
            y = model(x)
        loss = nn.functional.mse_loss(y.float(), x @ target) / dist.get_world_size()
        optimizer.zero_grad()
        loss.backward()
        # An expert's gradient already covers every rank's tokens. The router's covers only this rank's.
        dist.all_reduce(model.router.weight.grad)
        optimizer.step()
        if step % 10 == 0 or step == steps - 1:
            dist.all_reduce(total := loss.detach())
            if dist.get_rank() == 0:
                print(f"step {step}: loss {total.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains one MoE layer with expert parallelism.")
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) and raggedmm.variants():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
