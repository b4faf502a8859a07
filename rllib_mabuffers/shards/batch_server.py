"""A shard that holds a batch buffer."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from ..batches.adding import add_items
from ..batches.backend import BatchBackend
from ..core import Data, Dump, Items, Mass, Query, Sample, Table
from .actors import ShardCounts
from .server import Requests, ShardServer, Updates
from .transfer import StagedContents


class StagedBatches(StagedContents[BatchBackend]):
    """It deals items, table by table."""

    def __init__(self, new_buffer: Callable[..., Any]) -> None:
        super().__init__(new_buffer)
        self._saved_tables: list[tuple[Hashable, Table]] = []
        self._scans: list[Iterator[Sample]] = []

    def deal(self, blocks: int) -> list[tuple[Hashable, Sample, float]]:
        """The next block of each saved table, with the largest priority that the table has had.

        One with no items is sent too, so that every round shows the columns of all tables.
        """
        self._scans = self._scans or [table.scan(blocks) for _, table in self._saved_tables]
        return [
            (key, next(scan), table.largest_priority)
            for (key, table), scan in zip(self._saved_tables, self._scans, strict=True)
        ]

    def take(self, dealt: Mapping[Hashable, tuple[Sample, float]]) -> None:
        """The mix-in does not serve dealt items as fresh."""
        for key, (sample, largest) in dealt.items():
            table = add_items(self.backend, key, Items.of(sample))
            table.largest_priority, table.first_fresh = largest, table.ids.stop

    def _keep_for_dealing(self, dump: Dump) -> None:
        saved = self._restored(dump, num_shards=1)
        self._saved_tables += [(k, s.table) for k, s in saved.stores.items() if s.table]
        self.backend.env_steps += saved.env_steps


class BatchServer(ShardServer[BatchBackend]):
    """A query's one group names a table."""

    _staged = StagedBatches

    def share(self, requests: Requests) -> dict[Hashable, Sample]:
        with self._backend.sample_timer:
            return super().share(requests)

    def discard(self, policy_id: Hashable) -> None:
        self._backend.discard(policy_id)

    def _tables(self, backend: BatchBackend) -> list[Table]:
        return [store.table for store in backend.stores.values()]

    def _masses(self) -> dict[Hashable, Mass]:
        stores = self._backend.stores.items()
        return {key: store.table.mass(Query()) for key, store in stores if store.table}

    def _sample(self, count: int, query: Query) -> Sample | None:
        backend, (key,) = self._backend, query.groups or ()
        if key not in backend.stores or not len(table := backend.stores[key].table):
            return None
        return table.sample(backend.rng, count, 1.0, Query(fresh=query.fresh))

    def _check_update(self, updates: Updates) -> None:
        self._backend.stage_update(updates)

    def _check_room(self, shards: int, kinds: list[Data], allocated: bool) -> None:
        settings, factory = self._backend.settings, self._backend.factory
        if settings.lockstep:
            kinds = self._least_of_an_env_step(factory, kinds, allocated)
        factory.check_room(shards * settings.capacity, kinds, allocated)

    def _update(self, updates: Updates) -> None:
        self._buffer.update_priorities(updates)

    def _held(self) -> ShardCounts:
        return ShardCounts(self._buffer.num_added, len(self._buffer))
