"""Compiles one variant, from sources that may have been changed."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def compile_variant(command, variant, folder, changes=(), appendix=""):
    """A change is a file under src/ or include/, a text that it has, and what replaces that everywhere."""
    folder.mkdir(exist_ok=True)
    for name, old, new in changes:
        copy = folder / name
        original = next(
            path for path in (copy, ROOT / "src" / name, ROOT / "include" / name) if path.exists()
        )
        text = original.read_text()
        assert old in text, f"{name} no longer has {old!r}"
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text.replace(old, new))
    source = folder / "variant.cu"
    source.write_text((ROOT / f"build/variants/{variant}.cu").read_text() + appendix)
    includes = [f"-I{each}" for each in (ROOT / "src", ROOT / "include")]
    result = subprocess.run(
        [command[0], f"-I{folder}", *command[1:], "-std=c++20", *includes, source, "-o", folder / "variant"],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return folder / "variant"
