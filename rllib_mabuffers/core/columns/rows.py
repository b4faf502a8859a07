"""A ring buffer of rows in named columns."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..common import object_codec, ring
from ..common.dumps import Dump, Stream
from ..common.nests import PRIVATE, Array, Data, leaves, select
from . import object_streams
from .column import (
    NO_SLOTS,
    ArrayColumn,
    Column,
    Maker,
    Moves,
    NestedColumn,
    ObjectColumn,
    new_column,
)
from .factory import ColumnFactory
from .frames import FrameColumn


class StagedRows(NamedTuple):
    """Rows that have passed every check, and the columns that will hold them."""

    columns: dict[str, Column]
    values: dict[str, Any]
    rows: int
    size: int
    replaced: tuple[Column, ...]
    """The columns whose rows were copied into wider ones. The commit releases their frames."""


class Rows:
    """Holds the rows at positions `head` to `tail`, in a ring of `size` slots.

    A column is created when it first appears, and its dtype is widened when values need that.
    Rows that lack a column get the schema's blank values.
    """

    def __init__(self, factory: ColumnFactory, label: str, may_grow: bool = True) -> None:
        self.head = self.tail = self.size = 0
        self.label = label
        self.columns: dict[str, Column] = {}
        self._factory, self.schema, self._may_grow = factory, factory.schema, may_grow

    def __len__(self) -> int:
        return self.tail - self.head

    @property
    def nbytes(self) -> int:
        spare = ring.slots(self.tail, self.head + self.size, self.size)
        return sum(column.nbytes(len(self), spare) for column in self.columns.values())

    def stage(self, data: Data, count: int, size: int) -> StagedRows:
        """Check `count` rows, and make ready a ring of `size` slots. Nothing is changed."""
        columns = self.columns if size == self.size else self._resized(size)
        changed = () if columns.keys() == data.keys() else columns.keys() ^ data.keys()
        if changed:
            columns, data = self._reconcile(columns, data, count, size)
        staged, values = columns, data
        replaced: tuple[Column, ...] = ()
        for name, column in columns.items():
            given = data[name]
            if type(given) is np.ndarray and (given.dtype, given.shape[1:]) == column.usual:
                continue
            if staged is columns:
                staged, values = dict(columns), dict(data)
            try:
                if type(column) is ObjectColumn:
                    values[name] = self._encoded(name, column, given)
                else:
                    live = ring.slots(self.head, self.tail, size)
                    staged[name], values[name] = column.admit(given, live, self._stager(name, size))
                    if staged[name] is not column:
                        kept = staged[name].leaves()
                        replaced += tuple(leaf for leaf in column.leaves() if leaf not in kept)
                staged[name].reserve(min(size, self.tail + count))
            except ValueError as error:
                raise self._refusal(name, error) from None
        if changed and self.columns and (shown := sorted(n for n in changed if n[:1] != PRIVATE)):
            self._factory.warn(
                "columns",
                f"{self.label}: not every batch has the columns {shown}. Rows without them "
                f"read {self.schema.defaults}.",
            )
        return StagedRows(staged, values, count, size, replaced)

    def commit(self, staged: StagedRows) -> None:
        """Store staged rows at the tail."""
        if staged.size != self.size:
            for column in staged.columns.values():
                column.settle()
        self.columns, values, count, self.size, replaced = staged
        if replaced or self._factory.uncommitted:
            self._hand_over_frames(replaced)
        if count:
            first = self.tail % self.size
            if first + count <= self.size:
                segment = slice(first, first + count)
                for name, column in self.columns.items():
                    column.put(segment, values[name])
            else:
                for name, column in self.columns.items():
                    _put(column, self.size, self.tail, values[name], count)
            self.tail += count

    def commit_at(self, staged: StagedRows, slots: Array, tail: int) -> None:
        """Store staged rows in `slots`, in a ring that is used as a plain array of `tail` slots."""
        self.columns, values, _, self.size, replaced = staged
        if replaced or self._factory.uncommitted:
            self._hand_over_frames(replaced)
        self.tail = tail
        for name, column in self.columns.items():
            column.put_at(slots, values[name])

    def overwrite(self, positions: Array, data: Data) -> None:
        """Replace values at held `positions`. They must have their array columns' own types."""
        slots, arrays = positions % self.size, {name: self.array(name) for name in data}
        for name, array in arrays.items():
            given, shape = data[name], (len(slots), *array.shape[1:])
            if (given.dtype, given.shape) != (array.dtype, shape):
                problem = f"got {given.shape} of {given.dtype}, expected {shape} of {array.dtype}"
                raise self._refusal(name, ValueError(problem))
        for name, array in arrays.items():
            array[slots] = data[name]

    def shrink(self, size: int) -> None:
        """Move the rows into a smaller ring."""
        self._move(size, ring.moves(self.head, self.tail, self.size, size))

    def compact(self, slots: Array, size: int) -> None:
        """In a ring that is used as an array, keep only `slots`, which become the first ones."""
        pairs = enumerate(slots.tolist())
        self._move(size, [(slice(old, old + 1), slice(new, new + 1)) for new, old in pairs])
        self.tail = len(slots)

    def release(self) -> None:
        """Give up all rows and columns."""
        for column in self.columns.values():
            column.release([])
        self.columns, self.head, self.size = {}, self.tail, 0

    def read(self, positions: Array, names: Iterable[str] | None = None) -> Data:
        """A copy of the rows at `positions`, which must be held."""
        return self.take(positions % self.size if self.tail > self.size else positions, names)

    def take(self, slots: Array, names: Iterable[str] | None = None) -> Data:
        """A copy of the rows in `slots`."""
        if names is None:
            return {name: column.take(slots) for name, column in self.columns.items()}
        return {name: self.columns[name].take(slots) for name in names}

    def take_into(self, blocks: Array, targets: Data) -> None:
        """As `Column.take_into`, for those of `targets` that are columns here."""
        for name in targets.keys() & self.columns.keys():
            self.columns[name].take_into(blocks, targets[name])

    def array(self, name: str) -> Array:
        """An array column's ring buffer, uncopied, for kernels. Valid until the next commit."""
        column = self.columns[name]
        if not isinstance(column, ArrayColumn):
            raise self._refusal(name, ValueError("is not an array"))
        return column.array

    def dump(self) -> Dump:
        live = ring.slots(self.head, self.tail, self.size)
        columns = {name: column.dump(live) for name, column in self.columns.items()}
        return {"head": self.head, "tail": self.tail, "size": self.size, "columns": columns}

    def restore(self, dump: Dump, head: int, size: int) -> None:
        """Fill these new rows from a dump, keeping those from position `head` on."""
        if not 0 <= dump["head"] <= head <= dump["tail"] <= head + size:
            raise ValueError(f"{self.label}: the rows do not match the items")
        self.head, self.tail, self.size = head, int(dump["tail"]), size
        for name, node in dump["columns"].items():
            try:
                self.columns[name] = self._restored(node, dump["head"], self._maker(name, size))
            except ValueError as error:
                raise self._refusal(name, error) from None

    def _restored(self, node: Dump, position: int, make: Maker) -> Column:
        column: Column
        if node["kind"] in ("dict", "tuple"):
            members = {key: self._restored(child, position, make) for key, child in node["members"]}
            return NestedColumn(members, node["kind"] == "tuple")
        if node["kind"] == "frames":
            if position + len(node["numbers"]) != self.tail:
                raise ValueError("has the wrong number of rows")
            return self._factory.restored_frames(node, self.size, position)
        if node["kind"] == "objects":
            column = ObjectColumn(tuple(node["shape"]))
            batches: Iterable[Any] = object_streams.from_dump(node)
        else:
            values = node["values"]
            column = new_column(np.empty((0, *values.shape[1:]), values.dtype), make)
            if isinstance(column, ArrayColumn):
                values.into(column.array, position)
                position, batches = position + len(values), ()
            else:
                batches = (column.admit(chunk, [], make)[1] for chunk in values.chunks())
        for batch in batches:
            _put(column, self.size, position, batch, len(batch))
            position += len(batch)
        if position != self.tail:
            raise ValueError("has the wrong number of rows")
        return column

    def _encoded(self, name: str, column: ObjectColumn, given: Any) -> list[bytes]:
        """Encode objects. Uncopyable infos are dropped with a warning, so training can go on."""
        try:
            return column.encoded(given)
        except object_codec.Uncopyable:
            if name != self.schema.infos:
                raise
        return column.encoded(self.schema.copyable_infos(given, self.label, self._factory.warn))

    def _maker(self, name: str, size: int) -> Maker:
        return lambda like: self._factory.column(name, size, like, self._may_grow)

    def _stager(self, name: str, size: int) -> Maker:
        """As `_maker`, for columns whose frames must be released if the `add` is refused."""

        def make(like: Array) -> Column:
            column = self._maker(name, size)(like)
            if isinstance(column, FrameColumn):
                self._factory.uncommitted.append(column)
            return column

        return make

    def _hand_over_frames(self, replaced: tuple[Column, ...]) -> None:
        """At a commit, let the new columns keep their frames, and release the old ones'."""
        held = [leaf for column in self.columns.values() for leaf in column.leaves()]
        self._factory.uncommitted = [new for new in self._factory.uncommitted if new not in held]
        for column in replaced:
            column.release([])

    def _refusal(self, name: str, error: Exception) -> ValueError:
        return ValueError(f"{self.label}: column {name!r} {error}")

    def _move(self, size: int, moves: Moves) -> None:
        columns = {name: column.resized(size, moves) for name, column in self.columns.items()}
        for column in self.columns.values():
            column.release(moves)
        self.columns, self.size = columns, size

    def _resized(self, size: int) -> dict[str, Column]:
        # Evicted rows that were not overwritten yet move too: a frame column releases a row's
        # frames when its slot is overwritten, so leaving those rows behind would leak them.
        moves = ring.moves(max(0, self.tail - self.size), self.tail, self.size, size)
        return {name: column.resized(size, moves) for name, column in self.columns.items()}

    def _reconcile(
        self, columns: dict[str, Column], data: Data, count: int, size: int
    ) -> tuple[dict[str, Column], Data]:
        """Give `columns` and `data` the same names, with blanks where either lacks one."""
        columns, data = dict(columns), dict(data)
        missing = [name for name in columns if name not in data]
        new = [name for name in data if name not in columns]
        for name in missing:
            if name in self.schema.required:
                raise self._refusal(name, ValueError("is missing, but earlier rows have it"))
            data[name] = self.schema.blank(name, columns[name].take(NO_SLOTS), count)
        for name in new:
            try:
                columns[name] = self._blank_column(name, data[name], size)
            except ValueError as error:
                raise self._refusal(name, error) from None
        return columns, data

    def _blank_column(self, name: str, like: Any, size: int) -> Column:
        make = self._stager(name, size)
        column = new_column(like, make)
        width = sum(leaf[:1].nbytes for leaf in leaves(like))
        for segment in ring.chunks(ring.slots(self.head, self.tail, size), width):
            blanks = self.schema.blank(name, like, segment.stop - segment.start)
            column.put(segment, column.admit(blanks, [], make)[1])
        return column


def without_rows(dump: Dump, unused: Array) -> Dump:
    """A dump of rows whose `unused` ones repeat a used one, so that their frames are not loaded."""
    used = np.arange(len(unused)) == unused.argmin()

    def replaced(stream: Stream) -> Stream:
        def chunks() -> Iterator[Array]:
            filler, first = stream.only(used).read(), 0
            for chunk in map(np.copy, stream.chunks()):
                chunk[unused[first : first + len(chunk)]], first = filler, first + len(chunk)
                yield chunk

        return Stream(stream.dtype, stream.shape, chunks)

    def column(node: Dump) -> Dump:
        if "members" in node:
            return node | {"members": [[key, column(member)] for key, member in node["members"]]}
        return node | {name: replaced(node[name]) for name in node.keys() & {"values", "numbers"}}

    return dump | {"columns": {name: column(node) for name, node in dump["columns"].items()}}


def _put(column: Column, size: int, position: int, admitted: Any, count: int) -> None:
    for segment, source in ring.placements(position, count, size):
        column.put(segment, select(admitted, source))
