"""Arrays in memory-mapped files, for buffers that are bigger than memory."""

import contextlib
import errno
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

from ..common.growth import Pages
from ..common.memory import gigabytes
from ..common.nests import Array

if sys.platform != "win32":
    import fcntl

_PREFIX, _SUFFIX = "rllib-mabuffers-", ".column"


def prepare(directory: str) -> None:
    """Make `directory` if need be, and clear it of the files of processes that were killed."""
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        for path in Path(directory).glob(f"{_PREFIX}*{_SUFFIX}"):
            # A file is locked while it is mapped, so one that can be locked is no longer in use.
            with contextlib.suppress(OSError), path.open("rb") as file:
                _lock(file.fileno())
                path.unlink()
    except OSError as error:
        raise _unusable(directory, error) from error


def free_space(directory: str) -> int:
    """The free bytes in `directory`."""
    try:
        return shutil.disk_usage(directory).free
    except OSError as error:
        raise _unusable(directory, error) from error


def allocate(directory: str, shape: tuple[int, ...], dtype: Any) -> Array:
    """An array of zeros in its own file, which is deleted when the array is freed.

    Its blocks are reserved now, because a write to a mapping that finds the disk full kills the
    process.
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
            pages = Pages(descriptor, size)
    except OSError as error:
        if path is not None:
            _remove(path)
        if error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            raise ValueError(f"{refusal} ({error})") from error
        raise _unusable(directory, error) from error
    if hasattr(mmap, "MADV_RANDOM"):
        pages.madvise(mmap.MADV_RANDOM)  # Reading ahead would fetch rows that nobody drew.
    pages.path = os.path.abspath(path)
    weakref.finalize(pages, _remove_own, pages.path, os.getpid())
    return np.ndarray(shape, dtype, pages)


def _unusable(directory: str, error: OSError) -> ValueError:
    hint = ""
    if error.errno == errno.EMFILE:
        hint = ". Each large column of each policy keeps a file open: raise the limit, `ulimit -n`"
    return ValueError(f"storage_dir {directory!r} cannot be used: {error}{hint}")


def _remove_own(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's files alone.
        _remove(path)


def _lock(descriptor: int) -> None:
    if sys.platform != "win32":  # There, a file that is in use cannot be removed anyway.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
