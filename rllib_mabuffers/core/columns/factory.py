"""How a buffer lays out its columns, and whether they can fit."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ..common import memory
from ..common.dumps import Dump, Stream
from ..common.guard import Guard
from ..common.memory import gigabytes
from ..common.nests import Array, Data, leaves
from ..common.refusals import Warner
from . import disk
from .column import ArrayColumn, Column
from .frame_pool import FramePool
from .frames import FrameColumn, frame_words, is_stack
from .schema import Schema

_LARGE_ROW = 64
"""A column with at least this many bytes per row goes into `storage_dir`."""


class ColumnFactory:
    """Makes the columns of all the tables of one buffer, which share frames and warnings.

    Args:
        schema: What the front's columns mean.
        frame_stack: Observations are stacks of this many frames, each of which is stored once.
        storage_dir: Large columns go into memory-mapped files in this directory.
        guard: The buffer's guard. It is told of such files, since a forked child cannot use them.
    """

    def __init__(
        self,
        schema: Schema,
        frame_stack: int | None = None,
        storage_dir: str | None = None,
        guard: Guard | None = None,
    ) -> None:
        self.schema = schema
        self.warn = Warner()
        self._guard = guard
        self._directory_prepared = False
        self._depth = frame_stack
        self._directory = storage_dir
        self._pools: dict[int, FramePool] = {}
        self._saved_pools: dict[int, FramePool] = {}
        self._restored: list[FrameColumn] = []

    def column(self, name: str, size: int, like: Array, may_grow: bool) -> Column:
        """An empty column of `size` slots for typed values."""
        if self._depth and self._is_frame_stack(name, like):
            return FrameColumn(self._pool(frame_words(like, self._depth)), self._depth, size, like)
        return ArrayColumn(self._allocator(_width(like), may_grow), size, like)

    def row_bytes(self, data: Data) -> int:
        """A lower bound on the bytes that one row like those of `data` takes."""
        return sum(self._widths(data))

    def check_room(self, capacity: int, layouts: Iterable[Data], allocated: bool = False) -> None:
        """Refuse a capacity if that many rows of each of `layouts` cannot fit.

        With `allocated`, the files exist already, so free disk space is not checked.
        """
        layouts = list(layouts)
        for data in layouts:
            name = self.schema.observation
            stacks = (self._is_frame_stack(name, leaf) for leaf in leaves(data.get(name, ())))
            if self._depth and not any(stacks):
                self.warn(
                    "frame_stack",
                    f"frame_stack={self._depth} saves nothing: no observation is an image with "
                    f"a multiple of {self._depth} channels on its last axis.",
                )
        if shortage := self._shortage(capacity, [(data, 1.0) for data in layouts], not allocated):
            raise ValueError(f"capacity {capacity:,} needs at least {shortage}")

    def forecast(self, capacity: int, layouts: list[tuple[Data, float]]) -> None:
        """Warn if a full buffer will not fit. `layouts` has (example rows, rows per step) pairs."""
        if shortage := self._shortage(capacity, layouts, True):
            self.warn(
                "room", f"If steps go on like these, capacity {capacity:,} will need {shortage}."
            )

    def _shortage(
        self, capacity: int, layouts: list[tuple[Data, float]], disk_too: bool
    ) -> str | None:
        in_memory = on_disk = 0.0
        for data, rate in layouts:
            for width in self._widths(data):
                if self._directory and width >= _LARGE_ROW:
                    on_disk += rate * width
                else:
                    in_memory += rate * width
        places = [(in_memory, memory.memory_limit(), "of memory")]
        if self._directory and disk_too:
            room = disk.free_space(self._prepared(self._directory))
            places.append((on_disk, room, f"free in storage_dir {self._directory!r}"))
        for step, room, place in places:
            if capacity * step > room:
                return (
                    f"{gigabytes(capacity * step)} ({step:,.0f} bytes a step), but there is "
                    f"{gigabytes(room)} {place}. Lower capacity, set frame_stack if observations "
                    "are stacked frames, or set storage_dir to a disk with room"
                )
        return None

    def abandon(self) -> None:
        """After a refused `add`, free the room that was reserved for its frames."""
        for pool in self._pools.values():
            pool.retract()

    def dump(self) -> list[Stream]:
        """The frames that stacks refer to."""
        return [frames for pool in self._pools.values() if len(frames := pool.dump())]

    @contextlib.contextmanager
    def restoring(self, dump: list[Stream]) -> Iterator[None]:
        """Restore the frames in `dump`. Restore the tables that use them inside the block."""
        streams: dict[int, Stream] = {}
        for frames in dump:
            _, words = frames.shape
            if frames.dtype != np.uint64 or not words:
                raise ValueError("the frames are malformed")
            if streams.setdefault(words, frames) is not frames:
                raise ValueError("the frames are there twice")
        self._saved_pools = pools = {w: FramePool(w, self._allocator(8 * w)) for w in streams}
        try:
            yield
        finally:
            restored, self._restored, self._saved_pools = self._restored, [], {}
        for words, pool in pools.items():
            columns = [column for column in restored if column.pool is pool]
            pool.restore(streams[words], [column.numbers for column in columns])
            # Stacks that were saved as plain arrays may have started a pool of their own.
            if (shared := self._pools.setdefault(words, pool)) is not pool:
                for column in columns:
                    column.move_to(shared)

    def restored_frames(self, dump: Dump, size: int, position: int) -> FrameColumn:
        """The frame column in `dump`, whose first row is at `position`.

        It stays a frame column whatever this factory's `frame_stack` is.
        """
        like, (_, depth) = np.empty((0, *dump["shape"]), dump["dtype"]), dump["numbers"].shape
        if not is_stack(like, depth):
            raise ValueError("is no stack of frames")
        if (pool := self._saved_pools.get(words := frame_words(like, depth))) is None:
            if len(dump["numbers"]):
                raise ValueError("has frames of a size that is missing")
            pool = self._pool(words)
        self._restored.append(FrameColumn(pool, depth, size, like))
        dump["numbers"].into(self._restored[-1].numbers, position)
        return self._restored[-1]

    def _pool(self, words: int) -> FramePool:
        if words not in self._pools:
            self._pools[words] = FramePool(words, self._allocator(8 * words))
        return self._pools[words]

    def _is_frame_stack(self, name: str, like: Array) -> bool:
        observations = self.schema.observation, self.schema.next_observation
        return self._depth is not None and name in observations and is_stack(like, self._depth)

    def _widths(self, data: Data) -> Iterator[int]:
        """The bytes per row of each array. A stacked observation counts as one new frame.

        A stacked next observation counts as nothing, since it shares its frames.
        """
        for name, values in data.items():
            for leaf in leaves(values):
                if not self._is_frame_stack(name, leaf):
                    yield _width(leaf)
                elif name == self.schema.observation:
                    yield _width(leaf) // (self._depth or 1)

    def _allocator(self, width: int, may_grow: bool = False) -> Callable[..., Array]:
        if self._directory and width >= _LARGE_ROW:
            if self._guard is not None:
                self._guard.has_files = True
            return functools.partial(disk.allocate, self._prepared(self._directory))
        return functools.partial(memory.allocate, may_grow=may_grow)

    def _prepared(self, directory: str) -> str:
        if not self._directory_prepared:
            disk.prepare(directory)
            self._directory_prepared = True
        return directory


def _width(like: Array) -> int:
    return math.prod(like.shape[1:]) * like.itemsize
