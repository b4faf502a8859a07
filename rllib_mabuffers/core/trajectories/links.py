"""Runs: the links between an agent's rows, by which each observation is stored once.

A *run* is one agent's consecutive steps. Its rows may lie anywhere in a group, among other
runs' rows, and each links to the next and the previous. A run's *end* is the observation
after its newest row, and whether the agent terminated or was truncated. The end has a slot in
`Runs.ends` for as long as any row of the run is held, and that slot identifies the run.
"""

import bisect
import contextlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..columns.factory import ColumnFactory
from ..columns.rows import Rows, StagedRows, without_rows
from ..common import ring
from ..common.dumps import Dump, Stream
from ..common.kernel import kernel
from ..common.nests import PRIVATE, Array, Data, objects
from ..table import Group, GroupRows

TERMINATED, TRUNCATED = 1, 2
"""The bits of an ending. A run that has not ended has neither."""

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


ROWS_ADDED, RUNS_ADDED, ROWS_EVICTED, RUNS_EVICTED, ROWS_SAMPLED, RUNS_HELD = range(6)
"""The columns of `Owners.counts`."""


class NewRows(NamedTuple):
    """A writer's plan for one group: new rows, and the new ends of the runs that they go on."""

    runs: "Runs"
    rows: GroupRows
    """With their `LINKS`, which need not have the distances yet."""
    row_slots: Array
    """The slot of each row's run."""
    ends: Data
    """With their `ABOUT` records."""
    end_slots: Array
    opened: int
    """How many of the runs are new."""


class Runs:
    """The runs of one group: their ends, and the upkeep of the links between their rows."""

    group: Group
    """It is set when the first rows are stored."""

    def __init__(self, factory: ColumnFactory, label: str) -> None:
        self.ends = Rows(factory, label)
        self._free: list[int] = []

    def __len__(self) -> int:
        return self.ends.tail - len(self._free)

    @property
    def links(self) -> Array:
        """The ring buffer of `LINKS`. Like `about`, it is valid until the next add."""
        return self.group.rows.array(LINKS)

    @property
    def about(self) -> Array:
        return self.ends.array(ABOUT)

    def slots_at(self, positions: Array) -> Array:
        """The slots of the runs that have the rows at `positions`."""
        return np.asarray(self.links[positions % self.group.rows.size, RUN])

    def owned_by(
        self, owners: Array | None, positions: Array, entries: Array
    ) -> tuple[Array, Array]:
        """The rows at `positions`, and their `entries`, of the agents that `Owners.marked` gave."""
        if owners is None:
            return positions, entries
        wanted = owners[self.about[self.slots_at(positions), OWNER]]
        return positions[wanted], entries[wanted]

    def env_steps_at(self, positions: Array) -> Array:
        """The ids of the env steps that have the rows at `positions`."""
        low_bits = self.links[positions % self.group.rows.size, ITEM]
        return np.asarray(whole_id(low_bits, self.group.spans.oldest))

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

    def stage(self, new: NewRows) -> StagedRows:
        needed = self.ends.tail + new.opened - len(self._free)
        size = self.ends.size if needed <= self.ends.size else 2 * needed
        return self.ends.stage(new.ends, len(new.end_slots), size)

    def leaving(self, head: int) -> Array:
        """The run slot of each row before position `head`. Call it before they are evicted."""
        rows = self.group.rows
        slots = np.empty(max(0, min(head, rows.tail) - rows.head), np.int64)
        _read_slots(rows.array(LINKS), rows.head, slots)
        return slots

    def commit(self, new: NewRows, ends: StagedRows) -> None:
        self.ends.commit_at(
            ends, new.end_slots, self.ends.tail + max(0, new.opened - len(self._free))
        )
        if new.opened:
            del self._free[-new.opened :]

    def relink(self, arrived: Array, left: Array, counts: Array) -> list[int]:
        """Link the table's new rows, and free the runs that are gone. Returns those runs' slots.

        `arrived` and `left` have the run slot of each new and each evicted row.
        """
        rows, about = self.group.rows, self.ends.array(ABOUT)
        old, new = _relink(rows.array(LINKS), about, counts, arrived, left, rows.head, rows.tail)
        if not (old or new):
            return []
        freed: list[int] = left[:old].tolist() + arrived[:new].tolist()
        self._free += freed
        return freed

    def trim(self) -> Array | None:
        """Compact the runs if most slots are free. Returns a map from old to new slots, or None."""
        if size := ring.smaller(len(self), self.ends.tail):
            with contextlib.suppress(ValueError, MemoryError):  # Then the slots stay as they are.
                live, new_slots = self.live_slots(), np.zeros(self.ends.tail, np.int64)
                new_slots[live] = np.arange(len(live))
                self.ends.compact(live, size)
                self._free = []
                _renumber(self.links, self.group.rows.head, self.group.rows.tail, new_slots)
                return new_slots
        return None

    def live_slots(self) -> Array:
        return np.flatnonzero(self.about[: self.ends.tail, LAST] >= 0)

    def dump(self) -> Dump:
        return {"ends": self.ends.dump(), "free": Stream.of(np.array(self._free, np.int64))}

    def restore(self, dump: Dump, group: Group, owners: int) -> None:
        """Fill these new runs from a dump, for a `group` that may have lost its oldest rows."""
        self.group, rows = group, group.rows
        last = dump["ends"]["columns"][ABOUT]["values"].read()[:, LAST]
        gone = (last >= 0) & (last < rows.head)
        ends = without_rows(dump["ends"], gone) if gone.any() else dump["ends"]
        self.ends.restore(ends, 0, ends["size"])
        self._free = dump["free"].read().tolist()
        links, about = self.links, self.about[: self.ends.tail]
        shapes = [(a.dtype, a.shape[1:]) for a in (links, about)]
        if shapes != [(np.dtype(np.int32), (5,)), (np.dtype(np.int64), (4,))]:
            raise ValueError("the runs' links are malformed")
        for values, limit in [
            (self.leaving(rows.tail), len(about)),
            (np.array(self._free, np.int64), len(about)),
            (about[:, OWNER], owners),
        ]:
            if len(values) and not 0 <= values.min() <= values.max() < limit:
                raise ValueError("the runs do not match the rows")
        about[gone, LAST] = -1
        self._free += np.flatnonzero(gone).tolist()

    def check_open(self, slot: int, owner: int | None, episode: int, t: int, item: int) -> None:
        """Refuse a saved writer's run, unless its newest row is step `t` - 1 in env step `item`."""
        rows = self.group.rows
        if 0 <= slot < self.ends.tail and rows.head <= self.about[slot, LAST] < rows.tail:
            about = self.about[slot].tolist()
            newest = self.links[about[LAST] % rows.size].tolist()
            found = about[OWNER], about[EPISODE], newest[STEP], (newest[ITEM] - item) % 2**32
            if found == (owner, episode, min(t - 1, MOST), 0):
                return
        raise ValueError("a running episode does not match its rows")


