"""One policy's table, or in lockstep that of all policies."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..compat.columns import SCHEMA
from ..core import Array, ColumnFactory, Dump, Table, refusals
from .policy_rows import label
from .settings import Settings
from .unfinished import UnfinishedEpisodes


class PolicyStore:
    """A `table`, and the `unfinished` episodes that wait to enter it."""

    def __init__(self, key: Hashable, settings: Settings, factory: ColumnFactory) -> None:
        self.key, self._settings = key, settings
        rule, independent = settings.priority_rule, not settings.lockstep
        self.table = Table(settings.capacity, factory, label, rule, row_per_step=independent)
        self.unfinished = UnfinishedEpisodes(settings.capacity, SCHEMA)

    def stats(self, debug: bool) -> dict[str, Any]:
        """The table's figures, and those that RLlib's buffers have besides."""
        stats, capacity = self.table.stats(debug), self.table.capacity
        return stats | {
            "added_count_wrapped": stats["added_count"] % capacity,
            "eviction_started": stats["added_count"] >= capacity,
            "est_size_bytes": stats["est_size_bytes"] + self.unfinished.nbytes,
            "dropped_episodes": self.unfinished.dropped,
        }

    def real_rows(self, ids: Array) -> Any:
        """Given the ids of padded sequences' rows, marks those that are not padding or burn-in."""
        width, held = self._settings.replay_sequence_length, self.table.ids
        items, counted = np.ascontiguousarray(ids[::width]), ids != -1
        if len(ids) % width or (counted & (items.repeat(width) != ids)).any():
            return counted
        is_held, offsets = (items >= held.start) & (items < held.stop), np.arange(width)
        lengths = np.where(is_held, self.table.steps_of(items), width)
        real = (offsets >= self._settings.replay_burn_in) & (offsets < lengths[:, None])
        return counted & real.ravel()

    def dump(self) -> Dump:
        return {
            "key": self.key,
            "table": self.table.dump(),
            "unfinished": self.unfinished.dump(),
            "reports": self.table.dump_pending_errors(),
            "sampled": self.table.sampled_steps,
        }

    def restore(self, dump: Dump) -> None:
        """Fill this new store from a dump. None of its items is fresh."""
        table = self.table
        try:
            table.restore(dump["table"])
            self.unfinished.restore(dump["unfinished"])
            table.restore_pending_errors(dump["reports"])
        except ValueError as error:
            raise refusals.located(label(self.key), error) from error
        table.sampled_steps, table.first_fresh = int(dump["sampled"]), table.ids.stop
