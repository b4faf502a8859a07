"""Reads the transition or the sequence around each drawn row. The cost is O(rows read)."""

from typing import Any, NamedTuple

import numpy as np

from .columns.rows import Rows
from .common.nests import Array, Data, map_leaves, overlaid
from .runs import kernels
from .runs.chunks import TERMINATED, TRUNCATED
from .runs.links import ABOUT, ENDING, EPISODE, ITEM, LINKS, OWNER, RUN, STEP, Runs
from .runs.reader import RunReader
from .runs.starts import Starts, sequence_grid
from .runs.window import Window


class WindowSample(NamedTuple):
    """One group's sample, with an entry for each transition or sequence.

    A *grid* is an array with the leading axes (entry, step). A sequence's grid has the window's
    lookback steps, then the sequence, and then one step with only the next observation and infos.
    Steps that are not held are padded with the schema's blank values.
    """

    data: Data
    """Each transition's first row, with the n-step return as reward; or the sequences' grids."""
    following: Data
    """The next observation and infos of each transition. Empty for sequences."""
    earlier: Data | None
    """For transitions with a lookback, grids of the steps before."""
    ids: Array
    """The ids to pass to a priority update."""
    weights: Array
    draws: Array
    """Which draw each entry is from. Synchronized groups share draws."""
    lengths: Array
    """The steps in each sequence, and 1 for each transition."""
    horizons: Array
    """The steps that each transition spans, and 1 for each sequence."""
    links: Array
    """The `LINKS` record of each entry's first row."""
    about: Array
    """The `ABOUT` record of each entry's run."""
    endings: Array
    """The `TERMINATED` and `TRUNCATED` bits, or 0 if the entry stops before its run's end."""
    burn_ins: Array | None = None
    """For sequences, how many of each one's steps are burn-in."""

    @property
    def terminated(self) -> Array:
        """Whether the entry reaches a step in which its agent terminated."""
        return self.endings & TERMINATED > 0

    @property
    def truncated(self) -> Array:
        return self.endings & TRUNCATED > 0

    @property
    def t(self) -> Array:
        """How many steps the agent had made in its episode before the entry."""
        return self.links[:, STEP].astype(np.int64)

    @property
    def env_steps(self) -> Array:
        """A number for each env step, which is unique among those held."""
        return self.links[:, ITEM]

    @property
    def runs(self) -> Array:
        """A number for each run, which is unique within its group."""
        return self.links[:, RUN].astype(np.int64)

    @property
    def episodes(self) -> Array:
        """Each episode's number in order of arrival."""
        return self.about[:, EPISODE]

    @property
    def owners(self) -> Array:
        """A small number for each agent. `Trajectories.agents` gives their ids."""
        return self.about[:, OWNER]


class Transitions(NamedTuple):
    """The plain transitions of `read_transitions`. The fields are as in `WindowSample`."""

    data: Data
    next_observations: Any
    terminated: Array
    truncated: Array
    horizons: Array


def read_transitions(
    rows: Rows, runs: Runs, starts: Array, window: Window, rng: np.random.Generator
) -> Transitions:
    """The direct path of `read_windows`, for one horizon and all columns of rows without infos."""
    name, reward, ends = rows.schema.observation, rows.schema.reward, runs.ends
    horizons, gamma, hindsight = np.empty_like(starts), window.gamma, window.hindsight
    horizons.fill(window.n_step[0])
    relabelled = hindsight and hindsight.relabel(rows, runs, starts, horizons, gamma, rng)
    returns, flags, found, at_end = kernels.transitions(
        rows.array(LINKS), rows.array(reward), ends.array(ABOUT), starts, horizons, gamma
    )
    data = rows.take(found[1], [own for own in rows.columns if own not in (LINKS, reward)])
    data[reward], after = returns, rows.columns[name].take(found[2])
    if at_end:
        after = overlaid(after, found[3, :at_end], ends.columns[name].take(found[4, :at_end]))
    if relabelled:
        relabelled.apply(returns, data[name], after)
        if relabelled.terminated is not None:
            flags[0, relabelled.entries] = relabelled.terminated
    return Transitions(data, after, flags[0], flags[1], found[0])


