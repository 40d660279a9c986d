"""Times greedy generate() under a static cache: with Transformers' experts, raggedmm's, and its blocks.

Only the model's config is read. The weights are random, so there is little to download.
"""

import argparse
import statistics
import time

import raggedmm
import torch
from raggedmm.integrations.transformers import fuse_blocks
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

DEFAULT, EXPERTS, BLOCKS = "Transformers' default", "raggedmm's experts", "raggedmm's blocks"
PROMPT_TOKENS = 16


def new_model(name: str, way: str, device: str) -> PreTrainedModel:
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.bfloat16)
    if way != DEFAULT:
        raggedmm.register_transformers()
        model.set_experts_implementation("raggedmm")
    if way == BLOCKS and (refused := fuse_blocks(model).refused):
        raise SystemExit(f"Not every block can be fused: {refused}")
    return model.eval()


def tokens_per_second(model: PreTrainedModel, batch: int, tokens: int) -> float:
    prompts = torch.randint(model.config.vocab_size, (batch, PROMPT_TOKENS), device=model.device)
    start = time.perf_counter()
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        do_sample=False,
        cache_implementation="static",
    ).cpu()
    return batch * tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder"
    )
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=256, help="to generate for each prompt")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    for way in (DEFAULT, EXPERTS, BLOCKS):
        torch.compiler.reset()
        model = new_model(options.model, way, options.device)
        # On a GPU, the first two runs compile the decoding step and record its graph.
        rates = [tokens_per_second(model, options.batch, options.tokens) for _ in range(5)][2:]
        print(f"{way}: {statistics.median(rates):,.0f} tokens a second")


if __name__ == "__main__":
    main()
