"""`MultiAgentMixInReplayBuffer`."""

import collections
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils.replay_buffers import multi_agent_mixin_replay_buffer as rllib
from ray.rllib.utils.replay_buffers.multi_agent_replay_buffer import ReplayMode
from ray.rllib.utils.replay_buffers.replay_buffer import StorageUnit

from ..compat.replay_options import arguments
from ..core.common import options
from ..core.common.dumps import Dump
from .mixing import mix
from .policy_buffer import Picks, PolicyBuffer
from .prioritized import MultiAgentPrioritizedReplayBuffer

_EMPTY_SAMPLES = 3  # How many bring a warning.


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
    """

    _draws_only = False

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
        self.replay_ratio = self._settings["replay_ratio"] = ratio
        self._empty_samples = 0

    @property
    def last_added_batches(self) -> dict[Hashable, list[Any]]:
        """A copy of each policy's fresh items, oldest first, as one batch each."""
        fresh = collections.defaultdict(list)
        with self._guard.lock:
            for key, source in self.replay_buffers.items():
                for item in self._fresh(source):
                    batches, steps = source._read(Picks(np.array([item]), np.ones(1)))
                    lockstep = self._options.lockstep
                    fresh[key].append(MultiAgentBatch(batches, steps) if lockstep else batches[key])
        return fresh

    @last_added_batches.setter
    def last_added_batches(self, value: Any) -> None:
        """RLlib's constructor assigns an empty dict: nothing held counts as fresh any more."""
        if any(value.values()):
            raise ValueError("last_added_batches can only be emptied; use add to add batches")
        self._served = {key: b._table.selector.tail for key, b in self.replay_buffers.items()}

    def sample(
        self, num_items: int, policy_id: Hashable | None = None, beta: Any = None, **kwargs: Any
    ) -> MultiAgentBatch:
        """Up to `num_items` items for each policy, mixed by `replay_ratio`."""
        with self._guard:
            batch = super().sample(num_items, policy_id, beta, **kwargs)
            self._empty_samples += bool(not batch.count and num_items and len(self))
            if self._empty_samples == _EMPTY_SAMPLES:
                self._storage_rules.warn(
                    "empty",
                    "The mix-in buffer keeps giving empty samples, because nothing fresh is "
                    "left. Set min_sample_size to the train batch size, to fill up by replay.",
                )
            return batch

    def _discard(self, policy_id: Hashable) -> None:
        super()._discard(policy_id)
        self._served.pop(policy_id, None)

    def _fresh(self, source: PolicyBuffer) -> range:
        selector = source._table.selector
        return range(max(selector.head, self._served.get(source._key, 0)), selector.tail)

    def _pick(self, source: PolicyBuffer, number: int, beta: float) -> Picks | None:
        ratio, table, fresh = self.replay_ratio, source._table, self._fresh(source)
        if ratio == 1 or not number or not len(table):
            return super()._pick(source, number, beta)
        least = self._options.min_sample_size
        if not fresh and not least:
            return None
        for_least = math.ceil(least * len(table) / table.steps) if least else 0
        new, old, enlarged = mix(number, len(fresh), ratio, for_least, self._rng)
        ids, weights = source._draw_items(old, beta)
        picks = Picks(
            np.append(np.arange(fresh.start, fresh.start + new), ids),
            np.append(np.ones(new), weights),
        )
        if least and (enlarged or source._steps(picks) < least):
            picks = source._fill(picks, least, beta)
        self._served[source._key] = fresh.start + min(new, len(picks.ids))
        return picks

    def _dump(self) -> Dump:
        fresh = {key: self._fresh(source) for key, source in self.replay_buffers.items()}
        return super()._dump() | {"last_added_batches": fresh}

    def _restore(self, dump: Dump) -> Callable[[], None]:
        adopt_tables = super()._restore(dump)
        fresh = {k: int(ids[0]) for k, ids in dump.get("last_added_batches", {}).items() if ids}

        def adopt() -> None:
            adopt_tables()
            self.last_added_batches = {}
            self._served |= fresh

        return adopt
