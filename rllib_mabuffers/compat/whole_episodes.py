"""Builds RLlib's episodes from stored steps."""

from collections.abc import Hashable

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from ..core import Array


def multi_agent_episode(
    episode_id: str, agents: dict[Hashable, tuple[SingleAgentEpisode, Array]], is_open: bool
) -> MultiAgentEpisode:
    """Each agent comes with the env steps, from 0, in which it got its next observations.

    The constructor cannot tell agents that die or join, so this writes RLlib's record of who was
    observed when. An agent's first observation is put in the env step before its first row's.
    """
    modules = {agent: own.module_id for agent, (own, _) in agents.items()}
    episode = MultiAgentEpisode(episode_id, agent_module_ids=modules)
    episode.env_t = max(steps.item(-1) for _, steps in agents.values()) + 1
    for agent, (own, steps) in agents.items():
        record = [episode.SKIP_ENV_TS_TAG] * (episode.env_t + 1)
        for t, place in enumerate([steps.item(0), *(steps + 1).tolist()]):
            record[place] = t
        own.multi_agent_episode_id = episode_id
        episode.agent_episodes[agent], episode.agent_t_started[agent] = own, own.t_started
        episode.env_t_to_agent_t[agent] = InfiniteLookbackBuffer(record)
        if own.observation_space is not None:
            episode.observation_space[agent] = own.observation_space
            episode.action_space[agent] = own.action_space
    last = [own for own, steps in agents.values() if steps.item(-1) + 1 == episode.env_t]
    if not is_open and all(own.is_done for own in last):
        episode.is_terminated = all(own.is_terminated for own in last)
        episode.is_truncated = any(own.is_truncated for own in last)
    return episode
