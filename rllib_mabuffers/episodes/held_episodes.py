"""Turns the held steps of one episode into RLlib's episodes."""

import uuid
from collections.abc import Hashable
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from ..compat.chunks import OUTPUT
from ..compat.whole_episodes import multi_agent_episode
from ..core import Array, Trajectories, WindowSample, nests


def episodes_in(trajectories: Trajectories, ids: Array) -> list[Any]:
    """One episode of the env steps `ids`, or several if an agent's steps there have a gap."""
    found, number = [], -1
    for module, sample in trajectories.read_steps(ids).items():
        for run in np.unique(sample.runs):
            rows = np.flatnonzero(sample.runs == run)
            own = _agent_episode(sample, rows, trajectories.spaces[module])
            (own.agent_id,) = trajectories.agents(sample.owners[rows[:1]])
            if own.agent_id is not None or module != DEFAULT_MODULE_ID:
                own.module_id = module
            found.append((own, sample.draws[rows]))
            number = sample.episodes.item(0)
    found.sort(key=lambda pair: pair[1].item(0))
    if found[0][0].agent_id is None:
        return [own for own, _ in found]
    parts: list[dict[Hashable, tuple[SingleAgentEpisode, Array]]] = [{}]
    for own, steps in found:
        if own.agent_id in parts[-1]:
            parts.append({})
        parts[-1][own.agent_id] = own, steps
    is_open = number in trajectories.open_episodes()
    return [multi_agent_episode(uuid.uuid4().hex, _from_zero(part), is_open) for part in parts]


def _from_zero(part: dict[Hashable, tuple[SingleAgentEpisode, Array]]) -> Any:
    first = min(steps.item(0) for _, steps in part.values())
    return {agent: (own, steps - first) for agent, (own, steps) in part.items()}


def _agent_episode(
    sample: WindowSample, rows: Array, spaces: tuple[Any, Any]
) -> SingleAgentEpisode:
    data = {name: nests.unbatched(nests.select(own, rows)) for name, own in sample.data.items()}
    end = {n: nests.unbatched(nests.select(own, rows[-1:])) for n, own in sample.following.items()}
    outputs = {n.removeprefix(OUTPUT): own for n, own in data.items() if n.startswith(OUTPUT)}
    episode = SingleAgentEpisode(
        observations=data["obs"] + end["obs"],
        infos=data["infos"] + end["infos"],
        actions=data["actions"],
        rewards=data["rewards"],
        extra_model_outputs=outputs,
        terminated=bool(sample.terminated[rows[-1]]),
        truncated=bool(sample.truncated[rows[-1]]),
        t_started=sample.t.item(rows[0]),
        len_lookback_buffer=0,
    )
    episode.observation_space, episode.action_space = spaces
    return episode
