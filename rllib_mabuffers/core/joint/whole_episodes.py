"""Draws finished episodes of which every step is held. A draw after a change is O(episodes)."""

import numpy as np

from ..common.nests import Array
from ..selection.quota import Draw
from ..selection.selector import Selector, new_selector
from ..table import Table
from .step_index import FIRST, LENGTH, StepIndex


class WholeEpisodes:
    """An episode's id is that of its first env step, and its priority the mean of its steps'."""

    def __init__(self, table: Table, index: StepIndex) -> None:
        self._table, self._index = table, index
        self._episodes = np.empty((0, 4), np.int64)
        self._priorities = np.empty(0)
        """Each episode's priority, or NaN where it has to be worked out again."""
        self._selector: Selector | None = None
        """Draws indexes of `_episodes`. None once they or their priorities have changed."""
        self._updates = 0
        """The table's count of updates when `_priorities` were last right."""

    def __len__(self) -> int:
        return len(self._episodes)

    def refresh(self) -> None:
        """Follow the index, which must be up to date."""
        episodes, priorities = self._episodes, self._priorities
        if self._index.finished:
            episodes = np.concatenate([episodes, *self._index.finished])
            priorities = np.append(priorities, np.full(len(episodes) - len(priorities), np.nan))
            order = episodes[:, FIRST].argsort(kind="stable")
            episodes, priorities = episodes.take(order, 0), priorities[order]
            self._index.finished.clear()
        evicted = episodes[:, FIRST].searchsorted(self._table.ids.start)
        if evicted or episodes is not self._episodes:
            self._episodes, self._priorities = episodes[evicted:], priorities[evicted:]
            self._selector = None
        if self._updates != self._table.selector.updates:
            self._selector = None
            self._priorities[:], self._updates = np.nan, self._table.selector.updates

    def draw(self, rng: np.random.Generator, count: int, beta: float) -> tuple[Draw, Array, Array]:
        """Returns the draw, its grid as `read_sequences` takes it, and the episodes' lengths."""
        if self._selector is None:
            rule = self._table.rule
            selector = new_selector(rule).resized(len(self))
            selector.advance(0, len(self), self._mean_priorities() if rule else None, 0.0)
            self._selector = selector
        chosen, weights = self._selector.draw(rng, count, beta)
        episodes = self._episodes[chosen]
        ids, lengths = episodes[:, FIRST].copy(), episodes[:, LENGTH].copy()
        grid = np.full((count, lengths.max(initial=0) + 1), -1)
        grid[np.arange(grid.shape[1]) < lengths[:, None]] = self._index.steps_of(episodes)
        self._table.selector.sample_age = self._table.ids.stop - 1 - ids.sum() / max(1, count)
        return Draw(ids, weights), grid, lengths

    def update(self, ids: Array, errors: Array) -> None:
        """Give all steps of the episodes `ids` the priority that the checked `errors` make."""
        selector = self._table.selector
        selector.update(ids, errors)
        chosen = self._episodes[:, FIRST].searchsorted(np.unique(ids[ids >= selector.head]))
        episodes = self._episodes[chosen]
        priorities = selector.priorities_of(episodes[:, FIRST]).repeat(episodes[:, LENGTH])
        selector.update(self._index.steps_of(episodes), priorities, eps=0.0)
        self._priorities[chosen], self._updates, self._selector = np.nan, selector.updates, None

    def _mean_priorities(self) -> Array:
        if len(stale := np.flatnonzero(np.isnan(self._priorities))):
            episodes = self._episodes[stale]
            steps, lengths = self._index.steps_of(episodes), episodes[:, LENGTH]
            priorities = self._table.selector.priorities_of(steps)
            self._priorities[stale] = (
                np.add.reduceat(priorities, lengths.cumsum() - lengths) / lengths
            )
        return self._priorities
