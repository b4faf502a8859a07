"""Room for records of 64-bit words, in blocks that never move.

A record's size is rounded up to a size class. A freed record goes on its class's list, through its
first word, and is used again before new room is. Memory is committed only as it is written.
"""

from collections.abc import Callable

import numpy as np

from ..common.kernel import array_at, kernel
from ..common.nests import Array

_MIN_BLOCK_BYTES = 4 << 20

_BLOCK, _USED, _FREE_FULL, _HEADS = range(4)
"""`Arena.state`: the block in use, the words used in it, how many full-sized records are free, and
from `_HEADS` on the address of each class's first free record. Class 0 is the full size."""
_CLASSES = 512


class Arena:
    """Records of at most `words` words. The kernels below take `state` and `blocks`."""

    def __init__(self, words: int, allocate: Callable[..., Array]) -> None:
        self.state = np.zeros(_HEADS + _CLASSES, np.int64)
        self.blocks = np.empty((0, 2), np.int64)
        """Each block's address and size in words."""
        self._words, self._allocate = words, allocate
        self._arrays: list[Array] = []

    def reserve(self, records: int, are_full: bool) -> None:
        """Make sure that so many records can be taken. With `are_full`, none will be smaller."""
        block, used, free = self.state[:_HEADS].tolist()
        sizes = [len(own) for own in self._arrays[block:]]
        room = sum((size - used * (n == 0)) // self._words for n, size in enumerate(sizes))
        if (lacking := records - room - free * are_full) > 0:
            held = int(self.blocks[:, 1].sum()) // self._words
            count = max(lacking, held // 8, _MIN_BLOCK_BYTES // (8 * self._words + 32))
            self._append(self._allocate((count * self._words,), np.uint64))

    def take_block(self, words: int) -> Array:
        """In a new arena, a block that the caller fills with records."""
        self._append(self._allocate((max(1, words),), np.uint64))
        self.state[_USED] = max(1, words)
        return self._arrays[0][:words]

    def free_unused_blocks(self) -> None:
        kept = self.state.item(_BLOCK) + (self.state.item(_USED) > 0)
        self.blocks = self.blocks[:kept]
        del self._arrays[kept:]

    def _append(self, block: Array) -> None:
        self.blocks = np.vstack([self.blocks, [block.ctypes.data, len(block)]])
        self._arrays.append(block)


@kernel
def size_class(size: int, words: int) -> tuple[int, int]:
    """The class of a record of `size` words, and its size there, which is up to an eighth more."""
    shift = 0
    while (size - 1) >> shift >= 16:
        shift += 1
    steps = ((size - 1) >> shift) + 1
    return (8 * shift + steps, steps << shift) if steps << shift < words else (0, words)


@kernel
def take(state: Array, blocks: Array, size: int, words: int) -> int:
    """The address of room for `size` words. `reserve` comes first."""
    kind, rounded = size_class(size, words)
    address = state[_HEADS + kind]
    if address:
        state[_HEADS + kind] = array_at(address, 1, state)[0]
        state[_FREE_FULL] -= kind == 0
        return int(address)
    while state[_USED] + rounded > blocks[state[_BLOCK], 1]:
        state[_BLOCK], state[_USED] = state[_BLOCK] + 1, 0
    state[_USED] += rounded
    return int(blocks[state[_BLOCK], 0] + 8 * (state[_USED] - rounded))


@kernel
def give_back(state: Array, address: int, size: int, words: int) -> None:
    kind = size_class(size, words)[0]
    array_at(address, 1, state)[0], state[_HEADS + kind] = state[_HEADS + kind], address
    state[_FREE_FULL] += kind == 0
