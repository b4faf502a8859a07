"""Which run of positions belongs to which item."""

import numpy as np

from . import ring
from .data import Array
from .kernel import kernel
from .memory import allocate
from .stream import Dump, Stream

Lengths = Array | None
"""How many positions each of some items takes. None means one each."""


class Spans:
    """Consecutive runs of positions, one for each of the newest `capacity` items.

    While every item has taken exactly one position, an item's id is its position and nothing
    is stored. After that, a ring holds where each item starts.
    """

    def __init__(self, capacity: int, items: int = 0) -> None:
        """Start after `items` items that took no positions."""
        self.items = items
        self.tail = 0
        self._size = capacity + 1
        self._starts = allocate((self._size,), np.int64) if items else None
        self.one_each = not items

    def start(self, item: int, coming: Lengths = None) -> int:
        """Where `item` starts, or will start once items of lengths `coming` are appended."""
        ahead = item - self.items
        if ahead > 0:
            return self.tail + (ahead if coming is None else int(coming[:ahead].sum()))
        return item if self._starts is None else self._starts.item(item % self._size)

    def first_from(self, position: int, head: int, coming: Lengths = None) -> int:
        """The first item, from `head` on, that starts at or after `position`."""
        ahead = position - self.tail
        if ahead > 0:
            if coming is None:
                return self.items + ahead
            return self.items + 1 + int(coming.cumsum().searchsorted(ahead))
        if self._starts is None:
            return max(head, position)
        return _scan(self._starts, head, position)

    def append(self, count: int, lengths: Lengths) -> None:
        """Add `count` items."""
        if self._starts is None:
            if lengths is None or (lengths == 1).all():
                self.items = self.tail = self.tail + count
                return
            self._starts, self.one_each = allocate((self._size,), np.int64), False
            first = max(0, self.items + 1 - self._size)
            ring.write(self._starts, first, np.arange(first, self.items + 1))
        lengths = np.ones(count, np.int64) if lengths is None else lengths
        self.tail = _append(self._starts, self.items, self.tail, lengths)
        self.items += count

    def bounds(self, ids: Array) -> tuple[Array, Array]:
        """Where each item starts, and how many positions it takes."""
        if self._starts is None:
            return ids, np.ones(len(ids), np.int64)
        return _bounds(self._starts, ids)

    def dump(self, head: int) -> Dump:
        if self._starts is None:
            return {}
        return {"starts": Stream.of(self._starts, ring.slots(head, self.items + 1, self._size))}

    @classmethod
    def restored(cls, dump: Dump, capacity: int, head: int, tail: int) -> "Spans":
        """The spans of items `head` to `tail`, or of the newest `capacity` of them."""
        spans = cls(capacity)
        spans.items = spans.tail = tail
        if "starts" in dump:
            starts = stored_starts(dump, head, tail)
            spans._starts, spans.tail = allocate((spans._size,), np.int64), int(starts[-1])
            spans.one_each = False
            ring.write(spans._starts, head, starts)
        return spans


def stored_starts(dump: Dump, head: int, tail: int) -> Array:
    """Where each of the items `head` to `tail` starts in a dump, and where the last one ends."""
    if "starts" not in dump:
        return np.arange(head, tail + 1)
    starts: Array = dump["starts"].expect(np.int64, tail + 1 - head).read()
    if starts[0] < 0 or (starts[1:] < starts[:-1]).any():
        raise ValueError("items overlap")
    return starts


@kernel
def expand(starts: Array, lengths: Array) -> Array:
    """Every position of the given runs, in order."""
    positions = np.empty(lengths.sum(), np.int64)
    done = 0
    for i in range(len(starts)):
        for offset in range(lengths[i]):
            positions[done] = starts[i] + offset
            done += 1
    return positions


@kernel
def _scan(starts: Array, item: int, position: int) -> int:
    while starts[item % len(starts)] < position:
        item += 1
    return item


@kernel
def _append(starts: Array, item: int, position: int, lengths: Array) -> int:
    for length in lengths:
        item += 1
        position += length
        starts[item % len(starts)] = position
    return position


@kernel
def _bounds(starts: Array, ids: Array) -> tuple[Array, Array]:
    first, lengths = np.empty_like(ids), np.empty_like(ids)
    for i in range(len(ids)):
        first[i] = starts[ids[i] % len(starts)]
        lengths[i] = starts[(ids[i] + 1) % len(starts)] - first[i]
    return first, lengths
