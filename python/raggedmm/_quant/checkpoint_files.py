"""The tensors of one layer of a checkpoint, wherever its safetensors files hold them."""

import difflib
import json
import re
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

_SHARD_NAME = re.compile(r"(.*-)(\d+)(-of-(\d+)\.safetensors)")


class LayerFiles(ExitStack):
    """Its names are those that start with `prefix`, without it. An index's shards open as they are read."""

    def __init__(self, path: Path, prefix: str) -> None:
        super().__init__()
        self.path, self.prefix = path, prefix
        self.shard_of: dict[str, Path] = {}
        self._unread: set[str] = set()
        self._open_files: dict[Path, Any] = {}
        self._index = _index_in(path) if path.is_dir() else path if path.suffix == ".json" else None

    def __enter__(self) -> "LayerFiles":
        if self._index is not None:
            all_names = self._add(_weight_map(self._index))
        else:
            shards = sorted(self.path.glob("*.safetensors")) if self.path.is_dir() else [self.path]
            if not shards:
                raise ValueError(f"{self.path} has no .safetensors file, expected a checkpoint")
            all_names = [name for shard in shards for name in _names_in(self._open(shard))]
        if not self.shard_of:
            depth = self.prefix.count(".")
            near = _nearest(self.prefix, {".".join(name.split(".")[:depth]) for name in all_names})
            raise ValueError(
                f"prefix is {self.prefix[:-1]!r}, expected the start of some names in {self.path}, "
                f"such as {near}"
            )
        return self

    def read(self, name: str) -> Tensor:
        """The result maps its file, so whatever is to outlive that must be a copy."""
        if name not in self.shard_of:
            siblings = [each for each in self.shard_of if each.startswith(name.partition(".")[0] + ".")]
            raise ValueError(
                f"{self.prefix}{name} is missing, expected it in this convention. "
                f"Names near it: {_nearest(name, siblings or self.shard_of)}"
            )
        shard = self.shard_of[name]
        if shard not in self._open_files and not shard.exists():
            raise FileNotFoundError(f"{shard} is missing, expected it to hold {self.prefix}{name}")
        file = self._open(shard)
        try:
            tensor: Tensor = file.get_tensor(self.prefix + name)
        except _safetensors().SafetensorError as error:
            raise ValueError(
                f"{self.prefix}{name} cannot be read ({error}), expected it in {shard}"
            ) from None
        self._unread.discard(name)
        return tensor

    def unread(self) -> list[str]:
        return sorted(self._unread)

    def require_every_name(self) -> None:
        """For when only the names tell how many experts there are. An index has them all."""
        if self._index is not None:
            return
        advice = "expected every shard, an index, or `experts` to say which experts to load"
        others = {each for shard in self._open_files for each in _shards_like(shard)} - set(self._open_files)
        absent = sorted(each for each in others if not each.exists())
        if absent and self.path.is_dir():
            raise FileNotFoundError(f"{absent[0]} is missing and may hold more experts, {advice}")
        indexes = sorted(self.path.parent.glob("*.safetensors.index.json")) if others else []
        elsewhere = [(name, shard) for index in indexes for name, shard in _weight_map(index).items()]
        for shard in others.difference(absent):
            with _opened(shard) as file:
                elsewhere += [(name, shard) for name in _names_in(file)]
        for name, shard in elsewhere:
            if name.startswith(self.prefix) and shard in others:
                raise ValueError(f"{name} is in {shard} and not in {self.path}, {advice}")
        if absent and not indexes:
            warnings.warn(f"{absent[0]} is missing and may hold more experts, {advice}", stacklevel=4)

    def _open(self, shard: Path) -> Any:
        if shard not in self._open_files:
            self._open_files[shard] = self.enter_context(_opened(shard))
            self._add(dict.fromkeys(_names_in(self._open_files[shard]), shard))
        return self._open_files[shard]

    def _add(self, shard_of: dict[str, Path]) -> list[str]:
        for full_name, shard in shard_of.items():
            if not full_name.startswith(self.prefix):
                continue
            name = full_name.removeprefix(self.prefix)
            if name not in self.shard_of:
                self.shard_of[name] = shard
                self._unread.add(name)
            elif self.shard_of[name] != shard:
                raise ValueError(
                    f"{full_name} is in several files of {self.path}, expected one: pass a file or an index"
                )
        return list(shard_of)


def _safetensors() -> Any:
    try:
        import safetensors
    except ImportError as error:
        raise ImportError("load_experts needs safetensors: pip install 'raggedmm[checkpoints]'") from error
    return safetensors


def _opened(shard: Path) -> Any:
    safetensors = _safetensors()
    try:
        return safetensors.safe_open(shard, "pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{shard} cannot be read ({error}), expected a safetensors file") from None


def _names_in(file: Any) -> list[str]:
    return list(file.keys())


def _index_in(folder: Path) -> Path | None:
    indexes = sorted(folder.glob("*.safetensors.index.json"))
    if len(indexes) > 1:
        raise ValueError(f"{folder} has the indexes {[each.name for each in indexes]}, expected one: pass it")
    return indexes[0] if indexes else None


def _weight_map(index: Path) -> dict[str, Path]:
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        paths = {shard: index.parent / shard for shard in set(weight_map.values())}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(
            f"{index} is no index, expected JSON with a weight_map from names to files"
        ) from None
    return {name: paths[shard] for name, shard in weight_map.items()}


def _shards_like(shard: Path) -> list[Path]:
    """All that a name such as model-00002-of-00005.safetensors implies."""
    parts = _SHARD_NAME.fullmatch(shard.name)
    if parts is None:
        return []

    def numbered(number: int) -> Path:
        return shard.with_name(f"{parts[1]}{number:0{len(parts[2])}}{parts[3]}")

    # Some producers count from zero, and then give either the count or the last number.
    count = int(parts[4])
    first = 0 if numbered(0).exists() else 1
    last = count - 1 if first == 0 and not numbered(count).exists() else count
    return [numbered(each) for each in range(first, last + 1)]


def _nearest(name: str, names: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(name, list(names), n=4, cutoff=0)
