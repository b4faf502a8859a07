"""Arrays inside a dump, and dumps as plain states.

A *dump* is a tree of dicts, lists and plain values whose arrays are `Stream`s, so that it can
be written or read chunk by chunk. It refers to live storage: use it under the buffer's lock.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import ring
from .nests import Array

Dump = dict[str, Any]


@dataclass(frozen=True)
class Stream:
    """An array that is read in chunks of whole rows. A chunk is valid until the next is read."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[Array]]
    fill: Callable[[list[Array]], None] | None = None
    """Reads all rows straight into the given arrays, where that saves a copy."""
    may_hold_pickles: bool = True
    """False for a stream from a file that was opened without `allow_pickle`."""

    @classmethod
    def of(cls, array: Array, segments: list[slice] | None = None) -> "Stream":
        """The rows of `array`, or just those in `segments`."""
        chosen = [slice(0, len(array))] if segments is None else segments
        shape = (sum(segment.stop - segment.start for segment in chosen), *array.shape[1:])
        width = array[:1].nbytes
        return cls(array.dtype, shape, lambda: (array[c] for c in ring.chunks(chosen, width)))

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def expect(self, dtype: Any, count: int) -> "Stream":
        """This stream, which must be `count` values of `dtype`."""
        if self.dtype != dtype or self.shape != (count,):
            raise ValueError(
                f"expected {count} values of {np.dtype(dtype)}, found {self.shape} of {self.dtype}"
            )
        return self

    def into(self, target: Array, start: int = 0) -> Array:
        """Write the rows into the ring `target` from position `start` on, and return it."""
        if self.fill and target.dtype == self.dtype and len(self) <= len(target):
            self.fill(
                [target[segment] for segment in ring.slots(start, start + len(self), len(target))]
            )
            return target
        for chunk in self.chunks():
            ring.write(target, start, chunk)
            start += len(chunk)
        return target

    def only(self, wanted: Array) -> "Stream":
        """The rows for which `wanted` is true."""

        def chunks() -> Iterable[Array]:
            first = 0
            for chunk in self.chunks():
                yield chunk[wanted[first : first + len(chunk)]]
                first += len(chunk)

        return Stream(self.dtype, (int(np.count_nonzero(wanted)), *self.shape[1:]), chunks)

    def read(self) -> Array:
        """The whole array, as a copy."""
        return self.into(np.empty(self.shape, self.dtype))


def raw_bytes(chunk: Array) -> memoryview:
    """The bytes of `chunk`, in C order."""
    return np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data


def freeze(node: Any) -> Any:
    """A dump as plain values and bytes, which share nothing with it and compare with ``==``."""
    if isinstance(node, Stream):
        content = b"".join(map(raw_bytes, node.chunks()))
        return {"$array": content, "dtype": node.dtype.str, "shape": list(node.shape)}
    return list(node) if isinstance(node, range) else _map_children(freeze, node)


def thaw(node: Any) -> Any:
    """The dump that `freeze` was given."""
    # A user's column may be named "$array" too, but its value is never bytes.
    if isinstance(node, dict) and isinstance(node.get("$array"), bytes):
        return Stream.of(np.frombuffer(node["$array"], node["dtype"]).reshape(node["shape"]))
    return _map_children(thaw, node)


def _map_children(function: Callable[[Any], Any], node: Any) -> Any:
    if isinstance(node, dict):
        return {key: function(child) for key, child in node.items()}
    return [function(child) for child in node] if isinstance(node, list) else node
