"""A column of frame stacks, which holds only the numbers of each stack's frames."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from ..common import memory, ring
from ..common.dumps import Dump, Stream
from ..common.kernel import array_at, kernel
from ..common.nests import Array
from .column import Column, Maker, Moves, TypedColumn
from .frame_pool import ADDRESS, FramePool


def is_stack(like: Array, depth: int) -> bool:
    """Whether rows like these can be `depth` frames along their last axis."""
    numeric = like.dtype.kind in "biuf" and like.itemsize <= 8
    return numeric and like.ndim >= 3 and all(like.shape[1:]) and like.shape[-1] % depth == 0


def frame_words(like: Array, depth: int) -> int:
    """The 64-bit words that hold one frame of such a stack."""
    return -(-math.prod(like.shape[1:]) * like.itemsize // (8 * depth))


class FrameColumn(TypedColumn):
    """Stacks of `depth` frames, with equal frames stored once in a `FramePool`. It is lossless."""

    def __init__(self, pool: FramePool, depth: int, size: int, like: Array) -> None:
        super().__init__(like.shape[1:], like.dtype)
        self.pool = pool
        self.numbers = memory.allocate((size, depth), np.int32)
        self._depth = depth
        self._bits = np.dtype(f"u{like.itemsize}")
        self._split, self._join = _kernels(depth, like.shape[-1] // depth)

    def admit(self, values: Any, live: list[slice], make: Maker) -> tuple[Column, Any]:
        column, admitted = super().admit(values, live, make)
        if column is self:
            self.pool.promise(min(len(admitted), len(self.numbers)) * self._depth)
        return column, admitted

    def put(self, slots: slice, admitted: Any) -> None:
        numbers = self.numbers[slots]
        for segment in ring.chunks([slice(0, len(numbers))], 4 * admitted[:1].nbytes):
            stacks = np.ascontiguousarray(admitted[segment]).reshape(
                segment.stop - segment.start, -1
            )
            frames = np.zeros((len(stacks) * self._depth, self.pool.words), np.uint64)
            self._split(stacks.view(self._bits), frames.view(self._bits))
            self.pool.store(frames, numbers[segment].reshape(-1))

    def take(self, slots: Array) -> Any:
        stacks = np.empty((len(slots), math.prod(self.shape)), self._bits)
        self._join(self.pool.index, self.numbers.take(slots, 0), stacks)
        return stacks.view(self.dtype).reshape(len(slots), *self.shape)

    def resized(self, size: int, moves: Moves) -> Column:
        column = FrameColumn(self.pool, self._depth, size, np.empty((0, *self.shape), self.dtype))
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

    def nbytes(self, rows: int, spare: list[slice]) -> int:
        return int(rows * self._depth * (self.numbers.itemsize + self.pool.bytes_per_use()))

    def dump(self, live: list[slice]) -> Dump:
        layout = {"dtype": self.dtype.str, "shape": list(self.shape)}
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
    def join(index: Array, numbers: Array, stacks: Array) -> None:
        length, addresses = stacks.shape[1] // depth, np.empty(depth, np.int64)
        for row in range(len(stacks)):
            stack = stacks[row]
            if not numbers[row, 0]:  # The slot was never written: leave the output unset.
                continue
            for frame in range(depth):
                addresses[frame] = index[numbers[row, frame], ADDRESS]
            frames = to_fixed_tuple(addresses, depth)  # A tuple can stay in registers.
            for pixel in range(length // channels):
                for frame in range(depth):
                    stored = array_at(frames[frame], length, stack)
                    for channel in range(channels):
                        value = stored[pixel * channels + channel]
                        stack[pixel * stride + frame * channels + channel] = value

    return split, join
