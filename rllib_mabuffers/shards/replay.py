"""`ShardedReplay`."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

from ray.rllib.policy.sample_batch import MultiAgentBatch

from ..batches.uniform import MultiAgentReplayBuffer
from ..compat.buffer_types import buffer_class
from ..compat.replay_options import warn_of_idle_weight
from ..core import Array, Buffer, Data, Dump, backend_of, nests, options, refusals, snapshots
from ..episodes.prioritized import are_errors
from ..episodes.uniform import MultiAgentEpisodeReplayBuffer
from .backend import ShardBackend
from .batch_backend import BatchShardBackend
from .columns import without_tensors
from .episode_backend import EpisodeShardBackend

_DEFAULT_TYPE = "MultiAgentPrioritizedReplayBuffer"
_SAVED_TYPES = (
    _DEFAULT_TYPE, "MultiAgentReplayBuffer", "MultiAgentMixInReplayBuffer",
    "MultiAgentPrioritizedEpisodeReplayBuffer", "MultiAgentEpisodeReplayBuffer",
)  # fmt: skip


def shard_class(kind: Any) -> Any:
    """The batch buffer or episode buffer that a `replay_buffer_config`'s type names."""
    found = buffer_class(kind)
    if not issubclass(found, MultiAgentReplayBuffer | MultiAgentEpisodeReplayBuffer):
        raise ValueError(f"type must be one of {', '.join(_SAVED_TYPES)}, got {kind!r}")
    return found


