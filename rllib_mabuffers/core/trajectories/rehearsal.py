"""Tries adds on trajectories without changing them."""

import weakref
from collections.abc import Hashable, Mapping
from typing import Any

from ..columns.column import NO_SLOTS
from ..columns.factory import ColumnFactory
from ..columns.rows import Rows
from ..common.nests import Data
from .chunk_writer import ChunkWriter
from .links import NewRows
from .store import Trajectories


class Rehearsal(Trajectories):
    """A view of `real` whose `chunk_writer` refuses the rows that it would, and stores nothing.

    New rows are checked against empty copies of the columns, which widen as the real ones would.
    So a series of adds that passes here passes there, if there is room and nothing else is added.
    """

    def __init__(self, real: Trajectories) -> None:
        vars(self).update(vars(real))
        store: Any = weakref.ref(self)
        self.chunk_writer = ChunkWriter(store)
        self.rewrites_held_rows = False
        """Whether the adds would widen a held column or add one, which only the real ones try."""
        self._copies: dict[Hashable, Rows] = {}
        self._plain_factory = ColumnFactory(real.factory.schema)
        self._plain_factory.warn = real.factory.warn

    def append(self, count: int, new: Mapping[Hashable, NewRows], *_: Any) -> None:
        for key, planned in new.items():
            runs = self.runs.get(key)
            rows, ends = (None, None) if runs is None else (runs.group.rows, runs.ends)
            self._check((key, "rows"), rows, planned.rows.data, planned.rows.rows)
            self._check((key, "ends"), ends, planned.ends, len(planned.end_slots))

    def _check(self, key: tuple[Hashable, str], held: Rows | None, data: Data, count: int) -> None:
        if (rows := self._copies.get(key)) is None:
            rows = self._copies[key] = Rows(self._plain_factory, self.label(key[0]))
            if held is not None:
                rows.commit(rows.stage(held.take(NO_SLOTS), 0, 1))
        staged = rows.stage(data, count, 1)
        self.rewrites_held_rows |= held is not None and staged.columns != rows.columns
        rows.commit(staged._replace(rows=0))
