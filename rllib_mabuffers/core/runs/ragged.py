"""Observations whose size varies, as those of Sequence, Graph and Repeated spaces do.

They are kept as arrays while all have one shape, and from then on as one object per row. So the
result does not depend on which of them happen to arrive together.
"""

import functools
from typing import Any

import numpy as np

from ..common.nests import objects, row_shape, unbatched

_FIXED = ("Box", "Discrete", "MultiBinary", "MultiDiscrete")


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
        return [dict(zip(first, own, strict=True)) for own in zip(*by_key, strict=True)]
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
