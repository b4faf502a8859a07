"""Items in transit between shards and their users."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ..core.common.nests import Array, Data, select
from ..core.items.spans import ranges
from ..core.table import GroupRows, Items, Table
from .columns import joined

ID_BITS = 40
"""An id is the shard's life, followed by this many bits of the id within the shard."""


def generations_of(ids: Array) -> Array:
    """The life of each id. The -1 of a padded row that was cut off goes with the id before."""
    return ids[np.maximum.accumulate(np.where(ids == -1, 0, np.arange(len(ids))))] >> ID_BITS


class Parcel(NamedTuple):
    """Whole items with their rows as stored, and one value each: a weight or a priority."""

    ids: Array
    steps: Array
    values: Array
    parts: dict[Hashable, tuple[Data, Array]]
    """Each policy's rows, and how many of them each item has."""

    @classmethod
    def read(cls, table: Table, generation: int, ids: Array, values: Array) -> "Parcel":
        parts = {
            policy_id: (data, np.ones(len(ids), np.int64) if lengths is None else lengths)
            for policy_id, (data, lengths) in table.read(ids).items()
        }
        return cls(ids | generation << ID_BITS, table.clock.bounds(ids)[1], values, parts)

    @classmethod
    def join(cls, parcels: Sequence["Parcel"]) -> "Parcel":
        """The items of all `parcels`, in new arrays."""
        parts = {}
        for policy_id in dict.fromkeys(key for parcel in parcels for key in parcel.parts):
            found = [parcel.parts[policy_id] for parcel in parcels if policy_id in parcel.parts]
            lengths = [
                parcel.parts[policy_id][1] if policy_id in parcel.parts else parcel.steps * 0
                for parcel in parcels
            ]
            rows = joined([(data, int(counts.sum())) for data, counts in found])
            parts[policy_id] = rows, np.concatenate(lengths)
        ids, steps, values = map(np.concatenate, zip(*(p[:3] for p in parcels), strict=True))
        return cls(ids, steps, values, parts)

    def take(self, index: Array) -> "Parcel":
        """The items at `index`."""
        parts = {}
        for policy_id, (data, lengths) in self.parts.items():
            rows = ranges((lengths.cumsum() - lengths)[index], lengths[index])
            parts[policy_id] = select(data, rows), lengths[index]
        return Parcel(self.ids[index], self.steps[index], self.values[index], parts)

    def as_items(self) -> Items:
        """For a table to store, with the values as priorities."""
        parts = {
            policy_id: GroupRows(data, int(lengths.sum()), lengths.copy())
            for policy_id, (data, lengths) in self.parts.items()
            if lengths.any()
        }
        return Items(len(self.ids), parts, self.steps.copy(), self.values.copy())
