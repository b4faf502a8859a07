"""Lists the benchmarks. It reads their docstrings, so it needs none of the peers."""

import ast
from pathlib import Path

USAGE = """
Run one with `python -m benchmarks.NAME`, or three times with `python -m benchmarks.repeat NAME`.
`--help` shows its options, and `make bench` installs the peers."""


def summaries() -> dict[str, str]:
    paths = sorted(Path(__file__).parent.glob("[!_]*.py"))
    found = {path.stem: ast.get_docstring(ast.parse(path.read_bytes())) for path in paths}
    return {name: text.partition("\n")[0] for name, text in found.items() if name != "repeat"}


if __name__ == "__main__":
    for name, summary in summaries().items():
        print(f"{name:<20}{summary}")
    print(USAGE)
