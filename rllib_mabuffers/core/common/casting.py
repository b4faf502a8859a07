"""Which dtype a column needs for the values that arrive."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

_Array = npt.NDArray[Any]

_NUMBERS = "biuf"


def holding(stored: np.dtype[Any], values: _Array) -> np.dtype[Any]:
    """`stored` if `values` fit in it, else the wider dtype that holds both."""
    _check_kind(stored, values.dtype)
    return stored if fits(values, stored) else np.promote_types(stored, values.dtype)


def common(arrays: Sequence[_Array]) -> np.dtype[Any]:
    """The promoted dtype of `arrays`. Refuses a mix of dtypes that a column would refuse."""
    dtype = arrays[0].dtype
    if dtype.kind == "O":
        return dtype
    for array in arrays:
        _check_kind(dtype, array.dtype)
        dtype = np.promote_types(dtype, array.dtype)
    if not all(array.dtype == dtype or fits(array, dtype) for array in arrays):
        raise ValueError("has values that no one dtype holds, such as fractions and huge integers")
    return dtype


def fits(values: _Array, dtype: np.dtype[Any]) -> bool:
    """Whether `values` survive a cast. Floats may round to another width, but not overflow."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        if values.dtype.kind == dtype.kind and dtype.kind in "fc":
            return np.array_equal(np.isinf(cast), np.isinf(values))
        return np.array_equal(cast, values) and np.array_equal(cast.astype(values.dtype), values)


def _check_kind(stored: np.dtype[Any], given: np.dtype[Any]) -> None:
    if given.kind != stored.kind and not (given.kind in _NUMBERS and stored.kind in _NUMBERS):
        raise ValueError(f"has dtype {given}, expected {stored} as stored")
