"""Deduplicated frames: a hash table keyed by content, with reference counts."""

from collections.abc import Callable, Iterator

import numpy as np

from ..common import memory, ring
from ..common.dumps import Stream
from ..common.kernel import array_at, kernel
from ..common.nests import Array

ADDRESS, USES, HASH, CHAIN = range(4)
"""The fields of a frame's row in `FramePool.index`. `USES` is its reference count.

`CHAIN` is the next frame in its hash bucket, or in the free list.
"""
_TOP, _FREE, _LIVE, _ALL_USES = range(4)
"""Counters: the highest number used, the free list's head, the frames held, all references."""
_MIN_BLOCK_BYTES = 4 << 20


class FramePool:
    """Frames of `words` 64-bit words each. They are numbered from 1; 0 means none.

    They lie in blocks that never move, and freed places are used again before new ones, so the
    pool takes the memory of the most frames that it has held at a time.
    """

    def __init__(self, words: int, allocate: Callable[..., Array]) -> None:
        self.words = words
        self.index = np.zeros((1, 4), np.int64)
        self._allocate = allocate
        self._blocks: list[Array] = []
        self._capacity = self._promised = self._kept_blocks = 0
        self._buckets = np.zeros(1, np.int32)
        self._counts = np.zeros(4, np.int64)

    def bytes_per_use(self) -> float:
        """What a reference to a frame costs, if all share the pool's size evenly."""
        live, uses = self._counts[_LIVE:].tolist()
        return frame_cost(self.words, live, uses)

    def promise(self, frames: int) -> None:
        """Reserve room for `frames` more frames, so that a later `store` cannot fail."""
        self._reserve(self._promised + frames)
        self._promised += frames

    def retract(self) -> None:
        """Cancel all promises, and free the blocks that were allocated for them."""
        self._promised = 0
        while len(self._blocks) > self._kept_blocks:
            self._capacity -= len(self._blocks.pop())

    def store(self, frames: Array, numbers: Array) -> None:
        """Store `frames`, and write their numbers into `numbers`.

        The frames that `numbers` referred to before each lose a reference.
        """
        self._promised = 0
        self._reserve(len(frames))
        self._kept_blocks = len(self._blocks)
        _store(self.index, self._buckets, self._counts, frames, numbers)

    def release(self, numbers: Array) -> None:
        """Drop one reference to each frame in `numbers`. Zeros are skipped."""
        _release_all(self.index, self._buckets, self._counts, numbers)

    def _reserve(self, frames: int) -> None:
        lacking = self._counts.item(_LIVE) + frames - self._capacity
        if lacking <= 0:
            return
        count = max(lacking, self._capacity // 8, _MIN_BLOCK_BYTES // (8 * self.words + 32))
        block = self._allocate((count, self.words), np.uint64)
        if self._capacity + count >= len(self.index):
            index = memory.allocate((2 * (self._capacity + count), 4), np.int64)
            index[: self._capacity + 1] = self.index[: self._capacity + 1]
            self._buckets = np.zeros(1 << (self._capacity + count).bit_length(), np.int32)
            self.index = index
            _rechain(index, self._buckets, self._counts)
        new = slice(self._capacity + 1, self._capacity + count + 1)
        self.index[new, ADDRESS] = block.ctypes.data + np.arange(count) * 8 * self.words
        self._blocks.append(block)
        self._capacity += count

    def dump(self) -> Stream:
        """All frames up to the highest number used, in order, including freed ones."""
        top = self._counts.item(_TOP)

        def chunks() -> Iterator[Array]:
            left = top
            for block in self._blocks:
                for segment in ring.chunks([slice(0, min(left, len(block)))], 8 * self.words):
                    yield block[segment]
                left = max(0, left - len(block))

        return Stream(np.dtype(np.uint64), (top, self.words), chunks)

    def restore(self, frames: Stream, references: list[Array]) -> None:
        """Fill this new pool from a dump, given the numbers in all the stacks that use it.

        If most frames are not used any more, they are left out and the stacks are renumbered.
        """
        uses = np.zeros(len(frames) + 1, np.int64)
        for numbers in references:
            partial = (numbers.min(axis=1) == 0) & (numbers[:, 0] != 0)
            if not 0 <= numbers.min() <= numbers.max() <= len(frames) or partial.any():
                raise ValueError("a stack refers to a frame that is missing")
            uses += np.bincount(numbers.ravel(), minlength=len(uses))
        uses[0] = 0
        if ring.smaller(int(np.count_nonzero(uses)), len(frames)):
            new_numbers = np.cumsum(uses > 0)
            for numbers in references:
                numbers[:] = new_numbers[numbers]
            frames, uses = frames.only(uses[1:] > 0), np.append(0, uses[uses > 0])
        if len(frames):
            self._reserve(len(frames))
            frames.into(self._blocks[0])
        self._kept_blocks, self._counts[_TOP] = len(self._blocks), len(frames)
        self.index[: len(uses), USES] = uses
        _rehash(self.index, len(frames), self.words)
        _rechain(self.index, self._buckets, self._counts)


def frame_cost(words: int, frames: int, uses: int) -> float:
    """The bytes of `frames` frames and their index entries, shared evenly among their `uses`."""
    return frames * 8 * (words + 4) / max(1, uses)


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
def _store(index: Array, buckets: Array, counts: Array, frames: Array, numbers: Array) -> None:
    mask, words = len(buckets) - 1, frames.shape[1]
    for i in range(len(frames)):
        frame = frames[i]
        hashed = _hash(frame)
        found = buckets[hashed & mask]
        while found and not (
            index[found, HASH] == hashed
            and _same(array_at(index[found, ADDRESS], words, frame), frame)
        ):
            found = index[found, CHAIN]
        if not found:
            if counts[_FREE]:
                found, counts[_FREE] = counts[_FREE], index[counts[_FREE], CHAIN]
            else:
                found = counts[_TOP] = counts[_TOP] + 1
            stored = array_at(index[found, ADDRESS], words, frame)
            for word in range(words):
                stored[word] = frame[word]
            index[found, HASH], index[found, CHAIN] = hashed, buckets[hashed & mask]
            buckets[hashed & mask] = found
            counts[_LIVE] += 1
        index[found, USES] += 1
        counts[_ALL_USES] += 1
        if numbers[i]:
            _release(index, buckets, counts, numbers[i])
        numbers[i] = found


@kernel
def _release(index: Array, buckets: Array, counts: Array, number: int) -> None:
    index[number, USES] -= 1
    counts[_ALL_USES] -= 1
    if index[number, USES] == 0:
        bucket = index[number, HASH] & (len(buckets) - 1)
        before = buckets[bucket]
        if before == number:
            buckets[bucket] = index[number, CHAIN]
        else:
            while index[before, CHAIN] != number:
                before = index[before, CHAIN]
            index[before, CHAIN] = index[number, CHAIN]
        index[number, CHAIN], counts[_FREE] = counts[_FREE], number
        counts[_LIVE] -= 1


@kernel
def _release_all(index: Array, buckets: Array, counts: Array, numbers: Array) -> None:
    for number in numbers:
        if number:
            _release(index, buckets, counts, number)


@kernel
def _rehash(index: Array, top: int, words: int) -> None:
    like = np.empty(0, np.uint64)
    for number in range(1, top + 1):
        index[number, HASH] = _hash(array_at(index[number, ADDRESS], words, like))


@kernel
def _rechain(index: Array, buckets: Array, counts: Array) -> None:
    """Rebuild the buckets, the free list and the counts from each frame's uses and hash."""
    buckets[:], counts[_FREE:] = 0, 0
    for number in range(counts[_TOP], 0, -1):
        if index[number, USES]:
            bucket = index[number, HASH] & (len(buckets) - 1)
            index[number, CHAIN], buckets[bucket] = buckets[bucket], number
            counts[_LIVE] += 1
            counts[_ALL_USES] += index[number, USES]
        else:
            index[number, CHAIN], counts[_FREE] = counts[_FREE], number
