"""A shard's side of saving and loading. Arrays pass through a temporary file, in chunks."""

import math
import tempfile
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..batches.mixin import MultiAgentMixInReplayBuffer
from ..batches.uniform import MultiAgentReplayBuffer
from ..core.common.dumps import Dump, Stream, raw_bytes
from ..core.common.errors import reading
from ..core.common.nests import Array
from ..core.selection.selector import PrioritySelector
from .parcel import Parcel

CHUNK_BYTES = 8 << 20


class _Extent(NamedTuple):
    """Stands in for a stream whose bytes are in a file."""

    start: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    may_hold_pickles: bool


def spooled(dump: Dump, write: Callable[[Array], Any]) -> Dump:
    """`dump` without its streams, whose bytes go to `write`, end to end."""
    size = 0

    def stow(stream: Stream) -> _Extent:
        nonlocal size
        start = size
        for chunk in stream.chunks():
            write(np.frombuffer(raw_bytes(chunk), np.uint8))
            size += chunk.nbytes
        return _Extent(start, stream.dtype, stream.shape, stream.may_hold_pickles)

    outline: Dump = _replaced(dump, Stream, stow)
    return outline


def unspooled(outline: Dump, read: Callable[[int, int], bytes]) -> Dump:
    """The dump that `spooled` was given. `read` takes a start and a count of bytes."""

    def stream(extent: _Extent) -> Stream:
        start, dtype, (length, *row), may_hold_pickles = extent
        width = math.prod(row) * dtype.itemsize
        step = max(1, CHUNK_BYTES // max(1, width))

        def chunks() -> Iterator[Array]:
            for first in range(0, length, step):
                rows = min(step, length - first)
                content = bytearray(read(start + first * width, rows * width))
                yield np.frombuffer(content, dtype).reshape(rows, *row)

        return Stream(dtype, extent.shape, chunks, None, may_hold_pickles)

    dump: Dump = _replaced(outline, _Extent, stream)
    return dump


def _replaced(node: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(node, kind):
        return replace(node)
    if isinstance(node, dict):
        return {key: _replaced(child, kind, replace) for key, child in node.items()}
    return [_replaced(child, kind, replace) for child in node] if isinstance(node, list) else node


class Spool:
    """A temporary file, so that a shard goes on serving while its dump is in transit."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def write(self, chunk: Array) -> None:
        self._file.write(chunk.data)

    def read(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        return self._file.read(count)

    def close(self) -> None:
        self._file.close()


class Arrival(Spool):
    """A shard's next contents: one saved shard as it is, or items dealt from several."""

    def __init__(self, new_buffer: Callable[..., MultiAgentReplayBuffer]) -> None:
        super().__init__()
        self.buffer = new_buffer()
        self._new_buffer = new_buffer
        self._guests: list[tuple[MultiAgentReplayBuffer, dict[Hashable, Array]]] = []

    def unpack(self, outline: Dump, as_guest: bool) -> None:
        """Open the saved shard that was written. A guest is only kept to be dealt out."""
        dump = unspooled(outline, self.read)
        with reading("a shard"):
            if as_guest:
                guest = self._new_buffer(capacity=dump["options"]["capacity"], num_shards=1)
                guest._adopt(dump)
                self._guests.append((guest, {k: guest.priorities(k) for k in guest.replay_buffers}))
                self.buffer._num_added += guest.num_added
            else:
                self.buffer._adopt(dump)
        self._file.seek(0)
        self._file.truncate()

    def deal(self, turn: int, turns: int) -> list[tuple[Hashable, Parcel, float]]:
        """Part `turn` of each guest's table, which is cut into `turns` parts, oldest first.

        Each comes with the largest priority ever set. A part with no items is sent too, so that
        every turn shows the columns and dtypes of all guests.
        """
        found = []
        for guest, priorities in self._guests:
            for key, source in guest.replay_buffers.items():
                table, count = source._table, len(source)
                places = np.arange(count * turn // turns, count * (turn + 1) // turns)
                if count:
                    ids, values = table.selector.head + places, priorities[key][places]
                    largest = getattr(table.selector, "largest", 1.0)
                    found.append((key, Parcel.read(table, 0, ids, values), largest))
        return found

    def take(self, parcels: Mapping[Hashable, tuple[Parcel, float]]) -> None:
        """Store dealt items."""
        buffer = self.buffer
        for key, (parcel, largest) in parcels.items():
            if key not in buffer.replay_buffers:
                buffer.replay_buffers[key] = buffer._new_policy_buffer(key)
            table = buffer.replay_buffers[key]._table
            table.add(parcel.as_items())
            if isinstance(table.selector, PrioritySelector):
                table.selector.largest = max(table.selector.largest, largest)
        if isinstance(buffer, MultiAgentMixInReplayBuffer):
            nothing_fresh: Any = {}
            buffer.last_added_batches = nothing_fresh
