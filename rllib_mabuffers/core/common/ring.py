"""Index arithmetic for ring buffers, which keep position `p` in slot ``p % size``."""

from collections.abc import Iterator

from .nests import Array

SMALL = 64
"""Rings of this many slots are not worth making smaller."""

_CHUNK_BYTES = 1 << 20


def slots(start: int, stop: int, size: int) -> list[slice]:
    """The one or two slices of slots that hold positions `start` to `stop`."""
    if start == stop:
        return []
    first = start % size
    last = first + stop - start
    if last <= size:
        return [slice(first, last)]
    return [slice(first, size), slice(0, last - size)]


def placements(start: int, count: int, size: int) -> Iterator[tuple[slice, slice]]:
    """(slots, source rows) for writing `count` rows from position `start` on.

    If there are more rows than slots, only the newest rows are placed.
    """
    done = max(0, count - size)
    for segment in slots(start + done, start + count, size):
        length = segment.stop - segment.start
        yield segment, slice(done, done + length)
        done += length


def write(ring: Array, start: int, values: Array) -> None:
    """Store `values` from position `start` on."""
    for segment, source in placements(start, len(values), len(ring)):
        ring[segment] = values[source]


def moves(start: int, stop: int, old_size: int, new_size: int) -> list[tuple[slice, slice]]:
    """(old slots, new slots) that carry positions `start` to `stop` into another ring."""
    pairs = []
    for segment in slots(start, stop, old_size):
        for target, source in placements(start, segment.stop - segment.start, new_size):
            pairs.append((slice(segment.start + source.start, segment.start + source.stop), target))
        start += segment.stop - segment.start
    return pairs


def chunks(segments: list[slice], row_bytes: int) -> Iterator[slice]:
    """`segments` cut into slices of about a megabyte, which fit the processor's cache."""
    step = max(1, _CHUNK_BYTES // max(1, row_bytes))
    for segment in segments:
        for start in range(segment.start, segment.stop, step):
            yield slice(start, min(start + step, segment.stop))


def room(needed: int, expected: int, current: int, step: int = 8) -> int:
    """The size for a ring that has outgrown `current` and may end up at `expected` rows.

    A ring buffer eventually writes to every slot, so spare slots cost real memory. The result is
    therefore the expected size, divided by `step` for as long as `needed` rows fit with room to
    spare. A wrong early estimate then wastes little, and the last resize copies few rows.
    """
    size = max(needed, expected, current + current // 16)
    while size // step >= max(needed + needed // 8, SMALL):
        size //= step
    return size


def smaller(held: int, size: int) -> int | None:
    """A better size for a ring of which less than half is in use, or None."""
    return max(SMALL, held + held // 4) if size > 2 * max(held, SMALL) else None
