"""What a batch buffer holds: a table for each policy, or in lockstep one for all."""

from collections.abc import Callable, Hashable, Mapping
from time import perf_counter
from typing import Any

from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from ..compat.columns import SCHEMA
from ..compat.timing import Durations
from ..core import ColumnFactory, Dump, Query
from ..datasets.contents import Contents
from ..datasets.exporting import ExportingBackend
from .contents import contents_of
from .output import plain_batch, to_sample_batches
from .policy_rows import label
from .policy_store import PolicyStore
from .settings import ALL_POLICIES, Settings


class BatchBackend(ExportingBackend):
    """The contents of a batch buffer, and how they are sampled, updated and saved.

    `stores` has a `PolicyStore` for each policy, or in lockstep a single one under `ALL_POLICIES`.
    """

    def __init__(self, kind: type, settings: Settings, seed: Any) -> None:
        super().__init__(kind, settings.as_arguments(), seed)
        self.settings = settings
        self.factory = self.new_factory()
        self.stores: dict[Hashable, PolicyStore] = {}
        self.env_steps = 0
        """The env steps ever added."""
        self.replay_ratio = 1.0
        """The share of a sample that is replayed. Only the mix-in buffer sets it below 1."""
        self.short_adds = 0
        """How many batches in a row had fewer steps than `replay_sequence_length`."""
        self.add_timer, self.sample_timer, self.update_timer = Durations(), Durations(), Durations()
        self._padded = settings.storage_unit == "sequences"

    def new_factory(self) -> ColumnFactory:
        return ColumnFactory.of(SCHEMA, self.settings, self.guard)

    def store_or_new(self, key: Hashable) -> PolicyStore:
        """The store for `key`, or an empty one, which joins `stores` once an add succeeds."""
        return self.stores.get(key) or PolicyStore(key, self.settings, self.factory)

    def store_of(self, policy_id: Hashable) -> PolicyStore:
        """The store that holds a policy's rows."""
        if (found := self.stores.get(policy_id)) is not None:
            return found
        shared = self.stores.get(ALL_POLICIES) if self.settings.lockstep else None
        if shared is not None and shared.table.knows(policy_id):
            return shared
        known = list(self.stores) if shared is None else shared.table.known_groups
        raise ValueError(f"unknown {label(policy_id)}; the known policies are {known}")

    def discard(self, key: Hashable) -> None:
        """Drop a removed policy's store, whose rows would otherwise never be evicted."""
        with self.guard:
            if (store := self.stores.pop(key, None)) is not None:
                store.table.release()

    def sample(self, count: int, policy_id: Hashable | None, beta: Any) -> MultiAgentBatch:
        with self.guard.lock:
            start, stores, learner = perf_counter(), self.stores, self.for_learner.query
            wanted = None if learner is None else learner.groups
            beta, batches, steps = self.beta(beta), {}, 0
            if policy_id is not None and stores:
                if self.settings.lockstep:
                    raise ValueError("policy_id cannot be given in lockstep mode")
                stores = {policy_id: self.store_of(policy_id)}
            ratio, least = self.replay_ratio, (self.settings.min_sample_size or 0) if count else 0
            for key, store in stores.items():
                table = store.table
                if wanted is not None and not any(group in wanted for group in table.held_groups):
                    continue
                batch = self._single_steps(store, max(count, least), beta) if ratio == 1 else None
                if batch is not None:
                    batches[key] = batch
                    steps += batch.count
                elif len(table) and (ratio == 1 or least or not count or table.fresh_ids):
                    query = Query(wanted, min_steps=least, replay_ratio=ratio)
                    sample = table.sample(self.rng, count, beta, query)
                    batches |= to_sample_batches(sample, self.settings)
                    steps += sample.total_steps
            self.sample_timer.append(perf_counter() - start)
            return MultiAgentBatch(batches, steps)

    def update(self, updates: Mapping[Hashable, Any]) -> None:
        # One table's update is a single kernel call, which a signal handler cannot interrupt.
        # So it needs only the lock, and not the guard that also defers signals.
        is_one_table = len(updates) == 1 and not self.settings.lockstep
        with self.guard.lock if is_one_table else self.guard:
            start = perf_counter()
            if is_one_table:
                ((policy_id, update),) = updates.items()
                store = self.store_of(policy_id)
                store.table.update_group(
                    policy_id, update, store.real_rows if self._padded else None
                )
            else:
                for commit in self.stage_update(updates):
                    commit()
            self.update_timer.append(perf_counter() - start)

    def stage_update(
        self, updates: Mapping[Hashable, Any], exact: bool = False
    ) -> list[Callable[[], None]]:
        """`Table.stage_update` for each table in ``{policy_id: (ids, errors)}``."""
        by_store: dict[PolicyStore, dict[Hashable, Any]] = {}
        for policy_id, update in updates.items():
            by_store.setdefault(self.store_of(policy_id), {})[policy_id] = update
        commits = []
        for store, given in by_store.items():
            flat = store.table.flattened(given, store.real_rows if self._padded else None)
            commits.append(store.table.stage_update(flat, exact))
        return commits

    def contents(self) -> Contents:
        return contents_of(store.table for store in self.stores.values())

    def _single_steps(self, store: PolicyStore, count: int, beta: float) -> SampleBatch | None:
        """The fast path for a table of one policy's single steps. None if it does not apply."""
        if self._padded or not (
            found := store.table.sample_steps(store.key, self.rng, count, beta)
        ):
            return None
        data, ids, weights = found
        if self.settings.priority_rule is not None:
            data["weights"], data["batch_indexes"] = weights, ids
        return plain_batch(data, count, None)

    def _steps_added(self) -> int:
        return self.env_steps

    def _dump_contents(self) -> Dump:
        policies = [store.dump() for store in self.stores.values()]
        dump = {"num_added": self.env_steps, "policies": policies, "frames": self.factory.dump()}
        if "replay_ratio" in self.options:
            dump["last_added_batches"] = {k: s.table.fresh_ids for k, s in self.stores.items()}
        return dump

    def _stage_contents(self, dump: Dump) -> Callable[[], None]:
        if "policies" not in dump:
            raise ValueError(f"it is the state of a {dump['class']}, not of a batch buffer")
        self.settings.check_same_items(dump["options"])
        stores, env_steps, factory = {}, int(dump["num_added"]), self.new_factory()
        with factory.restoring(dump["frames"]):
            for node in dump["policies"]:
                store = stores[node["key"]] = PolicyStore(node["key"], self.settings, factory)
                store.restore(node)
                if fresh := dump.get("last_added_batches", {}).get(node["key"]):
                    store.table.first_fresh = int(fresh[0])

        def commit() -> None:
            self.stores, self.env_steps, self.factory = stores, env_steps, factory

        return commit
