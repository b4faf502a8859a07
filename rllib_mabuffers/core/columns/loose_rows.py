"""Copies and dumps rows outside any table, through temporary columns with a table's rules."""

import numpy as np

from ..common import object_codec
from ..common.dumps import Dump
from ..common.nests import Data, leaves
from .factory import ColumnFactory
from .rows import Rows
from .schema import Schema

_LABEL = "an unfinished item"


def copy_rows(schema: Schema, data: Data, count: int) -> Data:
    """A deep copy of `count` rows."""
    return as_stored(schema, _LABEL, data, data, count)


def as_stored(schema: Schema, label: str, stored: Data, new: Data, count: int) -> Data:
    """The `count` rows of `new`, as a table with columns like `stored` would give them back.

    It casts and refuses what that table would.
    """
    rows, size = Rows(ColumnFactory(schema), label), max(1, count)
    if stored is not new:
        rows.commit(rows.stage(stored, 0, size))
    rows.commit(rows.stage(new, count, size))
    return rows.read(np.arange(count))


def dump_rows(schema: Schema, data: Data, count: int) -> Dump:
    rows = Rows(ColumnFactory(schema), _LABEL)
    rows.commit(rows.stage(data, count, count))
    return rows.dump()


def restore_rows(schema: Schema, dump: Dump) -> tuple[Data, int]:
    """The rows that `dump_rows` was given, and their count."""
    rows = Rows(ColumnFactory(schema), _LABEL)
    rows.restore(dump, 0, dump["tail"])
    return rows.read(np.arange(rows.tail)), rows.tail


def nbytes(data: Data) -> int:
    """The size of `data` as a table counts it, with objects at their encoded size."""
    objects = (value for leaf in leaves(data) if leaf.dtype == object for value in leaf.flat)
    encoded = map(object_codec.encode, objects)
    return sum(leaf.nbytes for leaf in leaves(data)) + sum(map(len, encoded))
