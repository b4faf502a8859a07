"""Keeps the columns of all shards alike, as they would be in one buffer."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import SampleBatch

from ..batches.policy_rows import label
from ..compat.sample_batches import columns_of
from ..core.columns.factory import ColumnFactory
from ..core.columns.rows import Rows, copyable_infos
from ..core.common.errors import Warner
from ..core.common.nests import Array, Data, as_values, concatenate, map_leaves, select


def layout(data: Data) -> str:
    """The same for rows that have the same columns, dtypes and shapes."""

    def described(leaf: Any) -> Any:
        if isinstance(values := as_values(leaf), np.ndarray):
            dtype = values.dtype
            return dtype.kind if dtype.kind in "SU" else dtype.str, values.shape[1:]
        return type(leaf).__name__

    return repr({k: map_leaves(described, v) for k, v in dict.items(data) if k != "infos"})


def joined(pieces: Sequence[tuple[Data, int]]) -> Data:
    """The (rows, row count) pairs of several shards, with every column that any of them has."""
    every = {name: values for data, _ in pieces for name, values in data.items()}
    if every.keys() != pieces[-1][0].keys():  # Only a last piece can lack a required column.
        pieces = [*pieces, (select(every, slice(0)), 0)]
    return concatenate(pieces)


def after_adding(policy_id: Hashable, stored: Data, new: Data, count: int) -> Data:
    """The `count` rows of `new` as a table with the columns `stored` would give them back.

    They pass through such a table, so the casts and the refusals are those of one buffer.
    """
    rows, size = Rows(ColumnFactory(), label(policy_id)), max(1, count)
    rows.commit(rows.stage(stored, 0, size))
    rows.commit(rows.stage(new, count, size))
    return rows.read(np.arange(count))


def converted(policy_id: Hashable, rows: SampleBatch, stored: Data) -> SampleBatch:
    """`rows` with the columns named in `stored` cast to those dtypes, or widened from them."""
    given, changed = columns_of(rows), {}
    for name, like in stored.items():

        def convert(old: Array, new: Array, name: str = name) -> Any:
            return after_adding(policy_id, {name: old}, {name: new}, len(new))[name]

        changed[name] = map_leaves(convert, like, given[name])
    return _with_columns(rows, changed)


def without_tensors(values: Any) -> Any:
    """A nest with arrays in place of its tensors, which a shard may have no device for."""
    return map_leaves(lambda leaf: as_values(leaf) if hasattr(leaf, "detach") else leaf, values)


def portable(policy_id: Hashable, rows: SampleBatch, warn: Warner) -> SampleBatch:
    """`rows` with no tensors among its columns, and nothing in its infos that cannot be sent."""
    others = {k: v for k, v in dict.items(rows) if type(v) is not np.ndarray and k != "infos"}
    changed, infos = without_tensors(others), dict.get(rows, "infos", ())
    if isinstance(infos, list | np.ndarray) and any(isinstance(i, dict) and i for i in infos):
        changed["infos"] = copyable_infos(infos, label(policy_id), warn)
    return _with_columns(rows, changed) if changed else rows


def _with_columns(rows: SampleBatch, changed: Data) -> SampleBatch:
    copy = SampleBatch.__new__(SampleBatch)
    dict.update(copy, dict(dict.items(rows)) | changed)
    vars(copy).update(vars(rows))
    return copy
