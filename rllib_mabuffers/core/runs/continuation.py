"""The one rule for whether new steps go on from where an agent's earlier steps ended."""

import functools
from typing import Any

import numpy as np

from ..common.nests import Array, leaves, map_leaves, row_shape
from .ragged import in_common_form


def continues(
    skipped: int, last: Any, first: Any, space: Any = None, *, may_skip: bool = False
) -> bool:
    """Whether the new steps directly follow the agent's earlier ones, with none missing.

    Args:
        skipped: How many step numbers lie between the earlier steps and the new ones.
        last: A column with the observation that the earlier steps ended on, or None if that is
            not known.
        first: A column that starts with the new steps' first observation.
        space: The observation space, if it is known.
        may_skip: The step numbers count env steps, in some of which the agent may not act.
    """
    if skipped < 0 or (skipped and not may_skip):
        return False
    if last is None or first is None:
        return True
    if type(last) is type(first) is np.ndarray:
        return _same(not skipped, last, first)
    last, first = in_common_form([last, first], space)
    same = functools.partial(_same, not skipped)
    return row_shape(last) == row_shape(first) and all(leaves(map_leaves(same, last, first)))


def _same(trust_objects: bool, held: Array, given: Array) -> bool:
    """Whether `given` starts with the row `held`.

    Python objects cannot be compared reliably, so with `trust_objects` they count as equal.
    """
    given = given[:1]
    if held.dtype != given.dtype and held.dtype.kind == given.dtype.kind == "f":
        given = given.astype(held.dtype)
    if held.tobytes() == given.tobytes():
        return True
    return (trust_objects and object in (held.dtype, given.dtype)) or np.array_equal(held, given)
