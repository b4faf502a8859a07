"""Runs a benchmark three times, and prints each figure's median and each ratio's range."""

import argparse
import re
import statistics
import subprocess
import sys

from .common.measure import RUNS
from .common.report import cell, span

FIGURE = re.compile(r"(-?[\d,.]+(?:e[+-]\d+)?)(x?)")


def merged(cells: tuple[str, ...]) -> str:
    if len(set(cells)) == 1:
        return cells[0]
    figures = [FIGURE.fullmatch(text) for text in cells]
    if not all(figures):
        return "; ".join(cells)
    values = [float(figure[1].replace(",", "")) for figure in figures]
    return span(values) if figures[0][2] else cell(statistics.median(values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    command = [sys.executable, "-m", f"benchmarks.{args.name}", *args.arguments]
    outputs = [subprocess.check_output(command, text=True) for _ in range(RUNS)]
    print(outputs[0].partition("\n")[0])
    tables = (re.findall(r"^\| (.*) \|$", output, re.MULTILINE) for output in outputs)
    lines = [
        list(map(merged, zip(*(own.split(" | ") for own in line), strict=True)))
        for line in zip(*tables, strict=True)
    ]
    for line, following in zip(lines, [*lines[1:], [""]], strict=True):
        print("\n" * (following[0] == "---") + "| " + " | ".join(line) + " |")


if __name__ == "__main__":
    main()
