"""Tells a time limit from a termination where RLlib's `MultiAgentEpisode` confuses them.

Once all agents are done, RLlib marks the episode as terminated if any of them has terminated, and
Ray 2.49 does so in any case. Agents that reach the time limit then have both flags, and would not
be bootstrapped from.
"""

import functools

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode


def has_false_terminations(episode: MultiAgentEpisode) -> bool:
    """Whether the agents that have both end flags were only truncated.

    If the env itself set both in such an episode, that cannot be told from RLlib's doing.
    """
    if not episode.is_terminated:
        return False
    agents = episode.agent_episodes.values()
    if not any(own.is_truncated for own in agents):
        return False
    return _always_terminates() or any(own.is_terminated and not own.is_truncated for own in agents)


@functools.cache
def _always_terminates() -> bool:
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda *_: "module")
    episode.add_env_reset(observations={0: 0})
    episode.add_env_step({0: 1}, {0: 0}, {0: 0.0}, truncateds={0: True})
    return bool(episode.is_terminated)
