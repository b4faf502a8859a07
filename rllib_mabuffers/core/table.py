"""The table: items that are stored, evicted, drawn, read and updated as one."""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .columns.column import NO_SLOTS
from .common.dumps import Dump
from .common.nests import Array, Data
from .common.refusals import located
from .items.item_ring import ItemRing
from .items.values import GroupRows, Sample
from .selection.pending_errors import PendingErrors
from .selection.priorities import check_priorities, flat_update
from .selection.quota import Draw, Mass, Quota, draw_to_quota, draw_useful
from .selection.selector import Selector

Updates = dict[Hashable, tuple[Array, Array]]
"""A validated priority update: ``{group: (ids, TD errors)}``, as flat arrays."""


class Share(NamedTuple):
    """One table's contribution to a `Mixture` sample."""

    fresh: Sample | None
    replayed: Sample
    """The drawn items. Their weights are `least` / p ** alpha, with no beta applied yet."""
    least: float
    """The smallest p ** alpha in the table."""


class Table(ItemRing):
    """Adds sampling and priority updates to `ItemRing`, and takes the same arguments.

    If the table is `by_row`, the ids and priorities in a method that takes a `group` are those of
    that group's rows. Otherwise they are the items'. No method takes a lock: the buffer does.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sampled_steps = 0
        self.sampled_rows: Counter[Hashable] = Counter()
        """The rows sampled from each group, for callers that count rows and not steps."""
        self.first_fresh = 0
        """The id of the first item that the mix-in has not served yet."""
        self._pending = PendingErrors()
        self._is_shared = not (self._by_row or self._row_per_step)

    # What is held.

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

    def mass(self) -> Mass:
        return Mass(len(self), self.steps, len(self.fresh_ids), *self.selector.mass())

    def priorities(self, group: Hashable = None) -> Array:
        """The priorities before the exponent, oldest first."""
        return self._selector(group).priorities()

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

    # Drawing and reading.

    def draw(
        self, rng: np.random.Generator, count: int, beta: float, group: Hashable = None
    ) -> Draw:
        """`count` independent draws, with replacement."""
        return Draw(*self._selector(group).draw(rng, count, beta))

    def draw_distinct(self, rng: np.random.Generator, count: int, group: Hashable = None) -> Array:
        """`count` different ids, drawn evenly. So many must be held."""
        return self._selector(group).draw_distinct(rng, count)

    def read(self, draw: Draw, groups: Container[Hashable] | None = None) -> Sample:
        """The rows that each group, or each of `groups`, has in the drawn items.

        An empty sample lists the retired groups too, without columns.
        """
        by_group: dict[Hashable, GroupRows] = {}
        for key, group in self.groups.items():
            if groups is None or key in groups:
                positions, lengths = group.locate(draw.ids)
                by_group[key] = GroupRows(group.rows.read(positions), len(positions), lengths)
        if not len(draw.ids):
            by_group |= {key: GroupRows({}, 0) for key in self.retired}
        return Sample(*draw, self.steps_of(draw.ids), by_group)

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
            yield self.read(Draw(first + places, priorities[places]))

    def sample(
        self,
        rng: np.random.Generator,
        count: int,
        beta: float,
        *,
        min_steps: int = 0,
        replay_ratio: float = 1.0,
        groups: Container[Hashable] | None = None,
    ) -> Sample:
        """Draw and read `count` items, or as many as give exactly `min_steps` if that is more.

        Args:
            replay_ratio: Below 1, the sample starts with fresh items, oldest first.
            groups: Read only these groups, and draw only items in which one of them has rows.
        """
        quota, fresh = Quota(count, min_steps, self.mass()), self.fresh_ids
        quota.mix_in(replay_ratio, rng)
        fresh = fresh[: quota.fresh]

        def draw_round(quota: Quota) -> Draw:
            replayed = self._draw_for(groups, rng, quota.replayed, beta)
            if not quota.fresh:
                return replayed
            return Draw(*map(np.concatenate, zip(_undrawn(fresh), replayed, strict=True)))

        draw, excess = draw_to_quota(quota, draw_round, self.steps_of)
        if fresh:
            self.first_fresh = fresh[: len(draw.ids)].stop
        sample = self.read(draw, groups)._replace(excess=excess)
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

    def share(self, rng: np.random.Generator, fresh: int, replayed: int) -> Share:
        """Serve up to `fresh` fresh items and `replayed` drawn ones to a `Mixture`.

        Drawing and reading are one call, so that nothing is evicted between them.
        """
        first = None
        if fresh:
            served = self.fresh_ids[:fresh]
            first, self.first_fresh = self.read(_undrawn(served)), served.stop
        rest = self.read(self.draw(rng, replayed, 1.0))
        self.count_sample(rest.total_steps + (0 if first is None else first.total_steps))
        return Share(first, rest, self.selector.mass()[1])

    def count_sample(self, steps: int) -> None:
        self.sampled_steps += steps
        self._pending.samples += 1

    # Updating.

    def overwrite(self, group: Hashable, positions: Array, data: Data) -> None:
        """Replace held rows' values in some array columns, in all of them or none."""
        self.groups[group].rows.overwrite(positions, data)

    def update(
        self, updates: Mapping[Hashable, Any], counted: Callable[[Array], Any] | None = None
    ) -> None:
        """Set priorities from ``{group: (ids, errors)}``, for all groups or none."""
        self.commit_update(self.stage_update(updates, counted))

    def stage_update(
        self, updates: Mapping[Hashable, Any], counted: Callable[[Array], Any] | None = None
    ) -> Updates:
        """Validate ``{group: (ids, errors)}`` for `commit_update`.

        `counted` takes the flat ids and returns an index of the entries to keep. The others, such
        as padding, are ignored.
        """
        staged = {}
        for group, update in updates.items():
            try:
                ids, errors = flat_update(update)
                if counted is not None:
                    index = counted(ids)
                    ids, errors = ids[index], errors[index]
                (self._selector(group) if self._by_row else self.selector).check_update(ids, errors)
            except ValueError as error:
                raise located(self._label(group), error) from None
            staged[group] = ids, errors
        return staged

    def commit_update(self, staged: Updates) -> None:
        """Set the priorities. Errors from groups that share an item are combined into one."""
        if self._is_shared:
            self._pending.apply(self.selector, staged)
            return
        for group, (ids, errors) in staged.items():
            (self._selector(group) if self._by_row else self.selector).update(ids, errors)

    def update_items(self, ids: Array, errors: Array) -> None:
        """Set priorities from flat arrays of errors that are on whole items, not on one group."""
        self.selector.check_update(ids, errors)
        self.selector.update(ids, errors)

    def set_priorities(self, staged: Updates) -> None:
        """Commit an update whose values are the priorities themselves, with no eps added."""
        for group, (ids, values) in staged.items():
            self._selector(group).update(ids, check_priorities(values, "priorities"), eps=0.0)

    def dump_pending_errors(self) -> Dump:
        return self._pending.dump()

    def restore_pending_errors(self, dump: Any) -> None:
        self._pending = PendingErrors.restored(dump, self.selector.tail)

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


def _undrawn(ids: range) -> Draw:
    """Items that are served in order and not drawn, so that their importance weights are 1."""
    return Draw(np.arange(ids.start, ids.stop), np.ones(len(ids)))
