"""Maps each item to its range of positions: its rows in a group, or its steps in a table."""

import numpy as np

from .common.dumps import Dump, Stream
from .common.kernel import kernel
from .common.memory import allocate
from .common.nests import Array

Lengths = Array | None
"""How many positions each of some items takes. None means one each."""

_ITEM, _START = range(2)
_ONE_EACH = np.empty(0, np.int64)


class Spans:
    """The range of positions (the *span*) of each item held. Items without any take no memory.

    While every item has taken exactly one position, an item's id is its position and nothing is
    stored. After that there is an entry (id, first position) for each item that has positions,
    and a last one (`items`, `tail`). Looking an item up is O(1) if no item has been skipped,
    and otherwise a binary search.
    """

    def __init__(self, items: int = 0, tail: int = 0) -> None:
        """Start with nothing held, after `items` items that took `tail` positions."""
        self.oldest = items
        """The first item that is held and has positions, or `items` if there is none."""
        self.items = items
        self.tail = tail
        self.one_each = items == tail == 0
        self._entries = np.array([[items, tail]], np.int64)
        self._low = self._high = 0  # The entries in use, both ends included.

    def __len__(self) -> int:
        """The items held that have positions."""
        return self.items - self.oldest if self.one_each else self._high - self._low

    def start(self, item: int) -> int:
        """The first position of the items from `item` on."""
        if item >= self.items:
            return self.tail
        if self.one_each:
            return item
        return int(self._entries.item(_find(self._entries, self._low, self._high, item), _START))

    def first_from(self, position: int) -> int:
        """The first item held that starts at or after `position`, or `items` if none does."""
        if self.one_each:
            return max(self.oldest, min(position, self.items))
        return _first_item_from(self._entries, self._low, self._high, position)

    def bounds(self, ids: Array) -> tuple[Array, Array]:
        """Where each item starts, and how many positions it takes."""
        if self.one_each:
            return ids, (ids < self.items).astype(np.int64)
        return _bounds(self._entries, self._low, self._high, ids)

    def taking(self) -> Array:
        """The ids of the items held that have positions."""
        return self._held_entries()[:-1, _ITEM].copy()

    def reserve(self, first: int, count: int, lengths: Lengths) -> None:
        """Allocate room for an `append` with these arguments, leaving the spans unchanged."""
        if self.one_each:
            if not self._stays_one_each(first, lengths):
                self._reallocate(self._held_entries(), count)
        elif self._high + count >= len(self._entries):
            self._reallocate(self._held_entries(), count)

    def append(self, first: int, count: int, lengths: Lengths) -> None:
        """Add `count` items with ids from `first` on. Any that were skipped take no positions."""
        if self.one_each and self._stays_one_each(first, lengths):
            self.items = self.tail = first + count
            return
        given = _ONE_EACH if lengths is None else lengths
        self._high, self.tail = _append(self._entries, self._high, first, count, given)
        self.items, self.oldest = first + count, self._entries.item(self._low, _ITEM)
        self.one_each = False

    def evict(self, head: int) -> None:
        """Forget the items before `head`."""
        if self.one_each:
            self.oldest = min(head, self.items)
        else:
            self._low = _find(self._entries, self._low, self._high, head)
            self.oldest = self._entries.item(self._low, _ITEM)

    def trim(self) -> None:
        """Give back the memory of evicted items' entries."""
        if not self.one_each:
            self._reallocate(self._held_entries(), 0)

    def dump(self, head: int, tail: int) -> Dump:
        """The spans of items `head` to `tail`.

        The dump is empty if every item has one position. It has only the starts if every item has
        some, and otherwise the items' ids as well.
        """
        if self.one_each and self.items == tail:
            return {}
        entries = self._held_entries()
        dump = {"starts": Stream.of(entries[:, _START])}
        return (
            dump if len(self) == tail - head else dump | {"items": Stream.of(entries[:-1, _ITEM])}
        )

    @classmethod
    def restored(cls, dump: Dump, head: int, tail: int) -> "Spans":
        """The spans that a dump has for the items `head` to `tail`."""
        spans = cls()
        spans.oldest, spans.items, spans.tail = head, tail, tail
        if "starts" in dump:
            ids = dump["items"] if "items" in dump else Stream.of(np.arange(head, tail))
            ids = np.append(ids.expect(np.int64, len(ids)).read(), tail)
            starts = dump["starts"].expect(np.int64, len(ids)).read()
            lengths = np.diff(starts)
            if starts[0] < 0 or (lengths < 0).any() or (np.diff(ids, prepend=head - 1) < 1).any():
                raise ValueError("items overlap")
            spans._reallocate(np.column_stack([ids, starts])[np.append(lengths > 0, True)], 0)
            spans.oldest, spans.tail = spans._entries.item(0, _ITEM), starts.item(-1)
            spans.one_each = False
        return spans

    def _stays_one_each(self, first: int, lengths: Lengths) -> bool:
        return first == self.items and (lengths is None or _all_ones(lengths))

    def _held_entries(self) -> Array:
        if self.one_each:
            return np.arange(self.oldest, self.items + 1)[:, None].repeat(2, axis=1)
        return self._entries[self._low : self._high + 1]

    def _reallocate(self, held: Array, room: int) -> None:
        """Put `held` into a new array, with `room` for more entries and a quarter to spare."""
        entries = allocate(((len(held) + room) * 5 // 4 + 64, 2), np.int64)
        entries[: len(held)] = held
        self._entries, self._low, self._high = entries, 0, len(held) - 1


def positions_of(count: int, lengths: Lengths) -> int:
    """The total positions of the first `count` items. 0 if `count` is not positive."""
    if count <= 0:
        return 0
    return count if lengths is None else int(lengths[:count].sum())


def steps_taken(spans: Spans, clock: Spans) -> int:
    """The total steps of the items that have positions in `spans`. `clock` has their steps."""
    if clock.one_each:
        return len(spans)
    if len(spans) == len(clock):
        return clock.tail - clock.start(clock.oldest)
    return int(clock.bounds(spans.taking())[1].sum())


@kernel
def _find(entries: Array, low: int, high: int, item: int) -> int:
    """The first entry whose id is at least `item`, or else the last one."""
    # Ids rise by at least one per entry, so the item's distance from the last and the first id
    # bounds the search on both sides. If no id has been skipped, the two bounds are equal.
    first = min(high, max(low, high - (entries[high, _ITEM] - item)))
    last = max(first, min(high, low + (item - entries[low, _ITEM])))
    while first < last:
        middle = (first + last) // 2
        if entries[middle, _ITEM] < item:
            first = middle + 1
        else:
            last = middle
    return int(first)


@kernel
def _all_ones(lengths: Array) -> bool:
    for length in lengths:  # noqa: SIM110
        if length != 1:
            return False
    return True


@kernel
def _first_item_from(entries: Array, low: int, high: int, position: int) -> int:
    while low < high and entries[low, _START] < position:
        low += 1
    return int(entries[low, _ITEM])


@kernel
def _append(entries: Array, high: int, first: int, count: int, lengths: Array) -> tuple[int, int]:
    position = entries[high, _START]
    for i in range(count):
        length = lengths[i] if len(lengths) else 1
        if length:
            entries[high, _ITEM], entries[high, _START] = first + i, position
            position += length
            high += 1
    entries[high, _ITEM], entries[high, _START] = first + count, position
    return high, position


@kernel
def _bounds(entries: Array, low: int, high: int, ids: Array) -> tuple[Array, Array]:
    starts, lengths = np.empty_like(ids), np.zeros_like(ids)
    for i in range(len(ids)):
        entry = _find(entries, low, high, ids[i])
        starts[i] = entries[entry, _START]
        if entry < high and entries[entry, _ITEM] == ids[i]:
            lengths[i] = entries[entry + 1, _START] - starts[i]
    return starts, lengths
