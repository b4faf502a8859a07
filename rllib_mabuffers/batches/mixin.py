"""`MultiAgentMixInReplayBuffer`."""

import collections
from collections.abc import Hashable
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils.replay_buffers import multi_agent_mixin_replay_buffer as rllib
from ray.rllib.utils.replay_buffers.multi_agent_replay_buffer import ReplayMode
from ray.rllib.utils.replay_buffers.replay_buffer import StorageUnit

from ..compat.replay_options import arguments
from ..core import options
from .output import to_sample_batches
from .prioritized import MultiAgentPrioritizedReplayBuffer

_EMPTY_SAMPLES_TO_WARN = 3  # This many empty samples from a non-empty buffer cause a warning.


class MultiAgentMixInReplayBuffer(
    MultiAgentPrioritizedReplayBuffer, rllib.MultiAgentMixInReplayBuffer
):
    """Samples that start with fresh items, oldest first, and go on with replayed ones.

    An item is fresh until it has been served once, with importance weight 1. A policy with
    nothing fresh is left out of the sample, unless `replay_ratio` is 1 or `min_sample_size` is
    set. RLlib's own DQN and SAC need `min_sample_size` to train on this buffer.

    It takes the arguments of `MultiAgentPrioritizedReplayBuffer`, and:

    Args:
        replay_ratio: The share of a sample that is replayed, from 0 to 1.

    Example:
        >>> from ray.rllib.policy.sample_batch import SampleBatch
        >>> buffer = MultiAgentMixInReplayBuffer(replay_ratio=0.5)
        >>> buffer.add(SampleBatch({"obs": [1.0, 2.0, 3.0]}))
        >>> buffer.sample(4)["default_policy"]["obs"][:2]
        array([1., 2.])
    """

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
        replay_ratio: float = 0.66,
        underlying_buffer_config: dict[str, Any] | None = None,
        prioritized_replay_alpha: float | None = None,
        prioritized_replay_beta: options.Schedule | None = None,
        prioritized_replay_eps: float | None = None,
        **kwargs: Any,
    ) -> None:
        given = arguments(locals())
        ratio = options.number("replay_ratio", given.pop("replay_ratio"), 0.0, 1.0)
        super().__init__(**given)
        self.replay_ratio = ratio
        self._empty_samples = 0

    @property
    def replay_ratio(self) -> float:
        """The share of a sample that is replayed. It may be changed at any time."""
        return self._backend.replay_ratio

    @replay_ratio.setter
    def replay_ratio(self, ratio: float) -> None:
        ratio = options.number("replay_ratio", ratio, 0.0, 1.0)
        self._backend.replay_ratio = self._backend.options["replay_ratio"] = ratio

    @property
    def last_added_batches(self) -> dict[Hashable, list[Any]]:
        """A copy of each policy's fresh items, oldest first, as one batch each."""
        fresh, settings = collections.defaultdict(list), self._backend.settings
        with self._backend.guard.lock:
            for key, store in self._backend.stores.items():
                for item in store.table.fresh_ids:
                    sample = store.table.read(np.array([item]), np.ones(1))
                    batch = MultiAgentBatch(to_sample_batches(sample, settings), sample.total_steps)
                    fresh[key].append(batch if settings.lockstep else batch[key])
        return fresh

    @last_added_batches.setter
    def last_added_batches(self, value: Any) -> None:
        """RLlib's constructor assigns an empty dict: nothing held counts as fresh any more."""
        if any(value.values()):
            raise ValueError("last_added_batches can only be emptied; use add to add batches")
        for store in self._backend.stores.values():
            store.table.first_fresh = store.table.ids.stop

    def sample(
        self, num_items: int, policy_id: Hashable | None = None, beta: Any = None, **kwargs: Any
    ) -> MultiAgentBatch:
        """Up to `num_items` items for each policy, mixed by `replay_ratio`."""
        with self._backend.guard:
            batch = super().sample(num_items, policy_id, beta, **kwargs)
            self._empty_samples += bool(not batch.count and num_items and len(self))
            if self._empty_samples == _EMPTY_SAMPLES_TO_WARN:
                self._backend.factory.warn(
                    "empty",
                    "The mix-in buffer keeps giving empty samples, because nothing fresh is "
                    "left. Set min_sample_size to the train batch size, to fill up by replay.",
                )
            return batch
