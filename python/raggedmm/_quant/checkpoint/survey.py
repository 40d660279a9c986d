"""Finds every layer of experts in a checkpoint."""

import re
from collections.abc import Iterator

from raggedmm._quant.checkpoint.config import Config
from raggedmm._quant.checkpoint.files import Files
from raggedmm._quant.checkpoint.layer import StoredLayer, describe_layer
from raggedmm._quant.checkpoint.layouts import CONVENTIONS, NAMINGS

# Most layers are called "experts". The others are known by the name of their down projection.
_OWN_STEMS = [re.escape(each.down) for each in NAMINGS if each.is_stacked and not each.omits_weight]
_PREFIX = re.compile(rf"(.*\bexperts\.)|(?!.*shared)(.*\.)(?:{'|'.join(_OWN_STEMS)})")


def layer_prefixes(files: Files) -> list[str]:
    """In the order of the layers. Each ends with a dot."""
    found = {match[1] or match[2] for name in files.names if (match := _PREFIX.match(name))}
    return sorted(found, key=lambda prefix: re.sub(r"\d+", lambda number: number[0].zfill(9), prefix))


def survey(files: Files, config: Config) -> Iterator[tuple[str, StoredLayer | str]]:
    """Each layer's prefix, and its experts or else why they do not load."""
    prefixes = layer_prefixes(files)
    if not prefixes:
        raise ValueError(f"{files.path} has no tensors of experts, expected a Mixture-of-Experts model")
    for prefix in prefixes:
        try:
            yield prefix, describe_layer(files, config, CONVENTIONS["auto"], prefix)
        except (ValueError, FileNotFoundError) as error:
            yield prefix, str(error)
        files.release()
