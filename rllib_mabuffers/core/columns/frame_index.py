"""The inner loops of a `FramePool`: a hash table keyed by content, with reference counts."""

import numpy as np

from ..common.kernel import array_at, copy_words, kernel
from ..common.nests import Array
from . import arena, deltas

ENTRY = np.dtype(
    [
        ("address", "i8"),
        ("uses", "i8"),
        *((name, "i4") for name in ("hash", "chain", "key", "changes")),
    ]
)
"""A frame's entry in the index. `chain` is the next frame in its hash bucket, or in the free list.

`uses` counts the stacks and the deltas that refer to it. A delta has its key frame's number as
`key`, and its `changes`. A whole frame has minus the number of deltas ever made from it as `key`,
and the sum of their changes as `changes`.
"""
_MOST_CHANGES = 2**30
TOP, LATEST, FREE, LIVE, STACK_USES, WORDS, CREATED = range(7)
"""The counters: the highest number used, the frame stored last, the free list's head, the frames
held, the stacks' references, the words of all records, and the frames ever stored."""


@kernel
def record_size(index: Array, number: int, words: int) -> int:
    """The words that a frame takes in the arena."""
    if index[number]["key"] <= 0:
        return words
    return arena.size_class(deltas.words_for(index[number]["changes"]), words)[1]


@kernel
def address_of(index: Array, number: int, scratch: Array) -> int:
    """Where the whole frame is. A delta is decoded into `scratch` for that."""
    key = index[number]["key"]
    if key <= 0:
        return int(index[number]["address"])
    deltas.decode(
        index[key]["address"], index[number]["address"], index[number]["changes"], scratch
    )
    return int(np.int64(scratch.ctypes.data))


@kernel
def _hash(frame: Array) -> int:
    total = key = np.uint64(0)
    for word in frame:
        key += np.uint64(0x9E3779B97F4A7C15)
        mixed = (word ^ key) * np.uint64(0xD6E8FEB86659FD93)
        total += mixed ^ (mixed >> np.uint64(31))
    total *= np.uint64(0xD6E8FEB86659FD93)
    return int(np.int64(total >> np.uint64(33)))


@kernel
def _same(left: Array, right: Array) -> bool:
    difference = np.uint64(0)
    for i in range(len(left)):
        difference |= left[i] ^ right[i]
    return bool(difference == 0)


@kernel
def store(
    index: Array, buckets: Array, counts: Array, room: Array, blocks: Array,
    frames: Array, numbers: Array, compress: bool,
) -> None:  # fmt: skip
    """See `FramePool.store`. `room` and `blocks` are the arena's."""
    mask, words = len(buckets) - 1, frames.shape[1]
    scratch, places = np.empty(words, np.uint64), np.empty(2 * words * compress, np.int64)
    for i in range(len(frames)):
        frame = frames[i]
        hashed = _hash(frame)
        found = buckets[hashed & mask]
        while found and not (
            index[found]["hash"] == hashed
            and _same(array_at(address_of(index, found, scratch), words, frame), frame)
        ):
            found = index[found]["chain"]
        if not found:
            found = _create(index, counts, room, blocks, frame, places)
            index[found]["hash"], index[found]["chain"] = hashed, buckets[hashed & mask]
            buckets[hashed & mask] = found
        index[found]["uses"] += 1
        counts[STACK_USES] += 1
        release(index, buckets, counts, room, numbers[i : i + 1], words)
        numbers[i] = counts[LATEST] = found
    scratch[0] = 0  # Numba frees an array after its last use, which an address is not.


