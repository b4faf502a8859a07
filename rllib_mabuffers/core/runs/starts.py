"""Draws the rows at which windows start."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..columns.rows import Rows
from ..common.nests import Array
from ..items.group import Group
from ..items.values import STATE
from ..selection.quota import draw_useful
from ..table import Table
from . import kernels
from .links import ITEM, LINKS, whole_id
from .window import Window


class Starts(NamedTuple):
    """One group's drawn rows."""

    rows: Array
    weights: Array
    draws: Array
    """Which draw each row is from. Synchronized groups share draws."""
    ids: Array
    """The ids for a priority update: the rows' positions, or the drawn env steps' ids."""
    burn_ins: Array | None = None
    lengths: Array | None = None
    """With `burn_ins`, the extent of each tiled sequence. Its first row is then in `rows`."""

    def where(self, kept: Array) -> "Starts":
        return Starts._make(each if each is None else each[kept] for each in self)


def draw_starts(
    table: Table,
    groups: Mapping[Hashable, Group],
    ids_are_steps: bool,
    rng: np.random.Generator,
    steps: int,
    beta: float,
    window: Window,
) -> Iterator[tuple[Hashable, Starts]]:
    """For each of `groups`, draw the first rows of enough windows to cover `steps` steps."""
    if window.synchronized and groups:
        # Where ids are env steps, every step has a row of some group.
        complete = ids_are_steps and len(groups) == len(table.groups) - (STATE in table.groups)
        ids, weights = _draw_steps(table, groups.values(), complete, rng, steps, beta, window)
        firsts = _common_starts(groups.values(), window, ids) if window.length else ids
        for key, group in groups.items():
            rows, draws = rows_in(group, firsts)
            own = ids[draws] if ids_are_steps else rows.copy()
            yield key, Starts(rows, weights[draws], draws, own)
        return
    for key, group in groups.items():
        rows, weights = _draw_rows(group, rng, steps, beta, window)
        own = env_steps_of(group, rows) if ids_are_steps else rows.copy()
        yield key, Starts(rows, weights, np.arange(len(rows)), own)


def sequence_grid(rows: Rows, window: Window, drawn: Array) -> tuple[Array, Array]:
    """The sequences of drawn rows, as `kernels.sequences` gives them.

    A sequence that would be all burn-in starts earlier if it can, and otherwise counts as having
    no steps. Synchronized sequences are not moved here: `_common_starts` has moved them together.
    Tiled ones have been placed already too.
    """
    least = 1 if window.synchronized or window.tiled else window.burn_in + 1
    shape = window.length, least, window.lookback
    grid, lengths = kernels.sequences(rows.array(LINKS), rows.head, drawn, *shape)
    return grid, lengths * (lengths > window.burn_in)


def _draw_rows(
    group: Group, rng: np.random.Generator, steps: int, beta: float, window: Window
) -> tuple[Array, Array]:
    if not window.length:
        return group.selector.draw(rng, steps, beta)

    def steps_of(drawn: Array) -> Array:
        return sequence_grid(group.rows, window, drawn)[1]

    return draw_useful(group.selector, rng, beta, steps, window.length, steps_of)


def _draw_steps(
    table: Table,
    groups: Collection[Group],
    complete: bool,
    rng: np.random.Generator,
    steps: int,
    beta: float,
    window: Window,
) -> tuple[Array, Array]:
    """Draw env steps, keeping only those in which one of `groups` has a usable window."""
    if not window.length and (complete or any(len(g.spans) == len(table) for g in groups)):
        return table.selector.draw(rng, steps, beta)

    def steps_of(drawn: Array) -> Array:
        firsts = _common_starts(groups, window, drawn) if window.length else drawn
        longest, usable = np.zeros(len(drawn), np.int64), np.flatnonzero(firsts >= 0)
        for group in groups:
            rows, draws = rows_in(group, firsts[usable])
            lengths = sequence_grid(group.rows, window, rows)[1] if window.length else 1
            np.maximum.at(longest, usable[draws], lengths)
        return longest

    return draw_useful(table.selector, rng, beta, steps, window.length or 1, steps_of)


def _common_starts(groups: Collection[Group], window: Window, drawn: Array) -> Array:
    """For each drawn env step, the env step at which all agents' sequences start, or -1.

    It is the drawn step itself, unless every agent's sequence would then be all burn-in. In that
    case it is the latest earlier step from which one sequence outlasts the burn-in, and -1 if there
    is none.
    """
    starts, least = np.full(len(drawn), -1), window.burn_in + 1
    for group in groups:
        rows, (positions, draws) = group.rows, rows_in(group, drawn)
        grid, lengths = kernels.sequences(rows.array(LINKS), rows.head, positions, least, least, 0)
        usable = lengths == least
        np.maximum.at(starts, draws[usable], env_steps_of(group, grid[usable, 0]))
    return starts


def rows_in(group: Group, steps: Array) -> tuple[Array, Array]:
    """A group's rows in the env steps `steps`, and for each row the index of its step."""
    rows, lengths = group.locate(steps)
    return rows, np.arange(len(steps)).repeat(1 if lengths is None else lengths)


def env_steps_of(group: Group, positions: Array) -> Array:
    """The ids of the env steps in which a group has the rows at `positions`."""
    low_bits = group.rows.array(LINKS)[positions % group.rows.size, ITEM]
    steps: Array = whole_id(low_bits, group.spans.oldest)
    return steps
