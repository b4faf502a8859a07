"""Draws sequences so that every step gets a loss equally often.

A sequence that starts at a drawn row seldom covers an episode's first steps. So each draw cuts its
run into *tiles*, at a random phase, and takes the tile that has the drawn row. A tile is the steps
that get a loss. The run's first tile has no burn-in and may fill the whole sequence; each other one
has `length - burn_in` steps, or what is left of the run, and follows a full burn-in.

A tile of m steps is hit by m rows, so only one in m of its draws is kept. Each step is then covered
as often as it would be drawn as a transition.
"""

from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from ..common.kernel import kernel
from ..common.nests import Array
from ..items.group import Group
from .links import LINKS, STEP, next_row, previous_row
from .starts import Starts
from .window import Window


def tiles_at(
    groups: Mapping[Hashable, Group],
    drawn: Mapping[Hashable, Starts],
    window: Window,
    rng: np.random.Generator,
) -> Iterator[tuple[Hashable, Starts]]:
    """The sequences to read for rows that were `drawn` as for transitions.

    Synchronized groups share their random numbers, so the agents of a draw get the same env steps.
    """
    together = [list(drawn)] if window.synchronized else [[key] for key in drawn]
    for keys in together:
        count = max((int(drawn[key].draws.max(initial=-1)) + 1 for key in keys), default=0)
        offsets = rng.integers(window.length - window.burn_in, size=count)
        found, longest = {}, np.ones(count, np.int64)
        for key in keys:
            rows, starts = groups[key].rows, drawn[key]
            firsts, burn_ins, steps = _tiles(
                rows.array(LINKS), rows.head, starts.rows, offsets[starts.draws],
                window.length, window.burn_in,
            )  # fmt: skip
            found[key] = starts._replace(rows=firsts, burn_ins=burn_ins, lengths=burn_ins + steps)
            np.maximum.at(longest, starts.draws, steps)
        # Each chance is uniform, but together they keep a nearly constant number of sequences.
        chances = (rng.random() + np.cumsum(1 / longest)) % 1
        for key, starts in found.items():
            assert starts.lengths is not None
            steps = starts.lengths - starts.burn_ins
            yield key, starts.where((steps > 0) & (chances[starts.draws] * steps < 1))


@kernel
def _tiles(
    links: Array, head: int, drawn: Array, offsets: Array, length: int, burn_in: int
) -> tuple[Array, Array, Array]:
    """For each drawn row: its sequence's first row, the burn-in, and the steps of its tile.

    The row lies `offsets` steps after a cut. Where the start of a run is no longer held, its
    oldest rows can only be burn-in, and a draw of one of those has no steps.
    """
    firsts = drawn.copy()
    burn_ins, steps = np.zeros(len(drawn), np.int64), np.zeros(len(drawn), np.int64)
    stride = length - burn_in
    for i in range(len(drawn)):
        before = 0
        while before < offsets[i] + burn_in and previous_row(links, firsts[i]) >= head:
            firsts[i] = previous_row(links, firsts[i])
            before += 1
        if links[firsts[i] % len(links), STEP]:
            burn_ins[i] = burn_in
        # The tile ends at the first cut that leaves room for a burn-in before it.
        stop = before - offsets[i] + stride
        while stop <= burn_in:
            stop += stride
        position, end = drawn[i], before
        while position >= 0 and end < stop:
            position = next_row(links, position)
            end += 1
        if before >= burn_ins[i]:
            steps[i] = end - burn_ins[i]
    return firsts, burn_ins, steps
