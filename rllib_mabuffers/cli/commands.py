"""Parses the command line, and runs the command that it names."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any

from . import export_command, inspect_command, serve_command

_COMMANDS = {
    "inspect": (inspect_command, "show what a snapshot holds"),
    "export": (export_command, "write a snapshot's rows as Parquet"),
    "serve": (serve_command, "serve MuZero game replay over gRPC"),
}


class _Parser(argparse.ArgumentParser):
    """Takes -1e3 for a number. By itself argparse takes it for a flag."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf)", re.IGNORECASE)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="rllib-mabuffers")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(arguments)
    try:
        return int(_COMMANDS[args.command][0].run(args))
    except (OSError, ValueError) as error:
        print(f"{parser.prog}: {inspect_command.escaped(str(error))}", file=sys.stderr)
        return 1
