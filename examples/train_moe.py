"""Trains a small Qwen3-MoE twice, with raggedmm's experts and with Transformers' default, and plots both.

The model learns to predict the next byte of Python's standard library, so nothing is downloaded.
It needs transformers and matplotlib.
"""

import argparse
import gc
import statistics
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path

import raggedmm
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3MoeConfig

COLOURS = {"raggedmm": "#d1495b", "default": "#30638e"}


@dataclass(frozen=True)
class Recipe:
    layers: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    sequences: int
    length: int
    learning_rate: float
    # Not autocast: the default experts ignore it, and would multiply in FP32.
    dtype: torch.dtype


RECIPES = {
    "cuda": Recipe(
        layers=4, hidden=1024, intermediate=512, experts=64, top_k=8,
        sequences=32, length=512, learning_rate=5e-4, dtype=torch.bfloat16,
    ),
    "cpu": Recipe(
        layers=2, hidden=64, intermediate=32, experts=8, top_k=2,
        sequences=8, length=64, learning_rate=3e-3, dtype=torch.float32,
    ),
}  # fmt: skip


@dataclass(frozen=True)
class Run:
    name: str
    losses: list[float]
    step_milliseconds: float
    peak_gib: float | None  # PyTorch counts only a GPU's memory.


def draw_batches(recipe: Recipe, steps: int) -> torch.Tensor:
    """Random excerpts of the standard library, as bytes of shape [steps, sequences, length]."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(path.read_bytes() for path in sources), dtype=torch.uint8)
    excerpts = text.unfold(0, recipe.length, 1)
    generator = torch.Generator().manual_seed(0)
    return excerpts[torch.randint(len(excerpts), (steps, recipe.sequences), generator=generator)]


def build_model(recipe: Recipe, implementation: str | None, device: torch.device) -> PreTrainedModel:
    config = Qwen3MoeConfig(
        vocab_size=256,
        num_hidden_layers=recipe.layers,
        hidden_size=recipe.hidden,
        num_attention_heads=max(recipe.hidden // 128, 2),
        num_key_value_heads=2,
        moe_intermediate_size=recipe.intermediate,
        num_experts=recipe.experts,
        num_experts_per_tok=recipe.top_k,
        norm_topk_prob=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(
            config, dtype=recipe.dtype, experts_implementation=implementation
        )


def train(name: str, recipe: Recipe, batches: torch.Tensor) -> Run:
    device = batches.device
    gc.collect()  # An earlier run's model must not count towards this one's peak.
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    model = build_model(recipe, None if name == "default" else name, device).train()
    optimizer = torch.optim.AdamW(model.parameters(), recipe.learning_rate, betas=(0.9, 0.95), fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.05, total_iters=20)

    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        tokens = batch.long()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warm_up.step()
        losses.append(loss.item())  # This waits for the GPU to finish the step.
        seconds.append(time.perf_counter() - start)

    peak_gib = torch.cuda.max_memory_allocated() / 2**30 if device.type == "cuda" else None
    return Run(name, losses, 1000 * statistics.median(seconds), peak_gib)


def summarise(run: Run) -> str:
    memory = "" if run.peak_gib is None else f", peak memory {run.peak_gib:.2f} GiB"
    losses = f"loss {run.losses[0]:.4f} to {run.losses[-1]:.4f}"
    return f"{run.name:>8}: {losses}, median step {run.step_milliseconds:.1f} ms{memory}"


def plot(runs: list[Run], title: str, path: Path) -> None:
    panels = {"Median step, ms": {run.name: run.step_milliseconds for run in runs}}
    if peaks := {run.name: run.peak_gib for run in runs if run.peak_gib is not None}:
        panels["Peak memory, GiB"] = peaks

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    figure.suptitle(title)
    curves, *others = figure.subplots(1, 1 + len(panels), width_ratios=[3] + [1] * len(panels))
    # The curves nearly coincide, so the one underneath is wider.
    for run, width in zip(runs, (2.6, 1.0), strict=True):
        curves.plot(run.losses, label=run.name, color=COLOURS[run.name], linewidth=width)
    curves.set(xlabel="Step", ylabel="Training loss, nats per byte")
    curves.legend(frameon=False)
    for axes, (label, values) in zip(others, panels.items(), strict=True):
        plot_bars(axes, label, values)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def plot_bars(axes: Axes, label: str, values: dict[str, float]) -> None:
    bars = axes.bar(list(values), list(values.values()), color=[COLOURS[name] for name in values])
    axes.bar_label(bars, fmt="%.1f")
    axes.set(ylabel=label)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--steps", type=int, default=200, help="the steps in each run")
    parser.add_argument("--device", choices=RECIPES, default=device, help="the CPU gets a tiny model")
    parser.add_argument("--output", type=Path, default="training.png", help="the picture to write")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps is {arguments.steps}, expected 1 or more")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, and PyTorch finds no GPU")
    if not arguments.output.parent.is_dir():
        parser.error(f"--output is in {arguments.output.parent}, which is not a directory")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    raggedmm.register_transformers()
    recipe = RECIPES[arguments.device]
    hardware = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    title = (
        f"{hardware}, {str(recipe.dtype).removeprefix('torch.')}: {recipe.layers} layers of "
        f"{recipe.experts} experts, top {recipe.top_k}, {recipe.sequences * recipe.length:,} tokens a step"
    )
    print(title)

    batches = draw_batches(recipe, arguments.steps).to(arguments.device)
    runs = []
    for name in ("raggedmm", "default"):
        runs.append(train(name, recipe, batches))
        print(summarise(runs[-1]), flush=True)
    plot(runs, title, arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