class Owners:
    """Numbers the agents that have runs. A number is reused once its agent's last run is gone."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        self.agents = objects([])
        """The agent that each number stands for."""
        self.groups: dict[Hashable, list[Hashable]] = {}
        """The groups in which each agent has had a run since it got its number."""
        self.counts = np.zeros((0, RUNS_HELD + 1), np.int64)
        """A row for each number: the counts since the last `take_counts`, and the runs held."""
        self._free: list[int] = []

    def number(self, agent: Hashable, group: Hashable, new: "NewOwners") -> int:
        """The number of an agent that is about to get rows in `group`. Only `new` is changed."""
        if group not in self.groups.get(agent, ()):
            new.memberships[agent, group] = None
        if agent in self.numbers:
            return self.numbers[agent]
        index = len(new.numbers) - len(self._free)
        vacant = self._free[index] if index < 0 else len(self.numbers) + len(self._free) + index
        return new.numbers.setdefault(agent, vacant)

    def reserve(self, new: "NewOwners") -> None:
        if (needed := len(self.numbers) + len(self._free) + len(new.numbers)) > len(self.counts):
            self.agents = np.append(self.agents, np.full(needed, None))
            self.counts = np.pad(self.counts, ((0, needed), (0, 0)))

    def admit(self, new: "NewOwners") -> None:
        for agent, group in new.memberships:
            self.groups.setdefault(agent, []).append(group)
        del self._free[: len(new.numbers)]
        for agent, number in new.numbers.items():
            self.agents[number], self.numbers[agent] = agent, number

    def forget_idle(self, numbers: Iterable[int]) -> list[tuple[Hashable, Hashable]]:
        """Free the distinct `numbers` that have no run left. Returns their (agent, last group)."""
        departed = []
        for number in numbers:
            if not self.counts.item(number, RUNS_HELD):
                agent = self.agents[number]
                departed.append((agent, self.groups.pop(agent)[-1]))
                del self.numbers[agent]
                self.agents[number], self.counts[number] = None, 0
                bisect.insort(self._free, number)
        return departed

    def marked(self, agents: Iterable[Hashable] | None) -> Array | None:
        """For each number, whether it is that of one of `agents`. None stands for all."""
        if agents is None:
            return None
        marks = np.zeros(len(self.agents), bool)
        marks[[self.numbers[agent] for agent in agents if agent in self.numbers]] = True
        return marks

    def count_sampled(self, numbers: Array, lengths: Array, are_sequences: bool) -> None:
        """Count windows by their agents' `numbers`. A transition is one step."""
        _count_sampled(self.counts, numbers, lengths, are_sequences)

    def take_counts(self) -> dict[Hashable, list[int]]:
        """Each agent's counts before `RUNS_HELD`, which are then reset to 0."""
        numbers = list(self.numbers.values())
        counts = dict(zip(self.numbers, self.counts[numbers, :RUNS_HELD].tolist(), strict=True))
        self.counts[numbers, :RUNS_HELD] = 0
        return counts

    def dump(self) -> list[Hashable]:
        return list(self.agents[: len(self.numbers) + len(self._free)])

    def restore(self, agents: list[Hashable], by_group: Mapping[Hashable, Runs]) -> None:
        self.agents = np.full(len(agents), None)
        self.counts = np.zeros((len(agents), RUNS_HELD + 1), np.int64)
        for group, runs in by_group.items():
            held = np.bincount(runs.about[runs.live_slots(), OWNER], minlength=len(agents))
            self.counts[:, RUNS_HELD] += held
            for number in np.flatnonzero(held).tolist():
                self.agents[number] = agents[number]
                self.groups.setdefault(agents[number], []).append(group)
        is_held = self.counts[:, RUNS_HELD] > 0
        self.numbers = {agents[number]: number for number in np.flatnonzero(is_held).tolist()}
        self._free = np.flatnonzero(~is_held).tolist()


