"""One column's slots: typed values, Python objects, or a nest of such columns."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from ..common import casting, growth, object_codec, ring
from ..common.dumps import Dump, Stream
from ..common.kernel import copy_rows, kernel
from ..common.nests import Array, as_bytes, objects, ranges, row_shape, unbatched
from . import object_streams

Moves = list[tuple[slice, slice]]
Maker = Callable[[Array], "Column"]
"""Makes an empty column, of the right size and kind, for values like the given ones."""

NO_SLOTS = np.empty(0, np.int64)
MOST_NESTING = 32
"""How deep the members of Dict and Tuple spaces may lie."""


class Column(ABC):
    """A fixed number of slots, each for one row's value."""

    usual: tuple[np.dtype[Any], tuple[int, ...]] | None = None
    """The dtype and row shape of arrays that can go straight to `put`, skipping `admit`."""

    @abstractmethod
    def admit(self, values: Any, live: list[slice], make: Maker) -> tuple["Column", Any]:
        """Validate `values`. Returns a column that can hold them, and the values to `put`.

        That is this column, or a copy of its `live` slots with a wider type. This column's values
        are not changed.
        """

    def reserve(self, slots: int) -> None:  # noqa: B027
        """Allocate now whatever `put` will need for the first `slots` slots."""

    @abstractmethod
    def put(self, slots: slice, admitted: Any) -> None:
        """Copy values from `admit` into consecutive slots."""

    def put_at(self, slots: Array, admitted: Any) -> None:
        """As `put`, for slots that may lie anywhere."""
        for row, slot in enumerate(slots.tolist()):
            self.put(slice(slot, slot + 1), admitted[row : row + 1])

    @abstractmethod
    def take(self, slots: Array) -> Any:
        """A copy of the values in `slots`."""

    def take_into(self, blocks: Array, target: Any) -> None:
        """Copy into a contiguous `target`. Each of `blocks` is (first slot, first place, rows)."""
        slots, places, counts = blocks.T
        target[ranges(places, counts)] = self.take(ranges(slots, counts))

    @abstractmethod
    def resized(self, size: int, moves: Moves) -> "Column":
        """A column of `size` slots, filled by (old slots, new slots) pairs."""

    def settle(self) -> None:  # noqa: B027
        """Finish a resize. Called at commit, when this column replaces its `resized` source."""

    def release(self, moved: Moves) -> None:  # noqa: B027
        """Release a discarded column's shared frames, except those in the slots `moved` out."""

    def leaves(self) -> list["Column"]:
        """The columns that hold this one's values: itself, unless it is a nest."""
        return [self]

    @abstractmethod
    def nbytes(self, rows: int, spare: list[slice]) -> int:
        """The bytes that the `rows` held rows take. `spare` are the slots that hold none."""

    @abstractmethod
    def dump(self, live: list[slice]) -> Dump:
        """The values in `live`, in order."""

    def _shape_error(self, values: Any) -> ValueError:
        expected = row_shape(self.take(NO_SLOTS))
        return ValueError(f"has rows of shape {row_shape(values)}, expected {expected}")


