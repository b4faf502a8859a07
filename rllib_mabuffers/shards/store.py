"""The shards as one store: a `Mixture` whose requests travel to all shards at once."""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from ..compat.columns import SCHEMA
from ..core import Mass, Mixture, Query, Sample
from .client import ShardClient
from .server import Status, Updates


class ShardLost(ConnectionError):
    """A shard failed to serve its part of a sample. Start over with a new store."""


class ShardStore(Mixture):
    """Draws from the shards as they are when it first asks. A query's one group names a table.

    Args:
        count_undelivered: Is told how many errors were dropped because their shard is down.
    """

    def __init__(
        self,
        client: ShardClient,
        fetch_statuses: Callable[[], Mapping[int, Status]],
        count_undelivered: Callable[[int], None],
    ) -> None:
        super().__init__((), SCHEMA)
        self._client, self._count_undelivered = client, count_undelivered
        self._fetch_statuses = fetch_statuses

    @functools.cached_property
    def statuses(self) -> Mapping[int, Status]:
        return self._fetch_statuses()

    @property
    def held_groups(self) -> list[Hashable]:
        return list(dict.fromkeys(key for own in self.statuses.values() for key in own.masses))

    @property
    def steps_added(self) -> int:
        """The env steps ever added, those of lost shards included."""
        held = [status.held for status in self.statuses.values()]
        return sum(counts.added for counts in [*self._client.ask_supervisor("losses"), *held])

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
        (key,) = query.groups or ()
        return {index: own.masses[key] for index, own in self.statuses.items() if key in own.masses}

    def _ask(
        self, rng: np.random.Generator, requests: Mapping[Hashable, Mapping[int, tuple[int, Query]]]
    ) -> dict[Hashable, list[Sample]]:
        """Each shard draws with its own generator."""
        asked: dict[int, dict[Hashable, tuple[int, Query]]] = collections.defaultdict(dict)
        for key, by_shard in requests.items():
            for index, request in by_shard.items():
                asked[index][key] = request
            # A sample's columns and dtypes must not depend on which shards it came from. So a shard
            # whose columns differ from those of all that were asked is asked for no items.
            covered = {self.statuses[index].columns for index in by_shard}
            _, query = next(iter(by_shard.values()))
            if any(status.columns not in covered for status in self.statuses.values()):
                for index in self._masses(query):
                    if self.statuses[index].columns not in covered:
                        covered.add(self.statuses[index].columns)
                        asked[index][key] = 0, query._replace(fresh=0)
        replies = self._client.call("share", {index: (work,) for index, work in asked.items()})
        if any(len(replies.get(index, ())) < len(work) for index, work in asked.items()):
            raise ShardLost
        return {key: [reply[key] for reply in replies.values() if key in reply] for key in requests}


class EpisodeShardStore(ShardStore):
    """A `Holder` that takes any query of trajectories.

    Args:
        known: Gains the modules that the shards know, and is kept from one store to the next.
    """

    def __init__(self, client: Any, fetch: Any, count: Any, known: dict[Hashable, None]) -> None:
        super().__init__(client, fetch, count)
        self._known = known

    @property
    def known_groups(self) -> dict[Hashable, None]:
        self._known |= dict.fromkeys(self._of_all("known_groups"))
        return self._known

    @property
    def held_agents(self) -> list[Hashable]:
        return list(dict.fromkeys(self._of_all("held_agents")))

    @property
    def spaces(self) -> dict[Hashable, tuple[Any, Any]]:
        """They are unknown in statuses without details."""
        found = (pair for own in self.statuses.values() for pair in own.holdings.spaces.items())
        return dict.fromkeys(self.held_groups, (None, None)) | dict(found)

    def sample(self, rng: np.random.Generator, count: int, beta: float, query: Query) -> Sample:
        """It reads only the modules in the statuses, though a shard may have gained one since."""
        self._known |= dict.fromkeys(held := self.held_groups)
        if query.layout == "steps":
            query = query._replace(
                groups=[k for k in held if query.groups is None or k in query.groups]
            )
        elif query.layout == "joint":
            layouts = (
                pair for own in self.statuses.values() for pair in own.holdings.layouts.items()
            )
            query = query._replace(layouts=list(dict(layouts).items()))
        return super().sample(rng, count, beta, query)

    def _of_all(self, field: str) -> list[Any]:
        return [each for own in self.statuses.values() for each in getattr(own.holdings, field)]

    def _masses(self, query: Query) -> dict[int, Mass]:
        if query.layout == "rows" and query.misses != "exclude":
            return super()._masses(query)
        masses = self._client.call("mass", dict.fromkeys(self.statuses, (query,)))
        if len(masses) < len(self.statuses):
            raise ShardLost
        return {index: mass for index, mass in masses.items() if mass.items}
