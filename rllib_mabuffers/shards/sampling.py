"""Carries the requests of `Mixture`s to the shards, and their shares back."""

import collections
from collections.abc import Hashable, Mapping

from ..core import Mixture, Share
from .client import ShardClient
from .server import Status, TableStatus

TableStatuses = Mapping[Hashable, Mapping[int, TableStatus]]
"""For each table, its status in each shard in which it has items."""


def by_table(statuses: Mapping[int, Status]) -> TableStatuses:
    tables: dict[Hashable, dict[int, TableStatus]] = collections.defaultdict(dict)
    for index, status in statuses.items():
        for key, own in status.tables.items():
            tables[key][index] = own
    return tables


def fill(client: ShardClient, mixtures: Mapping[Hashable, Mixture], tables: TableStatuses) -> bool:
    """Ask the shards until each table's sample is complete. Returns False if one fails to serve."""
    complete = True

    def ask(keys: list[Hashable]) -> dict[Hashable, list[Share]]:
        nonlocal complete
        asked: dict[int, dict[Hashable, tuple[int, int]]] = collections.defaultdict(dict)
        for key in keys:
            for index, request in _requests(mixtures[key], tables[key]).items():
                asked[index][key] = request
        replies = client.call("share", {index: (own,) for index, own in asked.items()})
        complete = all(len(replies.get(index, ())) == len(own) for index, own in asked.items())
        if not complete:
            return {}
        return {key: [shares[key] for shares in replies.values() if key in shares] for key in keys}

    Mixture.fill(mixtures, ask)
    return complete


def _requests(mixture: Mixture, shards: Mapping[int, TableStatus]) -> dict[int, tuple[int, int]]:
    """How many (fresh, replayed) items to ask each shard for.

    Besides the mixture's split, a shard is asked for no items if its columns differ from those of
    all shards asked. So a sample's columns and dtypes do not depend on which shards it came from.
    """
    asked = mixture.split()
    covered = {shards[index].columns for index in asked}
    for index, status in shards.items():
        if status.columns not in covered:
            covered.add(status.columns)
            asked[index] = 0, 0
    return asked
