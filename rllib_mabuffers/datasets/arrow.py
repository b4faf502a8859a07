"""Converts one column between NumPy and Arrow."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from ..core import Array, nests, snapshots


def common_type(arrays: list[Array]) -> Any:
    """The type that holds one column of several modules. None stands for JSON text."""
    if not arrays:
        return pa.null()
    kinds = {array.dtype.kind for array in arrays}
    if not (kinds <= set("biuf") or kinds == {"U"} or kinds == {"S"}):
        return None
    dtype = np.result_type(*(array.dtype for array in arrays))
    values = pa.from_numpy_dtype(np.float32 if dtype == np.float16 else dtype)
    if all(array.ndim == 1 for array in arrays):
        return values
    return pa.large_list(values)


def to_arrow(values: Array, kind: Any, allow_pickle: bool) -> Any:
    """`values` as the `common_type` `kind`. A row of several axes is flattened."""
    if kind is None:
        return pa.array(
            [snapshots.to_text(row, allow_pickle) for row in values.tolist()], pa.string()
        )
    if not pa.types.is_large_list(kind):
        return _plain(values, kind)
    offsets = np.arange(len(values) + 1) * math.prod(values.shape[1:])
    return pa.LargeListArray.from_arrays(offsets, _plain(values.ravel(), kind.value_type))


def _plain(values: Array, kind: Any) -> Any:
    if values.dtype.kind in "US":
        return pa.array(values.tolist(), kind)
    return pa.array(values.astype(kind.to_pandas_dtype(), copy=False))


def to_values(name: str, column: Any) -> Any:
    """A column as an array, or a dict of them. Lists become further axes."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    kind = column.type
    if column.null_count and not name.endswith("_id"):
        raise ValueError(f"column {name!r} has missing values")
    if isinstance(kind, pa.BaseExtensionType):  # One of Ray's tensors.
        return nests.as_values(list(column.to_numpy(zero_copy_only=False)))
    if pa.types.is_struct(kind):
        return {field.name: to_values(name, column.field(field.name)) for field in kind}
    if pa.types.is_nested(kind):
        values, lengths = to_values(name, column.flatten()), np.asarray(column.value_lengths())
        if np.ptp(lengths):
            raise ValueError(f"column {name!r} has rows of unequal length")
        return values.reshape(len(column), lengths[0], *values.shape[1:])
    if column.null_count:
        return nests.objects(column.to_pylist())
    values = column.to_numpy(zero_copy_only=False)
    return np.array(values.tolist()) if values.dtype == object else values
