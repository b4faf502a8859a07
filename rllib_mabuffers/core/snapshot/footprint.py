"""What the contents of a dump take in memory once they are loaded, as the buffers count it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..columns.frames import frame_words
from ..columns.saved_frames import SavedFrames
from ..common.dumps import Dump, Stream
from ..common.nests import Array
from ..selection.selector import priority_bytes


def leaf_columns(rows: Dump) -> Iterator[tuple[str, Dump]]:
    """The columns in a dump of rows, with those of Dict and Tuple members under dotted names."""

    def leaves(path: str, column: Dump) -> Iterator[tuple[str, Dump]]:
        if "members" not in column:
            yield path, column
        for key, member in column.get("members", ()):
            yield from leaves(f"{path}.{key}", member)

    for name, column in rows["columns"].items():
        yield from leaves(name, column)


class Footprint:
    """Computes the in-memory size of a dump's columns, rows and priorities.

    It needs the dumps of all of a buffer's rows, because the cost of a frame is shared among them.
    """

    def __init__(self, all_rows: Iterable[Dump], frames: Iterable[Any]) -> None:
        numbers: dict[int, list[Array]] = defaultdict(list)
        for rows in all_rows:
            for _, column in leaf_columns(rows):
                if column["kind"] == "frames":
                    numbers[_words(column)].append(column["numbers"].read())
        pools = map(SavedFrames, frames)
        self._frame_costs = {pool.words: pool.bytes_per_use(numbers[pool.words]) for pool in pools}

    def of_column(self, column: Dump) -> int:
        if column["kind"] == "frames":
            uses = column["numbers"].shape[0] * column["numbers"].shape[1]
            return int(column["numbers"].nbytes + uses * self._frame_costs.get(_words(column), 0))
        return sum(entry.nbytes for entry in column.values() if isinstance(entry, Stream))

    def of_rows(self, rows: Dump) -> int:
        return sum(self.of_column(column) for _, column in leaf_columns(rows))

    def of_selector(self, selector: Dump) -> int:
        return priority_bytes(len(selector.get("priorities", ())))


def _words(column: Dump) -> int:
    like = np.empty((0, *column["shape"]), column["dtype"])
    return frame_words(like, column["numbers"].shape[1])
