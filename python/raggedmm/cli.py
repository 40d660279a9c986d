"""The `raggedmm` command."""

import argparse
from collections.abc import Sequence

import raggedmm
from raggedmm.bench import command as bench


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="raggedmm", description=raggedmm.__doc__)
    parser.add_argument("--version", action="version", version=f"raggedmm {raggedmm.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    bench_parser = commands.add_parser("bench", help=bench.SUMMARY, description=bench.SUMMARY)
    bench.add_arguments(bench_parser)
    bench_parser.set_defaults(run=bench.run)
    options = parser.parse_args(arguments)
    try:
        status: int = options.run(options)
    except (ValueError, OSError) as error:
        parser.exit(2, f"raggedmm: error: {error}\n")
    return status
