"""The table: items that are stored, evicted, drawn, read and updated as one."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .columns.column import NO_SLOTS
from .columns.factory import ColumnFactory
from .columns.rows import Rows, StagedRows
from .common import ring
from .common.dumps import Dump
from .common.nests import Array, Data, ranges, select
from .common.refusals import located
from .selection.pending_errors import PendingErrors
from .selection.prioritization import PriorityRule, check_priorities, flat_update
from .selection.quota import Draw, Mass, Quota, draw_to_quota, draw_useful
from .selection.selector import Selector, new_selector
from .spans import Lengths, Spans, positions_of, steps_taken
from .store import ITEMS, STATE, Commit, Part, Query, Sample, Updates

Counted = Callable[[Array], Any]
"""Takes the flat ids of an update, and gives an index of those that count, unlike padding."""


class GroupRows(NamedTuple):
    """The rows that one group has in some items, item by item."""

    data: Data
    rows: int
    lengths: Lengths = None
    """The rows of each item, which may be 0. None means one each."""
    priorities: Array | None = None
    """One for each new row, in a table whose rows have priorities of their own."""


class Items(NamedTuple):
    """Items to add. Those without a priority get the table's `largest_priority`."""

    number: int
    by_group: Mapping[Hashable, GroupRows]
    steps: Lengths = None
    """How much of the capacity each item takes, at least 1. None means one each."""
    priorities: Array | None = None

    @classmethod
    def of(cls, block: Sample) -> "Items":
        """A block from `Table.scan` as items for another table, with their priorities."""
        counts = {key: block.counts(key).copy() for key in block.parts}
        by_group = {
            key: GroupRows(part.data, int(counts[key].sum()), counts[key])
            for key, part in block.parts.items()
            if counts[key].any()
        }
        return cls(len(block.ids), by_group, block.steps.copy(), block.weights.copy())


class Group:
    """Rows that share their columns, such as one policy's, and the items they belong to."""

    def __init__(self, rows: Rows, spans: Spans, selector: Selector, clock: Spans) -> None:
        self.rows = rows
        self.spans = spans
        self.selector = selector
        """Draws single rows. Its ids are their positions."""
        self._clock = clock

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.selector.nbytes

    @property
    def steps(self) -> int:
        """The total steps of the items in which this group has rows."""
        return steps_taken(self.spans, self._clock)

    def locate(self, ids: Array) -> tuple[Array, Lengths]:
        """The positions of the rows of items `ids`, and how many each has."""
        if self.spans.one_each and self.spans.items == self._clock.items:
            return ids, None
        starts, lengths = self.spans.bounds(ids)
        return ranges(starts, lengths), lengths

    def rows_in(self, ids: Array) -> tuple[Array, Array]:
        """The positions of the rows of items `ids`, and for each row the index of its item."""
        positions, counts = self.locate(ids)
        return positions, np.arange(len(ids)).repeat(1 if counts is None else counts)

    def trim(self) -> None:
        """Shrink the ring buffer if more than half of it is empty."""
        if size := ring.smaller(len(self.rows), self.rows.size):
            # If the smaller copy cannot be allocated, keep the large ring buffer.
            with contextlib.suppress(ValueError, MemoryError):
                self.spans.trim()
                selector = self.selector.resized(size)
                self.rows.shrink(size)
                self.selector = selector

    def dump(self, head: int, tail: int) -> Dump:
        return {
            "spans": self.spans.dump(head, tail),
            "selector": self.selector.dump(),
            "rows": self.rows.dump(),
        }


class StagedItems(NamedTuple):
    """Validated items, ready to commit. `head` is the oldest id that will be held afterwards."""

    items: Items
    head: int
    groups: dict[Hashable, tuple[Group, StagedRows, Selector]]
    losing: dict[Hashable, Group]
    """The groups that will have rows evicted: those with rows in items before `head`."""


