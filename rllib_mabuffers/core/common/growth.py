"""Grows large ring buffers in place, so that their rows are never in memory twice."""

import mmap
import os
import sys
from typing import Any

import numpy as np

from .kernel import kernel
from .nests import Array


class Pages(mmap.mmap):
    """The mapping behind a large array."""

    path: str | None = None
    """Its file, if it has one."""

    def grow(self, size: int) -> None:
        """Grow to at least `size` bytes. The mapping may move, which invalidates its arrays."""
        if size > len(self):
            if self.path is not None:
                with open(self.path, "r+b") as file:
                    os.posix_fallocate(file.fileno(), 0, size)
            self.resize(size)


def grown(array: Array, rows: int) -> tuple[Array, Array] | None:
    """Grow `array` in place to `rows` rows, or return None if that is not possible.

    Returns two views of the same memory, one of the old length and one of the new. `array` itself
    must then not be used again.
    """
    pages: Any = array.base
    if sys.platform != "linux" or not isinstance(pages, Pages):
        return None
    try:
        pages.grow(rows * array[:1].nbytes)
    except (OSError, BufferError):  # The caller then tries a copy, and reports any shortage.
        return None
    old, new = (np.ndarray((n, *array.shape[1:]), array.dtype, pages) for n in (len(array), rows))
    return old, new


def spread_ring(array: Array, old_size: int, old_first: int, first: int) -> None:
    """Rearrange a ring that has grown, so that its oldest row is in slot `first`."""
    rows = array.reshape(len(array), -1).view(np.uint8)
    added = len(rows) - old_size
    _rotate(rows[old_first:], added)
    _rotate(rows, (first - old_first - added) % len(rows))


@kernel
def _rotate(rows: Array, by: int) -> None:
    if by:
        for start, stop in ((0, len(rows)), (0, by), (by, len(rows))):
            for i in range((stop - start) // 2):
                left, right = rows[start + i], rows[stop - 1 - i]
                for byte in range(len(left)):
                    left[byte], right[byte] = right[byte], left[byte]
