"""Compares observations, by which new steps are joined to earlier ones.

Observations of Sequence, Graph and Repeated spaces vary in size. They are kept as arrays while all
have one shape, and from then on as one object per row. So the result does not depend on which of
them happen to arrive together.
"""

import functools
from typing import Any

import numpy as np

from ..common.kernel import kernel
from ..common.nests import Array, leaves, map_leaves, objects, row_shape, unbatched

_FIXED = ("Box", "Discrete", "MultiBinary", "MultiDiscrete")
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


def in_common_form(columns: list[Any], space: Any) -> list[Any]:
    """`columns`, with the members that vary in size turned into objects in all of them.

    Columns are left unchanged, to be refused later, if `space` has a fixed shape. If `space` is
    None, the same goes for rows that differ in more than the length of their first axis.
    """
    first, shapes = columns[0], [row_shape(column) for column in columns]
    if all(shape == shapes[0] for shape in shapes) or _is_a(space, *_FIXED):
        return columns
    if all(isinstance(column, dict) and column.keys() == first.keys() for column in columns):
        by_key = [in_common_form([c[key] for c in columns], member(space, key)) for key in first]
        return [dict(zip(first, members, strict=True)) for members in zip(*by_key, strict=True)]
    if all(type(column) is tuple and len(column) == len(first) for column in columns):
        by_place = enumerate(zip(*columns, strict=True))
        return list(
            zip(*(in_common_form(list(c), member(space, i)) for i, c in by_place), strict=True)
        )
    if space is None and len({_kind(column) for column in columns} - {None}) > 1:
        return columns
    return [column if _kind(column) is None else objects(unbatched(column)) for column in columns]


def member(space: Any, key: Any) -> Any:
    """The space of a Dict's or Tuple's member, or None if that is not known."""
    try:
        return space[key] if _is_a(space, "Dict", "Tuple") else None
    except (LookupError, TypeError):
        return None


def varies(space: Any) -> bool:
    """Whether `space` is known, and its values are not arrays or nests of one fixed form."""
    return _is_a(space, "Sequence", "Graph", "OneOf") or hasattr(space, "max_len")


def _is_a(space: Any, *kinds: str) -> bool:
    return isinstance(space, _space_classes(kinds))


@functools.cache
def _space_classes(kinds: tuple[str, ...]) -> tuple[type, ...]:
    from gymnasium import spaces  # Buffers without spaces do not load it.

    return tuple(getattr(spaces, kind) for kind in kinds)


def _kind(column: Any) -> Any:
    """What must agree between rows that differ only in length. None for objects."""
    if not isinstance(column, np.ndarray):
        return type(column)
    return None if column.dtype == object and column.ndim == 1 else (column.ndim, column.shape[2:])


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
    a, b, differs = held[slot], given[row], False
    for i in range(len(a)):  # Without a thought for NaN, this is twice as fast.
        differs |= a[i] != b[i]
    for i in range(len(a) if differs else 0):
        if a[i] != b[i] and (a[i] == a[i] or b[i] == b[i]):
            return False
    return True


@kernel
def _equal(held: Array, given: Array) -> Array:
    same = np.empty(len(held), np.bool_)
    for row in range(len(held)):
        same[row] = equal_row(held, row, given, row)
    return same
