"""Converts one column between NumPy and Arrow."""

import functools
import json
import math
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ..core import Array, nests, snapshots
from .extension_types import RAY_TENSORS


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


def to_values(column: Any, about: Mapping[bytes, bytes] | None = None) -> Any:
    """A column as an array, or a dict of them, that is masked where values are missing.

    Lists become further axes, or if their lengths differ, an array for each row. `about` is the
    field's metadata, which has the shape of one of Ray's tensors unless Ray has been imported.
    """
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    kind = column.type
    if pa.types.is_struct(kind):
        members = zip(kind, column.flatten(), strict=True)
        return {field.name: to_values(own, field.metadata) for field, own in members}
    if pa.types.is_null(kind):
        return np.ma.MaskedArray(np.full(len(column), None), True)
    if column.null_count:
        missing = column.is_null().to_numpy(zero_copy_only=False)
        present = to_values(column.drop_null(), about)
        return nests.map_leaves(functools.partial(_spread, missing), present)
    if isinstance(kind, pa.FixedShapeTensorType):
        return column.to_numpy_ndarray()
    if (about or {}).get(b"ARROW:extension:name", b"").decode() in RAY_TENSORS:
        return _tensors(column, _ray_shape((about or {})[b"ARROW:extension:metadata"]))
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name in RAY_TENSORS:
            return _tensors(column.storage, kind.shape)
        if kind.extension_name.startswith("ray."):
            return nests.objects(list(column.to_numpy(zero_copy_only=False)))
        return to_values(column.storage)
    if pa.types.is_dictionary(kind):
        return to_values(column.dictionary_decode())
    if pa.types.is_map(kind):
        return nests.objects([dict(pairs) for pairs in column.to_pylist()])
    if pa.types.is_nested(kind):
        values, lengths = to_values(column.flatten()), np.asarray(column.value_lengths())
        return nests.map_leaves(functools.partial(_rows, lengths), values)
    return column.to_numpy(zero_copy_only=False)


def _spread(missing: Array, present: Array) -> Array:
    if present.ndim > 1:
        present = nests.objects(list(present))
    values = np.zeros(len(missing), present.dtype)
    values[~missing] = present
    return np.ma.MaskedArray(values, missing)


def _rows(lengths: Array, values: Array) -> Array:
    """A missing member of a list is how pandas writes NaN."""
    if isinstance(values, np.ma.MaskedArray):
        values = (
            values.filled(np.nan) if values.dtype.kind == "f" else nests.objects(values.tolist())
        )
    if len(lengths) and np.ptp(lengths):
        return nests.objects(np.split(values, lengths.cumsum()[:-1]))
    return values.reshape(len(lengths), lengths.max(initial=0), *values.shape[1:])


def _ray_shape(description: bytes) -> Any:
    """Ray 2.49 to 2.54 pickle it. Without `allow_pickle`, `extension_types.check` refuses those."""
    return json.loads(description) if description.startswith(b"[") else pickle.loads(description)


def _tensors(column: Any, shape: Any) -> Any:
    return to_values(column.flatten()).reshape(len(column), *shape)
