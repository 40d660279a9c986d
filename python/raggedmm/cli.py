"""The `raggedmm` command."""

import argparse
from collections.abc import Sequence

import raggedmm
from raggedmm import inspection
from raggedmm.bench import command as bench
from raggedmm.check import command as check


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="raggedmm", description=raggedmm.__doc__)
    parser.add_argument("--version", action="version", version=f"raggedmm {raggedmm.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in (("bench", bench), ("check", check), ("inspect", inspection)):
        own = commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        command.add_arguments(own)
        own.set_defaults(run=command.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = new_parser()
    options = parser.parse_args(arguments)
    try:
        status: int = options.run(options)
    except (ValueError, OSError, ImportError) as error:
        parser.exit(2, f"raggedmm: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "raggedmm: interrupted\n")
    return status
