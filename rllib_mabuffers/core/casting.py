"""Which dtype a column needs for the values that arrive."""

from typing import Any

import numpy as np

from .data import Array

_NUMBERS = "biuf"


def holding(stored: np.dtype[Any], values: Array) -> np.dtype[Any]:
    """`stored` if `values` fit in it, else the wider dtype that holds both."""
    given = values.dtype
    if given.kind != stored.kind and not (given.kind in _NUMBERS and stored.kind in _NUMBERS):
        raise ValueError(f"has dtype {given}, expected {stored} as stored")
    return stored if fits(values, stored) else np.promote_types(stored, given)


def fits(values: Array, dtype: np.dtype[Any]) -> bool:
    """Whether `values` survive a cast. Floats may round to another width, but not overflow."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        if values.dtype.kind == dtype.kind and dtype.kind in "fc":
            return np.array_equal(np.isinf(cast), np.isinf(values))
        return np.array_equal(cast, values) and np.array_equal(cast.astype(values.dtype), values)
