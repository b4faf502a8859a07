"""`replay_buffers`, which stands in for RLlib's dict of underlying buffers."""

from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from typing import Any

from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from ..compat.buffer_states import is_rllibs
from ..compat.replay_options import warn_of_idle_weight
from ..core import Query, dumps, options, refusals, snapshots
from .adding import add_items, weighted
from .backend import BatchBackend
from .output import to_sample_batches
from .policy_rows import label
from .policy_store import PolicyStore
from .rllib_state import converted_store, entry_as_items
from .settings import ALL_POLICIES


class PolicyBuffer:
    """A view of one policy's part of a buffer, or in lockstep of all policies' rows."""

    def __init__(self, backend: BatchBackend, key: Hashable) -> None:
        self.capacity = backend.settings.capacity
        self._backend, self._settings, self._key = backend, backend.settings, key

    def __len__(self) -> int:
        return len(self._store.table)

    @property
    def _store(self) -> PolicyStore:
        return self._backend.store_or_new(self._key)

    @property
    def _next_idx(self) -> int:
        return self._store.table.ids.stop % self.capacity

    def add(self, batch: Any, weight: Any = None, **unknown: Any) -> None:
        """Store a copy of `batch` as one item, without cutting it. `weight` is its priority."""
        options.warn_of_unknown("add", unknown, ["weight"])
        backend, settings, key = self._backend, self._settings, self._key
        if weight is not None and settings.priority_rule is None:
            warn_of_idle_weight(backend.class_name)
        if (items := entry_as_items(key, batch, settings, backend.factory.warn)) is not None:
            add_items(backend, key, weighted(settings, key, items, weight))

    def sample(self, num_items: int, beta: float | None = None, **unknown: Any) -> Any:
        """`num_items` items: a `SampleBatch`, or in lockstep a `MultiAgentBatch`."""
        options.warn_of_unknown("sample", unknown, ["num_items", "beta"])
        backend, least = self._backend, self._settings.min_sample_size or 0
        with backend.guard.lock:
            count = options.count("num_items", num_items, 0) if len(self) else 0
            sample = self._store.table.sample(
                backend.rng, count, backend.beta(beta), Query(min_steps=least)
            )
        batches = to_sample_batches(sample, self._settings)
        if self._settings.lockstep:
            return MultiAgentBatch(batches, sample.total_steps)
        return batches.get(self._key, SampleBatch())

    def update_priorities(self, idxes: Any, priorities: Any) -> None:
        """Set priorities as they are given, with no eps added."""
        with self._backend.guard.lock:
            for commit in self._backend.stage_update({self._key: (idxes, priorities)}, exact=True):
                commit()

    def stats(self, debug: bool = False) -> dict[str, Any]:
        """RLlib's figures, and some more. `debug` adds the spread of the priorities."""
        with self._backend.guard.lock:
            return self._store.stats(debug)

    def get_state(self) -> dict[str, Any]:
        """This part of the buffer's state."""
        backend = self._backend
        with backend.guard:
            common = {"format_version": snapshots.FORMAT_VERSION, "options": backend.options}
            common["frames"] = backend.factory.dump()
            state: dict[str, Any] = dumps.freeze(self._store.dump() | common)
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace this part with any policy's `get_state()`, or that of RLlib's underlying buffer.

        If the state is refused, nothing changes.
        """
        backend, settings, key = self._backend, self._settings, self._key
        with refusals.reading("the state"), backend.guard:
            if is_rllibs(state):
                factory = backend.new_factory()
                dump = converted_store(key, state, settings, factory).dump()
                dump["frames"] = factory.dump()
            else:
                dump = snapshots.migrated_policy(dumps.thaw(dict(state)))
            settings.check_same_items(dump.get("options", backend.options))
            if (key == ALL_POLICIES) != settings.lockstep:
                raise ValueError(f"{label(key)} has no buffer in {settings.replay_mode} mode")
            for group in () if settings.lockstep else dump["table"]["groups"]:
                group["key"] = key
            store = PolicyStore(key, settings, backend.factory)
            with backend.factory.restoring(dump["frames"]):
                store.restore(dump)
            self._store.table.release()
            backend.stores[key] = store


class PolicyBuffers(MutableMapping[Hashable, PolicyBuffer]):
    """As in RLlib's, any policy may be looked up. It is listed once it has been added to."""

    def __init__(self, backend: BatchBackend) -> None:
        self._backend = backend

    def __getitem__(self, key: Hashable) -> PolicyBuffer:
        return PolicyBuffer(self._backend, key)

    def __setitem__(self, key: Hashable, buffer: Any) -> None:
        """Take a copy of what `buffer` holds."""
        self[key].set_state(buffer.get_state())

    def __delitem__(self, key: Hashable) -> None:
        self._backend.discard(key)

    def __contains__(self, key: object) -> bool:
        return key in self._backend.stores

    def __iter__(self) -> Iterator[Hashable]:
        return iter(list(self._backend.stores))

    def __len__(self) -> int:
        return len(self._backend.stores)

    def get(self, key: Hashable, default: Any = None) -> Any:
        return self[key] if key in self._backend.stores else default
