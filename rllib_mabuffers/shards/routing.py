"""Decides which shard gets which rows of a new batch."""

import zlib
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch

from ..batches.cutting import ends_episode
from ..batches.output import plain_batch
from ..batches.policy_rows import BEGINS, PolicyRows, flat_column, read_policy_rows
from ..batches.settings import Settings
from ..core import Array, nests, refusals


class Delivery(NamedTuple):
    """Rows for the shard `home`, or if that is None, for the shard whose turn it is."""

    batch: Any
    """What a shard's `add` takes."""
    home: int | None = None
    ends_turn: bool = True
    """False if the next batch must go to the same shard, because it continues an episode."""


def home_of(episode: Hashable, shards: int) -> int:
    """The shard of the episode with this id, on which all processes agree."""
    if isinstance(episode, int | np.integer):
        return int(episode) % shards
    return zlib.crc32(str(episode).encode()) % shards


def route(
    batch: MultiAgentBatch, settings: Settings, shards: int, warn: refusals.Warner
) -> list[Delivery]:
    """Split a batch into deliveries. Usually the whole batch is one.

    With `storage_unit` "episodes", rows go to the shard that their `eps_id` maps to. A batch of
    more single steps than one shard holds is cut into pieces that fit.
    """
    if settings.storage_unit == "episodes":
        return _by_episode(batch, read_policy_rows(batch, warn), shards)
    longest = max((rows.count for rows in batch.policy_batches.values()), default=0)
    if longest > settings.capacity and settings.single_steps and not settings.lockstep:
        by_policy = read_policy_rows(batch, warn)
        if not any(BEGINS in own.data for own in by_policy.values()):
            places = {key: np.arange(f.rows) // settings.capacity for key, f in by_policy.items()}
            return [Delivery(piece) for piece in _split(batch, by_policy, places).values()]
    return [Delivery(batch)]


def _by_episode(
    batch: MultiAgentBatch, by_policy: Mapping[Hashable, PolicyRows], shards: int
) -> list[Delivery]:
    """Route rows by `eps_id`, so that all pieces of an episode meet in one shard.

    Without that column, batches keep going to one shard until an episode ends.
    """
    places = {}
    for policy_id, own in by_policy.items():
        if (episodes := flat_column(own, "eps_id")) is None:
            return [Delivery(batch, ends_turn=all(map(ends_episode, by_policy.values())))]
        names, inverse = np.unique(episodes, return_inverse=True)
        places[policy_id] = np.array([home_of(name, shards) for name in names.tolist()])[inverse]
    return [Delivery(piece, home) for home, piece in _split(batch, by_policy, places).items()]


def _split(
    batch: MultiAgentBatch,
    by_policy: Mapping[Hashable, PolicyRows],
    places: Mapping[Hashable, Array],
) -> dict[int, MultiAgentBatch]:
    """A batch for each distinct number in `places`, which has one for each row of each policy.

    The env steps of `batch` are divided in proportion to the rows.
    """
    wanted = sorted({place for column in places.values() for place in np.unique(column).tolist()})
    if len(wanted) <= 1:
        return dict.fromkeys(wanted, batch)
    pieces, rows, counted = {}, 0, 0
    for place in wanted:
        chosen = {}
        for policy_id, own in by_policy.items():
            if len(index := np.flatnonzero(places[policy_id] == place)):
                data = nests.select(own.data, index)
                chosen[policy_id] = plain_batch(data, len(index), np.array([len(index)]))
                rows += len(index)
        steps = batch.count * rows // sum(own.rows for own in by_policy.values())
        pieces[place], counted = MultiAgentBatch(chosen, steps - counted), steps
    return pieces
