"""The inner loops that follow the links of runs. Each costs O(rows read)."""

import numpy as np

from ..common.kernel import kernel, prefetch
from ..common.nests import Array
from .links import (
    ENDING,
    EPISODE,
    ITEM,
    NEXT,
    OWNER,
    RUN,
    STEP,
    TERMINATED,
    TRUNCATED,
    next_row,
    previous_row,
    whole_id,
)  # fmt: skip


@kernel
def n_step_returns(
    links: Array, rewards: Array, starts: Array, horizons: Array, gamma: float
) -> tuple[Array, Array, Array]:
    """For each start: the n-step return, the steps summed, and the next row's position (or -1).

    A return is shorter than its horizon where the run has no more rows.
    """
    returns, steps = np.zeros(len(starts)), np.zeros(len(starts), np.int64)
    after, discount = starts.copy(), 1.0
    for start in starts:
        prefetch(links, start % len(links) * links.shape[1])
        prefetch(rewards, start % len(links))
    step, growing = 0, True
    while growing:
        growing = False
        for i in range(len(starts)):
            if after[i] >= 0 and step < horizons[i]:
                growing |= step + 1 < horizons[i]
                slot = after[i] % len(links)
                returns[i] += discount * rewards[slot]
                steps[i] += 1
                after[i] = after[i] + links[slot, NEXT] if links[slot, NEXT] > 0 else -1
                prefetch(links, max(after[i], 0) % len(links) * links.shape[1])
        step, discount = step + 1, discount * gamma
    return returns, steps, after


@kernel
def transitions(
    links: Array, rewards: Array, about: Array, starts: Array, horizons: Array, gamma: float,
    returns: Array, flags: Array, found: Array,
) -> int:  # fmt: skip
    """Fill in all that plain transitions need. Returns how many reach their run's end.

    Args:
        flags: Two rows of zeros, for terminated and truncated.
        found: Five rows: the steps summed, the starts' slots, the next rows' slots, and then the
            indexes and runs of the transitions that reach their run's end.
    """
    sums, steps, after = n_step_returns(links, rewards, starts, horizons, gamma)
    at_end = 0
    for i in range(len(starts)):
        slot = starts[i] % len(links)
        returns[i], found[0, i], found[1, i] = sums[i], steps[i], slot
        found[2, i] = after[i] % len(links) if after[i] >= 0 else slot
        if after[i] < 0:
            found[3, at_end], found[4, at_end] = i, links[slot, RUN]
            ending = about[links[slot, RUN], ENDING]
            flags[0, i], flags[1, i] = ending & TERMINATED, ending & TRUNCATED
            at_end += 1
    return at_end


@kernel
def origins(links: Array, about: Array, firsts: Array, after: Array, oldest: int) -> Array:
    """For windows from the rows `firsts` up to the rows `after`, six rows of integers.

    They are each window's ending, episode, owner, run, env step, and the agent's step number.
    """
    found = np.empty((6, len(firsts)), np.int64)
    for i, first in enumerate(firsts):
        row = links[first % len(links)]
        run = about[row[RUN]]
        found[0, i] = run[ENDING] if after[i] < 0 else 0
        found[1, i], found[2, i], found[3, i] = run[EPISODE], run[OWNER], row[RUN]
        found[4, i], found[5, i] = whole_id(row[ITEM], oldest), row[STEP]
    return found


@kernel
def sequence_grid(links: Array, head: int, firsts: Array, lengths: Array, lookback: int) -> Array:
    """For each sequence: the positions of `lookback` earlier rows, its rows, and the next row.

    -1 stands for no row. The grid is only as wide as its longest sequence needs.
    """
    grid = np.full((len(firsts), lookback + (lengths.max() if len(firsts) else 0) + 1), -1)
    for i, first in enumerate(firsts):
        position = first
        for column in range(lookback, lookback + lengths[i] + 1):
            grid[i, column] = position
            position = next_row(links, position) if position >= 0 else -1
        position = first
        for column in range(lookback - 1, -1, -1):
            position = previous_row(links, position)
            if position < head:
                break
            grid[i, column] = position
    return grid


@kernel
def ahead(links: Array, starts: Array, steps: Array) -> Array:
    """The position of the row so many `steps` after each start, or -1 if the run ends sooner."""
    after = starts.copy()
    for i in range(len(starts)):
        for _ in range(steps[i]):
            if after[i] >= 0:
                after[i] = next_row(links, after[i])
    return after
