"""The tensors of a checkpoint, wherever its safetensors files hold them."""

import bisect
import difflib
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

_SHARD_NAME = re.compile(r"(.*-)(\d+)(-of-(\d+)\.safetensors)")


class Files:
    """A shard opens when it is read, and stays so until `release`."""

    def __init__(self, path: Path, shards: Sequence[Path] = ()) -> None:
        """`shards` overrides what the folder at `path` holds."""
        self.path, self.folder = path, path if path.is_dir() else path.parent
        self._closer = ExitStack()
        self._open_files: dict[Path, Any] = {}
        self._repeated: set[str] = set()
        self._shard_of: dict[str, Path] = {}
        self._index = None if shards else _index_at(path)
        if self._index is not None:
            self._shard_of = _weight_map(self._index)
        else:
            self._shards = list(shards) or (sorted(path.glob("*.safetensors")) if path.is_dir() else [path])
            if not self._shards:
                raise ValueError(f"{path} has no .safetensors file, expected a checkpoint")
            for shard in self._shards:
                names = _names_in(shard)
                self._repeated.update(self._shard_of.keys() & names)
                self._shard_of.update(dict.fromkeys(names, shard))
        self.names = sorted(self._shard_of)

    def __enter__(self) -> "Files":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __contains__(self, name: str) -> bool:
        return name in self._shard_of

    def release(self) -> None:
        """Unmaps the files, so that the pages that were read no longer count as this process's memory."""
        self._open_files.clear()
        self._closer.close()

    def names_under(self, prefix: str) -> list[str]:
        start, stop = (bisect.bisect_left(self.names, each) for each in (prefix, prefix + "\U0010ffff"))
        return self.names[start:stop]

    def require_prefix(self, prefix: str) -> None:
        if not self.names_under(prefix):
            depth = prefix.count(".")
            near = _nearest(prefix, {".".join(name.split(".")[:depth]) for name in self.names})
            raise ValueError(
                f"prefix is {prefix[:-1]!r}, expected the start of some names in {self.path}, such as {near}"
            )

    def view(self, name: str) -> Tensor:
        """It maps its file: only the elements that are used are read, and what is to last must be a copy."""
        if name not in self._shard_of:
            start = name
            while start and not self.names_under(start + "."):
                start = start.rpartition(".")[0]
            siblings = [each.removeprefix(start + ".") for each in self.names_under(start and start + ".")]
            near = _nearest(name.removeprefix(start + "."), siblings)
            raise ValueError(f"{name} is missing, expected it in this layout. Names near it: {near}")
        if name in self._repeated:
            raise ValueError(
                f"{name} is in several files of {self.path}, expected one: pass a file or an index"
            )
        shard = self._shard_of[name]
        if shard not in self._open_files:
            self._open(shard, name)
        try:
            tensor: Tensor = self._open_files[shard].get_tensor(name)
        except _safetensors().SafetensorError as error:
            raise ValueError(f"{name} cannot be read ({error}), expected it in {shard}") from None
        return tensor

    def require_every_name(self, prefix: str) -> None:
        """For when only the names tell how many experts there are. An index has them all."""
        if self._index is not None:
            return
        advice = "expected every shard, an index, or `experts` to say which experts to load"
        others = {each for shard in self._shards for each in _shards_like(shard)} - set(self._shards)
        absent = sorted(each for each in others if not each.exists())
        if absent and self.path.is_dir():
            raise FileNotFoundError(f"{absent[0]} is missing and may hold more experts, {advice}")
        indexes = sorted(self.folder.glob("*.safetensors.index.json")) if others else []
        elsewhere = [(name, shard) for index in indexes for name, shard in _weight_map(index).items()]
        elsewhere += [(name, shard) for shard in others.difference(absent) for name in _names_in(shard)]
        for name, shard in elsewhere:
            if name.startswith(prefix) and shard in others:
                raise ValueError(f"{name} is in {shard} and not in {self.path}, {advice}")
        if absent and not indexes:
            warnings.warn(f"{absent[0]} is missing and may hold more experts, {advice}", stacklevel=5)

    def _open(self, shard: Path, name: str) -> None:
        if not shard.is_file():
            raise FileNotFoundError(f"{shard} is missing, expected it to hold {name}")
        self._open_files[shard] = self._closer.enter_context(_opened(shard))
        # A tensor that the index leaves out must not escape the search for unknown ones.
        if unlisted := [each for each in list(self._open_files[shard].keys()) if each not in self._shard_of]:
            self._shard_of.update(dict.fromkeys(unlisted, shard))
            self.names = sorted(self._shard_of)


def _safetensors() -> Any:
    try:
        import safetensors
    except ImportError as error:
        raise ImportError("Checkpoints need safetensors: pip install 'raggedmm[checkpoints]'") from error
    return safetensors


def _opened(shard: Path) -> Any:
    safetensors = _safetensors()
    try:
        return safetensors.safe_open(shard, "pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{shard} cannot be read ({error}), expected a safetensors file") from None


def _names_in(shard: Path) -> list[str]:
    with _opened(shard) as file:
        return list(file.keys())


def _index_at(path: Path) -> Path | None:
    if not path.is_dir():
        return path if path.suffix == ".json" else None
    indexes = sorted(path.glob("*.safetensors.index.json"))
    if len(indexes) > 1:
        raise ValueError(f"{path} has the indexes {[each.name for each in indexes]}, expected one: pass it")
    return indexes[0] if indexes else None


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read ({error}), expected JSON") from None


def _weight_map(index: Path) -> dict[str, Path]:
    content = read_json(index)
    try:
        paths = {shard: index.parent / shard for shard in set(content["weight_map"].values())}
    except (KeyError, TypeError, AttributeError):
        raise ValueError(
            f"{index} is no index, expected JSON with a weight_map from names to files"
        ) from None
    return {name: paths[shard] for name, shard in content["weight_map"].items()}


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
