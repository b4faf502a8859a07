"""Sorts the env steps that are held by episode. It takes O(rows) time, and 8 bytes a step."""

from collections.abc import Hashable, Mapping

import numpy as np

from ..common.kernel import kernel
from ..common.nests import Array
from ..table import Table
from .links import ABOUT, EPISODE, ITEM, LINKS, RUN, Runs, whole_id


class EpisodeOrder:
    """The env steps that have rows now, episode by episode in order of arrival."""

    def __init__(self, table: Table, runs: Mapping[Hashable, Runs]) -> None:
        by_run = {key: own.ends.array(ABOUT)[: own.ends.tail, EPISODE] for key, own in runs.items()}
        numbers = np.unique(np.concatenate([np.empty(0, np.int64), *by_run.values()]))
        self._first, ranks = table.ids.start, np.full(len(table), -1, np.int32)
        for key, group in table.groups.items():
            rows, own = group.rows, numbers.searchsorted(by_run[key])
            _mark(rows.array(LINKS), rows.head, rows.tail, own, self._first, ranks)
        self._offsets, bounds = _sorted(ranks, len(numbers))
        self.bounds = np.unique(bounds)
        """Where each episode starts in this order, and where the last one ends."""

    def __len__(self) -> int:
        return len(self._offsets)

    def ids(self, start: int, stop: int) -> Array:
        """The ids of the env steps from `start` to `stop` in this order."""
        return self._offsets[start:stop].astype(np.int64) + self._first


@kernel
def _mark(links: Array, head: int, tail: int, by_run: Array, first: int, ranks: Array) -> None:
    for position in range(head, tail):
        own = links[position % len(links)]
        ranks[whole_id(own[ITEM], first) - first] = by_run[own[RUN]]


@kernel
def _sorted(ranks: Array, count: int) -> tuple[Array, Array]:
    """A counting sort of the indexes whose rank is not -1, and where each rank starts."""
    bounds = np.zeros(count + 1, np.int64)
    for rank in ranks:
        bounds[rank + 1] += rank >= 0
    bounds = bounds.cumsum()
    order, used = np.empty(bounds[-1], np.int32), bounds.copy()
    for index, rank in enumerate(ranks):
        if rank >= 0:
            order[used[rank]] = index
            used[rank] += 1
    return order, bounds
