"""The `rllib-mabuffers` command."""

import argparse
import sys
from collections.abc import Sequence

from . import inspect_command
from .games import serve_command

_COMMANDS = {
    "inspect": (inspect_command, "show what a snapshot holds"),
    "serve": (serve_command, "serve MuZero game replay over gRPC"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="rllib-mabuffers")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(arguments)
    try:
        return int(_COMMANDS[args.command][0].run(args))
    except (OSError, ValueError) as error:
        print(f"{parser.prog}: {inspect_command.escaped(str(error))}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
