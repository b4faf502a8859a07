"""The inner loops of a `FramePool`: a hash table keyed by content, with reference counts."""

import numpy as np

from ..common.kernel import array_at, copy_words, kernel
from ..common.nests import Array
from . import arena, deltas

ADDRESS, USES, HASH, CHAIN, KEY, CHANGES = range(6)
"""A frame's row in the index. `CHAIN` is the next frame in its hash bucket, or in the free list.

`USES` counts the stacks and the deltas that refer to it. A delta has its key frame's number as
`KEY`, and its `CHANGES`. A whole frame has minus the number of deltas ever made from it as `KEY`,
and the sum of their changes as `CHANGES`.
"""
TOP, LATEST, FREE, LIVE, STACK_USES, WORDS, CREATED = range(7)
"""The counters: the highest number used, the frame stored last, the free list's head, the frames
held, the stacks' references, the words of all records, and the frames ever stored."""


@kernel
def record_size(index: Array, number: int, words: int) -> int:
    """The words that a frame takes in the arena."""
    if index[number, KEY] <= 0:
        return words
    return arena.size_class(deltas.words_for(index[number, CHANGES]), words)[1]


@kernel
def address_of(index: Array, number: int, scratch: Array) -> int:
    """Where the whole frame is. A delta is decoded into `scratch` for that."""
    key = index[number, KEY]
    if key <= 0:
        return int(index[number, ADDRESS])
    deltas.decode(index[key, ADDRESS], index[number, ADDRESS], index[number, CHANGES], scratch)
    return int(np.int64(scratch.ctypes.data))


@kernel
def _hash(frame: Array) -> int:
    total = key = np.uint64(0)
    for word in frame:
        key += np.uint64(0x9E3779B97F4A7C15)
        mixed = (word ^ key) * np.uint64(0xD6E8FEB86659FD93)
        total += mixed ^ (mixed >> np.uint64(31))
    total *= np.uint64(0xD6E8FEB86659FD93)
    return int(np.int64(total >> np.uint64(24)))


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
            index[found, HASH] == hashed
            and _same(array_at(address_of(index, found, scratch), words, frame), frame)
        ):
            found = index[found, CHAIN]
        if not found:
            found = _create(index, counts, room, blocks, frame, places)
            index[found, HASH], index[found, CHAIN] = hashed, buckets[hashed & mask]
            buckets[hashed & mask] = found
        index[found, USES] += 1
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
    key = index[key, KEY] if index[key, KEY] > 0 else key
    if len(places) and index[counts[LATEST], USES]:
        most = (8 * words * 7 // 8 // 5 + index[key, CHANGES]) // (1 - index[key, KEY])
        changes = deltas.find_changes(
            array_at(index[key, ADDRESS], words, frame), frame, most, places
        )
        changes *= changes <= most
    number = counts[FREE]
    if number:
        counts[FREE] = index[number, CHAIN]
    else:
        number = counts[TOP] = counts[TOP] + 1
    index[number, KEY], index[number, CHANGES] = key if changes else 0, changes
    size = record_size(index, number, words)
    address = index[number, ADDRESS] = arena.take(room, blocks, size, words)
    if changes:
        deltas.write(frame, places[:changes], address, size)
        index[key, USES] += 1
        index[key, KEY] -= 1
        index[key, CHANGES] += changes
    else:
        copy_words(np.int64(frame.ctypes.data), address, words)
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
        number = np.int64(numbers[i])
        counts[STACK_USES] -= number > 0
        while number > 0:
            index[number, USES] -= 1
            if index[number, USES]:
                break
            _unchain(index, buckets, number)
            size = record_size(index, number, words)
            arena.give_back(room, index[number, ADDRESS], size, words)
            index[number, CHAIN], counts[FREE] = counts[FREE], number
            counts[LIVE] -= 1
            counts[WORDS] -= size
            number = index[number, KEY]


@kernel
def _unchain(index: Array, buckets: Array, number: int) -> None:
    bucket = index[number, HASH] & (len(buckets) - 1)
    before = buckets[bucket]
    if before == number:
        buckets[bucket] = index[number, CHAIN]
    else:
        while index[before, CHAIN] != number:
            before = index[before, CHAIN]
        index[before, CHAIN] = index[number, CHAIN]


@kernel
def rechain(index: Array, buckets: Array, counts: Array) -> None:
    """Rebuild the empty buckets and the free list from each frame's uses and hash."""
    counts[FREE] = 0
    for number in range(counts[TOP], 0, -1):
        if index[number, USES]:
            bucket = index[number, HASH] & (len(buckets) - 1)
            index[number, CHAIN], buckets[bucket] = buckets[bucket], number
        else:
            index[number, CHAIN], counts[FREE] = counts[FREE], number


@kernel
def adopt(index: Array, counts: Array, room: Array, words: int) -> bool:
    """Complete a restored index, which has addresses, uses and deltas. False if a delta is bad."""
    scratch = np.empty(words, np.uint64)
    for number in range(1, counts[TOP] + 1):
        key, changes, address = index[number, KEY], index[number, CHANGES], index[number, ADDRESS]
        size = record_size(index, number, words)
        if not index[number, USES]:
            arena.give_back(room, address, size, words)
            continue
        if key > 0:
            if not deltas.stays_within(address, changes, words):
                return False
            index[key, KEY] -= 1
            index[key, CHANGES] += changes
        index[number, HASH] = _hash(array_at(address_of(index, number, scratch), words, scratch))
        counts[LIVE] += 1
        counts[WORDS] += size
    return True


@kernel
def gather(index: Array, first: int, sizes: Array) -> Array:
    """The records from number `first` on, end to end. Those of freed frames are zeros."""
    records, done = np.zeros(sizes.sum(), np.uint64), 0
    for i in range(len(sizes)):
        if index[first + i, USES]:
            copy_words(
                index[first + i, ADDRESS], np.int64(records.ctypes.data) + 8 * done, sizes[i]
            )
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
