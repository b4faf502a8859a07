"""`MultiAgentPrioritizedEpisodeReplayBuffer`."""

from collections.abc import Mapping
from typing import Any

from ray.rllib.utils.replay_buffers import multi_agent_prioritized_episode_buffer as rllib

from .uniform import MultiAgentEpisodeReplayBuffer


class MultiAgentPrioritizedEpisodeReplayBuffer(
    MultiAgentEpisodeReplayBuffer, rllib.MultiAgentPrioritizedEpisodeReplayBuffer
):
    """Prioritized replay of episodes. Each row has a priority; if synchronized, each env step.

    It takes the arguments of `MultiAgentEpisodeReplayBuffer`, and:

    Args:
        alpha: P(i) = p_i ** alpha / sum. 1 by default.
        beta: The exponent of the importance weights where `sample` is given none, or a
            schedule ``[[step, value], ...]`` over env steps added. 0.4 by default.
        eps: An update sets p = |error| + eps. 1e-6 by default.

    Example:
        >>> from ray.rllib.env.single_agent_episode import SingleAgentEpisode
        >>> episode = SingleAgentEpisode(
        ...     observations=[0, 1], actions=[0], rewards=[1.0], len_lookback_buffer=0
        ... )
        >>> buffer = MultiAgentPrioritizedEpisodeReplayBuffer(capacity=100, eps=0.5)
        >>> buffer.add(episode)
        >>> transitions = buffer.sample(1)
        >>> buffer.update_priorities([-3.0], "default_policy")
        >>> buffer.priorities()
        array([3.5])
    """

    _prioritized = True

    def update_priorities(self, priorities: Any, module_id: Any = None) -> None:
        """Set priorities from TD errors.

        Takes ``(td_errors, module_id)`` for that module's latest sample, or
        ``{module_id: (batch_indexes, td_errors)}`` for any. A sequence's errors are combined
        into the priority of each of its steps, leaving out padding and burn-in. If anything is
        wrong a `ValueError` says what, and no priority changes.

        For a joint sample it takes ``(batch_indexes, errors)``, with errors shaped (B,) or (B, T).
        """
        with self._backend.guard:
            if isinstance(priorities, Mapping):
                self._backend.update(priorities)
            elif are_errors(module_id):
                self._backend.check_synchronized()
                self._backend.update_joint(priorities, module_id)
            else:
                self._backend.update_latest(module_id, priorities)


def are_errors(second: Any) -> bool:
    """Whether the second argument of `update_priorities` is a joint sample's errors."""
    return isinstance(second, list) or (hasattr(second, "ndim") and second.ndim > 0)


PrioritizedEpisodeReplayBuffer = MultiAgentPrioritizedEpisodeReplayBuffer
