"""The half of a table that stores and evicts items."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from ..columns.column import NO_SLOTS
from ..columns.factory import ColumnFactory
from ..columns.rows import Rows, StagedRows
from ..common import ring
from ..common.dumps import Dump
from ..common.nests import Array, Data
from ..selection.priorities import PriorityRule
from ..selection.selector import Selector, new_selector
from .group import Group
from .spans import Spans, positions_of
from .values import STATE, GroupRows, Items


class StagedItems(NamedTuple):
    """Validated items, ready to commit. `head` is the oldest id that will be held afterwards."""

    items: Items
    head: int
    groups: dict[Hashable, tuple[Group, StagedRows, Selector]]
    losing: dict[Hashable, Group]
    """The groups that will have rows evicted: those with rows in items before `head`."""


class ItemRing:
    """The newest items that fit in `capacity` steps. An item has rows in one or more groups.

    A step is whatever the front counts: a row, an env step of all policies, a whole game.
    Adding is amortised O(rows added), plus O(log capacity) an item with prioritized replay.
    A group's ring buffer grows and shrinks with its row count. A group whose last row is evicted
    is *retired*: its columns are freed, and only its counters are kept.

    Args:
        capacity: The steps that may be held.
        factory: Makes the columns. A buffer's tables share one.
        label: Names a group in messages.
        rule: How draws are prioritized, if they are.
        by_row: Each row has a priority and an id of its own, and each group is drawn from by
            itself. Otherwise priorities and ids belong to the items.
        row_per_step: Every step is one row, so a group's size is known from the start.
            Otherwise groups grow towards what they turn out to need.
    """

    def __init__(
        self,
        capacity: int,
        factory: ColumnFactory,
        label: Callable[[Hashable], str],
        rule: PriorityRule | None = None,
        *,
        by_row: bool = False,
        row_per_step: bool = False,
    ) -> None:
        self.capacity = capacity
        self.rule = rule
        self.selector = new_selector(None if by_row else rule)
        self.groups: dict[Hashable, Group] = {}
        self.retired: dict[Hashable, Selector] = {}
        """The empty selectors of retired groups. Their counters keep ids from being reused."""
        self.clock = Spans()
        """Maps items to steps, so its tail is the number of steps ever added."""
        self._factory = factory
        self._label = label
        self._by_row = by_row
        self._row_rule = rule if by_row else None
        self._row_per_step = row_per_step

    def __len__(self) -> int:
        return self.selector.tail - self.selector.head

    @property
    def steps(self) -> int:
        """The steps held."""
        return self.clock.tail - self.clock.start(self.selector.head)

    def row_selector(self, key: Hashable) -> Selector | None:
        """The selector of a group's rows, retired or not. None if there never was such a group."""
        return self.groups[key].selector if key in self.groups else self.retired.get(key)

    def add(self, items: Items) -> None:
        """Stage, commit and tidy."""
        staged = self.stage(items)
        self.commit(staged)
        self.tidy(staged)

    def add_rows(
        self, key: Hashable, data: Data, count: int, priorities: Array | None = None
    ) -> None:
        """As `add`, for items of one row each in a table with one group and a row per step."""
        group, clock = self.groups.get(key), self.clock
        if group is None or not clock.one_each:
            self.add(Items(count, {key: GroupRows(data, count)}, None, priorities))
            return
        # Ids, steps and positions are all the same here, so there is nothing to look up.
        rows, spans = group.rows, group.spans
        if priorities is not None:
            _warn_if_too_large(self.selector, priorities)
        rows.commit(rows.stage(data, count, rows.size))
        tail = clock.items = clock.tail = spans.items = spans.tail = group.selector.tail = rows.tail
        head = max(rows.head, tail - self.capacity)
        clock.oldest = spans.oldest = rows.head = group.selector.head = head
        self.selector.advance(head, tail, priorities)

    def stage(self, items: Items) -> StagedItems:
        """Validate new items and allocate room for them, leaving the contents unchanged."""
        number, by_group, steps, _ = items
        if by_group and not self.groups and not self.retired:
            self._reserve({key: new_rows.data for key, new_rows in by_group.items()}, False)
            if not self._row_per_step:
                # A ring may end up an eighth larger than its rows.
                scale = 1.125 / positions_of(number, steps)
                self._factory.forecast(
                    self.capacity, [(p.data, p.rows * scale) for p in by_group.values()]
                )
        added = positions_of(number, steps)
        if steps is not None and added > self.capacity and steps.max() > self.capacity:
            raise ValueError(
                f"{', '.join(map(self._label, by_group))}: an item of {steps.max()} steps is "
                f"longer than the capacity, {self.capacity}"
            )
        head = self.clock.first_from(self.clock.tail + added - self.capacity)
        if (excess := added - self.capacity) > 0:  # The oldest new items are evicted at once.
            head += excess if steps is None else 1 + int(steps.cumsum().searchsorted(excess))
        groups = {}
        for key, new_rows in by_group.items():
            group = self.groups.get(key) or self._new_group(key)
            size = (
                self.capacity
                if self._row_per_step
                else self._ring_size(group, new_rows, items, head)
            )
            rows = group.rows.stage(new_rows.data, new_rows.rows, size)
            groups[key] = group, rows, group.selector.resized(size)
            group.spans.reserve(self.selector.tail, number, new_rows.lengths)
            _warn_if_too_large(group.selector, new_rows.priorities)
        self.clock.reserve(self.selector.tail, number, steps)
        _warn_if_too_large(self.selector, items.priorities)
        losing = {key: group for key, group in self.groups.items() if group.spans.oldest < head}
        return StagedItems(items, head, groups, losing)

    def commit(self, staged: StagedItems) -> None:
        """Store staged items, and evict the oldest to make room. It cannot fail; `tidy` follows."""
        (number, by_group, steps, priorities), head, groups, losing = staged
        first = self.selector.tail
        for key, (group, staged_rows, selector) in groups.items():
            self.groups[key], group.selector = group, selector
            self.retired.pop(key, None)
            group.rows.commit(staged_rows)
            group.spans.append(first, number, by_group[key].lengths)
            _evict(group, head, by_group[key].priorities)
        for key, group in losing.items():
            if key not in groups:
                _evict(group, head, None)
        self.clock.append(first, number, steps)
        self.clock.evict(head)
        self.selector.advance(head, first + number, priorities)

    def tidy(self, staged: StagedItems) -> None:
        """After a commit, free the memory of evicted rows, and retire groups left empty."""
        if self._row_per_step:
            return
        for key in staged.losing | staged.groups:
            group = self.groups[key]
            if not len(group.rows):
                group.rows.release()
                self.retired[key] = self.groups.pop(key).selector.resized(0)
            elif key in staged.losing:
                group.trim()

    def release(self) -> None:
        """Release this table's references to shared frames. It must not be used afterwards."""
        for group in self.groups.values():
            group.rows.release()

    def dump(self) -> Dump:
        ids = self.selector.head, self.selector.tail
        return {
            "capacity": self.capacity,
            "selector": self.selector.dump(),
            "clock": self.clock.dump(*ids),
            "groups": [{"key": key, **group.dump(*ids)} for key, group in self.groups.items()],
            "retired": [{"key": key, "selector": s.dump()} for key, s in self.retired.items()],
        }

    def restore(self, dump: Dump) -> None:
        """Fill this new table from a dump: the newest items that fit, under their own ids."""
        first, tail = int(dump["selector"]["head"]), int(dump["selector"]["tail"])
        if not 0 <= first <= tail:
            raise ValueError("the items' ids are out of order")
        self.clock = Spans.restored(dump["clock"], first, tail)
        if len(self.clock) != tail - first:
            raise ValueError("an item has no steps")
        head = self.clock.first_from(self.clock.tail - self.capacity)
        if head == tail > first:
            raise ValueError(f"the newest item is longer than the capacity, {self.capacity}")
        self.clock.evict(head)
        for node in dump.get("retired", ()):  # Format 1 has them among the groups.
            self._restore_retired(node)
        for node in dump["groups"]:
            spans = Spans.restored(node["spans"], first, tail)
            if spans.tail != node["rows"]["tail"]:
                raise ValueError(f"{self._label(node['key'])}: the rows do not match the items")
            spans.evict(head)
            if len(spans) or self._row_per_step:
                # The same size puts rows in the same slots, so that the same draws follow.
                size = node["rows"]["size"] * self.capacity // dump["capacity"]
                self._restore_group(node, spans, size)
            else:
                self._restore_retired(node)
        if self.groups:
            self._reserve({key: own.rows.read(NO_SLOTS) for key, own in self.groups.items()}, True)
        _restore_selector(self.selector, dump["selector"], head, tail)

    def _restore_group(self, node: Dump, spans: Spans, size: int) -> None:
        group = self.groups[node["key"]] = self._new_group(node["key"])
        group.spans, start = spans, spans.start(spans.oldest)
        size = self.capacity if self._row_per_step else max(size, spans.tail - start)
        group.rows.restore(node["rows"], start, size)
        group.selector = group.selector.resized(size)
        _restore_selector(group.selector, node["selector"], start, group.rows.tail)

    def _restore_retired(self, node: Dump) -> None:
        selector = self.retired[node["key"]] = new_selector(self._row_rule)
        rows = int(node["selector"]["tail"])
        _restore_selector(selector, node["selector"], rows, rows)

    def _ring_size(self, group: Group, new_rows: GroupRows, items: Items, head: int) -> int:
        """The slots that a group needs to add `new_rows` and evict the items before `head`."""
        rows, first = group.rows, self.selector.tail
        start = group.spans.start(head) + positions_of(head - first, new_rows.lengths)
        needed = max(1, rows.tail + new_rows.rows - start)
        if needed <= rows.size:
            return rows.size

        def steps_from(item: int) -> int:
            end = self.clock.tail + positions_of(items.number, items.steps)
            return max(1, end - self.clock.start(item) - positions_of(item - first, items.steps))

        held_steps, own_steps = steps_from(head), steps_from(max(head, group.spans.oldest))
        # A group that appeared recently may go on to fill the table, or may stop getting rows.
        # Its final size is uncertain, so its ring buffer grows by a smaller factor.
        growth = 2 if 2 * own_steps < held_steps else 8
        return ring.room(needed, -(-needed * self.capacity // own_steps), rows.size, growth)

    def _reserve(self, layouts: dict[Hashable, Data], allocated: bool) -> None:
        """Check that the capacity can fit, and allocate the items' priorities.

        The check is a lower bound: it counts one row a step, of the smallest of `layouts`.
        """
        of_agents = (data for key, data in layouts.items() if key != STATE)
        smallest = sorted(of_agents, key=self._factory.row_bytes)[:1]
        self._factory.check_room(self.capacity, smallest, allocated)
        self.selector = self.selector.resized(self.capacity)

    def _new_group(self, key: Hashable) -> Group:
        """A group with no rows yet. A retired group continues from its last position."""
        selector = self.retired[key] if key in self.retired else new_selector(self._row_rule)
        rows = Rows(self._factory, self._label(key), may_grow=not self._row_per_step)
        rows.head = rows.tail = selector.tail
        return Group(rows, Spans(self.selector.tail, rows.tail), selector, self.clock)


def _warn_if_too_large(selector: Selector, priorities: Array | None) -> None:
    if priorities is not None and len(priorities):
        selector.watch(np.fmax.reduce(priorities))


def _evict(group: Group, head: int, new_priorities: Array | None) -> None:
    """Evict a group's rows in items before `head`, and make its new rows drawable."""
    rows, spans = group.rows, group.spans
    if spans.oldest < head:
        rows.head = spans.start(head)
        spans.evict(head)
    group.selector.advance(rows.head, rows.tail, new_priorities)


def _restore_selector(selector: Selector, dump: Dump, head: int, tail: int) -> None:
    if not dump["head"] <= head <= tail == dump["tail"]:
        raise ValueError("the priorities do not match the items")
    selector.restore(dump, head)
