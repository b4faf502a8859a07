"""The table: items that are stored, evicted and drawn as one."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from . import ring
from .column import NO_SLOTS
from .data import Array, Data
from .rows import Rows, StagedRows
from .selector import Ranking, Selector, new_selector
from .spans import Lengths, Spans, expand
from .storage import Storage
from .stream import Dump


class Part(NamedTuple):
    """One group's share of some new items."""

    data: Data
    rows: int
    lengths: Lengths = None
    """The rows of each item, which may be 0."""
    priorities: Array | None = None
    """One for each row, in a table that ranks rows."""


class Items(NamedTuple):
    """New items."""

    number: int
    parts: Mapping[Hashable, Part]
    steps: Lengths = None
    """How much of the capacity each item takes, at least 1."""
    priorities: Array | None = None


class Group:
    """Rows that share their columns, such as one policy's, and the items they belong to."""

    def __init__(self, rows: Rows, spans: Spans, selector: Selector) -> None:
        self.rows = rows
        self.spans = spans
        self.selector = selector
        """Draws single rows. Its ids are their positions."""

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.selector.nbytes

    def locate(self, ids: Array) -> tuple[Array, Lengths]:
        """The positions of the rows of items `ids`, and how many each has."""
        if self.spans.one_each:
            return ids, None
        starts, lengths = self.spans.bounds(ids)
        return expand(starts, lengths), lengths


class StagedItems(NamedTuple):
    """Items that have passed every check, and the id that will be the oldest."""

    items: Items
    head: int
    groups: dict[Hashable, tuple[Group, StagedRows]]


