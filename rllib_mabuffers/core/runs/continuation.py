"""The one rule for whether new steps go on from where an agent's earlier steps ended."""

import functools
from typing import Any

import numpy as np

from ..common.kernel import kernel
from ..common.nests import Array, leaves, map_leaves, row_shape
from .ragged import in_common_form

KERNEL_TYPES = "fdB"
"""The dtypes of most observations: floats and uint8. Compiling for the others would not pay."""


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


def same_rows(held: Any, given: Any) -> Array:
    """For many runs at once, whether each `given` observation is the one that its run ends on."""
    if type(held) is type(given) is np.ndarray and held.shape == given.shape:
        return _same_rows(held, given)
    if row_shape(held) != row_shape(given):
        return np.zeros(len(next(leaves(held))), bool)
    return functools.reduce(np.logical_and, leaves(map_leaves(_same_rows, held, given)))


def _same(trust_objects: bool, held: Array, given: Array) -> bool:
    """Whether `given` starts with the row `held`.

    Python objects cannot be compared reliably, so with `trust_objects` they count as equal.
    """
    given = given[:1]
    if held.dtype == given.dtype and held.tobytes() == given.tobytes():
        return True
    if object in (held.dtype, given.dtype):
        return trust_objects or np.array_equal(held, given)
    return held.shape == given.shape and bool(_same_rows(held, given).all())


def _same_rows(held: Array, given: Array) -> Array:
    """Floats are compared at the narrower width, and a NaN equals itself."""
    if held.dtype != given.dtype:
        if held.dtype.kind == given.dtype.kind == "f":
            narrower = min(held.dtype, given.dtype, key=lambda dtype: dtype.itemsize)
            with np.errstate(over="ignore"):
                return _same_rows(held.astype(narrower), given.astype(narrower))
    elif held.size and held.dtype.char in KERNEL_TYPES:
        rows = len(held), -1
        return _equal(held.reshape(rows), np.ascontiguousarray(given).reshape(rows))
    equal: Array = (held == given) | ((held != held) & (given != given))
    return np.asarray(equal.all(axis=tuple(range(1, equal.ndim))))


@kernel
def equal_row(held: Array, slot: int, given: Array, row: int) -> bool:
    """Whether ``held[slot]`` is ``given[row]``, for two matrices of one of `KERNEL_TYPES`."""
    differences = 0
    for i in range(held.shape[1]):
        a, b = held[slot, i], given[row, i]
        differences += (a != b) & ((a == a) | (b == b))
    return not differences


@kernel
def _equal(held: Array, given: Array) -> Array:
    same = np.empty(len(held), np.bool_)
    for row in range(len(held)):
        same[row] = equal_row(held, row, given, row)
    return same
