"""Describes the public interface, in facts that must stay true. Run it to add new ones to interface.json."""

import argparse
import dataclasses
import inspect
import json
import re
import subprocess
import tempfile
from pathlib import Path

import raggedmm
from raggedmm import cli

PINNED = Path(__file__).with_suffix(".json")
HEADER = Path(__file__).parents[2] / "include/raggedmm/raggedmm.h"


def c_facts(header):
    """The compiler gives the layouts and values, and the header's text the types."""
    text = " ".join(re.sub(r"/\*.*?\*/|^#.*?$", "", header, flags=re.S | re.M).split())
    facts = {}
    for result, name, parameters in re.findall(r"RAGGEDMM_API ([^(;]+?) ?(raggedmm_\w+)\( ?(.*?)\);", text):
        types = [re.sub(r" \w+$", "", each) for each in parameters.split(", ")]
        facts[f"C {name}"] = f"{result}({', '.join(types)})"
    constants = re.findall(r"(RAGGEDMM_\w+) =", text) + re.findall(r"#define (RAGGEDMM_\w+) \d", header)
    lines = [f'printf("C {name}=%d\\n", (int){name});' for name in constants]
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", text):
        fields = re.findall(r" (.+?) (\w+)(?:\[\w+\])?;", body)
        for kind, name in fields:
            place = f"offsetof({struct}, {name}), sizeof((({struct}*)0)->{name})"
            lines.append(f'printf("C {struct}.{name}={kind} at %zu, of %zu bytes\\n", {place});')
        if fields[0][1] != "struct_size":  # so it cannot grow
            lines.append(f'printf("C sizeof {struct}=%zu\\n", sizeof({struct}));')
    with tempfile.TemporaryDirectory() as folder:
        source = f"{header}\n#include <stdio.h>\nint main(void) {{ {' '.join(lines)} }}"
        subprocess.run(["cc", "-x", "c", "-o", f"{folder}/facts", "-"], input=source, text=True, check=True)
        printed = subprocess.run([f"{folder}/facts"], capture_output=True, text=True, check=True).stdout
    return facts | dict(line.split("=") for line in printed.splitlines())


def signature_facts(name, function):
    parameters = inspect.signature(function).parameters.values()
    required = [
        each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name
    ]
    facts = {f"Python {name}": f"needs ({', '.join(required)})"}
    for position, each in enumerate(parameters):
        place = f" at {position}" if "POSITIONAL" in each.kind.name else ""
        default = "" if each.default is each.empty else f", or {each.default!r}"
        facts[f"Python {name}({each.name})"] = f"{each.kind.description}{place}{default}"
    return facts


def python_facts():
    facts = {f"variant {name}": "built" for name in raggedmm.variants()}
    for name in raggedmm.__all__:
        value = getattr(raggedmm, name)
        facts |= signature_facts(name, value)
        if not inspect.isclass(value) or dataclasses.is_dataclass(value):
            continue
        for member, own in vars(value).items():
            if isinstance(own, property):
                facts[f"Python {name}.{member}"] = "property"
            elif inspect.isfunction(own) and not member.startswith("_"):
                facts |= signature_facts(f"{name}.{member}", own)
    return facts


def command_facts(parser):
    facts = {
        f"{parser.prog} needs": str(
            [each.dest for each in parser._actions if each.required and each.option_strings]
        )
    }
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                facts |= command_facts(command)
        for flag in action.option_strings:
            facts[f"{parser.prog} {flag}"] = (
                f"{type(action).__name__}, nargs={action.nargs}, or {action.default!r}"
            )
            facts |= {f"{parser.prog} {flag} {choice}": "choice" for choice in action.choices or ()}
    return facts


def all_facts():
    return c_facts(HEADER.read_text()) | python_facts() | command_facts(cli.new_parser())


def breaks(old, new):
    return [
        f"{name} was {fact}, and is {new.get(name, 'gone')}"
        for name, fact in old.items()
        if new.get(name) != fact
    ]


if __name__ == "__main__":
    pinned = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    PINNED.write_text(json.dumps(all_facts() | pinned, indent=0, sort_keys=True) + "\n")
