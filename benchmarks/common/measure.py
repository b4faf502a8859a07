"""Timing and memory, and the processes that they are taken in."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil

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


def bytes_per_step(fill: Callable[[int], Any], capacity: int) -> tuple[Any, float]:
    """What `fill` makes of `capacity` steps, and the resident bytes that it takes for each."""
    fill(1024)  # Imports and compiled code are not the steps' memory.
    before, made = _resident_in_use(), fill(capacity)
    return made, (_resident_in_use() - before) / capacity


def _resident_in_use() -> int:
    """Resident bytes, without freed memory that the next buffer could take unseen."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
    return resident()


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