class Table:
    """A `Store` of the newest items that fit in `capacity` steps. An item has rows in groups.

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
            itself, by the methods that take a `group`. Otherwise they belong to the items.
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
        self.sampled_steps = 0
        self.sampled_rows: Counter[Hashable] = Counter()
        """The rows sampled from each group, for callers that count rows and not steps."""
        self.first_fresh = 0
        """The id of the first item that the mix-in has not served yet."""
        self._pending = PendingErrors()
        self._is_shared = not (by_row or row_per_step)

    # What is held.

    def __len__(self) -> int:
        return self.selector.tail - self.selector.head

    @property
    def steps(self) -> int:
        """The steps held."""
        return self.clock.tail - self.clock.start(self.selector.head)

    def row_selector(self, key: Hashable) -> Selector | None:
        """The selector of a group's rows, retired or not. None if there never was such a group."""
        return self.groups[key].selector if key in self.groups else self.retired.get(key)

    @property
    def ids(self) -> range:
        return range(self.selector.head, self.selector.tail)

    @property
    def fresh_ids(self) -> range:
        return range(max(self.selector.head, self.first_fresh), self.selector.tail)

    @property
    def steps_added(self) -> int:
        return self.clock.tail

    @property
    def held_groups(self) -> list[Hashable]:
        return list(self.groups)

    @property
    def known_groups(self) -> list[Hashable]:
        """The groups that have rows, or have had some."""
        return [*self.groups, *self.retired]

    def knows(self, group: Hashable) -> bool:
        """Whether `group` is among `known_groups`, at a cost that does not grow with them."""
        return group in self.groups or group in self.retired

    def positions(self, group: Hashable) -> range:
        """The positions of the rows that a group holds."""
        rows = self.row_selector(group)
        return range(0) if rows is None else range(rows.head, rows.tail)

    def bounds(self, group: Hashable, ids: Array) -> tuple[Array, Array]:
        """For each item in `ids`: the position of the group's first row, and its row count."""
        return self.groups[group].spans.bounds(ids)

    def steps_of(self, ids: Array) -> Array:
        return self.clock.bounds(ids)[1]

    def layout(self) -> dict[Hashable, Data]:
        """Each group's columns, without rows."""
        return {key: group.rows.read(NO_SLOTS) for key, group in self.groups.items()}

    def mass(self, query: Query) -> Mass:
        if query.groups is not None and not any(key in self.groups for key in query.groups):
            return Mass()
        return Mass(len(self), self.steps, len(self.fresh_ids), *self.selector.mass())

    def priorities(self, group: Hashable = None) -> Array:
        """The priorities before the exponent, oldest first."""
        return self._selector(group).priorities()

    def priorities_of(self, ids: Array, group: Hashable = None) -> Array:
        return self._selector(group).priorities_of(ids)

    def largest_held(self, group: Hashable = None) -> float:
        """The largest of `priorities`, or 1 if there are none. It falls as they do."""
        return self._selector(group).largest_held()

    @property
    def largest_priority(self) -> float:
        """The default priority of new items. Setting it never lowers it."""
        return self.selector.largest

    @largest_priority.setter
    def largest_priority(self, priority: float) -> None:
        self.selector.largest = max(self.selector.largest, priority)

    @property
    def largest_priorities(self) -> dict[Hashable, float]:
        """`largest_priority` for each group, which has its own if its rows have the priorities."""
        return {key: self._selector(key).largest for key in self.groups}

    @largest_priorities.setter
    def largest_priorities(self, priorities: Mapping[Hashable, float]) -> None:
        for key in priorities.keys() & self.groups.keys():
            selector = self._selector(key)
            selector.largest = max(selector.largest, priorities[key])

    def stats(self, debug: bool = False) -> dict[str, Any]:
        """Monitoring statistics. `debug` adds those of the priorities, in O(items held)."""
        size = sum(map(self._bytes_of, self.groups))
        counts = self.steps_added, self.sampled_steps, len(self), self.steps
        return self._figures(*counts, size) | self.selector.health(debug)

    def group_stats(self, group: Hashable, debug: bool = False) -> dict[str, Any]:
        """As `stats` for one group, with counts in rows."""
        held, rows = group in self.groups, self.positions(group)
        steps, size = (self.groups[group].steps, self._bytes_of(group)) if held else (0, 0)
        figures = self._figures(rows.stop, self.sampled_rows[group], len(rows), steps, size)
        return figures | self._selector(group).health(debug and held)

    # Adding.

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

    # Drawing and reading.

    def draw(
        self, rng: np.random.Generator, count: int, beta: float, group: Hashable = None
    ) -> Draw:
        """`count` independent draws, with replacement."""
        return Draw(*self._selector(group).draw(rng, count, beta))

    def draw_distinct(self, rng: np.random.Generator, count: int, group: Hashable = None) -> Array:
        """`count` different ids, drawn evenly. So many must be held."""
        return self._selector(group).draw_distinct(rng, count)

    def read(self, ids: Array, weights: Array, groups: Container[Hashable] | None = None) -> Sample:
        """The rows that each group, or each of `groups`, has in the items `ids`.

        An empty sample lists the retired groups too, without columns.
        """
        parts = {}
        for key, group in self.groups.items():
            if groups is None or key in groups:
                positions, counts = group.locate(ids)
                parts[key] = Part(group.rows.read(positions), counts)
        if not len(ids):
            parts |= {key: Part({}) for key in self.retired}
        return Sample(ids, weights, parts, self.steps_of(ids))

    def read_rows(
        self, group: Hashable, positions: Array, names: Iterable[str] | None = None
    ) -> Data:
        """A copy of the rows at `positions`, in all columns or those named."""
        return self.groups[group].rows.read(positions, names)

    def column(self, group: Hashable, name: str) -> Array:
        """An array column's ring buffer, uncopied, for kernels. It is valid until the next add.

        The row at position p is in slot ``p % len(ring)``.
        """
        return self.groups[group].rows.array(name)

    def scan(self, blocks: int) -> Iterator[Sample]:
        """Read all items, oldest first, as `blocks` samples whose `weights` are priorities."""
        first, priorities = self.selector.head, self.priorities()
        for block in range(blocks):
            places = np.arange(len(self) * block // blocks, len(self) * (block + 1) // blocks)
            yield self.read(first + places, priorities[places])

    def sample(self, rng: np.random.Generator, count: int, beta: float, query: Query) -> Sample:
        mass, groups = self.mass(query), query.groups
        quota = Quota(count, query.min_steps, mass, query.fresh)
        quota.mix_in(query.replay_ratio, rng)
        fresh = self.fresh_ids[: quota.fresh]

        def draw_round(quota: Quota) -> Draw:
            replayed = self._draw_for(groups, rng, quota.replayed, beta)
            if not quota.fresh:
                return replayed
            return Draw(*map(np.concatenate, zip(_undrawn(fresh), replayed, strict=True)))

        draw, excess = draw_to_quota(quota, draw_round, self.steps_of)
        if fresh := fresh[: len(draw.ids)]:
            self.first_fresh = fresh.stop
        sample = Sample(*self.read(*draw, groups)[:4], excess, len(fresh), mass.least)
        self.count_sample(sample.total_steps)
        return sample

    def sample_steps(
        self, group: Hashable, rng: np.random.Generator, count: int, beta: float
    ) -> tuple[Data, Array, Array] | None:
        """The fast path of `sample` for a `row_per_step` table. Returns (rows, ids, weights).

        It returns None unless the group has rows and every item is a single row, as those from
        `add_rows` are. The caller then uses `sample`.
        """
        if group not in self.groups or not (self.clock.one_each and self.clock.tail):
            return None
        ids, weights = self.selector.draw(rng, count, beta)
        self.sampled_steps += count
        return self.groups[group].rows.read(ids), ids, weights

    def count_sample(self, steps: int) -> None:
        self.sampled_steps += steps
        self._pending.samples += 1

    # Updating.

    def overwrite(self, group: Hashable, positions: Array, data: Data) -> None:
        """Replace held rows' values in some array columns, in all of them or none."""
        self.groups[group].rows.overwrite(positions, data)

    def flattened(self, given: Mapping[Hashable, Any], counted: Counted | None = None) -> Updates:
        """``{group: (ids, errors)}`` in any form that users give it, as `stage_update` takes it."""
        updates = {}
        for group, update in given.items():
            try:
                ids, errors = flat_update(update)
            except ValueError as error:
                raise self._refusal(group, error) from None
            updates[group] = (
                (ids, errors) if counted is None else select((ids, errors), counted(ids))
            )
        return updates

    def stage_update(self, updates: Updates, exact: bool = False) -> Commit:
        """Errors from groups that share an item are combined into one.

        With `exact`, the values are the priorities themselves, and no eps is added.
        """
        self._check_update(updates)
        for _, values in updates.values() if exact else ():
            check_priorities(values, "priorities")
        return functools.partial(self._commit_update, updates, 0.0 if exact else None)

    def update_group(self, group: Hashable, update: Any, counted: Counted | None = None) -> None:
        """The direct path of an update, for one group whose items no other group shares."""
        selector = self._selector(group) if self._by_row else self.selector
        try:
            ids, errors = flat_update(update)
            if counted is not None:
                ids, errors = select((ids, errors), counted(ids))
            selector.check_update(ids, errors)
        except ValueError as error:
            raise self._refusal(group, error) from None
        selector.update(ids, errors)

    # Saving.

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
        for node in dump["retired"]:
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
            self._reserve(self.layout(), True)
        _restore_selector(self.selector, dump["selector"], head, tail)

    def dump_pending_errors(self) -> Dump:
        return self._pending.dump()

    def restore_pending_errors(self, dump: Dump) -> None:
        self._pending = PendingErrors.restored(dump)

    def _refusal(self, group: Hashable, error: ValueError) -> ValueError:
        return error if group == ITEMS else located(self._label(group), error)

    def _check_update(self, updates: Updates) -> None:
        for group, (ids, errors) in updates.items():
            try:
                self._selector(group).check_update(ids, errors)
            except ValueError as error:
                raise self._refusal(group, error) from None

    def _commit_update(self, updates: Updates, eps: float | None) -> None:
        if self._is_shared and eps is None and ITEMS not in updates:
            self._pending.apply(self.selector, updates)
            return
        for group, (ids, errors) in updates.items():
            self._selector(group).update(ids, errors, eps)

    def _selector(self, group: Hashable) -> Selector:
        if not self._by_row:
            return self.selector
        rows = self.row_selector(group)
        return Selector() if rows is None else rows

    def _draw_for(
        self, groups: Container[Hashable] | None, rng: np.random.Generator, count: int, beta: float
    ) -> Draw:
        """Draw only items in which one of `groups` has rows. There must be such an item."""
        if groups is None or all(key in groups for key in self.groups):
            return self.draw(rng, count, beta)

        def has_rows(ids: Array) -> Array:
            lengths = (self.bounds(key, ids)[1] for key in self.groups if key in groups)
            return np.minimum(1, sum(lengths))

        return draw_useful(self.selector, rng, beta, count, 1, has_rows)

    def _bytes_of(self, group: Hashable) -> int:
        """A group's bytes, plus an equal share of those of the items' priorities."""
        return self.groups[group].nbytes + self.selector.nbytes // len(self.groups)

    def _figures(
        self, added: int, sampled: int, held: int, steps: int, size: int
    ) -> dict[str, Any]:
        return {
            "added_count": added,
            "sampled_count": sampled,
            "est_size_bytes": size,
            "num_entries": held,
            "fill": steps / self.capacity,
        }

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

        held_steps, group_steps = steps_from(head), steps_from(max(head, group.spans.oldest))
        # A group that appeared recently may go on to fill the table, or may stop getting rows.
        # Its final size is uncertain, so its ring buffer grows by a smaller factor.
        growth = 2 if 2 * group_steps < held_steps else 8
        return ring.room(needed, -(-needed * self.capacity // group_steps), rows.size, growth)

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


def _undrawn(ids: range) -> Draw:
    """Items that are served in order and not drawn, so that their importance weights are 1."""
    return Draw(np.arange(ids.start, ids.stop), np.ones(len(ids)))
