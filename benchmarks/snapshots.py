"""Saving and loading a 2 GB buffer, beside writing and reading the same bytes raw."""

import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import rllib_mabuffers

from .common.measure import resident
from .common.peers import filled
from .common.report import Ratio, begin, print_table

CAPACITY = 3_750_000


def watched(call: Callable[[], Any]) -> tuple[float, int]:
    """A call's seconds, and how far resident memory peaked above where it started."""
    readings, done = [resident()], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            readings.append(resident())

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    readings.append(resident())
    del result
    return seconds, max(readings) - readings[0]


def main() -> None:
    begin(__doc__)
    buffer = filled("ours", CAPACITY).buffer
    with tempfile.TemporaryDirectory(dir=".") as directory:
        path, raw_path = Path(directory, "snapshot"), Path(directory, "raw")
        buffer.save(path)
        content = np.fromfile(path, np.uint8)

        def write_raw() -> None:
            with raw_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())

        calls = {
            "save": lambda: buffer.save(path),
            "raw save": write_raw,
            "load": lambda: rllib_mabuffers.load(path),
            "raw load": lambda: np.fromfile(raw_path, np.uint8),
        }
        runs: dict[str, list[tuple[float, int]]] = {name: [] for name in calls}
        for _ in range(5):
            path.unlink()
            raw_path.unlink(missing_ok=True)
            for name, call in calls.items():
                if "load" in name:  # Or the second would get pages that the first has warmed.
                    call()
                runs[name].append(watched(call))
    rows = []
    for name, kept in (("save", 0), ("load", content.nbytes)):
        ours, raw = (statistics.median(s for s, _ in runs[key]) for key in (name, f"raw {name}"))
        extra = (max(peak for _, peak in runs[name]) - kept) / content.nbytes
        rows.append([name, ours, raw, Ratio(ours / raw), f"{extra:.1%}"])
    print(f"{content.nbytes / 1e9:.2f} GB; both reads come from the page cache.\n")
    print_table(["", "ours, s", "raw, s", "ratio", "extra memory"], rows)


if __name__ == "__main__":
    main()