class TypedColumn(Column):
    """Values of one shape and dtype, which is widened when a value would not fit."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape = shape
        self.dtype = dtype

    def admit(self, values: Any, live: list[slice], make: Maker) -> tuple[Column, Any]:
        if self.shape and _is_ragged(values):
            return ObjectColumn.replacing(self, live).admit(values, live, make)
        if type(values) is not np.ndarray or values.shape[1:] != self.shape:
            raise self._shape_error(values)
        if values.dtype == self.dtype:
            return self, values
        dtype = casting.holding(self.dtype, values)
        if dtype == self.dtype:
            return self, values.astype(dtype)
        wider = make(np.empty((0, *self.shape), dtype))
        for segment in ring.chunks(live, values[:1].nbytes):
            wider, held = wider.admit(self._cast(self.take(np.r_[segment]), dtype), [], make)
            wider.put(segment, held)
        return wider.admit(self._cast(values, dtype), [], make)

    def _cast(self, values: Array, dtype: np.dtype[Any]) -> Array:
        if not casting.fits(values, dtype):
            raise ValueError(f"no dtype holds both these values and the stored {self.dtype} ones")
        return values.astype(dtype)


class ArrayColumn(TypedColumn):
    """Values side by side in one array."""

    def __init__(self, allocate: Callable[..., Array], size: int, like: Array) -> None:
        super().__init__(like.shape[1:], like.dtype)
        self.usual = self.dtype, self.shape
        self._allocate = allocate
        self.unsettled: tuple[int, int, int] | None = None
        """Set between growing in place and `settle`, while the rows are in their old slots.

        It is (the old size, the oldest row's old slot, its new slot).
        """
        self.array = allocate((size, *self.shape), self.dtype)

    def put(self, slots: slice, admitted: Any) -> None:
        self.array[slots] = admitted

    def put_at(self, slots: Array, admitted: Any) -> None:
        self.array[slots] = admitted

    def take_into(self, blocks: Array, target: Any) -> None:
        if target.dtype != self.dtype:
            super().take_into(blocks, target)
        elif target.size:
            _copy_blocks(as_bytes(self.array), blocks, as_bytes(target))

    def take(self, slots: Array) -> Any:
        if self.unsettled:
            old_size, old_first, first = self.unsettled
            slots = (old_first + (slots - first) % len(self.array)) % old_size
        return self.array.take(slots, 0)

    def settle(self) -> None:
        if self.unsettled:
            growth.spread_ring(self.array, *self.unsettled)
            self.unsettled = None

    def resized(self, size: int, moves: Moves) -> "ArrayColumn":
        if size > len(self.array) and moves and (both := growth.grown(self.array, size)):
            column, (old, new) = copy.copy(self), moves[0]
            self.array, column.array = both
            if old.start or new.start:
                column.unsettled = len(self.array), old.start, new.start
            return column
        column = ArrayColumn(self._allocate, size, self.array)
        for old, new in moves:
            column.array[new] = self.array[old]
        return column

    def nbytes(self, rows: int, spare: list[slice]) -> int:
        return rows * self.array[:1].nbytes

    def dump(self, live: list[slice]) -> Dump:
        return {"kind": "array", "values": Stream.of(self.array, live)}


class ObjectColumn(Column):
    """Python objects, stored as one byte string per row by `object_codec`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._encoded: list[bytes] = []
        self._encoded_bytes = 0

    @classmethod
    def replacing(cls, column: Column, live: list[slice]) -> "ObjectColumn":
        """The `live` slots of `column`, as one object a row."""
        wider = cls(())
        for segment in ring.chunks(live, 1024):
            wider.put(segment, wider.encoded(objects(unbatched(column.take(np.r_[segment])))))
        return wider

    def admit(self, values: Any, live: list[slice], make: Maker) -> tuple[Column, Any]:
        return self, self.encoded(values)

    def encoded(self, values: Any) -> list[bytes]:
        """Each row of `values` as bytes, ready for `put`."""
        if type(values) is not np.ndarray or (self._shape and values.shape[1:] != self._shape):
            raise self._shape_error(values)
        if self._shape and len(values):
            values = values.reshape(len(values), -1)
        rows = values.tolist() if values.ndim == 1 or self._shape else values
        return list(map(object_codec.encode, rows))

    def reserve(self, slots: int) -> None:
        if slots > len(self._encoded):
            self._encoded += [b""] * (slots - len(self._encoded))

    def put(self, slots: slice, admitted: Any) -> None:
        self.reserve(slots.stop)
        if self._encoded_bytes or any(admitted):
            self._encoded_bytes += sum(map(len, admitted)) - sum(map(len, self._encoded[slots]))
            self._encoded[slots] = admitted

    def take(self, slots: Array) -> Any:
        if not self._encoded_bytes and not self._shape:
            return np.fromiter(iter(dict, None), object, len(slots))
        rows = [object_codec.decode(self._encoded[slot]) for slot in slots.tolist()]
        if self._shape:
            return objects([value for row in rows for value in row]).reshape(-1, *self._shape)
        return objects(rows)

    def resized(self, size: int, moves: Moves) -> Column:
        column = ObjectColumn(self._shape)
        for old, new in moves:
            held = self._encoded[old]
            column.put(slice(new.start, new.start + len(held)), held)
        return column

    def nbytes(self, rows: int, spare: list[slice]) -> int:
        evicted = self._encoded_bytes and sum(
            sum(map(len, self._encoded[segment])) for segment in spare
        )
        return 8 * rows + self._encoded_bytes - evicted

    def dump(self, live: list[slice]) -> Dump:
        streams = object_streams.to_dump(
            lambda: (self._encoded[segment] for segment in ring.chunks(live, 256))
        )
        return {"kind": "objects", "shape": list(self._shape), **streams}


class NestedColumn(Column):
    """The values of a Dict or Tuple space: a column for each member."""

    def __init__(self, members: dict[Any, Column], is_tuple: bool) -> None:
        self.members = members
        self._is_tuple = is_tuple

    def admit(self, values: Any, live: list[slice], make: Maker) -> tuple[Column, Any]:
        if _is_ragged(values):
            return ObjectColumn.replacing(self, live).admit(values, live, make)
        if not isinstance(values, tuple if self._is_tuple else dict):
            raise self._shape_error(values)
        given = dict(enumerate(values)) if isinstance(values, tuple) else values
        if given.keys() != self.members.keys():
            raise self._shape_error(values)
        members, admitted = {}, {}
        for key, member in self.members.items():
            try:
                members[key], admitted[key] = member.admit(given[key], live, make)
            except ValueError as error:
                raise ValueError(f"member {key!r} {error}") from None
        return self if members == self.members else NestedColumn(members, self._is_tuple), admitted

    def reserve(self, slots: int) -> None:
        for member in self.members.values():
            member.reserve(slots)

    def put(self, slots: slice, admitted: Any) -> None:
        for key, member in self.members.items():
            member.put(slots, admitted[key])

    def put_at(self, slots: Array, admitted: Any) -> None:
        for key, member in self.members.items():
            member.put_at(slots, admitted[key])

    def take_into(self, blocks: Array, target: Any) -> None:
        for key, member in self.members.items():
            member.take_into(blocks, target[key])

    def take(self, slots: Array) -> Any:
        taken = {key: member.take(slots) for key, member in self.members.items()}
        return tuple(taken.values()) if self._is_tuple else taken

    def resized(self, size: int, moves: Moves) -> Column:
        members = {key: member.resized(size, moves) for key, member in self.members.items()}
        return NestedColumn(members, self._is_tuple)

    def settle(self) -> None:
        for member in self.members.values():
            member.settle()

    def release(self, moved: Moves) -> None:
        for member in self.members.values():
            member.release(moved)

    def leaves(self) -> list[Column]:
        return [leaf for member in self.members.values() for leaf in member.leaves()]

    def nbytes(self, rows: int, spare: list[slice]) -> int:
        return sum(member.nbytes(rows, spare) for member in self.members.values())

    def dump(self, live: list[slice]) -> Dump:
        return {
            "kind": "tuple" if self._is_tuple else "dict",
            "members": [[key, member.dump(live)] for key, member in self.members.items()],
        }


@kernel
def _copy_blocks(source: Array, blocks: Array, target: Array) -> None:
    for i in range(len(blocks)):
        copy_rows(source, blocks[i, 0], target, blocks[i, 1], blocks[i, 2])


def _is_ragged(values: Any) -> bool:
    """Whether the rows are sequences that did not fit into one array."""
    flat_objects = type(values) is np.ndarray and values.dtype == object and values.ndim == 1
    return flat_objects and all(isinstance(row, np.ndarray | list | tuple) for row in values)


def new_column(like: Any, make: Maker, depth: int = 0) -> Column:
    """An empty column for values with the structure of `like`."""
    if isinstance(like, dict | tuple):
        if depth == MOST_NESTING:
            raise ValueError(f"has dicts or tuples nested more than {MOST_NESTING} deep")
        members = like.items() if isinstance(like, dict) else enumerate(like)
        columns = {key: new_column(member, make, depth + 1) for key, member in members}
        return NestedColumn(columns, isinstance(like, tuple))
    if like.dtype.kind in "VT":
        raise ValueError(f"has dtype {like.dtype}, expected numbers, strings or objects")
    return ObjectColumn(like.shape[1:]) if like.dtype == object else make(like)
