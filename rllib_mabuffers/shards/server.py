"""What runs inside a shard: an ordinary batch buffer, and the requests that it serves."""

import functools
import zlib
from collections.abc import Hashable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import ray

from ..batches.mixin import MultiAgentMixInReplayBuffer
from ..batches.uniform import MultiAgentReplayBuffer
from ..core.columns.column import NO_SLOTS
from ..core.common.dumps import Dump
from ..core.common.errors import located
from ..core.common.nests import Array, Data, map_leaves
from ..core.table import Table
from .actors import ShardCounts
from .parcel import ID_BITS, Parcel, generations_of
from .transfer import Arrival, Spool, spooled

Updates = Mapping[Hashable, tuple[Array, Array]]


class TableStatus(NamedTuple):
    """One table of one shard. `mass` is the sum of p ** alpha, and `least` its minimum."""

    items: int
    steps: int
    fresh: int
    mass: float
    least: float
    columns: int
    """A checksum of the table's columns and their dtypes."""


class Status(NamedTuple):
    held: ShardCounts
    tables: dict[Hashable, TableStatus]


class HeldColumns(NamedTuple):
    """A shard's node, and the columns that it has for some policies, without rows."""

    node: str
    columns: dict[Hashable, Data]


class Draw(NamedTuple):
    """Fresh items, and drawn ones whose values are `least` / p ** alpha."""

    fresh: Parcel | None
    drawn: Parcel
    least: float


class ShardServer:
    """One shard's buffer. Its methods are the requests, which arrive one at a time."""

    def __init__(self, kind: Any, options: dict[str, Any], seed: int, generation: int) -> None:
        self._new = functools.partial(kind, **options, seed=seed + generation)
        self._buffer: MultiAgentReplayBuffer = self._new()
        self._generation = generation
        self._stale_updates = 0
        self._transfers: dict[str, Any] = {}

    def ping(self) -> None:
        """This reply is too small for the object store, so only a lost shard fails to give it."""

    def status(self) -> Status:
        buffer, tables = self._buffer, {}
        for key, source in buffer.replay_buffers.items():
            if table := source._table:
                mixes = isinstance(buffer, MultiAgentMixInReplayBuffer)
                fresh = len(buffer._fresh(source)) if mixes else 0
                mass, least = table.selector.mass()
                tables[key] = TableStatus(
                    len(table), table.steps, fresh, mass, least, _checksum(table)
                )
        return Status(self._held(), tables)

    def stats(self, debug: bool) -> tuple[ShardCounts, int, dict[str, Any]]:
        return self._held(), self._stale_updates, self._buffer.stats(debug)

    def stock(self, policies: list[Hashable]) -> HeldColumns:
        held: dict[Hashable, Data] = {}
        for source in self._buffer.replay_buffers.values():
            groups = source._table.groups
            held |= {key: groups[key].rows.read(NO_SLOTS) for key in policies if key in groups}
        return HeldColumns(ray.get_runtime_context().get_node_id(), held)

    def check_room(self, shards: int, kinds: list[Data]) -> None:
        """Refuse new policies with rows like `kinds`, if `shards` shards here cannot hold them."""
        if not (self._buffer._options.lockstep and len(self._buffer)):
            self._check_room(shards, kinds, allocated=False)

    def check_staged_room(self, shards: int, ticket: str) -> None:
        """As `check_room`, for each table of the contents that `ticket` is about to bring."""
        for source in self._transfers[ticket].buffer.replay_buffers.values():
            if kinds := [group.rows.read(NO_SLOTS) for group in source._table.groups.values()]:
                self._check_room(shards, kinds, allocated=True)

    def add(self, batches: list[Any], options: dict[str, Any]) -> ShardCounts:
        for batch in batches:
            self._buffer.add(batch, **options)
        return self._held()

    def draw(self, orders: Mapping[Hashable, tuple[int, int]]) -> dict[Hashable, Draw]:
        """From each table named, (so many fresh items, so many by priority)."""
        buffer, draws, start = self._buffer, {}, perf_counter()
        for key, (new, old) in orders.items():
            if not (source := buffer.replay_buffers.get(key)):
                continue
            table, fresh = source._table, None
            if new:
                waiting = buffer._fresh(source)[:new]
                buffer._served[key] = waiting.stop
                ids = np.arange(waiting.start, waiting.stop)
                fresh = Parcel.read(table, self._generation, ids, np.ones(len(ids)))
                source._sampled += int(fresh.steps.sum())
            drawn = Parcel.read(
                table, self._generation, *table.selector.draw(buffer._rng, old, 1.0)
            )
            source._sampled += int(drawn.steps.sum())
            source._reports.samples += 1
            draws[key] = Draw(fresh, drawn, table.selector.mass()[1])
        buffer.replay_timer.append(perf_counter() - start)
        return draws

    def check_update(self, updates: Updates) -> None:
        for policy_id, update in self._own(updates).items():
            self._buffer._policy_buffer(policy_id)._check_update(policy_id, *update)

    def update(self, updates: Updates) -> None:
        own = self._own(updates)
        self._buffer.update_priorities(own)
        self._stale_updates += _count(updates) - _count(own)

    def discard(self, policy_id: Hashable) -> None:
        self._buffer._discard(policy_id)

    def depart(self, ticket: str) -> Dump:
        """The outline of a dump, whose bytes `transfer` reads."""
        spool = self._transfers[ticket] = Spool()
        return {
            "life": self._generation,
            "buffer": spooled(self._buffer._whole_dump(), spool.write),
        }

    def arrive(self, ticket: str) -> None:
        """Start on new contents, which `transfer` builds and `adopt` puts in place."""
        self._transfers[ticket] = Arrival(self._new)

    def transfer(self, ticket: str, method: str, *args: Any) -> Any:
        return getattr(self._transfers[ticket], method)(*args)

    def adopt(self, ticket: str, generation: int) -> ShardCounts:
        self._buffer, self._generation = self._transfers[ticket].buffer, generation
        return self._held()

    def end_transfer(self, ticket: str) -> None:
        if ticket in self._transfers:
            self._transfers.pop(ticket).close()

    def _check_room(self, shards: int, kinds: list[Data], allocated: bool) -> None:
        buffer, rules = self._buffer, self._buffer._storage_rules
        if buffer._options.lockstep:  # An env step takes at least one row of some policy.
            kinds = [min(kinds, key=rules.row_bytes)]
        try:
            rules.check_room(shards * buffer.capacity, kinds, allocated)
        except ValueError as error:
            raise located(f"a node with {shards} of the shards", error) from None

    def _held(self) -> ShardCounts:
        return ShardCounts(self._buffer.num_added, len(self._buffer))

    def _own(self, updates: Updates) -> Updates:
        """The updates for items of this life, under the buffer's own ids."""
        own = {}
        for policy_id, (ids, errors) in updates.items():
            if (current := generations_of(ids) == self._generation).any():
                local = np.where(ids == -1, -1, ids - (self._generation << ID_BITS))
                own[policy_id] = local[current], errors[current]
        return own


def _checksum(table: Table) -> int:
    layouts = [(key, _dtypes(group.rows.read(NO_SLOTS))) for key, group in table.groups.items()]
    return zlib.crc32(repr(layouts).encode())


def _dtypes(data: Data) -> Any:
    return map_leaves(lambda leaf: leaf.dtype.str, data)


def _count(updates: Updates) -> int:
    return sum(len(ids) for ids, _ in updates.values())