class ShardedReplay(Buffer[ShardBackend]):
    """A batch or episode buffer spread over Ray actors, which samples as one big buffer would.

    Pass it to other actors or tasks, and they talk to the shards directly. Every call waits
    for the shards' replies, so a fast producer is slowed to their pace. A shard that dies is
    restarted empty while the others keep serving.

    Args:
        replay_buffer_config: The `type` of a buffer and its arguments. By default it is the
            prioritized batch buffer. `capacity` is that of all shards together.
        num_shards: The number of actors.
        actor_options: For ``ray.remote``. By default shards reserve no CPU, and are spread
            over the nodes. A `name` gets a number appended for each shard.

    Example:
        >>> replay = ShardedReplay({"capacity": 1000}, num_shards=2)  # doctest: +SKIP
        >>> replay.add(SampleBatch({"obs": [1.0, 2.0], "rewards": [0.0, 1.0]}))  # doctest: +SKIP
        >>> replay.sample(8)["default_policy"]["obs"].shape  # doctest: +SKIP
        (8,)
    """

    def __init__(
        self,
        replay_buffer_config: Mapping[str, Any],
        num_shards: int,
        *,
        actor_options: Mapping[str, Any] | None = None,
    ) -> None:
        given = dict(replay_buffer_config)
        kind = shard_class(given.pop("type", _DEFAULT_TYPE))
        count = options.integer("num_shards", num_shards)
        seed = given.pop("seed", None)
        if options.integer("num_shards", given.get("num_shards", 1)) not in (1, count):
            ignored = "ShardedReplay ignores 'num_shards' in replay_buffer_config"
            warnings.warn(f"{ignored}, and has {count} shards.", stacklevel=2)
        holds_episodes = issubclass(kind, MultiAgentEpisodeReplayBuffer)
        backend = EpisodeShardBackend if holds_episodes else BatchShardBackend
        self._backend = backend(type(self), kind, given, count, seed, actor_options or {})
        self.capacity = self._backend.capacity

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy refers to the same shards."""
        return object.__new__, (type(self),), (vars(self), None)

    @property
    def shards(self) -> list[Any]:
        """The handles of the shards' actors. A restarted shard has a new one."""
        return self._backend.client.actors()

    @property
    def num_added(self) -> int:
        """The env steps ever added."""
        return self._backend.count_added()

    def __len__(self) -> int:
        """The items held, over all policies and shards. Of episodes, the env steps."""
        return self._backend.count_items()

    def add(self, batch: Any, weight: Any = None, **kwargs: Any) -> None:
        """Store a copy of a batch, or of episode chunks, and wait until the shards have it.

        In a prioritized buffer, `weight` sets the priority of all new items: one number, or a
        dict of them by policy.
        """
        backend = self._backend
        if kwargs:
            known = ["weight", *(backend.own_keywords or ())]
            options.warn_of_unknown("ShardedReplay.add", kwargs, known)
        if batch is None:
            return
        keywords = {} if backend.own_keywords is None else kwargs
        if weight is not None and not backend.has_priorities:
            warn_of_idle_weight("ShardedReplay")
        elif weight is not None:
            keywords["weight"] = without_tensors(weight)
        backend.add(batch, keywords)

    def add_dataset(self, source: Any, *, columns: Any = None, allow_pickle: bool = False) -> None:
        """As an episode buffer's. The data set passes through this process, which holds it all."""
        self._of_episodes("add_dataset").add_dataset(
            source, columns=columns, allow_pickle=allow_pickle
        )

    @refusals.within_memory("num_items")
    def sample(
        self,
        num_items: int | None = None,
        policy_id: Hashable | None = None,
        beta: options.Schedule | None = None,
        **kwargs: Any,
    ) -> Any:
        """Draw `num_items` items, with replacement, for each policy or for `policy_id` alone.

        In a prioritized buffer, `beta` overrides the exponent of the importance weights. The
        result, and any further keywords, are those of the shards' type of buffer.
        """
        return self._backend.sample(num_items, policy_id, beta, kwargs)

    def sample_batch(self, num_items: int | None = None, **kwargs: Any) -> MultiAgentBatch:
        """As an episode buffer's."""
        return self._call("sample_batch", num_items, **kwargs)

    def sample_joint(
        self, batch_size: int, n_step: int = 1, gamma: float = 0.99,
        *, agents: Any = None, beta: Any = None, device: Any = None,
    ) -> Data:  # fmt: skip
        """As an episode buffer's."""
        keywords = {"agents": agents, "beta": beta, "device": device}
        return dict(self._call("sample_joint", batch_size, n_step, gamma, **keywords))

    def sample_sequences(
        self, batch_size: int, length: int | None = None, burn_in: int = 0,
        *, agents: Any = None, beta: Any = None, device: Any = None,
    ) -> Data:  # fmt: skip
        """As an episode buffer's."""
        keywords = {"agents": agents, "beta": beta, "device": device}
        return dict(self._call("sample_sequences", batch_size, length, burn_in, **keywords))

    def update_priorities(self, prio_dict: Any, module_id: Any = None) -> None:
        """Set priorities from ``{policy_id: (batch_indexes, td_errors)}``.

        Shards of episodes also take the other forms that an episode buffer does. Errors for items
        that were evicted, or lost with their shard, are dropped and counted. If anything is wrong
        a `ValueError` says what, and no priority changes in any shard.
        """
        if not self._backend.takes_updates:
            raise ValueError("the shards are not prioritized, so there are no priorities to set")
        for ids in _given_ids(prio_dict, module_id):
            if ids.dtype.kind in "iu" and ids.dtype.itemsize < 8:
                raise ValueError(
                    f"batch_indexes lose their shard as {ids.dtype}; keep them as int64"
                )
        self._backend.update(prio_dict, module_id)

    def stats(self, debug: bool = False) -> dict[str, Any]:
        """Totals, each policy's under ``policy_<id>``, and each shard's under ``shard_<i>``.

        `lost_items` counts the items that dead shards held, as last seen by the users that
        reported their deaths. `stale_updates` counts errors that were meant for lost items.
        """
        return self._backend.stats(debug)

    def save(self, path: snapshots.Path, *, allow_pickle: bool = False) -> None:
        """Write one snapshot of all shards, which ``load(path, num_shards=...)`` opens.

        Each shard writes a temporary file of its own, and serves other users again while that
        is copied here. A crash or a full disk leaves the previous file at `path` whole.
        """
        super().save(path, allow_pickle=allow_pickle)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace the contents with those of `state`; of more than fit, the newest.

        If the state is refused, nothing changes. If a shard is lost meanwhile, a
        `ConnectionError` says whether the others have changed.
        """
        super().set_state(state)

    def close(self) -> None:
        """End the actors now, for every user. Otherwise they end with the last reference."""
        self._backend.client.close()

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._of_episodes(method).call(method, *args, **kwargs)

    def _of_episodes(self, method: str) -> EpisodeShardBackend:
        if not isinstance(self._backend, EpisodeShardBackend):
            raise ValueError(
                f"{method} needs shards that hold episodes: give replay_buffer_config a type such "
                "as 'MultiAgentPrioritizedEpisodeReplayBuffer'"
            )
        return self._backend


def _given_ids(first: Any, second: Any) -> list[Array]:
    """The arrays of ids among the arguments of `update_priorities`, as far as it can tell."""
    if isinstance(first, Mapping):
        found = [own[0] for own in first.values() if isinstance(own, tuple | list) and own]
    else:
        found = [first] if are_errors(second) else []
    return [nests.as_array(ids) for ids in found if hasattr(ids, "dtype")]


def sharded_from_dump(dump: Dump, changes: Mapping[str, Any]) -> ShardedReplay:
    """New shards with the contents of `dump`, and its options but for `changes`."""
    saved, changes = dump["options"], dict(changes)
    if saved["replay_buffer_config"]["type"] not in _SAVED_TYPES:
        raise ValueError("its shards are not one of this package's buffers")
    count = changes.pop("num_shards", saved["num_shards"])
    actor_options = changes.pop("actor_options", None)
    config = options.for_loading(saved["replay_buffer_config"], changes)
    replay = ShardedReplay(config, count, actor_options=actor_options)
    try:
        backend_of(replay).resume(dump, keep_seed="seed" in changes)
    except BaseException:
        replay.close()
        raise
    return replay
