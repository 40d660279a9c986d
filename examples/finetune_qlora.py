"""Fine-tunes an MoE model on a text file with QLoRA: adapters on its experts, which are frozen in 4 bits.

It writes the adapters, which stock PEFT loads, and a plot of the loss. The end of the text is held out.
It needs transformers, peft and matplotlib.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

import peft
import raggedmm
import torch
from matplotlib.figure import Figure
from raggedmm.integrations.transformers import quantize_experts
from rich.progress import MofNCompleteColumn, Progress
from transformers import AutoModelForCausalLM, AutoTokenizer

HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 16  # sequences
EVALUATIONS = 5


def read_sequences(path: Path, model: str, length: int) -> torch.Tensor:
    """[sequences, length]"""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 at byte {error.start}, expected it saved as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, as UTF-16 does, expected it saved as UTF-8")
    tokens = AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids
    if len(tokens) < 2 * length:
        raise ValueError(f"{path} has {len(tokens)} tokens, expected twice --length, {2 * length}, or more")
    return torch.tensor(tokens).unfold(0, length, length)


def load_model(options: argparse.Namespace) -> peft.PeftModel:
    raggedmm.register_transformers()
    # A CPU's other layers are faster in FP32. The experts compute in BF16 either way.
    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=dtype, experts_implementation="raggedmm"
    )
    quantize_experts(model, options.format)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=options.rank, lora_alpha=2 * options.rank, target_modules=[], target_parameters=targets
    )
    return peft.get_peft_model(model, config).to(options.device)


def loss_of(model: peft.PeftModel, sequences: torch.Tensor) -> torch.Tensor:
    return model(input_ids=sequences, labels=sequences, use_cache=False).loss


@torch.no_grad()
def evaluate(model: peft.PeftModel, sequences: torch.Tensor) -> float:
    return statistics.fmean(loss_of(model.eval(), each[None]).item() for each in sequences)


def train(model: peft.PeftModel, sequences: torch.Tensor, options: argparse.Namespace) -> Iterator[float]:
    """Yields each step's loss."""
    adapters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(adapters, options.learning_rate, weight_decay=0, fused=True)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, options.steps)
    for _ in range(options.steps):
        loss = loss_of(model.train(), sequences[torch.randperm(len(sequences))[: options.batch]])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        decay.step()
        yield loss.item()


def plot(losses: list[float], held_out: dict[int, float], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses, color="#8d99ae", linewidth=1, label="Training batch")
    axes.plot(list(held_out), list(held_out.values()), "o-", color="#d1495b", label="Held-out text")
    axes.set(xlabel="Step", ylabel="Loss, nats per token")
    axes.set_title(title, parse_math=False)
    axes.locator_params(axis="x", integer=True)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def run(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    sequences = read_sequences(options.text, options.model, options.length).to(options.device)
    count = min(max(round(HELD_OUT_SHARE * len(sequences)), 1), MOST_HELD_OUT)
    seen, unseen = sequences[:-count], sequences[-count:]
    model = load_model(options)
    model.print_trainable_parameters()
    options.output.mkdir(parents=True, exist_ok=True)

    losses, held_out = [], {0: evaluate(model, unseen)}
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        task = progress.add_task("Training", total=options.steps)
        for step, loss in enumerate(train(model, seen, options), 1):
            losses.append(loss)
            if step == options.steps or step % max(options.steps // EVALUATIONS, 1) == 0:
                held_out[step] = evaluate(model, unseen)
            progress.update(task, advance=1, description=f"Training, loss {loss:.3f}")

    model.save_pretrained(options.output)
    title = f"{Path(options.model).name} on {options.text.name}: rank {options.rank} over {options.format}"
    plot(losses, held_out, title, options.output / "loss.png")
    print(f"Held-out loss: {held_out[0]:.3f} before, {held_out[options.steps]:.3f} after")
    print(f"Wrote the adapters and loss.png to {options.output}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument(
        "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder"
    )
    parser.add_argument(
        "--format", choices=("mxfp4", "nvfp4", "fp8_128x128"), default="mxfp4", help="of the experts"
    )
    parser.add_argument("--rank", type=int, default=16, help="of the adapters")
    parser.add_argument("--steps", type=int, default=100, help="of the optimizer")
    parser.add_argument("--batch", type=int, default=4, help="the sequences in a step")
    parser.add_argument("--length", type=int, default=256, help="the tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=3e-4, help="at the start")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default=device, help="a CPU takes many seconds a step"
    )
    parser.add_argument("--output", type=Path, default="adapters", help="a new or empty folder")
    options = parser.parse_args()

    for name, least in (("rank", 1), ("steps", 1), ("batch", 1), ("length", 2), ("learning_rate", 1e-12)):
        if not least <= getattr(options, name) < float("inf"):
            parser.error(f"--{name.replace('_', '-')} is {getattr(options, name)}, expected {least} or more")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, and PyTorch finds no GPU")
    if options.output.exists() and (not options.output.is_dir() or any(options.output.iterdir())):
        parser.error(f"--output is {options.output}, expected a new or empty folder")
    try:
        run(options)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
