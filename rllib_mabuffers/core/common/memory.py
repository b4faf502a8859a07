"""Where arrays live: in memory that is committed as it is written."""

import contextlib
import math
import mmap
import sys
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from .growth import Pages
from .nests import Array

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_CGROUP_LIMITS = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}
"""By controller, for versions 2 and 1: the directory under /sys/fs/cgroup, and the file."""


def allocate(shape: tuple[int, ...], dtype: Any, may_grow: bool = False) -> Array:
    """Zeros that start on a cache line and take memory only once written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        if size < _HUGE_PAGE or sys.platform != "linux":
            block = np.zeros(size + _CACHE_LINE, np.uint8)
            return np.ndarray(shape, dtype, block, -block.ctypes.data % _CACHE_LINE)
        pages = Pages(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, MemoryError, OverflowError) as error:
        raise ValueError(f"cannot allocate {gigabytes(size)}; lower the capacity") from error
    # Huge pages speed up random reads. The first 2 MB use normal pages, so that a nearly empty
    # buffer with many columns stays small. An array that may grow uses huge pages throughout:
    # Linux resizes only a mapping with uniform advice, and such an array is never nearly empty.
    with contextlib.suppress(OSError, ValueError):
        pages.madvise(mmap.MADV_HUGEPAGE, 0 if may_grow else _HUGE_PAGE)
    return np.ndarray(shape, dtype, pages)


def memory_limit() -> int:
    """The machine's memory in bytes, or this process's cgroup limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, own = line.split(":", 2)
            if controller in _CGROUP_LIMITS:
                directory, name = _CGROUP_LIMITS[controller]
                for group in (Path(own), *Path(own).parents):
                    with contextlib.suppress(OSError, ValueError):
                        path = Path("/sys/fs/cgroup", directory, *group.parts[1:], name)
                        limits.append(int(path.read_text()))
    return int(min(limits))


def gigabytes(size: float) -> str:
    """A byte count for a message."""
    return f"{size / 1e9:,.2f} GB" if size >= 1e8 else f"{size / 1e6:.3g} MB"
