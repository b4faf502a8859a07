"""What runs inside a shard: an ordinary batch buffer, and the requests that it serves."""

import functools
from collections.abc import Hashable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ..batches.fragment import label, read_fragments
from ..batches.mixin import MultiAgentMixInReplayBuffer
from ..batches.uniform import MultiAgentReplayBuffer
from ..core.column import NO_SLOTS
from ..core.data import Array, concatenate, select
from ..core.errors import Warner, located
from ..core.stream import Dump
from .actors import Loss
from .parcel import ID_BITS, Parcel, lives_of
from .transfer import Arrival, Spool, stowed

Updates = Mapping[Hashable, tuple[Array, Array]]


class Tally(NamedTuple):
    """One table of one shard. `mass` is the sum of p ** alpha, and `least` its minimum."""

    items: int
    steps: int
    fresh: int
    mass: float
    least: float


class Status(NamedTuple):
    held: Loss
    tables: dict[Hashable, Tally]


class Draw(NamedTuple):
    """Fresh items, and drawn ones whose values are `least` / p ** alpha."""

    fresh: Parcel | None
    drawn: Parcel
    least: float


class Holding:
    """One shard's buffer. Its methods are the requests, which arrive one at a time."""

    def __init__(self, kind: Any, options: dict[str, Any], seed: int, life: int) -> None:
        self._new = functools.partial(kind, **options, seed=seed + life)
        self._buffer: MultiAgentReplayBuffer = self._new()
        self._life = life
        self._stale_updates = 0
        self._transfers: dict[str, Any] = {}

    def status(self) -> Status:
        buffer, tables = self._buffer, {}
        for key, source in buffer.replay_buffers.items():
            if table := source._table:
                mixes = isinstance(buffer, MultiAgentMixInReplayBuffer)
                fresh = len(buffer._fresh(source)) if mixes else 0
                tables[key] = Tally(len(table), table.steps, fresh, *table.selector.mass())
        return Status(self._held(), tables)

    def stats(self, debug: bool) -> tuple[Loss, int, dict[str, Any]]:
        return self._held(), self._stale_updates, self._buffer.stats(debug)

    def check(self, batch: Any) -> None:
        """Refuse a batch whose rows could not share a sample with those held here."""
        fragments = read_fragments(batch, Warner())
        for source in self._buffer.replay_buffers.values():
            for policy_id, group in source._table.groups.items():
                if policy_id in fragments:
                    new = select(fragments[policy_id].data, slice(0))
                    try:
                        concatenate([(group.rows.read(NO_SLOTS), 0), (new, 0)])
                    except ValueError as error:
                        raise located(label(policy_id), error) from None

    def add(self, batch: Any, options: dict[str, Any]) -> Loss:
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
                fresh = Parcel.read(table, self._life, ids, np.ones(len(ids)))
                source._sampled += int(fresh.steps.sum())
            drawn = Parcel.read(table, self._life, *table.selector.draw(buffer._rng, old, 1.0))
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
        return {"life": self._life, "buffer": stowed(self._buffer._whole_dump(), spool.write)}

    def arrive(self, ticket: str) -> None:
        """Start on new contents, which `transfer` builds and `adopt` puts in place."""
        self._transfers[ticket] = Arrival(self._new)

    def transfer(self, ticket: str, method: str, *args: Any) -> Any:
        return getattr(self._transfers[ticket], method)(*args)

    def adopt(self, ticket: str, life: int) -> Loss:
        self._buffer, self._life = self._transfers[ticket].buffer, life
        return self._held()

    def end_transfer(self, ticket: str) -> None:
        if ticket in self._transfers:
            self._transfers.pop(ticket).close()

    def _held(self) -> Loss:
        return Loss(self._buffer.num_added, len(self._buffer))

    def _own(self, updates: Updates) -> Updates:
        """The updates for items of this life, under the buffer's own ids."""
        own = {}
        for policy_id, (ids, errors) in updates.items():
            if (current := lives_of(ids) == self._life).any():
                local = np.where(ids == -1, -1, ids - (self._life << ID_BITS))
                own[policy_id] = local[current], errors[current]
        return own


def _count(updates: Updates) -> int:
    return sum(len(ids) for ids, _ in updates.values())
