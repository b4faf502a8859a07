"""Builds stacks of observations from single ones, when they are sampled."""

from collections.abc import Iterable

import numpy as np

from ..columns.rows import Rows
from ..common.nests import Array, Data, map_leaves
from . import kernels
from .links import ABOUT, LAST, LINKS, STEP
from .reader import RunReader
from .starts import Starts, sequence_grid
from .window import Window


class StackReader(RunReader):
    """Joins each observation with the `depth - 1` before it in its run, along the last axis.

    The oldest comes first, and zeros stand for those before the run's start.
    """

    def __init__(self, single: RunReader, depth: int) -> None:
        super().__init__(single.rows, single.runs)
        self._single, self._depth, self._name = single, depth, single.rows.schema.observation

    def rows_at(self, positions: Array, names: Iterable[str]) -> Data:
        earlier = _history(self.rows, positions, self._depth)[:, :-1]
        return self._stacked(self._single.rows_at(positions, names), earlier)

    def ends_at(self, slots: Array, names: Iterable[str]) -> Data:
        earlier = _history(self.rows, self.runs.ends.array(ABOUT)[slots, LAST], self._depth - 1)
        return self._stacked(self._single.ends_at(slots, names), earlier)

    def _stacked(self, data: Data, earlier: Array) -> Data:
        def stack(newest: Array, older: Array) -> Array:
            older[earlier.T.ravel() < 0] = 0
            return np.concatenate([*np.split(older, self._depth - 1), newest], axis=-1)

        held = np.maximum(earlier.T.ravel(), self.rows.head)
        older = self.rows.read(held, [self._name])[self._name]
        return data | {self._name: map_leaves(stack, data[self._name], older)}


def with_whole_stacks(rows: Rows, window: Window, starts: Starts) -> Starts:
    """Leave out the windows whose first stack needs an observation that is not held."""
    firsts = starts.rows
    if window.length:
        firsts = sequence_grid(rows, window, firsts)[0][:, window.lookback]
    needed = np.minimum(rows.array(LINKS)[firsts % rows.size, STEP], window.stack - 1) + 1
    whole = (_history(rows, firsts, window.stack) >= 0).sum(axis=1) == needed
    return starts.where(whole)


def _history(rows: Rows, positions: Array, count: int) -> Array:
    """The positions of the `count` rows that end with each of `positions`, or -1 for none."""
    grid, _ = kernels.sequences(rows.array(LINKS), rows.head, positions, 1, 1, count - 1)
    return grid[:, :count]
