"""A column of frame stacks, which holds only the numbers of each stack's frames."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..common import memory, ring
from ..common.dumps import Dump, Stream
from ..common.kernel import IS_COMPILED, array_at, as_tuple, kernel
from ..common.nests import Array
from .column import Column, Maker, Moves, TypedColumn
from .frame_index import address_of
from .frame_pool import FramePool

FIRST, LAST = 0, -1


def stacking_axis(like: Array, depth: int) -> int | None:
    """The axis along which rows like these are `depth` frames, or None if they cannot be.

    If both the first and the last axis are multiples of `depth`, it is the shorter one.
    """
    shape = like.shape[1:]
    if not (like.dtype.kind in "biuf" and like.itemsize <= 8 and len(shape) >= 2 and all(shape)):
        return None
    return min(
        (a for a in (LAST, FIRST) if shape[a] % depth == 0), key=shape.__getitem__, default=None
    )


def frame_words(like: Array, depth: int) -> int:
    """The 64-bit words that hold one frame of such a stack."""
    return -(-math.prod(like.shape[1:]) * like.itemsize // (8 * depth))


class FrameColumn(TypedColumn):
    """Stacks of `depth` frames, with equal frames stored once in a `FramePool`. It is lossless."""

    def __init__(self, pool: FramePool, depth: int, axis: int, size: int, like: Array) -> None:
        super().__init__(like.shape[1:], like.dtype)
        self.pool = pool
        self.numbers = memory.allocate((size, depth), np.int32)
        self.depth, self.axis = depth, axis
        self.before_add: Callable[[FrameColumn], None] | None = None
        """If it is set, the column counts its rows among the pool's `observations`."""
        self._bits = np.dtype(f"u{like.itemsize}")
        # Frames along the first axis are like frames of one pixel with very many channels.
        channels = like.shape[-1] if axis == LAST and depth > 1 else math.prod(self.shape)
        self._split, self._join = _kernels(depth, channels // depth)

    def admit(self, values: Any, live: list[slice], make: Maker) -> tuple[Column, Any]:
        column, admitted = super().admit(values, live, make)
        if column is self:
            if self.before_add is not None:
                self.before_add(self)
            self.pool.promise(min(len(admitted), len(self.numbers)) * self.depth)
        return column, admitted

    def put(self, slots: slice, admitted: Any) -> None:
        self.pool.observations += len(admitted) * (self.before_add is not None)
        self._store(self.numbers[slots], admitted)

    def put_at(self, slots: Array, admitted: Any) -> None:
        numbers = self.numbers[slots]
        self._store(numbers, admitted)
        self.numbers[slots] = numbers

    def _store(self, numbers: Array, admitted: Any) -> None:
        for segment in ring.chunks([slice(0, len(numbers))], 4 * admitted[:1].nbytes):
            stacks = np.ascontiguousarray(admitted[segment]).reshape(
                segment.stop - segment.start, -1
            )
            frames = np.zeros((len(stacks) * self.depth, self.pool.words), np.uint64)
            self._split(stacks.view(self._bits), frames.view(self._bits))
            self.pool.store(frames, numbers[segment].reshape(-1))

    def take(self, slots: Array) -> Any:
        stacks = np.empty((len(slots), math.prod(self.shape)), self._bits)
        self._join(self.pool.index, self.numbers.take(slots, 0), self.pool.words, stacks)
        return stacks.view(self.dtype).reshape(len(slots), *self.shape)

    def resized(self, size: int, moves: Moves) -> Column:
        column = copy.copy(self)
        column.numbers = memory.allocate((size, self.depth), np.int32)
        for old, new in moves:
            column.numbers[new] = self.numbers[old]
        return column

    def move_to(self, pool: FramePool) -> None:
        """Keep the frames in another pool from now on."""
        old, self.pool = copy.copy(self), pool
        self.numbers = np.zeros_like(old.numbers)
        for slot in np.flatnonzero(old.numbers[:, 0]).tolist():
            self.put(slice(slot, slot + 1), old.take(np.array([slot])))

    def release(self, moved: Moves) -> None:
        for old, _ in moved:
            self.numbers[old] = 0
        self.pool.release(self.numbers.reshape(-1))
        self.numbers = self.numbers[:0]  # Releasing it again must not free other columns' frames.

    def nbytes(self, rows: int, spare: list[slice]) -> int:
        return int(rows * self.depth * (self.numbers.itemsize + self.pool.bytes_per_use()))

    def dump(self, live: list[slice]) -> Dump:
        layout = {"dtype": self.dtype.str, "shape": list(self.shape), "axis": self.axis}
        return {"kind": "frames", **layout, "numbers": Stream.of(self.numbers, live)}


@functools.cache
def _kernels(depth: int, channels: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """The kernels that split stacks into frames and join them again, for one layout.

    With the layout as constants, the compiler turns these loops into vector shuffles.
    """
    stride = depth * channels

    @kernel
    def split(stacks: Array, frames: Array) -> None:
        for row in range(len(stacks)):
            stack, own = stacks[row], frames[row * depth : (row + 1) * depth]
            for pixel in range(len(stack) // stride):
                for frame in range(depth):
                    for channel in range(channels):
                        value = stack[pixel * stride + frame * channels + channel]
                        own[frame, pixel * channels + channel] = value

    @kernel
    def join(index: Array, numbers: Array, words: int, stacks: Array) -> None:
        addresses, decoded = np.empty(depth, np.int64), np.empty((depth, words), np.uint64)
        for row in range(len(stacks)):
            if not numbers[row, 0]:  # The slot was never written: leave the output unset.
                continue
            for frame in range(depth):
                addresses[frame] = address_of(index, numbers[row, frame], decoded[frame])
            _interleave(as_tuple(addresses, depth), channels, stacks[row])
        decoded[0, 0] = 0  # Numba frees an array after its last use, which an address is not.

    return split, join


@kernel
def _interleave_values(addresses: tuple[int, ...], channels: int, stack: Array) -> None:
    """Fill `stack` from the frames at `addresses`, which take turns to give `channels` values.

    This is a kernel of its own because the compiler does not vectorise it inside `join`'s loop.
    Numba compiles it for each length of the tuple and each constant `channels`.
    """
    depth = len(addresses)
    length = len(stack) // depth
    for pixel in range(length // channels):
        for frame in range(depth):
            stored = array_at(addresses[frame], length, stack)
            for channel in range(channels):
                value = stored[pixel * channels + channel]
                stack[(pixel * depth + frame) * channels + channel] = value


def _interleave_frames(addresses: tuple[int, ...], channels: int, stack: Array) -> None:
    """The same a frame at a time, since uncompiled the loop above takes a minute for a sample."""
    by_frame = stack.reshape(-1, len(addresses), channels)
    for frame, address in enumerate(addresses):
        stored = array_at(address, len(stack) // len(addresses), stack)
        by_frame[:, frame] = stored.reshape(-1, channels)


_interleave = _interleave_values if IS_COMPILED else _interleave_frames
