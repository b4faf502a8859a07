"""Validates and converts the priorities and TD errors that users pass in."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..common.kernel import kernel
from ..common.nests import Array, as_array
from .masses import combined_error

_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)


class PriorityRule(NamedTuple):
    """P(i) = p_i ** alpha / sum, where an update sets p = |error| + eps."""

    alpha: float
    eps: float


def check_priorities(values: Any, name: str) -> Array:
    """`values` as a new flat array, refused unless they are finite and not negative."""
    try:
        priorities = np.array(as_array(values), np.float64).ravel()
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be numbers, got {values!r}") from None
    if (bad := _first_invalid(priorities)) >= 0:
        raise ValueError(f"{name} must be finite and not negative, got {priorities[bad]}")
    return priorities


def mean_priorities(number: int, groups: Iterable[tuple[Array | None, Array | None]]) -> Array:
    """The mean priority of the rows of each of `number` items, or NaN where none has one.

    `groups` has a pair for each group: its rows' priorities, and how many rows each item has.
    """
    sums, counts = np.zeros((2, number))
    for priorities, lengths in groups:
        if priorities is not None:
            rows = np.ones(number, np.int64) if lengths is None else lengths
            sums += np.bincount(np.arange(number).repeat(rows), priorities, number)
            counts += rows
    means: Array = np.divide(sums, counts, out=np.full(number, np.nan), where=counts > 0)
    return means


def update_arrays(update: Any) -> tuple[Array, Array]:
    """A pair (ids, errors) as arrays of int64 and float64, in the shapes that they came in."""
    try:
        ids, errors = update
    except (TypeError, ValueError):
        raise ValueError("expected (batch_indexes, td_errors)") from None
    try:
        ids = ids if type(ids) is np.ndarray else as_array(ids)
        errors = (errors if type(errors) is np.ndarray else as_array(errors)).astype(_FLOAT64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"expected arrays of batch_indexes and errors ({error})") from None
    return ids if ids.dtype == _INT64 else _whole_numbers(ids), errors


def flat_update(update: Any) -> tuple[Array, Array]:
    return flattened(*update_arrays(update))


def flattened(ids: Array, errors: Array) -> tuple[Array, Array]:
    """Ids and errors as flat arrays of one length. An id may have a row of errors."""
    if ids.ndim != 1 or ids.shape != errors.shape:
        if errors.ndim > 1 and ids.shape == errors.shape[:1]:
            ids = ids.repeat(errors[:1].size)
        if ids.size != errors.size:
            raise ValueError(f"got {errors.size} errors for {ids.size} batch_indexes")
        errors = errors.ravel()
    return ids.flatten(), errors


@kernel
def combined_errors(
    drawn: Array, step_ids: Array, counted: Array, errors: Array
) -> tuple[Array, Array]:
    """The ids of the `drawn` items and the steps with a loss, each with its sequence's error.

    `counted` is shaped (sequence, step, agent), and `errors` has one more axis. An error that
    counts and is not finite is passed on, to be refused.
    """
    size, done = step_ids.size + len(step_ids), 0
    ids, combined = np.empty(size, np.int64), np.empty(size)
    for i in range(len(step_ids)):
        first, count, largest, mean = done, 0, 0.0, 0.0
        for step in range(step_ids.shape[1]):
            before = count
            for agent in range(counted.shape[2]):
                for n in range(errors.shape[3] if counted[i, step, agent] else 0):
                    error, count = abs(errors[i, step, agent, n]), count + 1
                    largest, mean = max(largest, error), mean + (error - mean) / count
            if count > before:
                ids[done], done = step_ids[i, step], done + 1
        if count and drawn[i] not in ids[first:done]:
            ids[done], done = drawn[i], done + 1
        combined[first:done] = combined_error(largest, mean)
    return ids[:done], combined[:done]


def _whole_numbers(ids: Array) -> Array:
    if ids.dtype.kind not in "iuf" or not np.all(ids % 1 == 0):
        raise ValueError(f"batch_indexes must be whole numbers, got {ids.dtype}")
    if ids.dtype.kind == "f" and np.any(abs(ids) >= 2.0 ** (np.finfo(ids.dtype).nmant + 1)):
        raise ValueError(
            f"batch_indexes this large have been rounded as {ids.dtype}; keep them as int64"
        )
    return ids.astype(np.int64)


@kernel
def _first_invalid(priorities: Array) -> int:
    for i in range(len(priorities)):
        if not 0.0 <= priorities[i] < np.inf:
            return i
    return -1
