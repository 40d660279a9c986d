"""Prints an MoE model's loss on a page of text, with its experts in BF16 and in each quantized format.

The experts are rounded with no calibration, and the rest of the model stays as it is. It needs transformers.
"""

import argparse
from pathlib import Path
from typing import Any

import raggedmm
import torch
from raggedmm.integrations.transformers import quantize_experts
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

# The keywords of quantize_experts.
FORMATS: dict[str, dict[str, Any]] = {
    **{each: {"format": each} for each in ("fp8_128x128", "fp8_1x128", "fp8_row", "fp8_tensor", "mxfp8")},
    "fp8_128x128, FP8 rows": {"format": "fp8_128x128", "activation_format": "fp8_1x128"},
    "nvfp4": {"format": "nvfp4"},
    "mxfp4": {"format": "mxfp4"},
    "mxfp4, FP8 rows": {"format": "mxfp4", "activation_format": "fp8_1x128"},
    "int4, g=32": {"format": "int4", "group_size": 32},
    "int4, g=32, zero points": {"format": "int4", "group_size": 32, "symmetric": False},
    "int4, g=128": {"format": "int4", "group_size": 128},
    "int4, g=128, zero points": {"format": "int4", "group_size": 128, "symmetric": False},
}


@torch.no_grad()
def log_probabilities(name: str, tokens: torch.Tensor, keywords: dict[str, Any]) -> torch.Tensor:
    """Of each token but the first."""
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16, experts_implementation="raggedmm"
    )
    model.to(tokens.device)
    if keywords:
        quantize_experts(model, **keywords)
    return model(tokens[None], use_cache=False).logits[0, :-1].float().log_softmax(1)


def run(options: argparse.Namespace) -> None:
    raggedmm.register_transformers()
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text).input_ids, device=options.device)
    if len(tokens) < 2:
        raise ValueError(f"{options.text} has {len(tokens)} tokens, expected 2 or more")
    print(f"{len(tokens)} tokens\n{'Experts':26}{'Loss':>8}{'KL from BF16':>14}{'Same top token':>16}")
    reference = log_probabilities(options.model, tokens, {})
    for name in ("BF16", *(options.format or FORMATS)):
        own = log_probabilities(options.model, tokens, FORMATS[name]) if name in FORMATS else reference
        loss = functional.nll_loss(own, tokens[1:])
        divergence = functional.kl_div(own, reference, reduction="batchmean", log_target=True)
        agreement = (own.argmax(1) == reference.argmax(1)).float().mean()
        print(f"{name:26}{loss:8.3f}{divergence:14.4f}{agreement:16.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", type=Path, nargs="?", default=Path(__file__).with_name("page.txt"), help="in UTF-8"
    )
    parser.add_argument(
        "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder"
    )
    parser.add_argument("--format", choices=FORMATS, action="append", help="default: all")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    options = parser.parse_args()
    try:
        run(options)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
