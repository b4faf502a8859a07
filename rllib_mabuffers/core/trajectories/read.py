"""Reads single agents' transitions and sequences. The cost is O(rows read)."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..common.nests import Array, Data, map_leaves, overlaid
from ..store import BURN_IN, PADDING, Part, Query
from . import kernels
from .draw import Windows
from .links import ABOUT, LAST, LINKS, STEP, TERMINATED, TRUNCATED, Runs


class Reader:
    """Reads one group's rows and the ends of its runs. It is valid until the next add."""

    def __init__(self, runs: Runs) -> None:
        self.runs, self.rows = runs, runs.group.rows

    def rows_at(self, positions: Array, names: Iterable[str]) -> Data:
        return self.rows.read(positions, names)

    def ends_at(self, slots: Array, names: Iterable[str]) -> Data:
        return self.runs.ends.read(slots, names)

    def following(self, after: Array, slots: Array, query: Query) -> Data:
        """The observations and infos of the rows `after`; for a -1, of the end of that run."""
        observation, *others = self.rows.schema.carried
        names = [observation, *filter(query.reads, others)]
        data = self.rows_at(np.maximum(after, self.rows.head), names)
        if len(at_end := (after < 0).nonzero()[0]):
            data = overlaid(data, at_end, self.ends_at(slots[at_end], names))
        return data

    def history(self, positions: Array, count: int) -> Array:
        """The positions of the `count` rows that end with each of `positions`, or -1 for none."""
        links, none = self.runs.links, np.zeros_like(positions)
        return kernels.sequence_grid(links, self.rows.head, positions, none, count - 1)


class StackReader(Reader):
    """Joins each observation with the `depth - 1` before it in its run, along the last axis.

    The oldest comes first, and zeros stand for those before the run's start.
    """

    def __init__(self, single: Reader, depth: int) -> None:
        super().__init__(single.runs)
        self._single, self._depth, self._name = single, depth, single.rows.schema.observation

    def rows_at(self, positions: Array, names: Iterable[str]) -> Data:
        earlier = self.history(positions, self._depth)[:, :-1]
        return self._stacked(self._single.rows_at(positions, names), earlier)

    def ends_at(self, slots: Array, names: Iterable[str]) -> Data:
        earlier = self.history(self.runs.about[slots, LAST], self._depth - 1)
        return self._stacked(self._single.ends_at(slots, names), earlier)

    def has_stacks(self, positions: Array) -> Array:
        """Whether all the observations of the stack at each position are held."""
        needed = np.minimum(self.runs.links[positions % self.rows.size, STEP] + 1, self._depth)
        return np.asarray((self.history(positions, self._depth) >= 0).sum(axis=1) == needed)

    def _stacked(self, data: Data, earlier: Array) -> Data:
        def stack(newest: Array, older: Array) -> Array:
            older[earlier.T.ravel() < 0] = 0
            return np.concatenate([*np.split(older, self._depth - 1), newest], axis=-1)

        held = np.maximum(earlier.T.ravel(), self.rows.head)
        older = self.rows.read(held, [self._name])[self._name]
        return data | {self._name: map_leaves(stack, data[self._name], older)}


def plain_transitions(
    runs: Runs, firsts: Array, query: Query, rng: np.random.Generator
) -> tuple[Data, Any, Array, Array, Array]:
    """The direct path of `transitions`, for one horizon and all columns except the infos.

    Returns the rows, next observations, terminated and truncated flags, and the steps summed.
    """
    rows, ends, gamma, hindsight = runs.group.rows, runs.ends, query.gamma, query.hindsight
    name, reward, count = rows.schema.observation, rows.schema.reward, len(firsts)
    horizons, returns = np.empty(count, np.int64), np.empty(count)
    flags, found = np.zeros((2, count), bool), np.empty((5, count), np.int64)
    horizons.fill(query.n_step[0])
    relabelled = hindsight and hindsight.relabel(runs, firsts, horizons, gamma, rng)
    at_end = kernels.transitions(
        rows.array(LINKS), rows.array(reward), ends.array(ABOUT), firsts, horizons, gamma,
        returns, flags, found,
    )  # fmt: skip
    unread = LINKS, reward, rows.schema.infos
    data = rows.take(found[1], [column for column in rows.columns if column not in unread])
    if query.n_step[0] > 1:
        data |= _after_last_steps(runs, data, firsts, found[0])
    data[reward], after = returns, rows.columns[name].take(found[2])
    if at_end:
        after = overlaid(after, found[3, :at_end], ends.columns[name].take(found[4, :at_end]))
    if relabelled:
        relabelled.apply(returns, data[name], after)
        if relabelled.terminated is not None:
            flags[0, relabelled.entries] = relabelled.terminated
    return data, after, flags[0], flags[1], found[0]


