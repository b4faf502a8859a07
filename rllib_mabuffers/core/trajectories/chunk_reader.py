"""Reads held steps back as chunks, from which a `ChunkWriter` would store the same again."""

from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..common.nests import Array, select
from ..store import STATE, Query
from . import kernels
from .chunks import PRIORITY, TERMINATED, TRUNCATED, AgentSteps, EpisodeChunk
from .links import LINKS
from .read import Reader

if TYPE_CHECKING:
    from .store import Trajectories


def scan_chunks(store: "Trajectories", blocks: int, name: str) -> Iterator[list[EpisodeChunk]]:
    """All steps as they are stored, with their priorities, oldest first, in `blocks` lists.

    An unfinished episode keeps its id. The others' ids are pairs of `name` and a number.
    """
    held, (order, bounds) = store.table.ids, store.episodes.in_order()
    lasts = np.sort(order[bounds[1:] - 1]).astype(np.int64) + held.start
    open_ids = {episode.number: given for given, episode in store.chunk_writer.open.items()}
    for block in range(blocks):
        part = held[len(held) * block // blocks : len(held) * (block + 1) // blocks]
        ids = np.arange(part.start, part.stop)
        own_lasts = lasts[slice(*lasts.searchsorted([part.start, part.stop]))]
        ending = set(store.episodes.numbers_of(own_lasts).tolist()) - open_ids.keys()
        by_episode = steps_by_episode(store, ids, lambda key: Reader(store.runs[key]), True)
        found = []
        for number, agents in by_episode.items():
            steps = np.unique(np.concatenate([own.env_steps for own in agents]))
            agents = [own._replace(env_steps=steps.searchsorted(own.env_steps)) for own in agents]
            is_late = not store.episodes.follow_resets(steps[:1]).item()
            episode = open_ids.get(number, (name, number))
            found.append(
                EpisodeChunk(episode, len(steps), number in ending, False, agents, is_late)
            )
        yield found


def steps_by_episode(
    store: "Trajectories", ids: Array, reader_of: Callable[[Hashable], Reader], as_stored: bool
) -> dict[int, list[AgentSteps]]:
    """Each run's steps within the env steps `ids`, in order of arrival, by its episode's number.

    Their `env_steps` are ids. `as_stored` adds the steps of the state, and the priorities.
    """
    found: list[tuple[int, AgentSteps]] = []
    for key in store.runs if as_stored else store.held_groups:
        found += _steps_of_runs(store, key, reader_of(key), ids, as_stored)
    by_episode: dict[int, list[AgentSteps]] = {}
    for number, steps in sorted(found, key=lambda pair: pair[1].env_steps.item(0)):
        by_episode.setdefault(number, []).append(steps)
    return by_episode


def _steps_of_runs(
    store: "Trajectories", key: Hashable, reader: Reader, ids: Array, with_priorities: bool
) -> Iterator[tuple[int, AgentSteps]]:
    runs, table = reader.runs, store.table
    positions, entries = runs.group.rows_in(ids)
    order = runs.slots_at(positions).argsort(kind="stable")
    positions, env_steps = positions[order], ids[entries[order]]
    bounds = np.flatnonzero(np.diff(runs.slots_at(positions), prepend=-1, append=-1))
    firsts, after = positions[bounds[:-1]], positions[bounds[1:] - 1]
    after = kernels.ahead(runs.links, after, np.ones_like(after))
    endings, numbers, owners, slots, _, t = kernels.origins(
        runs.links, runs.about, firsts, after, runs.group.spans.oldest
    )
    data = reader.rows_at(positions, [name for name in reader.rows.columns if name != LINKS])
    ends = reader.following(after, slots, Query(columns=() if key == STATE else ("*",)))
    if with_priorities and table.rule and key != STATE:
        data[PRIORITY] = table.priorities_of(env_steps if store.synchronized else positions, key)
    for i, number in enumerate(numbers.tolist()):
        rows, ending = slice(bounds.item(i), bounds.item(i + 1)), endings.item(i)
        steps = AgentSteps(
            key, store.owners.agents[owners[i]], t.item(i), rows.stop - rows.start,
            select(data, rows), select(ends, slice(i, i + 1)),
            bool(ending & TERMINATED), bool(ending & TRUNCATED), env_steps[rows], store.spaces[key],
        )  # fmt: skip
        yield number, steps
