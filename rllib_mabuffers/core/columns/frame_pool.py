"""Frames that are stored once each, and may be compressed."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..common import memory, ring
from ..common.dumps import Stream
from ..common.nests import Array
from . import frame_index as kernels
from .arena import Arena
from .frame_index import CREATED, ENTRY, LIVE, STACK_USES, TOP, WORDS
from .saved_frames import SavedFrames


class FramePool:
    """Frames of `words` 64-bit words each, found by content. They are numbered from 1; 0 is none.

    With `compress`, a new frame is stored as a delta where that is smaller. A pool without it may
    still hold deltas from a snapshot.
    """

    def __init__(self, words: int, allocate: Callable[..., Array], compress: bool) -> None:
        self.words, self._allocate, self._compress = words, allocate, compress
        self._clear()

    def _clear(self) -> None:
        """Start with no frames, and no memory for them."""
        self.observations = 0
        """How many steps' observations have been stored, as the columns count them."""
        self.index = np.zeros(1, ENTRY)
        self._arena = Arena(self.words, self._allocate)
        self._promised = 0
        self._buckets = np.zeros(1, np.int32)
        self._counts = np.zeros(CREATED + 1, np.int64)

    @property
    def created(self) -> int:
        """How many frames have been new to the pool, since it was made or restored."""
        return int(self._counts.item(CREATED))

    @property
    def share_of_raw_size(self) -> float:
        """What the frames take, as a share of what they would take whole."""
        return float(self._counts[WORDS] / max(1, self._counts[LIVE] * self.words))

    def bytes_per_use(self) -> float:
        """What a reference to a frame costs, if all share the pool's size evenly."""
        live, uses, words = self._counts[[LIVE, STACK_USES, WORDS]].tolist()
        return float(8 * words + ENTRY.itemsize * live) / max(1, int(uses))

    def promise(self, frames: int) -> None:
        """Reserve room for `frames` more frames, so that a later `store` cannot fail."""
        self._reserve(self._promised + frames)
        self._promised += frames

    def retract(self) -> None:
        """Cancel all promises, and free the blocks that were allocated for them."""
        self._promised = 0
        self._arena.free_unused_blocks()

    def store(self, frames: Array, numbers: Array) -> None:
        """Store `frames`, and write their numbers into `numbers`.

        The frames that `numbers` referred to before each lose a reference.
        """
        self._promised, arena = 0, self._arena
        self._reserve(len(frames))
        table = self.index, self._buckets, self._counts
        kernels.store(*table, arena.state, arena.blocks, frames, numbers, self._compress)

    def release(self, numbers: Array) -> None:
        """Drop one reference to each frame in `numbers`. Zeros are skipped.

        A freed frame's room goes to a later frame. A pool that is left empty frees its memory,
        since frames of its size may never come again.
        """
        table = self.index, self._buckets, self._counts
        kernels.release(*table, self._arena.state, numbers, self.words)
        if not self._counts.item(LIVE) and not self._promised:
            self._clear()

    def dump(self) -> Any:
        """What `SavedFrames` reads: all frames up to the highest number used, or else None.

        Without deltas it is a plain matrix.
        """
        if not (top := self._counts.item(TOP)):
            return None
        held = self.index[1 : top + 1]
        is_delta = (held["key"] > 0) & (held["uses"] > 0)
        described = np.stack([held["key"], held["changes"]], 1, dtype=np.int64) * is_delta[:, None]
        if has_deltas := is_delta.any():  # Then a freed frame is written as the smallest delta.
            described[held["uses"] == 0] = described[is_delta.argmax(), 0], 1
        sizes = kernels.record_sizes(described[:, 1].copy(), self.words)

        def chunks() -> Iterator[Array]:
            for segment in ring.chunks([slice(0, top)], int(8 * sizes.mean())):
                records = kernels.gather(self.index, segment.start + 1, sizes[segment])
                yield records if has_deltas else records.reshape(-1, self.words)

        if not has_deltas:
            return Stream(np.dtype(np.uint64), (top, self.words), chunks)
        records = Stream(np.dtype(np.uint64), (int(sizes.sum()),), chunks)
        return {"words": self.words, "deltas": Stream.of(described), "records": records}

    def restore(self, saved: SavedFrames, references: list[Array]) -> None:
        """Fill this new pool, given the numbers in all the stacks that use it.

        If most frames are not used any more, they are left out and the stacks are renumbered.
        """
        uses = saved.uses(references)
        if ring.smaller(int(np.count_nonzero(uses)), len(uses) - 1):
            new_numbers = saved.keep(uses > 0)
            for numbers in references:
                numbers[:] = new_numbers[numbers]
            uses = np.append(0, uses[uses > 0])
        self._reserve_numbers(len(uses))
        block = self._arena.take_block(int(saved.sizes.sum()))
        if len(block):
            saved.records.into(block.reshape(saved.records.shape))
        index = self.index[: len(uses)]
        index["address"] = block.ctypes.data + 8 * (saved.sizes.cumsum() - saved.sizes)
        index["uses"], index["key"], index["changes"] = uses, saved.keys, saved.changes
        self._counts[TOP] = len(uses) - 1
        self._counts[STACK_USES] = sum(np.count_nonzero(numbers) for numbers in references)
        if not kernels.adopt(self.index, self._counts, self._arena.state, self.words):
            raise ValueError("a frame's delta is malformed")
        kernels.rechain(self.index, self._buckets, self._counts)

    def _reserve(self, frames: int) -> None:
        self._arena.reserve(frames, not self._compress)
        self._reserve_numbers(self._counts.item(LIVE) + frames)

    def _reserve_numbers(self, count: int) -> None:
        if count >= len(self.index):
            top = self._counts.item(TOP)
            index = memory.allocate((2 * count + 64,), ENTRY)
            buckets = np.zeros(1 << (count + 32).bit_length(), np.int32)
            index[: top + 1] = self.index[: top + 1]
            kernels.rechain(index, buckets, self._counts)
            self.index, self._buckets = index, buckets
