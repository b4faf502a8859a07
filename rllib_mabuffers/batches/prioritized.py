"""`MultiAgentPrioritizedReplayBuffer`."""

from collections.abc import Hashable, Mapping
from typing import Any

from ray.rllib.utils.replay_buffers import multi_agent_prioritized_replay_buffer as rllib
from ray.rllib.utils.replay_buffers.multi_agent_replay_buffer import ReplayMode
from ray.rllib.utils.replay_buffers.replay_buffer import StorageUnit

from ..compat.replay_options import arguments
from ..core import options
from .uniform import MultiAgentReplayBuffer


class MultiAgentPrioritizedReplayBuffer(
    MultiAgentReplayBuffer, rllib.MultiAgentPrioritizedReplayBuffer
):
    """Prioritized replay of `SampleBatch`es. Samples carry `weights` and `batch_indexes`.

    A new item's priority is `add`'s `weight`, else the mean of its rows' `weights` unless they
    are all ones, else the largest that an update has set.

    It takes the arguments of `MultiAgentReplayBuffer`, and:

    Args:
        prioritized_replay_alpha: Or `alpha`. P(i) = p_i ** alpha / sum. 0.6 by default.
        prioritized_replay_beta: Or `beta`. The exponent of the importance weights, or a
            schedule ``[[step, value], ...]`` over env steps added. 0.4 by default.
        prioritized_replay_eps: An update sets p = |error| + eps. 1e-6 by default.

    Example:
        >>> from ray.rllib.policy.sample_batch import SampleBatch
        >>> buffer = MultiAgentPrioritizedReplayBuffer(prioritized_replay_eps=0.5)
        >>> buffer.add(SampleBatch({"obs": [1.0, 2.0]}))
        >>> buffer.update_priorities({"default_policy": ([1], [-3.0])})
        >>> buffer.priorities("default_policy")
        array([1. , 3.5])
    """

    _prioritized = True

    def __init__(
        self,
        capacity: int | float | str = 10000,
        storage_unit: str | StorageUnit = "timesteps",
        num_shards: int = 1,
        replay_mode: str | ReplayMode = "independent",
        replay_sequence_override: bool = True,
        replay_sequence_length: int = 1,
        replay_burn_in: int = 0,
        replay_zero_init_states: bool = True,
        underlying_buffer_config: dict[str, Any] | None = None,
        prioritized_replay_alpha: float | None = None,
        prioritized_replay_beta: options.Schedule | None = None,
        prioritized_replay_eps: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**arguments(locals()))
        self.prioritized_replay_eps = self._backend.settings.eps
        self.update_priorities_timer = self._backend.update_timer

    def update_priorities(self, prio_dict: Mapping[Hashable, tuple[Any, Any]]) -> None:
        """Set priorities from ``{policy_id: (batch_indexes, td_errors)}``.

        An item with several errors gets 0.9 times their maximum plus 0.1 times their mean.
        Errors on padding and burn-in are ignored, and those for evicted items are dropped and
        counted. If anything is wrong a `ValueError` says what, and no priority changes.
        """
        if not hasattr(prio_dict, "items"):
            raise ValueError("expected {policy_id: (batch_indexes, td_errors)}")
        self._backend.update(prio_dict)