class NewOwners(NamedTuple):
    """What an add will change in `Owners`."""

    numbers: dict[Hashable, int]
    memberships: dict[tuple[Hashable, Hashable], None]
    """The (agent, group) pairs that are new."""


@kernel
def unlinked(pieces: Array, items: Array) -> Array:
    """The `LINKS` column for new rows in the env steps `items`.

    Each of `pieces` is (run slot, first step, rows, whether the run joins its episode late).
    """
    links, row = np.zeros((len(items), 5), np.int32), 0
    for piece in range(len(pieces)):
        slot, t, rows, joins = pieces[piece]
        if joins:
            links[row, PREVIOUS] = JOINED
        for step in range(t, t + rows):
            links[row, RUN], links[row, STEP], links[row, ITEM] = slot, min(step, MOST), items[row]
            row += 1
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
def _count_sampled(counts: Array, owners: Array, lengths: Array, are_sequences: bool) -> None:
    for i, owner in enumerate(owners):
        counts[owner, ROWS_SAMPLED] += lengths[i] if are_sequences else 1


@kernel
def _read_slots(links: Array, start: int, slots: Array) -> None:
    for i in range(len(slots)):
        slots[i] = links[(start + i) % len(links), RUN]


@kernel
def _renumber(links: Array, start: int, stop: int, new_slots: Array) -> None:
    for position in range(start, stop):
        links[position % len(links), RUN] = new_slots[links[position % len(links), RUN]]


@kernel
def _relink(
    links: Array, about: Array, counts: Array,
    arrived: Array, left: Array, head: int, tail: int,
) -> tuple[int, int]:  # fmt: skip
    """Returns how many freed runs `_evict` has put at the start of `left` and of `arrived`."""
    size, first = len(links), tail - len(arrived)
    slot = (first - 1) % size
    for i in range(len(arrived)):
        position, before = first + i, about[arrived[i], LAST]
        slot, distance = slot + 1 if slot + 1 < size else 0, position - before
        if position >= head and before >= 0:
            links[slot, PREVIOUS] = min(distance, MOST)
        if before >= head:
            links[slot - distance, NEXT] = distance  # A negative index wraps around the ring.
        about[arrived[i], LAST], owner = position, about[arrived[i], OWNER]
        counts[owner, ROWS_ADDED] += 1
        counts[owner, RUNS_ADDED] += before < 0
        counts[owner, RUNS_HELD] += before < 0
    never_stored = arrived[: max(0, head - first)]
    return _evict(about, counts, left, head), _evict(about, counts, never_stored, head)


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
