"""Trains a small Qwen3-MoE in BF16 and with FP8 experts, from two seeds each, and plots the losses.

It predicts the next byte of Transformers' own Python source, and is judged on files that it has not seen.
It needs transformers and matplotlib.
"""

import argparse
import statistics
from pathlib import Path

import raggedmm
import torch
import transformers
from matplotlib.figure import Figure
from raggedmm.integrations.transformers import set_recipe
from torch import Tensor

RECIPES = {"BF16": None, "FP8": raggedmm.BlockFP8()}
COLOURS = {"BF16": "#30638e", "FP8": "#d1495b"}
SEEDS = (0, 1)
# The width of the model and of an expert, and the shape of a batch.
SIZES = {"cuda": (512, 256, 32, 256), "cpu": (64, 32, 4, 64)}
HELD_OUT_BATCHES = 32

Curve = tuple[list[float], float]  # each step's loss, and the last one on held-out text


def draw_batches(files: list[Path], count: int, device: str, seed: int) -> Tensor:
    *_, sequences, length = SIZES[device]
    text = torch.frombuffer(bytearray().join(path.read_bytes() for path in files), dtype=torch.uint8)
    excerpts = text.unfold(0, length, 1)
    starts = torch.randint(len(excerpts), (count, sequences), generator=torch.Generator().manual_seed(seed))
    return excerpts[starts].to(device, torch.long)


def train(recipe: raggedmm.BlockFP8 | None, seed: int, batches: Tensor, held_out: Tensor) -> Curve:
    """The weights are FP32 masters, under autocast."""
    device = batches.device
    hidden, intermediate, *_ = SIZES[device.type]
    config = transformers.Qwen3MoeConfig(
        vocab_size=256, num_hidden_layers=4, hidden_size=hidden, num_attention_heads=4, num_key_value_heads=2,
        moe_intermediate_size=intermediate, num_experts=16, num_experts_per_tok=4, norm_topk_prob=True,
        use_cache=False,
    )  # fmt: skip
    torch.manual_seed(seed)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, experts_implementation="raggedmm"
        )
    set_recipe(model, recipe)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.95), fused=True)
    steps = len(batches)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) * 20 / steps, 1 - step / steps)
    )

    @torch.autocast(device.type, torch.bfloat16)
    def loss_of(tokens: Tensor) -> Tensor:
        loss: Tensor = model(input_ids=tokens, labels=tokens).loss
        return loss

    losses = []
    for tokens in batches:
        loss = loss_of(tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad():
        return torch.stack(losses).tolist(), statistics.mean(loss_of(tokens).item() for tokens in held_out)


def plot(curves: dict[tuple[str, int], Curve], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    figure.suptitle(title)
    whole, end = figure.subplots(1, 2)
    for (name, seed), (losses, held_out) in curves.items():
        window = max(len(losses) // 40, 1)
        means = torch.tensor(losses).unfold(0, window, 1).mean(1)
        steps = torch.arange(window, len(losses) + 1)
        style = {"color": COLOURS[name], "linestyle": ("-", "--")[seed], "linewidth": 1.2}
        whole.plot(steps, means, label=f"{name}, seed {seed}: {held_out:.4f}", **style)
        end.plot(steps[len(steps) // 2 :], means[len(steps) // 2 :], **style)
    whole.set(xlabel="Step", ylabel=f"Training loss, nats per byte, mean of {window}")
    whole.legend(frameon=False, title="Final loss on held-out text")
    end.set(xlabel="Step, in the second half")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=1000, help="the steps in each run")
    parser.add_argument(
        "--device",
        choices=SIZES,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="the CPU gets a tiny model",
    )
    parser.add_argument("--output", type=Path, default="fp8-training.png", help="the picture to write")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps is {arguments.steps}, expected 1 or more")
    if not arguments.output.parent.is_dir():
        parser.error(f"--output is in {arguments.output.parent}, which is not a directory")

    raggedmm.register_transformers()
    files = sorted(Path(transformers.__file__).parent.rglob("*.py"))
    unseen = files[::10]
    seen = sorted(set(files) - set(unseen))
    held_out = draw_batches(unseen, min(HELD_OUT_BATCHES, arguments.steps), arguments.device, 0)
    curves = {}
    for seed in SEEDS:
        batches = draw_batches(seen, arguments.steps, arguments.device, seed)
        for name, recipe in RECIPES.items():
            losses, last = curves[name, seed] = train(recipe, seed, batches, held_out)
            print(
                f"{name}, seed {seed}: loss {losses[0]:.4f} at first, and {last:.4f} on held-out text",
                flush=True,
            )
    hardware = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    plot(
        curves,
        f"{hardware}: 4 layers of 16 experts, top 4, {held_out[0].numel():,} tokens a step",
        arguments.output,
    )
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
