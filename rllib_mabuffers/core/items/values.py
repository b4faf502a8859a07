"""The values that are passed to a table (`Items`) and returned from it (`Sample`)."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..columns.schema import Schema
from ..common.nests import PRIVATE, Array, Data, ranges, select
from .spans import Lengths

STATE = PRIVATE + "state"
"""The group, and the agent, whose observations are the global states of env steps."""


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


class Sample(NamedTuple):
    """Whole items that have been read from a table. It shares nothing with the table."""

    ids: Array
    weights: Array
    steps: Array
    """How much of the capacity each item takes."""
    by_group: dict[Hashable, GroupRows]
    excess: int = 0
    """The steps at the end of the last item that were not asked for. The front cuts them off."""

    @property
    def total_steps(self) -> int:
        return int(self.steps.sum()) - self.excess

    def lengths(self, key: Hashable) -> Array:
        """How many rows a group has in each item."""
        if key not in self.by_group:
            return np.zeros_like(self.ids)
        lengths = self.by_group[key].lengths
        return np.ones_like(self.ids) if lengths is None else lengths

    def take(self, index: Array) -> "Sample":
        """The items at `index`."""
        by_group = {}
        for key, rows in self.by_group.items():
            lengths = self.lengths(key)
            chosen = ranges((lengths.cumsum() - lengths)[index], lengths[index])
            by_group[key] = GroupRows(select(rows.data, chosen), len(chosen), lengths[index])
        return Sample(self.ids[index], self.weights[index], self.steps[index], by_group)

    @classmethod
    def join(cls, samples: Sequence["Sample"], schema: Schema) -> "Sample":
        """The items of all `samples`, in new arrays."""
        by_group = {}
        for key in dict.fromkeys(key for sample in samples for key in sample.by_group):
            found = [sample.by_group[key] for sample in samples if key in sample.by_group]
            data = schema.merge([(group.data, group.rows) for group in found])
            lengths = np.concatenate([sample.lengths(key) for sample in samples])
            by_group[key] = GroupRows(data, sum(group.rows for group in found), lengths)
        ids, weights, steps = map(np.concatenate, zip(*(s[:3] for s in samples), strict=True))
        return cls(ids, weights, steps, by_group)

    def as_items(self) -> Items:
        """Turn a block from `Table.scan` into items for another table, with their priorities."""
        by_group = {
            key: group._replace(lengths=self.lengths(key).copy())
            for key, group in self.by_group.items()
            if group.rows
        }
        return Items(len(self.ids), by_group, self.steps.copy(), self.weights.copy())
