"""Turns the held steps of one episode into RLlib's episodes."""

import uuid
from collections.abc import Hashable
from typing import Any

from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from ..compat.chunks import OUTPUT
from ..compat.whole_episodes import multi_agent_episode
from ..core import Array, Trajectories, chunks, nests


def episodes_in(trajectories: Trajectories, ids: Array) -> list[Any]:
    """One episode of the env steps `ids`, or several if an agent's steps there have a gap."""
    ((number, agents),) = trajectories.read_runs(ids).items()
    if agents[0].agent is None:
        return list(map(_agent_episode, agents))
    parts: list[dict[Hashable, tuple[SingleAgentEpisode, Array]]] = [{}]
    for steps in agents:
        if steps.agent in parts[-1]:
            parts.append({})
        parts[-1][steps.agent] = _agent_episode(steps), ids.searchsorted(steps.env_steps)
    is_open = number in trajectories.open_episodes()
    return [multi_agent_episode(uuid.uuid4().hex, _from_zero(part), is_open) for part in parts]


def _from_zero(part: dict[Hashable, tuple[SingleAgentEpisode, Array]]) -> Any:
    first = min(steps.item(0) for _, steps in part.values())
    return {agent: (episode, steps - first) for agent, (episode, steps) in part.items()}


def _agent_episode(steps: chunks.AgentSteps) -> SingleAgentEpisode:
    data, end = ({n: nests.unbatched(v) for n, v in own.items()} for own in (steps.data, steps.end))
    outputs = {n.removeprefix(OUTPUT): v for n, v in data.items() if n.startswith(OUTPUT)}
    episode = SingleAgentEpisode(
        observations=data["obs"] + end["obs"],
        infos=data["infos"] + end["infos"],
        actions=data["actions"],
        rewards=data["rewards"],
        extra_model_outputs=outputs,
        terminated=steps.terminated,
        truncated=steps.truncated,
        t_started=steps.t_started,
        len_lookback_buffer=0,
    )
    episode.observation_space, episode.action_space = steps.spaces
    episode.agent_id = steps.agent
    if steps.agent is not None or steps.group != DEFAULT_MODULE_ID:
        episode.module_id = steps.group
    return episode