def read_windows(
    reader: RunReader, starts: Starts, window: Window, rng: np.random.Generator
) -> WindowSample:
    """The windows at `starts`, less any sequence that would be all burn-in."""
    if window.length:
        return _sequences(reader, starts, window)
    rows, (positions, weights, draws, ids, *_) = reader.rows, starts
    reward, (low, high) = rows.schema.reward, window.n_step
    horizons = np.full(len(positions), low)
    if high > low:
        # Agents of one env step look equally far ahead.
        horizons = rng.integers(low, high + 1, len(positions))[draws.searchsorted(draws)]
    relabelled = window.hindsight and window.hindsight.relabel(
        rows, reader.runs, positions, horizons, window.gamma, rng
    )
    returns, horizons, after = kernels.n_step_returns(
        rows.array(LINKS), rows.array(reward), positions, horizons, window.gamma
    )
    data = reader.rows_at(positions, _names(rows, window))
    links, data[reward] = data.pop(LINKS), returns
    following, about, endings = read_following(reader, window, after, links[:, RUN])
    earlier = _earlier(reader, window, positions) if window.lookback else None
    if relabelled:
        name, (chosen, _, _, terminated) = rows.schema.observation, relabelled
        relabelled.apply(returns, data[name], following[name], grids=earlier and earlier[name])
        if terminated is not None:
            endings[chosen] = endings[chosen] & TRUNCATED | terminated * TERMINATED
    ones = np.ones(len(ids), np.int64)
    return WindowSample(
        data, following, earlier, ids, weights, draws, ones, horizons, links, about, endings
    )


def _sequences(reader: RunReader, starts: Starts, window: Window) -> WindowSample:
    grid, lengths = sequence_grid(reader.rows, window, starts.rows)
    if starts.lengths is None:
        starts = starts._replace(burn_ins=np.full(len(grid), window.burn_in))
    else:
        lengths = starts.lengths
    _, weights, draws, ids, burn_ins, _ = starts.where(kept := lengths > 0)
    grid, lengths = grid[kept, : window.lookback + lengths.max(initial=0) + 1], lengths[kept]
    entries = np.arange(len(grid))
    ends = entries * grid.shape[1] + window.lookback + lengths
    after = grid.ravel()[ends]
    grid[np.arange(grid.shape[1]) >= window.lookback + lengths[:, None]] = -1
    data = _read_grid(reader, window, grid)
    links = data.pop(LINKS)[window.lookback :: grid.shape[1]]
    following, about, endings = read_following(reader, window, after, links[:, RUN])
    for name, values in following.items():
        data[name] = overlaid(data[name], ends, values)
    data, ones = _in_grid(data, len(grid)), np.ones(len(ids), np.int64)
    return WindowSample(
        data, {}, None, ids, weights, draws, lengths, ones, links, about, endings, burn_ins
    )


def _names(rows: Rows, window: Window) -> list[str]:
    """The stored columns that the window asks for, other than the reward."""
    schema = rows.schema
    always = schema.observation, schema.action, LINKS
    return [n for n in rows.columns if n in always or (n != schema.reward and window.reads(n))]


def _earlier(reader: RunReader, window: Window, starts: Array) -> Data:
    rows = reader.rows
    grid, _ = kernels.sequences(rows.array(LINKS), rows.head, starts, 1, 1, window.lookback)
    data = _read_grid(reader, window, grid[:, : window.lookback])
    del data[LINKS]
    return _in_grid(data, len(starts))


def _read_grid(reader: RunReader, window: Window, grid: Array) -> Data:
    """The rows at a grid's positions, flat, and blank ones where it has -1."""
    rows, places = reader.rows, np.flatnonzero(grid >= 0)
    data = reader.rows_at(grid.ravel()[places], [*_names(rows, window), rows.schema.reward])
    return rows.schema.spread(data, places, grid.size)


def _in_grid(data: Data, entries: int) -> Data:
    def shaped(leaf: Array) -> Array:
        return leaf.reshape(entries, len(leaf) // max(1, entries), *leaf.shape[1:])

    grids: Data = map_leaves(shaped, data)
    return grids


def read_following(
    reader: RunReader, window: Window, after: Array, slots: Array
) -> tuple[Data, Array, Array]:
    """The observations and infos of the rows `after`, the `ABOUT` records, and the endings.

    Where `after` is -1 the run has no further row. The values then come from the end of the run,
    whose slot is in `slots`. Only there can the ending be other than 0.
    """
    observation, *others = reader.rows.schema.carried
    names = [observation, *filter(window.reads, others)]
    data = reader.rows_at(np.maximum(after, reader.rows.head), names)
    at_end = np.flatnonzero(after < 0)
    if len(at_end):
        data = overlaid(data, at_end, reader.ends_at(slots[at_end], names))
    about = reader.runs.ends.array(ABOUT).take(slots, 0)
    return data, about, about[:, ENDING] * (after < 0)
