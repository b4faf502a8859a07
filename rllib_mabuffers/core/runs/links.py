"""Rows linked into trajectories, so that each observation is stored once.

A *run* is one agent's consecutive steps. Its rows may lie anywhere in a group, among other
runs' rows, and each links to the next and the previous. A run's *end* is the observation
after its newest row, and whether the agent terminated or was truncated. The end has a slot in
`Runs.ends` for as long as any row of the run is held, and that slot identifies the run.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from ..columns.column import NO_SLOTS
from ..columns.factory import ColumnFactory
from ..columns.rows import Rows, StagedRows
from ..common import ring
from ..common.dumps import Dump, Stream
from ..common.kernel import kernel
from ..common.nests import PRIVATE, Array, Data
from .owners import ROWS_ADDED, ROWS_EVICTED, RUNS_ADDED, RUNS_EVICTED, RUNS_HELD

LINKS = PRIVATE + "links"
"""A private column with five 32-bit integers for each row.

They are the distances to the run's next and previous row (0 for none), the run's slot, the agent's
step number in its episode (at most `MOST`), and the low 32 bits of the id of the row's env step.
"""
NEXT, PREVIOUS, RUN, STEP, ITEM = range(5)
JOINED = -1
"""As `PREVIOUS`: the row starts its run, and its episode had started before."""
MOST = 2**31 - 1
"""The most rows of a group, and env steps of a table, that links can span."""

ABOUT = PRIVATE + "about"
"""A private column of `Runs.ends` with four integers for each run.

They are the position of the run's newest row (-1 for a free slot), its agent's number in `Owners`,
its episode's number, and its ending (the `TERMINATED` and `TRUNCATED` bits).
"""
LAST, OWNER, EPISODE, ENDING = range(4)


class StagedRuns(NamedTuple):
    """The validated ends of new and extended runs. See `Runs.stage` for the fields."""

    runs: "Runs"
    ends: StagedRows
    slots: Array
    opened: int
    new_rows: Array


class Runs:
    """The runs of one group: their ends, and the upkeep of the links between their rows."""

    def __init__(self, factory: ColumnFactory, label: str) -> None:
        self.ends = Rows(factory, label)
        self._free: list[int] = []

    def __len__(self) -> int:
        return self.ends.tail - len(self._free)

    def vacant(self, index: int) -> int:
        """The slot for a new run, if `index` other new runs come before it."""
        if index < len(self._free):
            return self._free[-1 - index]
        return self.ends.tail + index - len(self._free)

    def vacancies(self, count: int) -> Array:
        """The slots for `count` new runs, as `vacant` gives them."""
        reused = self._free[: -count - 1 : -1]
        fresh = np.arange(self.ends.tail, self.ends.tail + count - len(reused))
        return np.concatenate([np.array(reused, np.int64), fresh])

    def last(self, slot: int) -> int:
        """The position of a run's newest row."""
        return int(self.ends.array(ABOUT).item(slot, LAST))

    def has_run(self, slot: int, rows: Rows, about: tuple[Any, int], t: int, item: int) -> bool:
        """Whether `slot` has a run of this (owner, episode) that ends before step `t` in `item`."""
        if not (0 <= slot < self.ends.tail and rows.head <= self.last(slot) < rows.tail):
            return False
        found, links = self.ends.array(ABOUT)[slot], rows.array(LINKS)[self.last(slot) % rows.size]
        newest = links.item(STEP), (links.item(ITEM) - item) % 2**32
        return (found.item(OWNER), found.item(EPISODE)) == about and newest == (min(t - 1, MOST), 0)

    def stage(self, ends: Data, slots: Array, opened: int, new_rows: Array) -> StagedRuns:
        """Check the `ends` of the runs in `slots`, of which `opened` are new.

        `new_rows` is the run of each row that the table is about to store.
        """
        needed = self.ends.tail + opened - len(self._free)
        size = self.ends.size if needed <= self.ends.size else 2 * needed
        return StagedRuns(self, self.ends.stage(ends, len(slots), size), slots, opened, new_rows)

    def leaving(self, rows: Rows, head: int) -> Array:
        """The run slot of each row before position `head`. Call it before they are evicted."""
        return _runs_of(rows.array(LINKS), rows.head, min(head, rows.tail))

    def commit(
        self, rows: Rows, staged: StagedRuns | None, leaving: Array, counts: Array
    ) -> list[int]:
        """After the table has committed: link its new rows, and free the runs that are gone.

        `counts` are those of `Owners`. Returns the owners of the runs that were freed.
        """
        new_rows = NO_SLOTS
        if staged is not None:
            tail = self.ends.tail + max(0, staged.opened - len(self._free))
            self.ends.commit_at(staged.ends, staged.slots, tail)
            if staged.opened:
                del self._free[-staged.opened :]
            new_rows = staged.new_rows
        links, about = rows.array(LINKS), self.ends.array(ABOUT)
        old, new = _relink(links, about, counts, new_rows, leaving, rows.head, rows.tail)
        if not (old or new):
            return []
        freed = leaving[:old].tolist() + new_rows[:new].tolist()
        self._free += freed
        return list(about[freed, OWNER].tolist())

    def trim(self, rows: Rows) -> Array | None:
        """Compact the runs if most slots are free. Returns a map from old to new slots, or None."""
        if size := ring.smaller(len(self), self.ends.tail):
            with contextlib.suppress(ValueError, MemoryError):  # Then the slots stay as they are.
                live, new_slots = self._live(), np.zeros(self.ends.tail, np.int64)
                new_slots[live] = np.arange(len(live))
                self.ends.compact(live, size)
                self._free = []
                _renumber(rows.array(LINKS), rows.head, rows.tail, new_slots)
                return new_slots
        return None

    def owners(self) -> Array:
        """The owner of each run."""
        return self.ends.array(ABOUT)[:, OWNER].take(self._live())

    def dump(self) -> Dump:
        return {"ends": self.ends.dump(), "free": Stream.of(np.array(self._free, np.int64))}

    def restore(self, dump: Dump, rows: Rows, owners: int) -> None:
        """Fill these new runs from a dump, for `rows` that may have lost their oldest."""
        self.ends.restore(dump["ends"], 0, dump["ends"]["size"])
        self._free = dump["free"].read().tolist()
        links, about = rows.array(LINKS), self.ends.array(ABOUT)[: self.ends.tail]
        shapes = [(a.dtype, a.shape[1:]) for a in (links, about)]
        if shapes != [(np.dtype(np.int32), (5,)), (np.dtype(np.int64), (4,))]:
            raise ValueError("the runs' links are malformed")
        for values, limit in [
            (_runs_of(links, rows.head, rows.tail), len(about)),
            (np.array(self._free, np.int64), len(about)),
            (about[:, OWNER], owners),
        ]:
            if len(values) and not 0 <= values.min() <= values.max() < limit:
                raise ValueError("the runs do not match the rows")
        gone = np.flatnonzero((about[:, LAST] >= 0) & (about[:, LAST] < rows.head))
        about[gone, LAST] = -1
        self._free += gone.tolist()

    def _live(self) -> Array:
        return np.flatnonzero(self.ends.array(ABOUT)[: self.ends.tail, LAST] >= 0)


