"""Rows linked into trajectories, so that each observation is stored once.

A *run* is one agent's consecutive steps. Its rows may lie anywhere in a group, among other
runs' rows, and each links to the next and the previous. What follows a run's newest row (its
last observation, and how it ended) has a slot in `Runs.ends` for as long as a row is held.
"""

from typing import NamedTuple

import numpy as np

from .data import PRIVATE, Array, Data
from .kernel import kernel
from .rows import Rows, StagedRows
from .storage import Storage
from .stream import Dump, Stream

LINKS = PRIVATE + "links"
"""A row's neighbours (-1 for none), its run's slot, its step in the run's episode, its item."""
NEXT, PREVIOUS, RUN, T, ITEM = range(5)

ABOUT = PRIVATE + "about"
"""A run's newest row (-1 for a free slot), and three numbers of the front's choosing."""
LAST, OWNER, EPISODE, ENDING = range(4)


class StagedRuns(NamedTuple):
    ends: StagedRows
    slots: list[int]
    opened: int
    new_rows: Array


class Runs:
    """The runs of one group of a table."""

    def __init__(self, storage: Storage, label: str) -> None:
        self.ends = Rows(storage, label)
        self.evicted = np.zeros((0, 2), np.int64)
        """For each owner, the rows and the whole runs that have been evicted."""
        self._free: list[int] = []

    def __len__(self) -> int:
        return self.ends.tail - len(self._free)

    def vacant(self, index: int) -> int:
        """The slot that the `index`-th next run will get."""
        if index < len(self._free):
            return self._free[-1 - index]
        return self.ends.tail + index - len(self._free)

    def last(self, slot: int) -> int:
        """The position of a run's newest row."""
        return int(self.ends.array(ABOUT).item(slot, LAST))

    def stage(self, ends: Data, slots: list[int], opened: int, new_rows: Array) -> StagedRuns:
        """Check the `ends` of the runs in `slots`, of which `opened` are new.

        `new_rows` is the run of each row that the table is about to store.
        """
        size = self.ends.size if max(slots) < self.ends.size else 2 * max(slots) + 2
        return StagedRuns(self.ends.stage(ends, len(slots), size), slots, opened, new_rows)

    def leaving(self, rows: Rows, head: int) -> Array:
        """The run of each held row before `head`. Ask before the table commits."""
        return _runs_of(rows.array(LINKS), rows.head, min(head, rows.tail))

    def commit(self, rows: Rows, staged: StagedRuns | None, leaving: Array, owners: int) -> None:
        """After the table has committed: link its new rows, and free the runs that are gone."""
        new_rows = leaving[:0]
        if staged is not None:
            self.ends.commit_at(staged.ends, staged.slots)
            del self._free[max(0, len(self._free) - staged.opened) :]
            new_rows = staged.new_rows
        if owners > len(self.evicted):
            self.evicted = np.pad(self.evicted, ((0, owners - len(self.evicted)), (0, 0)))
        links, about = rows.array(LINKS), self.ends.array(ABOUT)
        freed = _relink(links, about, self.evicted, new_rows, leaving, rows.head, rows.tail)
        self._free += freed.tolist()

    def dump(self) -> Dump:
        free = Stream.of(np.array(self._free, np.int64))
        return {"ends": self.ends.dump(), "free": free, "evicted": Stream.of(self.evicted)}

    def restore(self, dump: Dump, rows: Rows, owners: int) -> None:
        """Fill these new runs from a dump, for `rows` that may have lost their oldest."""
        self.ends.restore(dump["ends"], 0, dump["ends"]["size"])
        self.evicted, self._free = dump["evicted"].read(), dump["free"].read().tolist()
        links, about = rows.array(LINKS), self.ends.array(ABOUT)[: self.ends.tail]
        shapes = [(a.dtype, a.shape[1:]) for a in (links, about, self.evicted)]
        if shapes != [(np.dtype(np.int64), (width,)) for width in (5, 4, 2)]:
            raise ValueError("the runs' links are malformed")
        for values, limit in [
            (_runs_of(links, rows.head, rows.tail), len(about)),
            (np.array(self._free, np.int64), len(about)),
            (about[:, OWNER], min(owners, len(self.evicted))),
        ]:
            if len(values) and not 0 <= values.min() <= values.max() < limit:
                raise ValueError("the runs do not match the rows")
        gone = np.flatnonzero((about[:, LAST] >= 0) & (about[:, LAST] < rows.head))
        about[gone, LAST] = -1
        self._free += gone.tolist()


@kernel
def _runs_of(links: Array, start: int, stop: int) -> Array:
    runs = np.empty(max(0, stop - start), np.int64)
    for i in range(len(runs)):
        runs[i] = links[(start + i) % len(links), RUN]
    return runs


@kernel
def _relink(
    links: Array, about: Array, evicted: Array,
    new_rows: Array, leaving: Array, head: int, tail: int,
) -> Array:  # fmt: skip
    size, first = len(links), tail - len(new_rows)
    for i in range(len(new_rows)):
        position, before = first + i, about[new_rows[i], LAST]
        if position >= head:
            links[position % size, NEXT], links[position % size, PREVIOUS] = -1, before
        if before >= head:
            links[before % size, NEXT] = position
        about[new_rows[i], LAST] = position
    gone = np.concatenate((leaving, new_rows[: max(0, head - first)]))
    freed = 0
    for i in range(len(gone)):
        run = gone[i]
        evicted[about[run, OWNER], 0] += 1
        if 0 <= about[run, LAST] < head:
            evicted[about[run, OWNER], 1] += 1
            about[run, LAST], gone[freed] = -1, run
            freed += 1
    return gone[:freed]
