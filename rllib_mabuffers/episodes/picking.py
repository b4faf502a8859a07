"""Which rows a sample starts from."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from ..core.columns.rows import Rows
from ..core.common.nests import Array
from ..core.items.group import Group
from ..core.runs import kernels
from ..core.runs.links import ITEM, LINKS
from ..core.selection.quota import draw_enough
from .request import Request
from .store import Store


class Picks(NamedTuple):
    """One module's drawn rows."""

    rows: Array
    weights: Array
    draws: Array
    """Which draw each is from. Synchronized modules share draws."""
    ids: Array
    """What `update_priorities` takes: the rows, or the env steps that were drawn."""


def pick(
    store: Store, request: Request, rng: np.random.Generator, beta: float
) -> Iterable[tuple[Hashable, Picks]]:
    """The rows of each module that is asked for and has any."""
    groups = store.table.groups
    if request.modules is not None:
        for module in request.modules:
            store.check_known(module)
        groups = {module: group for module, group in groups.items() if module in request.modules}
    if request.synchronized and groups:
        steps, weights = _draw_steps(store, list(groups.values()), request, rng, beta)
        starts = _common_starts(groups.values(), request, steps) if request.length else steps
        for module, group in groups.items():
            rows, draws = _rows_in(group, starts)
            ids = steps[draws] if store.synchronized else rows.copy()
            yield module, Picks(rows, weights[draws], draws, ids)
        return
    for module, group in groups.items():
        rows, weights = _draw_rows(group, request, rng, beta)
        ids = _env_steps(group.rows, rows) if store.synchronized else rows.copy()
        yield module, Picks(rows, weights, np.arange(len(rows)), ids)


def sequences(rows: Rows, request: Request, drawn: Array) -> tuple[Array, Array]:
    """The sequences of drawn rows, as `kernels.sequences` gives them.

    One that is all burn-in counts as having no steps. Before that it tries to start earlier, unless
    agents are synchronized: `_common_starts` has then moved them all together.
    """
    least = 1 if request.synchronized else request.burn_in + 1
    shape = request.length, least, request.lookback
    grid, lengths = kernels.sequences(rows.array(LINKS), rows.head, drawn, *shape)
    return grid, lengths * (lengths > request.burn_in)


def _draw_rows(
    group: Group, request: Request, rng: np.random.Generator, beta: float
) -> tuple[Array, Array]:
    """`count` rows, or the starts of as many sequences as hold that many steps."""
    if not request.length:
        return group.selector.draw(rng, request.count, beta)

    def steps_of(drawn: Array) -> Array:
        return sequences(group.rows, request, drawn)[1]

    return draw_enough(group.selector, rng, beta, request.count, request.length, steps_of)


def _draw_steps(
    store: Store, groups: list[Group], request: Request, rng: np.random.Generator, beta: float
) -> tuple[Array, Array]:
    """As `_draw_rows`, among the env steps in which one of `groups` has something to give."""
    table = store.table
    everyone = store.synchronized and len(groups) == len(table.groups)
    if not request.length and (everyone or any(len(g.spans) == len(table) for g in groups)):
        return table.selector.draw(rng, request.count, beta)

    def steps_of(drawn: Array) -> Array:
        starts = _common_starts(groups, request, drawn) if request.length else drawn
        longest, usable = np.zeros(len(drawn), np.int64), np.flatnonzero(starts >= 0)
        for group in groups:
            rows, draws = _rows_in(group, starts[usable])
            lengths = sequences(group.rows, request, rows)[1] if request.length else 1
            np.maximum.at(longest, usable[draws], lengths)
        return longest

    return draw_enough(table.selector, rng, beta, request.count, request.length or 1, steps_of)


def _common_starts(groups: Iterable[Group], request: Request, drawn: Array) -> Array:
    """The env step at which all sequences of each drawn one start, or -1 if there can be none.

    It is the drawn step itself, unless every agent's sequence would then be all burn-in. In that
    case it is the latest earlier step from which one of them is longer.
    """
    starts, least = np.full(len(drawn), -1), request.burn_in + 1
    for group in groups:
        rows, (positions, draws) = group.rows, _rows_in(group, drawn)
        grid, lengths = kernels.sequences(rows.array(LINKS), rows.head, positions, least, least, 0)
        usable = lengths == least
        np.maximum.at(starts, draws[usable], _env_steps(rows, grid[usable, 0]))
    return starts


def _rows_in(group: Group, steps: Array) -> tuple[Array, Array]:
    """A module's rows in the env steps `steps`, and for each row the index of its step."""
    rows, lengths = group.locate(steps)
    return rows, np.arange(len(steps)).repeat(1 if lengths is None else lengths)


def _env_steps(rows: Rows, positions: Array) -> Array:
    steps: Array = rows.array(LINKS)[positions % rows.size, ITEM]
    return steps
