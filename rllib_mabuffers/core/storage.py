"""How a buffer lays out its columns, and whether they can fit."""

import math
from collections.abc import Iterable
from typing import Any

from . import memory
from .column import ArrayColumn, Column
from .data import Array, Data, leaves
from .errors import Warner


class Storage:
    """What all the tables of one buffer share."""

    def __init__(self) -> None:
        self.warn = Warner()

    def column(self, name: str, size: int, like: Array, shared: Any) -> Column:
        """An empty column of `size` slots for typed values."""
        return ArrayColumn(memory.allocate, size, like)

    def row_bytes(self, data: Data) -> int:
        """The least that one row like those of `data` takes."""
        return sum(math.prod(leaf.shape[1:]) * leaf.itemsize for leaf in leaves(data))

    def check_room(self, capacity: int, kinds: Iterable[Data]) -> None:
        """Refuse a capacity if that many rows of each of `kinds` cannot fit."""
        width = sum(map(self.row_bytes, kinds))
        if capacity * width > (limit := memory.memory_limit()):
            raise ValueError(
                f"capacity {capacity:,} needs at least {memory.gigabytes(capacity * width)} "
                f"({width:,} bytes a step), but there is {memory.gigabytes(limit)} of memory. "
                "Lower capacity"
            )
