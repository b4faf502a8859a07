"""The shards as one store: a `Mixture` whose requests travel to all shards at once."""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from ..compat.columns import SCHEMA
from ..core import Mass, Mixture, Query, Sample
from .client import ShardClient
from .server import Status, TableStatus, Updates


class ShardLost(ConnectionError):
    """A shard failed to serve its part of a sample. Fetch the statuses again, and start over."""


class ShardStore(Mixture):
    """Draws from the shards as their `statuses` describe them. A query's one group names a table.

    Args:
        count_undelivered: Is told how many errors were dropped because their shard is down.
    """

    def __init__(
        self,
        client: ShardClient,
        statuses: Mapping[int, Status],
        count_undelivered: Callable[[int], None],
    ) -> None:
        super().__init__((), SCHEMA)
        self.tables: dict[Hashable, dict[int, TableStatus]] = {}
        """For each table, its status in each shard in which it has items."""
        for index, status in statuses.items():
            for key, table in status.tables.items():
                self.tables.setdefault(key, {})[index] = table
        self._client, self._count_undelivered = client, count_undelivered

    def stage_update(self, updates: Updates) -> Callable[[], None]:
        """If several shards take part, they check first. A single one checks as it commits."""
        client, parts = self._client, self.split(updates, len(self._client))
        reachable = [index for index in client.up() if index in parts]
        if len(reachable) > 1:
            reachable = list(client.call("check_update", {i: (parts[i],) for i in reachable}))
        return functools.partial(self._commit_update, parts, reachable)

    def _commit_update(self, parts: Mapping[int, Updates], reachable: list[int]) -> None:
        replies = self._client.call("update", {index: (parts[index],) for index in reachable})
        lost = (parts[index] for index in parts.keys() - replies.keys())
        self._count_undelivered(sum(len(ids) for part in lost for ids, _ in part.values()))

    def _masses(self, query: Query) -> dict[int, Mass]:
        return {index: table.mass for index, table in self.tables.get(_table_of(query), {}).items()}

    def _ask(
        self, rng: np.random.Generator, requests: Mapping[Hashable, Mapping[int, tuple[int, Query]]]
    ) -> dict[Hashable, list[Sample]]:
        """Each shard draws with its own generator."""
        asked: dict[int, dict[Hashable, tuple[Hashable, int, int]]] = collections.defaultdict(dict)
        for key, by_shard in requests.items():
            table = _table_of(next(iter(by_shard.values()))[1])
            for index, (count, query) in by_shard.items():
                asked[index][key] = table, count, query.fresh
            # A sample's columns and dtypes must not depend on which shards it came from. So a shard
            # whose columns differ from those of all that were asked is asked for no items.
            covered = {self.tables[table][index].columns for index in by_shard}
            for index, status in self.tables[table].items():
                if status.columns not in covered:
                    covered.add(status.columns)
                    asked[index][key] = table, 0, 0
        replies = self._client.call("share", {index: (work,) for index, work in asked.items()})
        if any(len(replies.get(index, ())) < len(work) for index, work in asked.items()):
            raise ShardLost
        return {key: [reply[key] for reply in replies.values() if key in reply] for key in requests}


def _table_of(query: Query) -> Hashable:
    (key,) = query.groups or ()
    return key
