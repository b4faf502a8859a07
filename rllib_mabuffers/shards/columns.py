"""Keeps the columns of all shards alike, as they would be in one buffer."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import SampleBatch

from ..batches.policy_rows import label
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


def converted(policy_id: Hashable, rows: SampleBatch, stored: Data) -> SampleBatch:
    """`rows` with each column named in `stored` cast as one buffer would store it.

    That is the dtype that it has in `stored`, or a wider one where the column must be widened.
    """
    given, changed = columns_of(rows), {}
    for name, like in stored.items():

        def convert(old: Array, new: Array, name: str = name) -> Any:
            return loose_rows.as_stored(
                SCHEMA, label(policy_id), {name: old}, {name: new}, len(new)
            )[name]

        changed[name] = nests.map_leaves(convert, like, given[name])
    return _with_columns(rows, changed)


def without_tensors(values: Any) -> Any:
    """A nest with arrays in place of its tensors, which a shard may have no device for."""
    return nests.map_leaves(
        lambda leaf: nests.as_values(leaf) if hasattr(leaf, "detach") else leaf, values
    )


def portable(policy_id: Hashable, rows: SampleBatch, warn: refusals.Warner) -> SampleBatch:
    """`rows` with no tensors among its columns, and nothing in its infos that cannot be sent."""
    others = {k: v for k, v in dict.items(rows) if type(v) is not np.ndarray and k != "infos"}
    changed, infos = without_tensors(others), dict.get(rows, "infos", ())
    if isinstance(infos, list | np.ndarray) and any(isinstance(i, dict) and i for i in infos):
        changed["infos"] = SCHEMA.copyable_infos(infos, label(policy_id), warn)
    return _with_columns(rows, changed) if changed else rows


def _with_columns(rows: SampleBatch, changed: Data) -> SampleBatch:
    copy = SampleBatch.__new__(SampleBatch)
    dict.update(copy, dict(dict.items(rows)) | changed)
    vars(copy).update(vars(rows))
    return copy
