"""Turns the held steps of one episode into RLlib's episodes."""

import uuid
from collections.abc import Hashable
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from ..compat.chunks import OUTPUT
from ..compat.whole_episodes import multi_agent_episode
from ..core import Array, Part, Trajectories, chunks, nests


def episodes_in(trajectories: Trajectories, ids: Array) -> list[Any]:
    """One episode of the env steps `ids`, or several if an agent's steps there have a gap."""
    sample, found, number = trajectories.read_steps(ids), [], -1
    for module, part in sample.parts.items():
        env_steps = sample.for_rows(module, np.arange(len(ids)))
        for run in np.unique(part.runs):
            rows = np.flatnonzero(part.runs == run)
            episode = _agent_episode(part, rows, trajectories.spaces[module])
            episode.agent_id, number = part.agents[rows[0]], part.episodes.item(0)
            if episode.agent_id is not None or module != DEFAULT_MODULE_ID:
                episode.module_id = module
            found.append((episode, env_steps[rows]))
    found.sort(key=lambda pair: pair[1].item(0))
    if found[0][0].agent_id is None:
        return [episode for episode, _ in found]
    parts: list[dict[Hashable, tuple[SingleAgentEpisode, Array]]] = [{}]
    for episode, steps in found:
        if episode.agent_id in parts[-1]:
            parts.append({})
        parts[-1][episode.agent_id] = episode, steps
    is_open = number in trajectories.open_episodes()
    return [multi_agent_episode(uuid.uuid4().hex, _from_zero(part), is_open) for part in parts]


def _from_zero(part: dict[Hashable, tuple[SingleAgentEpisode, Array]]) -> Any:
    first = min(steps.item(0) for _, steps in part.values())
    return {agent: (episode, steps - first) for agent, (episode, steps) in part.items()}


def _agent_episode(part: Part, rows: Array, spaces: tuple[Any, Any]) -> SingleAgentEpisode:
    data = {name: nests.unbatched(nests.select(v, rows)) for name, v in part.data.items()}
    end = {n: nests.unbatched(nests.select(v, rows[-1:])) for n, v in part.following.items()}
    outputs = {n.removeprefix(OUTPUT): v for n, v in data.items() if n.startswith(OUTPUT)}
    episode = SingleAgentEpisode(
        observations=data["obs"] + end["obs"],
        infos=data["infos"] + end["infos"],
        actions=data["actions"],
        rewards=data["rewards"],
        extra_model_outputs=outputs,
        terminated=bool(part.endings[rows[-1]] & chunks.TERMINATED),
        truncated=bool(part.endings[rows[-1]] & chunks.TRUNCATED),
        t_started=part.t.item(rows[0]),
        len_lookback_buffer=0,
    )
    episode.observation_space, episode.action_space = spaces
    return episode
