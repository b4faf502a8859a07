"""`MultiAgentReplayBuffer`, on which the other batch buffers build."""

import os
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.replay_buffers import multi_agent_replay_buffer as rllib
from ray.rllib.utils.replay_buffers.replay_buffer import StorageUnit

from ..compat.buffer_bases import BatchBufferBase
from ..compat.buffer_states import is_rllibs
from ..compat.replay_options import arguments, warn_of_idle_weight
from ..core import Array, options, refusals, subclasses
from ..datasets.exporting import Exporting
from . import adding
from .backend import BatchBackend
from .policy_buffer import PolicyBuffers
from .rllib_state import converted_dump
from .settings import parse


class MultiAgentReplayBuffer(Exporting[BatchBackend], BatchBufferBase):
    """Uniform replay of `SampleBatch`es, with one table for each policy.

    Args:
        capacity: Timesteps for each policy, or env steps in lockstep.
        storage_unit: What is drawn as one item: "timesteps" (steps, or slices of them),
            "sequences" (zero-padded), "episodes" or "fragments".
        num_shards: Divides `capacity`.
        replay_mode: "independent", or "lockstep" to draw the same env steps for all policies.
        replay_sequence_override: Recut incoming sequences rather than keep them.
        replay_sequence_length: The most steps in a slice or sequence, burn-in included.
        replay_burn_in: How many earlier steps each sequence starts with.
        replay_zero_init_states: Start sequences from zeros, not from the stored state.
        underlying_buffer_config: May name RLlib's `ReplayBuffer` or `PrioritizedReplayBuffer`.
        min_sample_size: A sample that would have fewer rows for a policy (env steps in
            lockstep) has exactly this many. Set it to the train batch size.
        frame_stack: Observations are stacks of this many frames; store each frame once.
        compress: Store images as their differences from earlier ones, without loss.
        storage_dir: Keep large columns in memory-mapped files in this directory.
        seed: Makes samples repeatable. By default it comes from NumPy's global generator.

    Example:
        >>> buffer = MultiAgentReplayBuffer(capacity=100)
        >>> buffer.add(SampleBatch({"obs": [1.0, 2.0], "rewards": [0.0, 1.0]}))
        >>> buffer.sample(8)["default_policy"]["obs"].shape
        (8,)
    """

    _prioritized = False

    def __init__(
        self,
        capacity: int | float | str = 10000,
        storage_unit: str | StorageUnit = "timesteps",
        num_shards: int = 1,
        replay_mode: str | rllib.ReplayMode = "independent",
        replay_sequence_override: bool = True,
        replay_sequence_length: int = 1,
        replay_burn_in: int = 0,
        replay_zero_init_states: bool = True,
        underlying_buffer_config: dict[str, Any] | None = None,
        *,
        min_sample_size: int | None = None,
        frame_stack: int | None = None,
        compress: bool = False,
        storage_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        settings = parse(
            subclasses.own_class(type(self)).__name__, arguments(locals()), self._prioritized
        )
        backend = self._backend = BatchBackend(type(self), settings, seed)
        super().__init__(capacity=1)  # RLlib allocates by capacity, for storage we do not use.
        self.add_batch_timer, self.replay_timer = backend.add_timer, backend.sample_timer
        self.replay_buffers = PolicyBuffers(backend)
        self.capacity = settings.capacity
        self.storage_unit = StorageUnit(settings.storage_unit)
        self.replay_mode = rllib.ReplayMode(settings.replay_mode)
        self.replay_sequence_override = settings.replay_sequence_override
        self.replay_sequence_length = settings.replay_sequence_length
        self.replay_burn_in = settings.replay_burn_in
        self.replay_zero_init_states = settings.replay_zero_init_states
        self.underlying_buffer_config = underlying_buffer_config

    def __len__(self) -> int:
        """The items held, over all policies."""
        with self._backend.guard.lock:
            return sum(len(store.table) for store in self._backend.stores.values())

    @property
    def num_added(self) -> int:
        """The env steps ever added."""
        return self._backend.env_steps

    def add(
        self, batch: SampleBatch | MultiAgentBatch | None, weight: Any = None, **kwargs: Any
    ) -> None:
        """Store a copy of `batch`, evicting the oldest items to make room.

        In a prioritized buffer, `weight=` sets the priority of all new items: one number, or a
        dict of them by policy. If anything is wrong a `ValueError` says what, and nothing is
        stored for any policy.
        """
        if kwargs:
            options.warn_of_unknown("add", kwargs, ["weight"])
        if weight is not None and self._backend.settings.priority_rule is None:
            warn_of_idle_weight(self._backend.class_name)
        if batch is not None:
            adding.add(self._backend, batch, weight)

    def add_batch(
        self, batch: SampleBatch | MultiAgentBatch | None, *args: Any, **kwargs: Any
    ) -> None:
        """RLlib's earlier name for `add`."""
        self.add(batch, *args, **kwargs)

    @refusals.within_memory("num_items")
    def sample(
        self, num_items: int, policy_id: Hashable | None = None, beta: Any = None, **kwargs: Any
    ) -> MultiAgentBatch:
        """Draw `num_items` items, with replacement, for each policy or for `policy_id` alone.

        In a prioritized buffer, `beta=` overrides the exponent of the importance weights.
        """
        if kwargs:
            options.warn_of_unknown("sample", kwargs, ["num_items", "policy_id", "beta"])
        return self._backend.sample(options.count("num_items", num_items, 0), policy_id, beta)

    def priorities(self, policy_id: Hashable | None = None) -> Array:
        """A policy's priorities before the exponent, oldest item first.

        `policy_id` may be left out where there is just one table, as in lockstep.
        """
        backend = self._backend
        with backend.guard.lock:
            if not backend.stores:
                return np.empty(0)
            if policy_id is None and len(backend.stores) == 1:
                (policy_id,) = backend.stores
            return backend.store_of(policy_id).table.priorities()

    def stats(self, debug: bool = False) -> dict[str, Any]:
        """Timings, and figures for each policy under ``policy_<id>``."""
        with self._backend.guard.lock:
            stats: dict[str, Any] = super().stats(debug)
        return stats

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace the contents with those of `state`; of more than fit, the newest.

        The state of RLlib's own batch buffers is accepted too. The buffer keeps its own
        options. If the state is refused, nothing changes.
        """
        if is_rllibs(state):
            with refusals.reading("RLlib's state"):
                self._backend.restore(converted_dump(self._backend, state))
        else:
            super().set_state(state)