class Table:
    """The newest items that fit in `capacity` steps. An item has rows in one or more groups.

    A step is whatever the front counts: a row, an env step of all policies, a whole game.
    Adding is amortised O(rows added), plus O(log capacity) an item where they are ranked.

    Args:
        capacity: The steps that may be held.
        storage: Shared by the buffer's tables.
        label: Names a group in messages.
        ranking: How items are prioritized, if they are.
        row_ranking: How the single rows of each group are prioritized, if they are.
        row_per_step: Every step is one row, so a group's size is known from the start.
            Otherwise groups grow towards what they turn out to need.
    """

    def __init__(
        self,
        capacity: int,
        storage: Storage,
        label: Callable[[Hashable], str],
        *,
        ranking: Ranking | None = None,
        row_ranking: Ranking | None = None,
        row_per_step: bool = False,
    ) -> None:
        self.capacity = capacity
        self.selector = new_selector(ranking)
        self.groups: dict[Hashable, Group] = {}
        self.clock = Spans(capacity)
        """Maps items to steps, so its tail is the number of steps ever added."""
        self._storage = storage
        self._label = label
        self._row_ranking = row_ranking
        self._row_per_step = row_per_step

    def __len__(self) -> int:
        return self.selector.tail - self.selector.head

    @property
    def steps(self) -> int:
        """The steps held."""
        return self.clock.tail - self.clock.start(self.selector.head)

    @property
    def nbytes(self) -> int:
        return sum(group.nbytes for group in self.groups.values()) + self.selector.nbytes

    def add(self, items: Items) -> None:
        """Stage and commit."""
        self.commit(self.stage(items))

    def add_rows(
        self, key: Hashable, data: Data, count: int, priorities: Array | None = None
    ) -> None:
        """As `add`, for items of one row each in a table with one group and a row per step."""
        group, clock = self.groups.get(key), self.clock
        if group is None or not clock.one_each:
            self.add(Items(count, {key: Part(data, count)}, None, priorities))
            return
        # Ids, steps and positions are all the same here, so there is nothing to look up.
        rows, spans = group.rows, group.spans
        rows.commit(rows.stage(data, count, rows.size))
        tail = clock.items = clock.tail = spans.items = spans.tail = group.selector.tail = rows.tail
        head = rows.head = group.selector.head = max(rows.head, tail - self.capacity)
        self.selector.advance(head, tail, priorities)

    def stage(self, items: Items) -> StagedItems:
        """Check new items and make room for them. Nothing that can be seen is changed."""
        number, parts, steps, _ = items
        if not self.groups and parts:
            self._reserve([part.data for part in parts.values()], False)
            if not self._row_per_step:
                # While a ring grows for the last time, the one before it is an eighth as large.
                scale = 1.125 / (number if steps is None else steps.sum())
                self._storage.forecast(
                    self.capacity, [(p.data, p.rows * scale) for p in parts.values()]
                )
        end = self.clock.tail + number
        if steps is not None:
            end = self.clock.tail + int(steps.sum())
            if end - self.clock.tail > self.capacity and steps.max() > self.capacity:
                raise ValueError(
                    f"{', '.join(map(self._label, parts))}: an item of {steps.max()} steps is "
                    f"longer than the capacity, {self.capacity}"
                )
        head = self.clock.first_from(end - self.capacity, self.selector.head, steps)
        groups = {}
        for key, part in parts.items():
            group = self.groups.get(key) or self._new_group(key, self.selector.tail)
            size = self.capacity if self._row_per_step else group.rows.size
            if not self._row_per_step:
                needed = group.rows.tail + part.rows - group.spans.start(head, part.lengths)
                if needed > size or not size:
                    held = max(1, end - self.clock.start(head, steps))
                    size = ring.room(max(needed, 1), -(-needed * self.capacity // held), size)
            groups[key] = group, group.rows.stage(part.data, part.rows, size)
        return StagedItems(items, head, groups)

    def commit(self, staged: StagedItems) -> None:
        """Store staged items, and evict the oldest to make room."""
        (number, parts, steps, priorities), head, groups = staged
        for key, (group, staged_rows) in groups.items():
            self.groups[key] = group
            group.rows.commit(staged_rows)
        for key, group in self.groups.items():
            part, rows = parts.get(key), group.rows
            group.spans.append(number, np.zeros(number, np.int64) if part is None else part.lengths)
            rows.head = group.spans.start(head)
            if self._row_ranking:
                group.selector.reserve(rows.size)
            group.selector.advance(rows.head, rows.tail, part and part.priorities)
        self.clock.append(number, steps)
        self.selector.advance(head, self.selector.tail + number, priorities)

    def dump(self) -> Dump:
        head = self.selector.head
        groups = [
            {
                "key": key,
                "spans": group.spans.dump(head),
                "selector": group.selector.dump(),
                "rows": group.rows.dump(),
            }
            for key, group in self.groups.items()
        ]
        return {
            "capacity": self.capacity,
            "selector": self.selector.dump(),
            "clock": self.clock.dump(head),
            "groups": groups,
        }

    def restore(self, dump: Dump) -> None:
        """Fill this new table from a dump: the newest items that fit, under their own ids."""
        first, tail = int(dump["selector"]["head"]), int(dump["selector"]["tail"])
        if not 0 <= first <= tail:
            raise ValueError("the items' ids are out of order")
        self.clock = Spans.restored(dump["clock"], self.capacity, first, tail)
        oldest = max(first, tail - self.capacity)
        head = self.clock.first_from(self.clock.tail - self.capacity, oldest)
        if head == tail > first:
            raise ValueError(f"the newest item is longer than the capacity, {self.capacity}")
        for node in dump["groups"]:
            group = self.groups[node["key"]] = self._new_group(node["key"], 0)
            group.spans = Spans.restored(node["spans"], self.capacity, first, tail)
            if group.spans.tail != node["rows"]["tail"]:
                raise ValueError(f"{group.rows.label}: the rows do not match the items")
            start = group.spans.start(head)
            # The same size puts rows in the same slots, so that the same draws follow.
            size = node["rows"]["size"] * self.capacity // dump["capacity"]
            size = self.capacity if self._row_per_step else max(size, group.spans.tail - start, 1)
            group.rows.restore(node["rows"], start, size)
            group.selector.reserve(size)
            _restore_selector(group.selector, node["selector"], start, group.rows.tail)
        if self.groups:
            self._reserve([group.rows.read(NO_SLOTS) for group in self.groups.values()], True)
        _restore_selector(self.selector, dump["selector"], head, tail)

    def _reserve(self, kinds: list[Data], allocated: bool) -> None:
        """A step takes at least one row of the lightest of `kinds`."""
        self._storage.check_room(
            self.capacity, [min(kinds, key=self._storage.row_bytes)], allocated
        )
        self.selector.reserve(self.capacity)

    def _new_group(self, key: Hashable, items: int) -> Group:
        rows = Rows(self._storage, self._label(key))
        return Group(rows, Spans(self.capacity, items), new_selector(self._row_ranking))


def _restore_selector(selector: Selector, dump: Dump, head: int, tail: int) -> None:
    if not dump["head"] <= head <= tail == dump["tail"]:
        raise ValueError("the priorities do not match the items")
    selector.restore(dump, head)
