"""A benchmark's command line, and the tables that it prints."""

import argparse
import os
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import psutil


def begin(description: str | None, **options: dict[str, Any]) -> argparse.Namespace:
    """Read the command line, and print the machine.

    Each option has the keywords of `add_argument`. One without a default is positional.
    """
    parser = argparse.ArgumentParser(description=description)
    for name, keywords in options.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag if "default" in keywords else name, **keywords)
    arguments = parser.parse_args()
    _print_machine()
    return arguments


def some_of(names: Iterable[str]) -> dict[str, Any]:
    """An option that takes any of `names`, and all by default."""
    return {"nargs": "+", "choices": list(names), "default": list(names)}


class Ratio(float):
    """A figure that tables mark with an x, and of which `repeat` gives the range."""


def cell(value: Any) -> str:
    if isinstance(value, float):
        digits = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return digits + "x" * isinstance(value, Ratio)
    return "" if value is None else str(value)


def span(ratios: Sequence[float]) -> str:
    """The lowest and the highest, or one figure if they print alike."""
    return " to ".join(dict.fromkeys(cell(float(pick(ratios))) for pick in (min, max))) + "x"


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table."""
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(cell, row)) + " |")
    print(flush=True)


def _print_machine() -> None:
    name = platform.processor()
    if (info := Path("/proc/cpuinfo")).exists():
        lines = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        name = lines[0].partition(": ")[2] if lines else name
    memory = psutil.virtual_memory().total / 2**30
    print(f"{name}, {os.cpu_count()} cores, {memory:.0f} GiB, Python {platform.python_version()}\n")