@kernel
def unlinked(run: int, t: int, items: Array, joined: bool) -> Array:
    """The `LINKS` column for a run's next rows, from step `t` on. `Runs.commit` links them."""
    links = np.zeros((len(items), 5), np.int32)
    for i in range(len(items)):
        links[i, RUN], links[i, STEP], links[i, ITEM] = run, min(t + i, MOST), items[i]
    if joined:
        links[0, PREVIOUS] = JOINED
    return links


@kernel
def unlinked_runs(runs: Array, t_started: Array, lengths: Array, first: int) -> Array:
    """As `unlinked`, for whole runs that lie end to end in the env steps from `first` on."""
    links, row = np.zeros((lengths.sum(), 5), np.int32), 0
    for i in range(len(runs)):
        for t in range(t_started[i], t_started[i] + lengths[i]):
            links[row, RUN], links[row, STEP], links[row, ITEM] = runs[i], min(t, MOST), first + row
            row += 1
    return links


def chain(count: int) -> Array:
    """The `LINKS` column of one run whose `count` rows lie side by side, outside any table."""
    links = unlinked(0, 0, np.arange(count), False)
    links[:-1, NEXT] = 1
    return links


@kernel
def next_row(links: Array, position: int) -> int:
    """The position of the run's next row, or -1."""
    distance = links[position % len(links), NEXT]
    return int(position + distance) if distance > 0 else -1


@kernel
def previous_row(links: Array, position: int) -> int:
    """The position of the run's previous row, which may have been evicted, or -1."""
    distance = links[position % len(links), PREVIOUS]
    return int(position - distance) if distance > 0 else -1


@kernel
def whole_id(low_bits: Any, least: int) -> Any:
    """The id, or array of ids, with these `ITEM` values that are `least` or a little more."""
    return least + ((low_bits - least) & 0xFFFFFFFF)


@kernel
def _runs_of(links: Array, start: int, stop: int) -> Array:
    runs = np.empty(max(0, stop - start), np.int64)
    for i in range(len(runs)):
        runs[i] = links[(start + i) % len(links), RUN]
    return runs


@kernel
def _renumber(links: Array, start: int, stop: int, new_slots: Array) -> None:
    for position in range(start, stop):
        links[position % len(links), RUN] = new_slots[links[position % len(links), RUN]]


@kernel
def _relink(
    links: Array, about: Array, counts: Array,
    new_rows: Array, leaving: Array, head: int, tail: int,
) -> tuple[int, int]:  # fmt: skip
    """Returns how many freed runs `_evict` has put at the start of `leaving` and of `new_rows`."""
    size, first = len(links), tail - len(new_rows)
    for i in range(len(new_rows)):
        position, before = first + i, about[new_rows[i], LAST]
        if position >= head and before >= 0:
            links[position % size, PREVIOUS] = min(position - before, MOST)
        if before >= head:
            links[before % size, NEXT] = position - before
        about[new_rows[i], LAST], owner = position, about[new_rows[i], OWNER]
        counts[owner, ROWS_ADDED] += 1
        counts[owner, RUNS_ADDED] += before < 0
        counts[owner, RUNS_HELD] += before < 0
    return _evict(about, counts, leaving, head), _evict(
        about, counts, new_rows[: max(0, head - first)], head
    )


@kernel
def _evict(about: Array, counts: Array, gone: Array, head: int) -> int:
    """Count evicted rows, and free the runs that have no row left. Returns how many those are.

    `gone` has the run slot of each evicted row. The freed runs' slots overwrite its start.
    """
    freed = 0
    for i in range(len(gone)):
        run, owner = gone[i], about[gone[i], OWNER]
        counts[owner, ROWS_EVICTED] += 1
        if 0 <= about[run, LAST] < head:
            counts[owner, RUNS_EVICTED] += 1
            counts[owner, RUNS_HELD] -= 1
            about[run, LAST], gone[freed] = -1, run
            freed += 1
    return freed
