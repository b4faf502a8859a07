"""A shard that holds an episode buffer."""

import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from ..core import Data, Dump, Mass, Query, Sample, Table, Trajectories, chunks, nests
from ..episodes.backend import EpisodeBackend
from .actors import ShardCounts
from .server import Requests, ShardServer, Status, Updates
from .transfer import StagedContents

DEALT = nests.PRIVATE + "dealt"
"""The id of a finished episode that is being dealt is a pair, whose name starts with this."""

Dealt = tuple[list[chunks.EpisodeChunk], Mapping[Hashable, float]]
"""Chunks, and the largest priority that each module has had."""


class Holdings(NamedTuple):
    """What one shard's `Trajectories` say under these names. The last three are its *details*."""

    known_groups: list[Hashable]
    held_agents: list[Hashable]
    spaces: dict[Hashable, tuple[Any, Any]]
    layouts: dict[Hashable, bytes]


class StagedEpisodes(StagedContents[EpisodeBackend]):
    """It deals chunks."""

    def __init__(self, new_buffer: Callable[..., Any]) -> None:
        super().__init__(new_buffer)
        self._saved: list[Trajectories] = []
        self._scans: list[Iterator[list[chunks.EpisodeChunk]]] = []

    def deal(self, blocks: int) -> list[Dealt]:
        self._scans = self._scans or [s.scan(blocks, f"{DEALT}{uuid.uuid4()}") for s in self._saved]
        pairs = zip(self._saved, self._scans, strict=True)
        return [(next(scan), saved.table.largest_priorities) for saved, scan in pairs]

    def take(self, dealt: Dealt) -> None:
        trajectories = self.backend.trajectories
        counted = trajectories.steps_added  # The saved shards' counts include these steps.
        trajectories.chunk_writer.add(dealt[0])
        trajectories.steps_added, trajectories.table.largest_priorities = counted, dealt[1]

    def _keep_for_dealing(self, dump: Dump) -> None:
        self._saved.append(self._restored(dump).trajectories)
        self.backend.trajectories.steps_added += self._saved[-1].steps_added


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
