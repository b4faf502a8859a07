"""Keeps the columns of all shards alike, as they would be in one buffer."""

from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import SampleBatch

from ..compat.columns import SCHEMA
from ..compat.sample_batches import columns_of
from ..core import Array, Data, loose_rows, nests, refusals


def layout(data: Data) -> str:
    """A signature of the names, dtypes and row shapes of the columns in `data`, except infos."""

    def described(leaf: Any) -> Any:
        if isinstance(values := nests.as_values(leaf), np.ndarray):
            dtype = values.dtype
            return dtype.kind if dtype.kind in "SU" else dtype.str, values.shape[1:]
        return type(leaf).__name__

    return repr({k: nests.map_leaves(described, v) for k, v in dict.items(data) if k != "infos"})


def converted(label: str, rows: Data, stored: Data) -> Data:
    """`rows` with each column named in `stored` cast as one buffer would store it.

    That is the dtype that it has in `stored`, or a wider one where the column must be widened.
    """
    given, changed = columns_of(rows), {}
    for name, like in stored.items():

        def convert(old: Array, new: Array, name: str = name) -> Any:
            return loose_rows.as_stored(SCHEMA, label, {name: old[:0]}, {name: new}, len(new))[name]

        changed[name] = nests.map_leaves(convert, like, given[name])
    return _with_columns(rows, changed)


def without_tensors(values: Any) -> Any:
    """A nest with arrays in place of its tensors, which a shard may have no device for."""
    return nests.map_leaves(
        lambda leaf: nests.as_values(leaf) if hasattr(leaf, "detach") else leaf, values
    )


def portable(label: str, rows: Data, warn: refusals.Warner) -> Data:
    """`rows` with no tensors among its columns, and nothing in its infos that cannot be sent."""
    others = {k: v for k, v in dict.items(rows) if type(v) is not np.ndarray and k != "infos"}
    changed, infos = without_tensors(others), dict.get(rows, "infos", ())
    if isinstance(infos, list | np.ndarray) and any(isinstance(i, dict) and i for i in infos):
        changed["infos"] = SCHEMA.copyable_infos(infos, label, warn)
    return _with_columns(rows, changed) if changed else rows


def _with_columns(rows: Data, changed: Data) -> Data:
    if not isinstance(rows, SampleBatch):
        return rows | changed
    copy: Data = SampleBatch.__new__(SampleBatch)
    dict.update(copy, dict(dict.items(rows)) | changed)
    vars(copy).update(vars(rows))
    return copy
