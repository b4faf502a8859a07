"""Reads one group's rows and the ends of its runs, as they were added."""

from collections.abc import Iterable

from ..columns.rows import Rows
from ..common.nests import Array, Data
from .links import Runs


class RunReader:
    """It is valid until the next add. `shared_state.StateReader` also puts the state back."""

    def __init__(self, rows: Rows, runs: Runs) -> None:
        self.rows, self.runs = rows, runs

    def rows_at(self, positions: Array, names: Iterable[str]) -> Data:
        return self.rows.read(positions, names)

    def ends_at(self, slots: Array, names: Iterable[str]) -> Data:
        return self.runs.ends.read(slots, names)