def transitions(
    reader: Reader, firsts: Array, entries: Array, query: Query, rng: np.random.Generator
) -> Part:
    """The n-step transitions from the rows `firsts`. Those of one entry look equally far ahead."""
    rows, runs, gamma, (low, high) = reader.rows, reader.runs, query.gamma, query.n_step
    name, reward, horizons = rows.schema.observation, rows.schema.reward, np.empty_like(firsts)
    horizons.fill(low)
    if high > low:
        horizons = rng.integers(low, high + 1, len(firsts))[entries.searchsorted(entries)]
    relabelled = query.hindsight and query.hindsight.relabel(runs, firsts, horizons, gamma, rng)
    returns, lengths, after = kernels.n_step_returns(
        runs.links, rows.array(reward), firsts, horizons, gamma
    )
    data, earlier = reader.rows_at(firsts, _names(reader, query)), {}
    data[reward] = returns
    if high > 1:
        data |= _after_last_steps(runs, data, firsts, lengths)
    if query.lookback:
        grid = reader.history(firsts, query.lookback + 1)[:, :-1]
        earlier = _read_grid(reader, grid, [*_names(reader, query), reward])
    part = _part(reader, firsts, after, query, data=data, earlier=earlier, lengths=lengths)
    if relabelled:
        relabelled.apply(returns, data[name], part.following[name], grids=earlier.get(name))
        if (terminated := relabelled.terminated) is not None:
            part.endings[relabelled.entries] &= TRUNCATED
            part.endings[relabelled.entries] |= terminated * TERMINATED
    return part


def sequences(reader: Reader, windows: Windows, query: Query, by_env_step: bool) -> Part:
    """The sequences at `windows`. Their `step_ids` are env steps' ids, or else rows' positions."""
    runs, back, (_, firsts, lengths, burn_ins) = reader.runs, query.lookback, windows
    grid = kernels.sequence_grid(runs.links, reader.rows.head, firsts, lengths, back)
    ends = np.arange(len(grid)), back + lengths
    after, grid[ends] = grid[ends], -1
    data = _read_grid(reader, grid, [*_names(reader, query), reader.rows.schema.reward])
    leading, step_ids = [n for n in query.leading if n in reader.rows.columns], grid[:, back:-1]
    earlier = _read_grid(reader, grid[:, : back + 1], leading) if leading else {}
    step_ids = marked(runs.env_steps_at(step_ids) if by_env_step else step_ids, burn_ins, lengths)
    part = _part(
        reader, firsts, after, query, data=data, earlier=earlier, lengths=lengths, step_ids=step_ids
    )
    while part.following:
        name, values = part.following.popitem()
        data[name] = overlaid(data[name], ends, values)
    return part


def marked(step_ids: Array, burn_ins: Array, lengths: Array) -> Array:
    """A grid of sequences' ids, with `BURN_IN` and `PADDING` where there is no loss."""
    offsets = np.arange(step_ids.shape[1])
    step_ids = np.where(offsets < lengths[:, None], step_ids, PADDING)
    step_ids[offsets < burn_ins[:, None]] = BURN_IN
    return step_ids


def shaped(values: Any, *axes: int) -> Any:
    """`values` with their first axis split into `axes`."""
    return map_leaves(lambda leaf: leaf.reshape(*axes, *leaf.shape[1:]), values)


def _part(reader: Reader, firsts: Array, after: Array, query: Query, **fields: Any) -> Part:
    """The part whose windows go from the rows `firsts` up to the rows `after`.

    Its `agents` are still their numbers.
    """
    runs = reader.runs
    endings, episodes, owners, slots, env_steps, t = kernels.origins(
        runs.links, runs.about, firsts, after, runs.group.spans.oldest
    )
    return Part(
        following=reader.following(after, slots, query), endings=endings, episodes=episodes,
        agents=owners, runs=slots, env_steps=env_steps, t=t, **fields,
    )  # fmt: skip


def _after_last_steps(runs: Runs, data: Data, firsts: Array, lengths: Array) -> Data:
    """Those columns of `data` that have a value after the step, from each transition's last row."""
    rows = runs.group.rows
    if not (names := rows.schema.pairs(data)):
        return {}
    return rows.read(kernels.ahead(runs.links, firsts, lengths - 1), names)


def _names(reader: Reader, query: Query) -> list[str]:
    """The stored columns that the query asks for, other than the reward."""
    schema = reader.rows.schema
    always, never = (schema.observation, schema.action), (schema.reward, LINKS)
    return [n for n in reader.rows.columns if n in always or (n not in never and query.reads(n))]


def _read_grid(reader: Reader, grid: Array, names: list[str]) -> Data:
    """The rows at a grid's positions, and blank ones where it has -1."""
    schema, places = reader.rows.schema, np.flatnonzero(grid >= 0)
    data = reader.rows_at(grid.ravel()[places], names)
    grids: Data = shaped(schema.spread(data, places, grid.size), *grid.shape)
    return grids
