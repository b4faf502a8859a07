"""Draws windows for single agents: where each starts, and for a sequence, how far it goes.

A sequence that starts at a drawn row seldom covers an episode's first steps. So with the placement
"even", each draw cuts its run into *tiles*, at a random phase, and takes the tile that has the
drawn row. A tile is the steps that get a loss. The run's first tile has no burn-in and may fill the
whole sequence; each other one has `length - burn_in` steps, or what is left of the run, and follows
a full burn-in. A tile of m steps is hit by m rows, so only one in m of its draws is kept. Each step
is then covered as often as it would be drawn as a transition.
"""

from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from ..columns.column import NO_SLOTS
from ..common.kernel import kernel
from ..common.nests import Array
from ..selection.quota import Draw, Mass, draw_useful, useful_ids
from ..store import Query
from ..table import Table
from .links import STEP, Runs, next_row, previous_row


class Windows(NamedTuple):
    """One group's windows. Transitions need no lengths or burn-ins."""

    entries: Array
    """The draw that each is from."""
    firsts: Array
    """The position of each one's first row."""
    lengths: Array = NO_SLOTS
    burn_ins: Array = NO_SLOTS

    def where(self, kept: Array) -> "Windows":
        return self if kept.all() else Windows._make(f[kept] if len(f) else f for f in self)


class WindowSource:
    """The windows that `query` can draw from `groups`. It is valid until the next add.

    Its items are rows' positions in the layout "rows", and otherwise the ids of env steps.

    Args:
        is_dense: Each env step has rows of `groups`.
        owners: Marks the numbers of the agents whose rows count, unless all do.
    """

    def __init__(
        self, table: Table, groups: Mapping[Hashable, Runs], is_dense: bool, owners: Array | None,
        query: Query,
    ) -> None:  # fmt: skip
        self._groups, self._owners, self._query = groups, owners, query
        by_rows = query.layout == "rows"
        self.selector = next(iter(groups.values())).group.selector if by_rows else table.selector
        is_dense = (
            is_dense or by_rows or any(len(r.group.spans) == len(table) for r in groups.values())
        )
        self._may_miss = query.starts_at_draw or owners is not None or not is_dense

    def mass(self) -> Mass:
        items, (total, least) = len(self.selector), self.selector.mass()
        if self._query.misses == "exclude":
            useful = useful_ids(self.selector, self._steps_of)
            items, total = len(useful), float(self.selector.masses_of(useful).sum())
        return Mass(items, items, 0, total, least) if items else Mass()

    def draw(
        self, rng: np.random.Generator, count: int, beta: float
    ) -> tuple[Draw, dict[Hashable, Windows], Array]:
        """The drawn items, each group's windows, and `Sample.steps`."""
        query, selector, steps = self._query, self.selector, NO_SLOTS
        if not self._may_miss:
            draw = Draw(*selector.draw(rng, count, beta))
        elif query.misses == "redraw":
            draw = draw_useful(selector, rng, beta, count, query.steps_per_draw, self._steps_of)
        else:
            ids, weights = (
                selector.draw_among(useful_ids(selector, self._steps_of), rng, count, beta)
                if query.misses == "exclude"
                else selector.draw(rng, count, beta)
            )
            hits = (steps := self._steps_of(ids)) > 0
            draw, steps = Draw(ids[hits], weights[hits]), steps[hits]
        found = self._place(draw.ids)
        if query.window == "sequence" and not query.starts_at_draw:
            found = _tiled(self._groups, found, len(draw.ids), query, rng)
        return draw, found, steps

    def _place(self, ids: Array) -> dict[Hashable, Windows]:
        groups, query = self._groups, self._query
        by_rows, from_draw = query.layout == "rows", query.starts_at_draw
        if by_rows and not from_draw:
            return dict.fromkeys(groups, Windows(np.arange(len(ids)), ids))
        starts = _common_starts(groups.values(), ids, query) if from_draw and not by_rows else ids
        found, usable = {}, np.flatnonzero(starts >= 0)
        for key, runs in groups.items():
            rows, entries = (ids, usable) if by_rows else runs.group.rows_in(starts[usable])
            rows, entries = runs.owned_by(self._owners, rows, entries)
            lengths, burn_ins = np.ones_like(rows), np.full_like(rows, query.burn_in * from_draw)
            if from_draw:
                least = query.burn_in + 1 if by_rows else 1
                rows, lengths = _extents(
                    runs.links, runs.group.rows.head, rows, query.length, least
                )
            found[key] = Windows(usable[entries], rows, lengths, burn_ins).where(lengths > burn_ins)
        return found

    def _steps_of(self, ids: Array) -> Array:
        if not self._may_miss:
            return np.ones_like(ids)
        longest = np.zeros_like(ids)
        for windows in self._place(ids).values():
            np.maximum.at(longest, windows.entries, windows.lengths)
        return longest


