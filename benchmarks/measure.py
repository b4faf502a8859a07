"""Timing, memory and tables, as every benchmark takes and prints them."""

import contextlib
import importlib
import multiprocessing
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

PLOTS = Path(__file__).parent.parent / "docs" / "plots"
RUNS = 3


def in_turn(
    calls: Mapping[str, Callable[[], object]], rounds: int = 9, seconds: float = 0.15
) -> dict[str, float]:
    """Microseconds a call: the median of `rounds`, in each of which every call has a turn."""
    timings: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    for _ in range(rounds):
        for name, call in calls.items():
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds:
                call()
                count += 1
            timings[name].append(elapsed / count * 1e6)
    return {name: statistics.median(values) for name, values in timings.items()}


def resident() -> int:
    """This process's resident bytes."""
    return psutil.Process().memory_info().rss


def cpu_seconds() -> float:
    """Of this process and all that it has started, such as Ray's."""
    total, own = 0.0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """The result of a call that has a process to itself."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def in_two_processes(
    function: Callable[..., Any], cases: Iterable[tuple[Any, ...]]
) -> dict[Any, Any]:
    """The result of each case's call. Two run at a time, each in a new process with one thread."""
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(
        2, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        calls = {case: pool.submit(function, *case) for case in cases}
    return {case: call.result() for case, call in calls.items()}


@contextlib.contextmanager
def imported_commit(commit: str) -> Iterator[Any]:
    """The package as of `commit`. Its imports are all relative, so it can be called `earlier`."""
    archive = ["git", "archive", "--prefix=earlier/", f"{commit}:rllib_mabuffers"]
    files = subprocess.check_output(archive, cwd=Path(__file__).parent.parent)
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["tar", "-x", "-C", directory], input=files, check=True)
        sys.path.append(directory)
        yield importlib.import_module("earlier")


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


def print_machine() -> None:
    """Say what the figures were measured on."""
    name = platform.processor()
    if (info := Path("/proc/cpuinfo")).exists():
        lines = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        name = lines[0].partition(": ")[2] if lines else name
    memory = psutil.virtual_memory().total / 2**30
    print(f"{name}, {os.cpu_count()} cores, {memory:.0f} GiB, Python {platform.python_version()}\n")