@kernel
def _create(
    index: Array, counts: Array, room: Array, blocks: Array, frame: Array, places: Array
) -> int:
    """Store a new frame: as a delta if there are `places` to work in, and if that pays.

    The key is that of the frame stored just before, which within a stack is this one's predecessor.
    A delta pays while it costs less than the key and its deltas have cost on average.
    """
    words, key, changes = len(frame), counts[LATEST], 0
    key = index[key]["key"] if index[key]["key"] > 0 else key
    if len(places) and index[counts[LATEST]]["uses"] and index[key]["changes"] < _MOST_CHANGES:
        most = (8 * words * 7 // 8 // 5 + index[key]["changes"]) // (1 - index[key]["key"])
        changes = deltas.find_changes(
            array_at(index[key]["address"], words, frame), frame, most, places
        )
        changes *= changes <= most
    number = counts[FREE]
    if number:
        counts[FREE] = index[number]["chain"]
    else:
        number = counts[TOP] = counts[TOP] + 1
    index[number]["key"], index[number]["changes"] = key if changes else 0, changes
    size = record_size(index, number, words)
    address = index[number]["address"] = arena.take(room, blocks, size, words)
    if changes:
        deltas.write(frame, places[:changes], address, size)
        index[key]["uses"] += 1
        index[key]["key"] -= 1
        index[key]["changes"] += changes
    else:
        copy_words(frame.ctypes.data, address, words)
    counts[LIVE] += 1
    counts[CREATED] += 1
    counts[WORDS] += size
    return int(number)


@kernel
def release(
    index: Array, buckets: Array, counts: Array, room: Array, numbers: Array, words: int
) -> None:
    """See `FramePool.release`. A delta that is freed releases its key frame in turn."""
    for i in range(len(numbers)):
        number = numbers[i]
        counts[STACK_USES] -= number > 0
        while number > 0:
            index[number]["uses"] -= 1
            if index[number]["uses"]:
                break
            _unchain(index, buckets, number)
            size = record_size(index, number, words)
            arena.give_back(room, index[number]["address"], size, words)
            index[number]["chain"], counts[FREE] = counts[FREE], number
            counts[LIVE] -= 1
            counts[WORDS] -= size
            number = index[number]["key"]


@kernel
def _unchain(index: Array, buckets: Array, number: int) -> None:
    bucket = index[number]["hash"] & (len(buckets) - 1)
    before = buckets[bucket]
    if before == number:
        buckets[bucket] = index[number]["chain"]
    else:
        while index[before]["chain"] != number:
            before = index[before]["chain"]
        index[before]["chain"] = index[number]["chain"]


@kernel
def rechain(index: Array, buckets: Array, counts: Array) -> None:
    """Rebuild the empty buckets and the free list from each frame's uses and hash."""
    counts[FREE] = 0
    for number in range(counts[TOP], 0, -1):
        if index[number]["uses"]:
            bucket = index[number]["hash"] & (len(buckets) - 1)
            index[number]["chain"], buckets[bucket] = buckets[bucket], number
        else:
            index[number]["chain"], counts[FREE] = counts[FREE], number


@kernel
def adopt(index: Array, counts: Array, room: Array, words: int) -> bool:
    """Complete a restored index, which has addresses, uses and deltas. False if a delta is bad."""
    scratch = np.empty(words, np.uint64)
    for number in range(1, counts[TOP] + 1):
        key, changes, address = (
            index[number]["key"],
            index[number]["changes"],
            index[number]["address"],
        )
        size = record_size(index, number, words)
        if not index[number]["uses"]:
            arena.give_back(room, address, size, words)
            continue
        if key > 0:
            if not deltas.stays_within(address, changes, words):
                return False
            index[key]["key"] -= 1
            index[key]["changes"] += changes
        index[number]["hash"] = _hash(array_at(address_of(index, number, scratch), words, scratch))
        counts[LIVE] += 1
        counts[WORDS] += size
    return True


@kernel
def gather(index: Array, first: int, sizes: Array) -> Array:
    """The records from number `first` on, end to end. Those of freed frames are zeros."""
    records, done = np.zeros(sizes.sum(), np.uint64), 0
    for i in range(len(sizes)):
        if index[first + i]["uses"]:
            copy_words(index[first + i]["address"], records[done:].ctypes.data, sizes[i])
        done += sizes[i]
    return records


@kernel
def record_sizes(changes: Array, words: int) -> Array:
    """The words of records with so many `changes` each, where 0 stands for a whole frame."""
    sizes = np.full(len(changes), words)
    for i in range(len(changes)):
        if changes[i]:
            sizes[i] = arena.size_class(deltas.words_for(changes[i]), words)[1]
    return sizes
