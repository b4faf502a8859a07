"""A shard's side of saving and loading. Arrays pass through a temporary file, in chunks."""

import math
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ..core import Array, Backend, Dump, backend_of, dumps, refusals

CHUNK_BYTES = 8 << 20


class _Extent(NamedTuple):
    """Stands in for a stream whose bytes are in a file."""

    start: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    may_hold_pickles: bool


def spooled(dump: Dump, write: Callable[[Array], Any]) -> Dump:
    """Pass the bytes of all streams in `dump` to `write`, end to end, and return its outline.

    The *outline* is `dump` with an `_Extent` in place of each stream.
    """
    size = 0

    def stow(stream: dumps.Stream) -> _Extent:
        nonlocal size
        start = size
        for chunk in stream.chunks():
            write(np.frombuffer(dumps.raw_bytes(chunk), np.uint8))
            size += chunk.nbytes
        return _Extent(start, stream.dtype, stream.shape, stream.may_hold_pickles)

    outline: Dump = _replaced(dump, dumps.Stream, stow)
    return outline


def unspooled(outline: Dump, read: Callable[[int, int], bytes]) -> Dump:
    """The dump that `spooled` was given. `read` takes a start and a count of bytes."""

    def stream(extent: _Extent) -> dumps.Stream:
        start, dtype, (length, *row), may_hold_pickles = extent
        width = math.prod(row) * dtype.itemsize
        step = max(1, CHUNK_BYTES // max(1, width))

        def chunks() -> Iterator[Array]:
            for first in range(0, length, step):
                rows = min(step, length - first)
                content = bytearray(read(start + first * width, rows * width))
                yield np.frombuffer(content, dtype).reshape(rows, *row)

        return dumps.Stream(dtype, extent.shape, chunks, None, may_hold_pickles)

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


B = TypeVar("B", bound=Backend)


class StagedContents(Spool, Generic[B]):
    """The buffer that will replace a shard's, while it is being loaded.

    It is one saved shard as it was. If the number of shards has changed, it is instead filled with
    parts of all saved shards, through `deal` and `take`.
    """

    def __init__(self, new_buffer: Callable[..., Any]) -> None:
        super().__init__()
        self.buffer = new_buffer()
        self.backend: B = backend_of(self.buffer)
        self._new_buffer = new_buffer

    def unpack(self, outline: Dump, to_deal: bool) -> None:
        """Restore the saved shard whose bytes have been written to the file.

        It becomes `buffer`, or if `to_deal`, is kept aside as a source for `deal`.
        """
        restore = self._keep_for_dealing if to_deal else self.backend.restore
        with refusals.reading("a shard"):
            restore(unspooled(outline, self.read))
        self._file.seek(0)
        self._file.truncate()

    def deal(self, blocks: int) -> list[Any]:
        """The next block of what is kept aside, which is cut into `blocks`, oldest first."""
        raise NotImplementedError

    def take(self, dealt: Any) -> None:
        """Store a share of all shards' blocks."""
        raise NotImplementedError

    def _keep_for_dealing(self, dump: Dump) -> None:
        raise NotImplementedError

    def _restored(self, dump: Dump, **options: Any) -> B:
        """A saved shard, with the capacity that it had."""
        saved: B = backend_of(self._new_buffer(capacity=dump["options"]["capacity"], **options))
        saved.restore(dump)
        return saved
