"""What runs inside a shard: an ordinary batch buffer, and the requests that it serves."""

import collections
import functools
import zlib
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import ray

from ..batches.backend import BatchBackend
from ..batches.uniform import MultiAgentReplayBuffer
from ..core import (
    Array,
    Data,
    Dump,
    Mass,
    Mixture,
    Query,
    Sample,
    Table,
    backend_of,
    nests,
    refusals,
)
from .actors import ShardCounts
from .transfer import Spool, StagedContents, spooled

Updates = Mapping[Hashable, tuple[Array, Array]]

_MOST_SENDERS = 100_000  # A shard forgets the senders that have been silent longest beyond these.


class TableStatus(NamedTuple):
    """One table of one shard."""

    mass: Mass
    columns: int
    """A checksum of the table's columns and their dtypes."""


class Status(NamedTuple):
    """A shard's counts, and the status of each of its tables that has items."""

    held: ShardCounts
    tables: dict[Hashable, TableStatus]


class HeldColumns(NamedTuple):
    """A shard's node, and the columns that it has for some policies, without rows."""

    node: str
    columns: dict[Hashable, Data]


class ShardServer:
    """One shard's buffer. Its methods are the requests, which arrive one at a time."""

    def __init__(self, kind: Any, options: dict[str, Any], seed: int, generation: int) -> None:
        self._new = functools.partial(kind, **options, seed=seed + generation)
        self._buffer: MultiAgentReplayBuffer = self._new()
        self._generation = generation
        self._stale_updates = 0
        self._transfers: dict[str, Any] = {}
        self._last_stored: collections.OrderedDict[bytes, int] = collections.OrderedDict()
        """By sender, the number of its latest batch that was stored."""

    @property
    def _backend(self) -> BatchBackend:
        return backend_of(self._buffer)

    def ping(self) -> None:
        """This reply is too small for the object store, so only a lost shard fails to give it."""

    def status(self) -> Status:
        tables = {key: store.table for key, store in self._backend.stores.items() if store.table}
        statuses = {
            key: TableStatus(own.mass(Query()), _checksum(own)) for key, own in tables.items()
        }
        return Status(self._held(), statuses)

    def stats(self, debug: bool) -> tuple[ShardCounts, int, dict[str, Any]]:
        return self._held(), self._stale_updates, self._buffer.stats(debug)

    def held_columns(self, policies: list[Hashable]) -> HeldColumns:
        layouts = (store.table.layout() for store in self._backend.stores.values())
        held = {key: layout[key] for layout in layouts for key in policies if key in layout}
        return HeldColumns(ray.get_runtime_context().get_node_id(), held)

    def check_room(self, shards: int, kinds: list[Data]) -> None:
        """Refuse new policies with rows like `kinds`, if `shards` shards here cannot hold them."""
        if not (self._backend.settings.lockstep and len(self._buffer)):
            self._check_room(shards, kinds, allocated=False)

    def check_staged_room(self, shards: int, ticket: str) -> None:
        """As `check_room`, for each table of the contents that are staged under `ticket`."""
        for store in backend_of(self._transfers[ticket].buffer).stores.values():
            if kinds := list(store.table.layout().values()):
                self._check_room(shards, kinds, allocated=True)

    def add(
        self, sender: bytes, first: int, batches: list[Any], options: dict[str, Any]
    ) -> ShardCounts:
        """Store a sender's `batches`, numbered from `first` on, except those stored before."""
        for number, batch in enumerate(batches, first):
            if number > self._last_stored.get(sender, -1):
                self._buffer.add(batch, **options)
                self._last_stored[sender] = number
                self._last_stored.move_to_end(sender)
        if len(self._last_stored) > _MOST_SENDERS:
            self._last_stored.popitem(last=False)
        return self._held()

    def share(
        self, requests: Mapping[Hashable, tuple[Hashable, int, int]]
    ) -> dict[Hashable, Sample]:
        """This shard's share of several samples. A request is (table, drawn items, fresh items)."""
        backend, samples = self._backend, {}
        with backend.sample_timer:
            for name, (key, count, fresh) in requests.items():
                if key in backend.stores and len(table := backend.stores[key].table):
                    sample = table.sample(backend.rng, count, 1.0, Query(fresh=fresh))
                    samples[name] = Mixture.tagged(sample, self._generation)
        return samples

    def check_update(self, updates: Updates) -> None:
        self._backend.stage_update(self._own(updates))

    def update(self, updates: Updates) -> None:
        own = self._own(updates)
        self._buffer.update_priorities(own)
        self._stale_updates += _count(updates) - _count(own)

    def discard(self, policy_id: Hashable) -> None:
        self._backend.discard(policy_id)

    def start_saving(self, ticket: str) -> Dump:
        """Write the buffer's arrays to a temporary file, and return the rest of its dump.

        The caller fetches the arrays through `transfer`.
        """
        spool = self._transfers[ticket] = Spool()
        return {
            "life": self._generation,  # Snapshots store the generation under this key.
            "buffer": spooled(self._backend.dump(), spool.write),
        }

    def start_loading(self, ticket: str) -> None:
        """Start on new contents, which `transfer` builds and `adopt` puts in place."""
        self._transfers[ticket] = StagedContents(self._new)

    def transfer(self, ticket: str, method: str, *args: Any) -> Any:
        return getattr(self._transfers[ticket], method)(*args)

    def adopt(self, ticket: str, generation: int) -> ShardCounts:
        self._buffer, self._generation = self._transfers[ticket].buffer, generation
        return self._held()

    def end_transfer(self, ticket: str) -> None:
        if ticket in self._transfers:
            self._transfers.pop(ticket).close()

    def _check_room(self, shards: int, kinds: list[Data], allocated: bool) -> None:
        settings, factory = self._backend.settings, self._backend.factory
        if settings.lockstep:  # An env step takes at least one row of some policy.
            kinds = [min(kinds, key=factory.row_bytes)]
        try:
            factory.check_room(shards * settings.capacity, kinds, allocated)
        except ValueError as error:
            raise refusals.located(f"a node with {shards} of the shards", error) from None

    def _held(self) -> ShardCounts:
        return ShardCounts(self._buffer.num_added, len(self._buffer))

    def _own(self, updates: Updates) -> Updates:
        """The updates for items of this generation, under the buffer's own ids."""
        own = {}
        for policy_id, (ids, errors) in updates.items():
            if (current := Mixture.sources_of(ids) == self._generation).any():
                own[policy_id] = Mixture.untagged(ids[current]), errors[current]
        return own


def _checksum(table: Table) -> int:
    layouts = [(key, _dtypes(columns)) for key, columns in table.layout().items()]
    return zlib.crc32(repr(layouts).encode())


def _dtypes(data: Data) -> Any:
    return nests.map_leaves(lambda leaf: leaf.dtype.str, data)


def _count(updates: Updates) -> int:
    return sum(len(ids) for ids, _ in updates.values())
