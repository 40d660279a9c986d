"""Compiles one variant, from sources that may have been changed."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def compile_variant(command, variant, folder, changes=(), appendix=""):
    """A change is a file under src/ or include/, a text that it has once, and what replaces that.

    Whatever keeps a change from taking effect, such as a rename, is an error.
    """
    folder.mkdir(exist_ok=True)
    for name, old, new in changes:
        copy = folder / name
        original = next(
            path for path in (copy, ROOT / "src" / name, ROOT / "include" / name) if path.exists()
        )
        text = original.read_text()
        code = re.sub(r"//.*", "", text)
        assert text.count(old) == code.count(old) == 1, f"the code of {name} must have {old!r} exactly once"
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text.replace(old, new))
    source = folder / "variant.cu"
    source.write_text((ROOT / f"build/variants/{variant}.cu").read_text() + appendix)
    includes = [f"-I{each}" for each in (ROOT / "src", ROOT / "include")]
    outputs = ["-o", folder / "variant", "-MD", "-MF", folder / "included"]
    result = subprocess.run(
        [command[0], f"-I{folder}", *command[1:], "-std=c++20", *includes, source, *outputs],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    included = (folder / "included").read_text().split()
    for name, _, _ in changes:
        assert str(folder / name) in included, f"{variant} no longer includes {name}"
    return folder / "variant"
