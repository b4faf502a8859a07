"""Parses the command line, and runs the command that it names."""

import sys
from collections.abc import Sequence

from ..games import serve_command
from . import export_command, inspect_command

_COMMANDS = {
    "inspect": (inspect_command, "show what a snapshot holds"),
    "export": (export_command, "write a snapshot's rows as Parquet"),
    "serve": (serve_command, "serve MuZero game replay over gRPC"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = serve_command.Parser(prog="rllib-mabuffers")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(arguments)
    try:
        return int(_COMMANDS[args.command][0].run(args))
    except (OSError, ValueError) as error:
        print(f"{parser.prog}: {inspect_command.escaped(str(error))}", file=sys.stderr)
        return 1
