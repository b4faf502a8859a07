"""A shard that holds an episode buffer."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from ..core import Data, Mass, Query, Sample, Table
from ..episodes.backend import EpisodeBackend
from .actors import ShardCounts
from .episode_dealing import StagedEpisodes
from .server import Requests, ShardServer, Status, Updates


class Holdings(NamedTuple):
    """What one shard's `Trajectories` say under these names. The last three are its *details*."""

    known_groups: list[Hashable]
    held_agents: list[Hashable]
    spaces: dict[Hashable, tuple[Any, Any]]
    layouts: dict[Hashable, bytes]


class EpisodeServer(ShardServer[EpisodeBackend]):
    """Its items are env steps. A status has the mass of each module's rows."""

    _staged = StagedEpisodes

    def status(self, in_detail: bool = False) -> Status:
        held = self._backend.trajectories
        holdings = Holdings(list(held.known_groups), [], {}, {})
        if in_detail:
            holdings = Holdings(holdings.known_groups, held.held_agents, held.spaces, held.layouts)
        return super().status()._replace(holdings=holdings)

    def mass(self, query: Query) -> Mass:
        if query.layout == "joint":
            self._backend.trajectories.episodes.refresh()  # It refuses turn-based data.
        return self._backend.trajectories.mass(query)

    def share(self, requests: Requests) -> dict[Hashable, Sample]:
        if by_rows := [count for count, query in requests.values() if query.layout == "rows"]:
            self._backend.trajectories.table.count_sample(max(by_rows))
        return super().share(requests)

    def _tables(self, backend: EpisodeBackend) -> list[Table]:
        return [backend.trajectories.table]

    def _masses(self) -> dict[Hashable, Mass]:
        held = self._backend.trajectories
        return {key: held.mass(Query([key], layout="rows")) for key in held.held_groups}

    def _sample(self, count: int, query: Query) -> Sample | None:
        backend = self._backend
        if not self.mass(query).items:
            return None
        return backend.trajectories.sample(backend.rng, count, 1.0, query)

    def _check_update(self, updates: Updates) -> None:
        self._backend.trajectories.stage_update(updates)

    def _update(self, updates: Updates) -> None:
        self._backend.trajectories.stage_update(updates)()

    def _check_room(self, shards: int, kinds: list[Data], allocated: bool) -> None:
        factory = self._backend.trajectories.factory
        smallest = self._least_of_an_env_step(factory, kinds, allocated)
        factory.check_room(shards * self._backend.settings.capacity, smallest, allocated)

    def _held(self) -> ShardCounts:
        trajectories = self._backend.trajectories
        return ShardCounts(trajectories.steps_added, len(trajectories.table))
