"""The backend of a `ShardedReplay`, which spreads each call over the shards.

A *user* is one copy of a `ShardedReplay`, such as the driver's or a runner's. All users share the
shards. Each sends its batches to them in rotation, and keeps its own *turn*: the index of the shard
that gets its next batch.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from ray import cloudpickle
from ray.rllib.policy.sample_batch import MultiAgentBatch

from ..batches.backend import BatchBackend
from ..batches.output import to_sample_batches
from ..batches.policy_rows import label
from ..core import (
    Backend,
    Dump,
    Query,
    backend_of,
    dumps,
    options,
    prioritization,
    refusals,
    snapshots,
)
from . import routing, saving
from .client import ShardClient
from .input_checks import InputChecks
from .sending import Sender
from .server import ShardServer, Status
from .store import ShardLost, ShardStore

_SHARED = ("class_name", "options", "settings", "client", "for_learner")
_SUMMED_STATS = ("added_count", "sampled_count", "est_size_bytes", "num_entries", "dropped_updates")


class ShardBackend(Backend):
    """Starts `count` shards, each of which holds a ``shard_class(**given)``."""

    def __init__(
        self,
        kind: type,
        shard_class: Any,
        given: Mapping[str, Any],
        count: int,
        seed: Any,
        actor_options: Mapping[str, Any],
    ) -> None:
        given = {**given, "num_shards": count}
        model: BatchBackend = backend_of(shard_class(**given, seed=0))  # It checks the options.
        self.settings = model.settings
        config = {name: value for name, value in model.options.items() if name != "seed"}
        config |= {"type": model.class_name, "capacity": self.settings.capacity * count}
        super().__init__(kind, {"replay_buffer_config": config, "num_shards": count}, seed)
        recipe = functools.partial(ShardServer, shard_class, given, int(self.rng.integers(2**62)))
        self.client = ShardClient.started(cloudpickle.dumps(recipe), count, actor_options)
        self.guard = threading.RLock()  # It does not defer signals: calls wait on the network.
        self._reset_user_state(turn=0)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SHARED}

    def __setstate__(self, shared: dict[str, Any]) -> None:
        """An unpickled copy is another user of the same shards, and starts at a random shard."""
        vars(self).update(shared)
        self.guard, self.rng = threading.RLock(), np.random.default_rng()
        self._reset_user_state(turn=int(self.rng.integers(len(self.client))))

    def count_items(self) -> int:
        with self.guard:
            return sum(status.held.items for status in self._fetch_statuses().values())

    def count_added(self) -> int:
        """The env steps ever added, those of lost shards included."""
        with self.guard:
            return self._added(self._fetch_statuses())

    def add(self, batch: MultiAgentBatch, keywords: dict[str, Any]) -> None:
        def deliver(checked: MultiAgentBatch) -> None:
            deliveries = routing.route(checked, self.settings, len(self.client), self._warn)
            self._sender.send(deliveries, keywords)

        with self.guard:
            self._sender.settle()
            self._checks.admit(batch, deliver)

    def store(self, statuses: Mapping[int, Status] | None = None) -> ShardStore:
        """The shards as they are now, or as `statuses` say."""
        statuses = self._fetch_statuses() if statuses is None else statuses
        return ShardStore(self.client, statuses, self._count_undelivered)

    def sample(self, count: int, policy_id: Hashable | None, beta: Any) -> MultiAgentBatch:
        plan = self.settings.beta if beta is None else options.schedule("beta", beta)
        ratio = self.options["replay_buffer_config"].get("replay_ratio", 1.0)
        query = Query(min_steps=self.settings.min_sample_size or 0, replay_ratio=ratio)
        samples = None
        with self.guard:
            while samples is None:
                store = self.store(statuses := self._fetch_statuses())
                chosen = self._chosen(list(store.tables), policy_id)
                queries = {k: query._replace(groups=[k]) for k in store.tables if k in chosen}
                added = self._added(statuses) if isinstance(plan, list) else 0
                beta = options.value_at(plan, added)
                with contextlib.suppress(ShardLost):
                    samples = store.sample_each(self.rng, count, beta, queries)
        batches, steps = {}, 0
        for sample in samples.values():
            if len(sample.ids) or not count:  # A mix-in gives nothing if nothing is fresh.
                batches.update(to_sample_batches(sample, self.settings))
                steps += sample.total_steps
        return MultiAgentBatch(batches, steps)

    def update(self, by_policy: Mapping[Hashable, Any]) -> None:
        """Set priorities in the shards, or in none if any refuses its part."""
        updates = {}
        for policy_id, given in by_policy.items():
            try:
                ids, _ = updates[policy_id] = prioritization.flat_update(given)
                if len(ids) and (ids[0] < 0 or ids.min() < -1):
                    raise ValueError(f"batch_indexes must be ids, got {ids.min()}")
            except ValueError as error:
                raise refusals.located(label(policy_id), error) from None
        with self.guard:
            self.store({}).stage_update(updates)()

    def discard(self, policy_id: Hashable) -> None:
        """Drop the items of a policy that is gone."""
        with self.guard:
            self._sender.settle()
            self._checks.forget(policy_id)
            self.client.call_all("discard", policy_id)

    def stats(self, debug: bool) -> dict[str, Any]:
        client = self.client
        with self.guard:
            self._sender.settle()
            replies = client.call_all("stats", debug)
            for index, (held, _, _) in replies.items():
                client.held[index] = held
            lost_counts = client.ask_supervisor("losses")
            stale = self._undelivered_updates + sum(stale for _, stale, _ in replies.values())
        stats: dict[str, Any] = {
            "num_entries": sum(held.items for held, _, _ in replies.values()),
            "num_shards": len(client),
            "num_shards_up": len(replies),
            "shard_restarts": len(lost_counts),
            "lost_items": sum(counts.items for counts in lost_counts),
            "stale_updates": stale,
        }
        shards = {f"shard_{index}": found for index, (_, _, found) in replies.items()}
        for name in dict.fromkeys(name for found in shards.values() for name in found):
            if name.startswith("policy_"):
                figures = [found[name] for found in shards.values() if name in found]
                stats[name] = _summed(figures, len(client))
        return stats | shards

    def get_state(self) -> dict[str, Any]:
        with self._dumping() as dump:
            state: dict[str, Any] = dumps.freeze(dump)
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        with self.guard:
            self.client.call_all("ping")  # Report a closed buffer as such, not as a bad state.
            super().set_state(state)

    def save(self, path: snapshots.Path, allow_pickle: bool) -> None:
        with self._dumping() as dump:
            snapshots.save(path, dump, allow_pickle)

    def restore(self, dump: Dump) -> None:
        with self.guard, saving.transfer(self.client) as self._ticket:
            super().restore(dump)

    def _reset_user_state(self, turn: int) -> None:
        self._sender = Sender(self.client, turn)
        self._warn = refusals.Warner()
        self._checks = InputChecks(self.client, self._warn)
        self._undelivered_updates = 0

    def _fetch_statuses(self) -> dict[int, Status]:
        self._sender.settle()
        statuses: dict[int, Status] = self.client.call_all("status")
        for index, status in statuses.items():
            self.client.held[index] = status.held
        return statuses

    def _added(self, statuses: Mapping[int, Status]) -> int:
        counts = [*self.client.ask_supervisor("losses"), *(s.held for s in statuses.values())]
        return sum(count.added for count in counts)

    def _chosen(self, known: list[Hashable], policy_id: Hashable | None) -> Collection[Hashable]:
        """The tables to sample from, of those that have items."""
        if policy_id is None or not known:
            learner = self.for_learner.query
            return known if learner is None or learner.groups is None else learner.groups
        if self.settings.lockstep:
            raise ValueError("policy_id cannot be given in lockstep mode")
        if policy_id not in known:
            raise ValueError(f"unknown {label(policy_id)}; the known policies are {known}")
        return [policy_id]

    def _count_undelivered(self, errors: int) -> None:
        self._undelivered_updates += errors

    @contextlib.contextmanager
    def _dumping(self) -> Iterator[Dump]:
        """A dump with those of all shards, whose streams can be read within the block."""
        with self.guard, saving.transfer(self.client) as ticket:
            self._sender.settle(wait=True)
            yield self.dump() | {"shards": saving.dump_shards(self.client, ticket)}

    def _dump_contents(self) -> Dump:
        return {"turn": self._sender.turn}

    def _stage_contents(self, dump: Dump) -> Callable[[], None]:
        if "shards" not in dump:
            raise ValueError(f"it is the state of a {dump['class']}, not of a ShardedReplay")
        client, turn = self.client, int(dump["turn"])
        generations = saving.stage_shards(client, self._ticket, dump["shards"])

        def commit() -> None:
            # This comes first, since the shards commit even if the wait is interrupted.
            self._reset_user_state(turn % len(client))
            saving.adopt_shards(client, self._ticket, generations)

        return commit


def _summed(figures: list[dict[str, Any]], shards: int) -> dict[str, Any]:
    """One table's statistics over all `shards`. Those that are missing count as empty."""
    totals = {name: sum(stats[name] for stats in figures) for name in _SUMMED_STATS}
    return totals | {"fill": sum(stats["fill"] / shards for stats in figures)}
