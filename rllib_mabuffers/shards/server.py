"""What runs inside a shard: an ordinary buffer, and the requests that it serves."""

import collections
import functools
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, NamedTuple

import ray

from ..core import (
    Array,
    ColumnFactory,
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
from .transfer import B, Spool, StagedContents, spooled

Updates = Mapping[Hashable, tuple[Array, Array]]
Requests = Mapping[Hashable, tuple[int, Query]]
"""For each of several samples, the count and the query."""

_MOST_SENDERS = 100_000  # A shard forgets the senders that have been silent longest beyond these.


class Status(NamedTuple):
    """What a user must know of a shard in order to plan a sample."""

    held: ShardCounts
    masses: dict[Hashable, Mass]
    """That of each table, or module, that has items."""
    columns: int
    """A checksum of the columns and their dtypes."""
    holdings: Any = None
    """The `Holdings` of a shard of episodes."""


class HeldColumns(NamedTuple):
    """A shard's node, and the columns that it has for some policies, without rows."""

    node: str
    columns: dict[Hashable, Data]


class ShardServer(Generic[B]):
    """One shard's buffer. Its methods are the requests, which arrive one at a time."""

    _staged: Callable[[Callable[..., Any]], StagedContents[B]]

    def __init__(self, kind: Any, options: dict[str, Any], seed: int, generation: int) -> None:
        self._new = functools.partial(kind, **options, seed=seed + generation)
        self._buffer = self._new()
        self._generation = generation
        self._stale_updates = 0
        self._transfers: dict[str, Any] = {}
        self._last_stored: collections.OrderedDict[bytes, int] = collections.OrderedDict()
        """By sender, the number of its latest batch that was stored."""

    @property
    def _backend(self) -> B:
        backend: B = backend_of(self._buffer)
        return backend

    def ping(self) -> None:
        """This reply is too small for the object store, so only a lost shard fails to give it."""

    def status(self) -> Status:
        dtypes = sorted(repr((key, _dtypes(data))) for key, data in self._layout().items())
        return Status(self._held(), self._masses(), zlib.crc32("".join(dtypes).encode()))

    def stats(self, debug: bool) -> tuple[ShardCounts, int, dict[str, Any]]:
        return self._held(), self._stale_updates, self._buffer.stats(debug)

    def held_columns(self, groups: list[Hashable]) -> HeldColumns:
        held = {key: data for key, data in self._layout().items() if key in groups}
        return HeldColumns(ray.get_runtime_context().get_node_id(), held)

    def check_room(self, shards: int, kinds: list[Data], allocated: bool = False) -> None:
        """Refuse new groups with rows like `kinds`, if `shards` shards here cannot hold them."""
        try:
            self._check_room(shards, kinds, allocated)
        except ValueError as error:
            raise refusals.located(f"a node with {shards} of the shards", error) from None

    def check_staged_room(self, shards: int, ticket: str) -> None:
        """As `check_room`, for each table of the contents that are staged under `ticket`."""
        for table in self._tables(self._transfers[ticket].backend):
            if kinds := list(table.layout().values()):
                self.check_room(shards, kinds, allocated=True)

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

    def share(self, requests: Requests) -> dict[Hashable, Sample]:
        """This shard's share of several samples, less those for which it has no items left."""
        samples = ((name, self._sample(*request)) for name, request in requests.items())
        return {name: Mixture.tagged(own, self._generation) for name, own in samples if own}

    def check_update(self, updates: Updates) -> None:
        self._check_update(self._own(updates))

    def update(self, updates: Updates) -> None:
        self._update(own := self._own(updates))
        self._stale_updates += _count(updates) - _count(own)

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
        self._transfers[ticket] = self._staged(self._new)

    def transfer(self, ticket: str, method: str, *args: Any) -> Any:
        return getattr(self._transfers[ticket], method)(*args)

    def adopt(self, ticket: str, generation: int) -> ShardCounts:
        self._buffer, self._generation = self._transfers[ticket].buffer, generation
        return self._held()

    def end_transfer(self, ticket: str) -> None:
        if ticket in self._transfers:
            self._transfers.pop(ticket).close()

    def _least_of_an_env_step(
        self, factory: ColumnFactory, kinds: list[Data], allocated: bool
    ) -> list[Data]:
        """Where groups share the capacity, only the first need room: for one row an env step."""
        return [min(kinds, key=factory.row_bytes)] if allocated or not self._held().items else []

    def _layout(self) -> dict[Hashable, Data]:
        tables = self._tables(self._backend)
        return {key: data for table in tables for key, data in table.layout().items()}

    def _own(self, updates: Updates) -> Updates:
        """The updates for items of this generation, under the buffer's own ids."""
        own = {}
        for policy_id, (ids, errors) in updates.items():
            if (current := Mixture.sources_of(ids) == self._generation).any():
                own[policy_id] = Mixture.untagged(ids[current]), errors[current]
        return own

    # What depends on the kind of buffer.

    def _held(self) -> ShardCounts:
        raise NotImplementedError

    def _tables(self, backend: B) -> list[Table]:
        raise NotImplementedError

    def _masses(self) -> dict[Hashable, Mass]:
        raise NotImplementedError

    def _sample(self, count: int, query: Query) -> Sample | None:
        raise NotImplementedError

    def _check_update(self, updates: Updates) -> None:
        raise NotImplementedError

    def _update(self, updates: Updates) -> None:
        raise NotImplementedError

    def _check_room(self, shards: int, kinds: list[Data], allocated: bool) -> None:
        raise NotImplementedError


def _dtypes(data: Data) -> Any:
    return nests.map_leaves(lambda leaf: leaf.dtype.str, data)


def _count(updates: Updates) -> int:
    return sum(len(ids) for ids, _ in updates.values())
