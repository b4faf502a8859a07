"""How a buffer lays out its columns, and whether they can fit."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..common import memory
from ..common.dumps import Dump
from ..common.guard import Guard
from ..common.memory import gigabytes
from ..common.nests import Array, Data, leaves
from ..common.options import Storage
from ..common.refusals import Warner
from . import disk
from .column import ArrayColumn, Column
from .frame_pool import FramePool
from .frames import FIRST, LAST, FrameColumn, frame_words, stacking_axis
from .saved_frames import SavedFrames
from .schema import Schema

_STACKS_TO_JUDGE = 256
_LARGE_ROW = 64
"""A column with at least this many bytes per row goes into `storage_dir`."""


class ColumnFactory:
    """Makes the columns of all the tables of one buffer, which share frames and warnings.

    Args:
        schema: What the front's columns mean.
        frame_stack: Observations are stacks of this many frames, each of which is stored once.
        compress: Frames are stored as their differences from key frames.
        storage_dir: Large columns go into memory-mapped files in this directory.
        guard: The buffer's guard. It is told of such files, since a forked child cannot use them.
    """

    def __init__(
        self,
        schema: Schema,
        frame_stack: int | None = None,
        storage_dir: str | None = None,
        guard: Guard | None = None,
        compress: bool = False,
    ) -> None:
        self.schema = schema
        self.warn = Warner()
        self.uncommitted: list[Column] = []
        """The frame columns that were made for staged rows. They already refer to frames."""
        self._guard = guard
        self._directory_prepared = False
        self._depth = frame_stack or (1 if compress else None)
        self._compress = compress
        self._directory = storage_dir
        self._pools: dict[int, FramePool] = {}
        self._saved_pools: dict[int, FramePool] = {}
        self._restored: list[FrameColumn] = []

    @classmethod
    def of(cls, schema: Schema, storage: Storage, guard: Guard) -> "ColumnFactory":
        return cls(schema, storage.frame_stack, storage.storage_dir, guard, storage.compress)

    def column(self, name: str, size: int, like: Array, may_grow: bool) -> Column:
        """An empty column of `size` slots for typed values."""
        if self._depth and (axis := self._axis(name, like)) is not None:
            pool = self._pool(frame_words(like, self._depth))
            column = FrameColumn(pool, self._depth, axis, size, like)
            if name == self.schema.observation:
                column.before_add = functools.partial(
                    _warn_if_little_is_saved, self.warn, self._compress
                )
            return column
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
            axes = {self._axis(name, leaf) for leaf in leaves(data.get(name, ()))}
            if self._depth and axes <= {None}:
                option = (
                    "compress"
                    if self._compress and self._depth == 1
                    else f"frame_stack={self._depth}"
                )
                self.warn(
                    "frame_stack",
                    f"{option} saves nothing: no observation is a numeric array with at least two "
                    f"axes, of which the first or the last is a multiple of {self._depth}.",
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
                    f"{gigabytes(room)} {place}. Lower capacity, set frame_stack and compress if "
                    "observations are images, or set storage_dir to a disk with room"
                )
        return None

    def abandon(self) -> None:
        """After a refused `add`, free the frames and the room that were made ready for it."""
        for pool in self._pools.values():
            pool.retract()
        while self.uncommitted:
            self.uncommitted.pop().release([])

    def dump(self) -> list[Any]:
        """The frames that stacks refer to."""
        return [frames for pool in self._pools.values() if (frames := pool.dump()) is not None]

    @contextlib.contextmanager
    def restoring(self, dump: list[Any]) -> Iterator[None]:
        """Restore the frames in `dump`. Restore the tables that use them inside the block."""
        streams = {frames.words: frames for frames in map(SavedFrames, dump)}
        if len(streams) < len(dump):
            raise ValueError("the frames are there twice")
        self._saved_pools = pools = {words: self._new_pool(words) for words in streams}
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
        axis = dump["axis"]
        if (
            axis not in (FIRST, LAST)
            or stacking_axis(like, depth) is None
            or dump["shape"][axis] % depth
        ):
            raise ValueError("is no stack of frames")
        if (pool := self._saved_pools.get(words := frame_words(like, depth))) is None:
            if len(dump["numbers"]):
                raise ValueError("has frames of a size that is missing")
            pool = self._pool(words)
        self._restored.append(FrameColumn(pool, depth, axis, size, like))
        dump["numbers"].into(self._restored[-1].numbers, position)
        return self._restored[-1]

    def _pool(self, words: int) -> FramePool:
        if words not in self._pools:
            self._pools[words] = self._new_pool(words)
        return self._pools[words]

    def _new_pool(self, words: int) -> FramePool:
        return FramePool(words, self._allocator(8 * words), self._compress)

    def _axis(self, name: str, like: Array) -> int | None:
        """The stacking axis of a column that is stored as frames, or else None."""
        observations = self.schema.observation, self.schema.next_observation
        return stacking_axis(like, self._depth) if self._depth and name in observations else None

    def _widths(self, data: Data) -> Iterator[int]:
        """The bytes per row of each array. A stacked observation counts as one new frame.

        A stacked next observation counts as nothing, since it shares its frames. So does a
        compressed one, which has no lower bound.
        """
        for name, values in data.items():
            for leaf in leaves(values):
                if self._axis(name, leaf) is None:
                    yield _width(leaf)
                elif name == self.schema.observation and not self._compress:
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


def _warn_if_little_is_saved(warn: Warner, compress: bool, column: FrameColumn) -> None:
    """Judge a column's pool by the steps that it has been given so far."""
    pool, depth = column.pool, column.depth
    if pool.observations < _STACKS_TO_JUDGE:
        return
    if depth > 1 and (new := pool.created / pool.observations) > (1 + depth) / 2:
        warn(
            "little saved",
            f"frame_stack={depth} saves little: a step has {new:.1f} new frames and not 1. The "
            f"observations of shape {column.shape} are split along their "
            f"{'first' if column.axis == FIRST else 'last'} axis. Check that they are stacks of "
            f"{depth} frames there, and that no wrapper changes a frame after stacking.",
        )
    elif compress and pool.share_of_raw_size > 0.8:
        warn(
            "little saved",
            "compress saves little: most of each frame differs from the frames before it, as "
            "with noise, a moving camera or normalised observations.",
        )


def _width(like: Array) -> int:
    return math.prod(like.shape[1:]) * like.itemsize
