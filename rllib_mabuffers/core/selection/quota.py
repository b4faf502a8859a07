"""Draws in which some items are of no use, however high their priority."""

from collections.abc import Callable

import numpy as np

from ..common.nests import Array
from .selector import Selector

_BLOCK = 1 << 14


def draw_enough(
    selector: Selector,
    rng: np.random.Generator,
    beta: float,
    steps: int,
    longest: int,
    steps_of: Callable[[Array], Array],
) -> tuple[Array, Array]:
    """(ids, weights) of as many items as give `steps` steps, or of none if no item gives any.

    `steps_of` says how many steps each of some ids gives, from 0 to `longest`. An item that gives
    none is drawn again. It gets no error and so keeps its priority, and such items can come to
    hold nearly all of the mass. Then the useful ones are listed instead, which is O(items held).
    """
    rounds = [(np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64))]
    count, drawn, lacking, useful = -(-steps // longest), 0, steps, None
    while lacking > 0:
        if useful is None and drawn > len(selector) // 4:
            useful = _useful(selector, steps_of)
        if useful is None:
            ids, weights = selector.draw(rng, count, beta)
        elif len(useful):
            ids, weights = selector.draw_among(useful, rng, count, beta)
        else:
            break
        given = steps_of(ids)
        rounds.append((ids[given > 0], weights[given > 0], given[given > 0]))
        count, drawn, lacking = 2 * count, drawn + count, lacking - int(given.sum())
    ids, weights, given = map(np.concatenate, zip(*rounds, strict=True))
    enough = 1 + given.cumsum().searchsorted(steps)
    return ids[:enough], weights[:enough]


def _useful(selector: Selector, steps_of: Callable[[Array], Array]) -> Array:
    held = np.arange(selector.head, selector.tail)
    blocks = np.split(held, range(_BLOCK, len(held), _BLOCK))
    return np.concatenate([ids[steps_of(ids) > 0] for ids in blocks])
