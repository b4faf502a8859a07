"""Arrays in memory-mapped files, for buffers that are bigger than memory."""

import contextlib
import math
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from .data import Array
from .memory import gigabytes

if sys.platform != "win32":
    import fcntl

_PREFIX, _SUFFIX = "rllib-mabuffers-", ".column"


def free_space(directory: str) -> int:
    """The free bytes in `directory`, which is made if need be and cleared of orphaned files."""
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        for path in Path(directory).glob(f"{_PREFIX}*{_SUFFIX}"):
            # A file is locked while it is mapped, so one that can be locked has lost its process.
            with contextlib.suppress(OSError), path.open("rb") as file:
                _lock(file.fileno())
                path.unlink()
        return shutil.disk_usage(directory).free
    except OSError as error:
        raise ValueError(f"storage_dir {directory!r} cannot be used: {error}") from error


def allocate(directory: str, shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros in a file of their own, which is removed when the array is.

    Its blocks are reserved now, because a write to a mapping that finds the disk full kills
    the process.
    """
    size = max(1, math.prod(shape) * np.dtype(dtype).itemsize)
    refusal = f"storage_dir {directory!r} has no room for {gigabytes(size)}"
    if size > free_space(directory):
        raise ValueError(refusal)
    path = None
    try:
        descriptor, path = tempfile.mkstemp(_SUFFIX, _PREFIX, directory)
        with open(descriptor, "r+b") as file:
            with contextlib.suppress(OSError):
                _lock(descriptor)
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(descriptor, 0, size)
            pages = mmap.mmap(descriptor, size)
    except OSError as error:
        if path is not None:
            _remove(path)
        raise ValueError(f"{refusal} ({error})") from error
    if hasattr(mmap, "MADV_RANDOM"):
        pages.madvise(mmap.MADV_RANDOM)  # Reading ahead would fetch rows that nobody drew.
    weakref.finalize(pages, _remove, os.path.abspath(path))
    return np.ndarray(shape, dtype, pages)


def _lock(descriptor: int) -> None:
    if sys.platform != "win32":  # There, a file that is in use cannot be removed anyway.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
