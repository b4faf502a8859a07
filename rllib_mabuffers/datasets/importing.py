"""Puts a data set into trajectories, block by block."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from ..core import STATE, Array, Data, GroupRows, Schema, Trajectories, chunks, nests
from .cutting import FlatRuns, cut
from .dataset import Dataset
from .progress import progress

Translate = Callable[[FlatRuns], FlatRuns]
"""Gives runs a front's column names, and their groups as `modules`. It may refuse or drop runs."""

_PRIORITY = nests.PRIVATE + "priority"


def runs_in(dataset: Dataset, translate: Translate, verb: str) -> Iterator[list[FlatRuns]]:
    """Each block's runs, while a progress bar follows them."""
    with progress(verb, dataset.rows) as bar:
        for block in dataset.blocks():
            found = [translate(cut(table)) for table in block if len(next(nests.leaves(table)))]
            yield [runs for runs in found if len(runs.lengths)]
            bar.update(sum(len(runs.env_steps) for runs in found))


def checked(
    dataset: Dataset, translate: Translate, schema: Schema, layouts: dict[Hashable, Data]
) -> Dataset:
    """`dataset` with its `rows`. If they are unknown it is read once, so that it cannot fail later.

    `layouts` has the columns of the groups that the data must fit.
    """
    if dataset.rows is not None:
        return dataset
    rows = 0
    for block in runs_in(dataset, translate, "Checking"):
        for runs in block:
            rows += len(runs.env_steps)
            for group in set(runs.modules.tolist()):
                own = nests.select(runs.data, slice(0))
                layouts[group] = schema.merge([(layouts.get(group, {}), 0), (own, 0)])
        if any(runs.agents is not None for runs in block):
            _chunks(block)
    return dataset._replace(rows=rows)


def store(trajectories: Trajectories, block: list[FlatRuns], needs_chunks: bool) -> None:
    """Add a block. With `needs_chunks`, single agents' runs take the general path too."""
    if needs_chunks or any(runs.agents is not None or "state" in runs.end for runs in block):
        trajectories.chunk_writer.add(_chunks(block), _take_priorities, lambda _: None)
        return
    for runs in block:
        modules = runs.modules.tolist()
        for group in (groups := dict.fromkeys(modules)):
            own = runs if len(groups) == 1 else runs.only(np.array([m == group for m in modules]))
            trajectories.chunk_writer.add_episodes(
                group, own.data, own.end, own.lengths, own.t_started, own.endings, own.priorities
            )


def _take_priorities(_: Hashable, rows: GroupRows) -> Array | None:
    priorities: Array | None = rows.data.pop(_PRIORITY, None)
    return priorities


def _chunks(block: list[FlatRuns]) -> list[chunks.EpisodeChunk]:
    """A chunk for each stretch of an episode that has no gap."""
    by_episode: dict[Any, list[chunks.AgentSteps]] = {}
    for runs in block:
        data = runs.data if runs.priorities is None else runs.data | {_PRIORITY: runs.priorities}
        for n, stop in enumerate(runs.lengths.cumsum().tolist()):
            length, ending = runs.lengths.item(n), runs.endings.item(n)
            rows, alone = slice(stop - length, stop), runs.agents is None
            steps = chunks.AgentSteps(
                runs.modules[n], None if runs.agents is None else runs.agents[n],
                runs.t_started.item(n), length,
                nests.select(data, rows), nests.select(runs.end, slice(n, n + 1)),
                bool(ending & chunks.TERMINATED), bool(ending & chunks.TRUNCATED),
                np.arange(length) if alone else runs.env_steps[rows], (None, None),
            )  # fmt: skip
            key = runs.episodes.item(n), len(by_episode) * alone
            by_episode.setdefault(key, []).append(steps)
    return [_chunk(own) for key in sorted(by_episode) for own in _stretches(by_episode[key])]


def _stretches(runs: list[chunks.AgentSteps]) -> Iterator[list[chunks.AgentSteps]]:
    """Split an episode where all its runs stop, and one of them without an ending."""
    runs = sorted(runs, key=lambda steps: steps.env_steps.item(0))
    start, reach, is_cut = 0, -1, False
    for n, steps in enumerate(runs):
        first, last = steps.env_steps.item(0), steps.env_steps.item(-1)
        if first > reach and is_cut:
            yield runs[start:n]
            start = n
        if last > reach:
            reach, is_cut = last, False
        if last == reach:
            is_cut = is_cut or not steps.ending
    yield runs[start:]


def _chunk(agents: list[chunks.AgentSteps]) -> chunks.EpisodeChunk:
    every = np.concatenate([steps.env_steps for steps in agents])
    times, firsts = np.unique(every, return_index=True)
    agents = [steps._replace(env_steps=times.searchsorted(steps.env_steps)) for steps in agents]
    taken = [(steps.agent, time) for steps in agents for time in steps.env_steps.tolist()]
    if len(set(taken)) < len(taken):
        raise ValueError("an agent has two rows in one env step of an episode")
    if "state" in agents[0].end:
        copies = [steps.data.pop("state") for steps in agents]
        states = nests.select(nests.map_leaves(lambda *own: nests.join(own), *copies), firsts)
        ends = {steps.env_steps.item(-1): steps.end.pop("state") for steps in agents}
        shared = chunks.AgentSteps(
            STATE, STATE, 0, len(times), {"obs": states}, {"obs": ends[len(times) - 1]},
            False, True, np.arange(len(times)), (None, None),
        )  # fmt: skip
        agents.append(shared)
    return chunks.EpisodeChunk(None, len(times), True, False, agents)
