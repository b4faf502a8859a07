"""Deals held episodes out to the shards: those of other shards that were saved, or a data set."""

import uuid
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from ..core import Dump, Trajectories, chunks, nests
from ..episodes.backend import EpisodeBackend
from .routing import home_of
from .saving import Dealer
from .transfer import StagedContents

_FINISHED = nests.PRIVATE + "finished"

Dealt = tuple[list[chunks.EpisodeChunk], Mapping[Hashable, float]]
"""Chunks, and the largest priority that each module has had."""


def scanned(trajectories: Trajectories, blocks: int) -> Iterator[list[chunks.EpisodeChunk]]:
    """`Trajectories.scan`, with new ids for finished episodes by which `Homes` knows them."""
    return trajectories.scan(blocks, f"{_FINISHED} {uuid.uuid4()}")


class Homes:
    """Gives each `scanned` chunk its shard, and warns if a shard gets more than its `capacity`.

    A finished episode goes to the shard that has had the fewest steps. Any other goes to the shard
    to which its further chunks will.
    """

    def __init__(self, shards: int, capacity: int) -> None:
        self._steps, self._capacity = np.zeros(shards, np.int64), capacity
        self._begun: dict[Hashable, int] = {}

    def __call__(self, chunk: chunks.EpisodeChunk) -> int:
        episode, steps = chunk.episode, self._steps
        if isinstance(episode, tuple) and str(episode[0]).startswith(_FINISHED):
            home = self._begun.pop(episode, int(steps.argmin()))
            if not chunk.done:
                self._begun[episode] = home
        else:
            home = home_of(episode, len(steps))
        if steps.max() <= self._capacity < steps[home] + chunk.steps:
            warnings.warn(
                f"An episode stays on one shard, and a shard gets more than the {self._capacity:,} "
                "steps that it holds. Its oldest are left out; raise the capacity to keep them.",
                stacklevel=2,
            )
        steps[home] += chunk.steps
        return home


def episode_dealer(shards: int, capacity: int) -> Dealer:
    homes = Homes(shards, capacity)

    def deal(blocks: list[Dealt]) -> dict[int, Dealt]:
        largest: dict[Hashable, float] = {}
        shares: dict[int, Dealt] = {index: ([], largest) for index in range(shards)}
        for found, priorities in blocks:
            largest |= {key: max(own, largest.get(key, own)) for key, own in priorities.items()}
            for chunk in found:
                shares[homes(chunk)][0].append(chunk)
        return shares

    return deal


class StagedEpisodes(StagedContents[EpisodeBackend]):
    """A shard's side of dealing."""

    def __init__(self, new_buffer: Callable[..., Any]) -> None:
        super().__init__(new_buffer)
        self._saved: list[Trajectories] = []
        self._scans: list[Iterator[list[chunks.EpisodeChunk]]] = []

    def deal(self, blocks: int) -> list[Dealt]:
        self._scans = self._scans or [scanned(saved, blocks) for saved in self._saved]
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
