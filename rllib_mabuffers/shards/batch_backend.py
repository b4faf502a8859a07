"""The backend of a `ShardedReplay` whose shards hold batch buffers."""

import collections
import contextlib
import inspect
import warnings
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch

from ..batches.output import to_sample_batches
from ..batches.policy_rows import as_multi_agent, label, read_policy_rows
from ..compat.columns import SCHEMA
from ..compat.sample_batches import make_multi_agent
from ..core import Data, Query, Sample, options, prioritization, refusals, subclasses
from . import routing
from .backend import ShardBackend
from .batch_server import BatchServer
from .input_checks import InputChecks
from .saving import Dealer
from .store import ShardLost, ShardStore


class BatchShardBackend(ShardBackend):
    """Each user sends its batches to the shards in rotation."""

    _server = BatchServer

    def __init__(self, kind: type, shard_class: Any, given: Any, count: int, *args: Any) -> None:
        for method in ("sample", "get_state", "set_state"):
            if subclasses.overrides(shard_class, method):
                warnings.warn(
                    f"ShardedReplay never calls {shard_class.__name__}.{method}, because it "
                    "samples and saves across all shards. Override that method on ShardedReplay "
                    "instead.",
                    stacklevel=3,
                )
        super().__init__(kind, shard_class, {**given, "num_shards": count}, count, *args)
        if subclasses.overrides(shard_class, "add"):
            self.own_keywords = list(inspect.signature(shard_class.add).parameters)[2:]

    @property
    def has_priorities(self) -> bool:
        """`underlying_buffer_config` decides it, and not the class."""
        return self.settings.priority_rule is not None

    def add(self, given: Any, keywords: dict[str, Any]) -> None:
        batch = as_multi_agent(given)

        def deliver(checked: list[Data]) -> None:
            whole = MultiAgentBatch(
                dict(zip(batch.policy_batches, checked, strict=True)), batch.count
            )
            deliveries = routing.route(whole, self.settings, len(self.client), self._warn)
            self._sender.send(deliveries, keywords)

        self._admit(list(batch.policy_batches.items()), deliver)

    def store(self) -> ShardStore:
        return ShardStore(self.client, self._fetch_statuses, self._count_undelivered)

    def sample(
        self, num_items: Any, policy_id: Hashable | None, beta: Any, others: dict[str, Any]
    ) -> MultiAgentBatch:
        if others:
            options.warn_of_unknown("ShardedReplay.sample", others, ["policy_id", "beta"])
        count = options.count("num_items", num_items, 0)
        plan = self.settings.beta if beta is None else options.schedule("beta", beta)
        ratio = self.options["replay_buffer_config"].get("replay_ratio", 1.0)
        query = Query(min_steps=self.settings.min_sample_size or 0, replay_ratio=ratio)
        samples = None
        with self.guard:
            while samples is None:
                store = self.store()
                chosen = self._chosen(store.held_groups, policy_id)
                queries = {k: query._replace(groups=[k]) for k in store.held_groups if k in chosen}
                beta = options.value_at(plan, store.steps_added if isinstance(plan, list) else 0)
                with contextlib.suppress(ShardLost):
                    samples = store.sample_each(self.rng, count, beta, queries)
        batches, steps = {}, 0
        for sample in samples.values():
            if len(sample.ids) or not count:  # A mix-in gives nothing if nothing is fresh.
                batches.update(to_sample_batches(sample, self.settings))
                steps += sample.total_steps
        return MultiAgentBatch(batches, steps)

    def update(self, by_policy: Any, module_id: Any) -> None:
        if not isinstance(by_policy, Mapping) or module_id is not None:
            raise ValueError("expected {policy_id: (batch_indexes, td_errors)}")
        updates = {}
        for policy_id, given in by_policy.items():
            try:
                ids, _ = updates[policy_id] = prioritization.flat_update(given)
                if len(ids) and (ids[0] < 0 or ids.min() < -1):
                    raise ValueError(f"batch_indexes must be ids, got {ids.min()}")
            except ValueError as error:
                raise refusals.located(label(policy_id), error) from None
        with self.guard:
            self.store().stage_update(updates)()

    def discard(self, policy_id: Hashable) -> None:
        with self.guard:
            self._sender.settle()
            self._checks.forget(policy_id)
            self.client.call_all("discard", policy_id)

    def _new_checks(self) -> InputChecks:
        warn = self._warn  # A cycle through `self` would keep a dropped buffer's actors alive.

        def read(policy_id: Hashable, batch: Any) -> Data | None:
            found = read_policy_rows(make_multi_agent({policy_id: batch}, batch.count), warn)
            return found[policy_id].data if found else None

        return InputChecks(self.client, warn, label, read)

    def _new_dealer(self) -> Dealer:
        """Each table's items go to the shards round-robin, so all get as many, of like ages."""
        count = len(self.client)
        dealt: collections.Counter[Hashable] = collections.Counter()

        def deal(blocks: list[Any]) -> dict[int, Any]:
            by_table: dict[Hashable, list[Any]] = collections.defaultdict(list)
            by_shard: dict[int, Any] = collections.defaultdict(dict)
            for key, *block in blocks:
                by_table[key].append(block)
            for key, table_blocks in by_table.items():
                samples, largest = zip(*table_blocks, strict=True)
                joined = Sample.join(samples, SCHEMA)
                for first in range(min(count, len(joined.ids))):
                    share = joined.take(np.arange(first, len(joined.ids), count))
                    by_shard[(dealt[key] + first) % count][key] = share, max(largest)
                dealt[key] += len(joined.ids)
            return by_shard

        return deal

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
