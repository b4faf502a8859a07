"""Stores a block of runs in trajectories."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core import STATE, Trajectories, chunks, nests
from .cutting import CONTINUES, GOES_ON, IS_LATE
from .reader import Block

_OPEN_EPISODE = nests.PRIVATE + "import"
"""The id of the one episode that spans the border between two blocks."""


def store(trajectories: Trajectories, block: Block, needs_chunks: bool) -> None:
    """It is one add. One module's single agents take a direct path, except with `needs_chunks`."""
    runs, *others = block
    is_plain = runs.agents is None and "state" not in runs.end and not (others or needs_chunks)
    if is_plain and len(set(runs.modules.tolist())) == 1:
        trajectories.chunk_writer.add_episodes(
            runs.modules[0], runs.data, runs.end,
            runs.lengths, runs.t_started, runs.endings, runs.priorities,
            _OPEN_EPISODE if runs.places[0] & CONTINUES else None,
            _OPEN_EPISODE if runs.places[-1] & GOES_ON else None,
        )  # fmt: skip
    else:
        trajectories.chunk_writer.add(_chunks(trajectories, block))


class _Run(NamedTuple):
    steps: chunks.AgentSteps
    places: int


def _chunks(trajectories: Trajectories, block: Block) -> list[chunks.EpisodeChunk]:
    """A chunk for each stretch of an episode that has no gap."""
    by_episode: dict[Any, list[_Run]] = {}
    for runs in block:
        data = runs.data | ({} if runs.priorities is None else {chunks.PRIORITY: runs.priorities})
        for n, stop in enumerate(runs.lengths.cumsum().tolist()):
            length, ending, group = runs.lengths.item(n), runs.endings.item(n), runs.modules[n]
            rows, agent = (
                slice(stop - length, stop),
                None if runs.agents is None else runs.agents[n],
            )
            alone = agent is None or runs.env_steps is None
            steps = chunks.AgentSteps(
                group, agent, runs.t_started.item(n), length,
                nests.select(data, rows), nests.select(runs.end, slice(n, n + 1)),
                bool(ending & chunks.TERMINATED), bool(ending & chunks.TRUNCATED),
                np.arange(length) if alone else nests.select(runs.env_steps, rows),
                trajectories.spaces.get(group, (None, None)),
            )  # fmt: skip
            key = runs.episodes.item(n), len(by_episode) * alone
            by_episode.setdefault(key, []).append(_Run(steps, runs.places.item(n)))
    return [_chunk(own) for key in sorted(by_episode) for own in _stretches(by_episode[key])]


def _stretches(runs: list[_Run]) -> Iterator[list[_Run]]:
    """Split an episode where all its runs stop, and one of them without an ending."""
    runs = sorted(runs, key=lambda run: run.steps.env_steps.item(0))
    start, reach, is_cut = 0, -1, False
    for n, (steps, _) in enumerate(runs):
        first, last = steps.env_steps.item(0), steps.env_steps.item(-1)
        if first > reach and is_cut:
            yield runs[start:n]
            start = n
        if last > reach:
            reach, is_cut = last, False
        if last == reach:
            is_cut = is_cut or not steps.ending
    yield runs[start:]


def _chunk(runs: list[_Run]) -> chunks.EpisodeChunk:
    agents, places = [run.steps for run in runs], runs[0].places
    times, firsts = np.unique(np.concatenate([own.env_steps for own in agents]), return_index=True)
    agents = [steps._replace(env_steps=times.searchsorted(steps.env_steps)) for steps in agents]
    if len(agents) > 1 or len(times) < agents[0].rows:
        taken = [(steps.agent, time) for steps in agents for time in steps.env_steps.tolist()]
        if len(set(taken)) < len(taken):
            raise ValueError("an agent has two rows in one env step of an episode")
    is_done = not places & GOES_ON
    if "state" in agents[0].end:
        copies = [steps.data.pop("state") for steps in agents]
        states = nests.select(nests.map_leaves(lambda *own: nests.join(own), *copies), firsts)
        ends = {steps.env_steps.item(-1): steps.end.pop("state") for steps in agents}
        shared = chunks.AgentSteps(
            STATE, STATE, 0, len(times), {"obs": states}, {"obs": ends[len(times) - 1]},
            False, is_done, np.arange(len(times)), (None, None),
        )  # fmt: skip
        agents.append(shared)
    episode = _OPEN_EPISODE if places & (CONTINUES | GOES_ON) else None
    return chunks.EpisodeChunk(episode, len(times), is_done, False, agents, bool(places & IS_LATE))