def _common_starts(groups: Collection[Runs], drawn: Array, query: Query) -> Array:
    """For each drawn env step, the env step at which all agents' sequences start, or -1.

    It is the drawn step itself, unless every agent's sequence would then be all burn-in. In that
    case it is the latest earlier step, if any, from which one sequence outlasts the burn-in.
    """
    starts, least = np.full(len(drawn), -1), query.burn_in + 1
    for runs in groups:
        rows, entries = runs.group.rows_in(drawn)
        firsts, lengths = _extents(runs.links, runs.group.rows.head, rows, least, least)
        np.maximum.at(
            starts, entries[lengths == least], runs.env_steps_at(firsts[lengths == least])
        )
    return starts


def _tiled(
    groups: Mapping[Hashable, Runs], drawn: Mapping[Hashable, Windows],
    count: int, query: Query, rng: np.random.Generator,
) -> dict[Hashable, Windows]:  # fmt: skip
    """The tiles of `count` draws. The agents of one draw share its phase, and so its env steps."""
    offsets = rng.integers(query.length - query.burn_in, size=count)
    found, longest = {}, np.ones(count, np.int64)
    for key, (entries, rows, _, _) in drawn.items():
        links, head = groups[key].links, groups[key].group.rows.head
        tiles = _tiles(links, head, rows, offsets[entries], query.length, query.burn_in)
        found[key] = Windows(entries, *tiles)
        np.maximum.at(longest, entries, found[key].lengths - found[key].burn_ins)
    # Each chance is uniform, but together they keep a nearly constant number of sequences.
    chances = (rng.random() + np.cumsum(1 / longest)) % 1
    for key, windows in found.items():
        steps = windows.lengths - windows.burn_ins
        found[key] = windows.where((steps > 0) & (chances[windows.entries] * steps < 1))
    return found


@kernel
def _extents(links: Array, head: int, drawn: Array, length: int, least: int) -> tuple[Array, Array]:
    """The first rows and lengths of sequences from the `drawn` rows on.

    A sequence that would have fewer than `least` steps starts earlier, if it can.
    """
    firsts, lengths = drawn.copy(), np.zeros_like(drawn)
    for i, position in enumerate(drawn):
        while position >= 0 and lengths[i] < length:
            position = next_row(links, position)
            lengths[i] += 1
        while lengths[i] < least and previous_row(links, firsts[i]) >= head:
            firsts[i] = previous_row(links, firsts[i])
            lengths[i] += 1
    return firsts, lengths


@kernel
def _tiles(
    links: Array, head: int, drawn: Array, offsets: Array, length: int, burn_in: int
) -> tuple[Array, Array, Array]:
    """For each drawn row: the first row, the length and the burn-in of its tile's sequence.

    The row lies `offsets` steps after a cut. Where the start of a run is no longer held, its
    oldest rows can only be burn-in, and a draw of one of those has a length of 0.
    """
    firsts, lengths, burn_ins = drawn.copy(), np.zeros_like(drawn), np.zeros_like(drawn)
    stride = length - burn_in
    for i, position in enumerate(drawn):
        before = 0
        while before < offsets[i] + burn_in and previous_row(links, firsts[i]) >= head:
            firsts[i] = previous_row(links, firsts[i])
            before += 1
        if links[firsts[i] % len(links), STEP]:
            burn_ins[i] = burn_in
        # The tile ends at the first cut that leaves room for a burn-in before it.
        stop, end = before - offsets[i] + stride, before
        while stop <= burn_in:
            stop += stride
        while position >= 0 and end < stop:
            position, end = next_row(links, position), end + 1
        lengths[i] = end if before >= burn_ins[i] else 0
    return firsts, lengths, burn_ins
