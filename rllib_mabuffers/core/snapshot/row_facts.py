"""Reads single columns of a dump, and its runs, without restoring it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..columns.factory import ColumnFactory
from ..columns.schema import Schema
from ..common import ring
from ..common.dumps import Dump, Stream
from ..common.nests import Array
from ..runs.links import ABOUT, ENDING, EPISODE, LAST, LINKS, OWNER, RUN, STEP


class RunFacts(NamedTuple):
    """For each of a group's rows, oldest first."""

    runs: Array
    episodes: Array
    steps: Array
    endings: Array
    """The ending bits on a run's last row, and elsewhere 0."""
    end_slots: Array
    """On a run's last row, the index of its end among the runs' ends. Elsewhere -1."""
    owners: Array
    """The index of the row's agent among the dump's agents."""


def run_facts(rows: Dump, ends: Dump) -> RunFacts:
    links, about = rows["columns"][LINKS]["values"].read(), ends["columns"][ABOUT]["values"].read()
    runs = links[:, RUN]
    is_last = about[runs, LAST] == np.arange(rows["head"], rows["tail"])
    endings, end_slots = about[runs, ENDING] * is_last, np.where(is_last, runs, -1)
    episodes, owners = about[runs, EPISODE], about[runs, OWNER]
    return RunFacts(runs, episodes, links[:, STEP], endings, end_slots, owners)


def non_finite_counts(column: Dump, frames: Sequence[Any]) -> Array | None:
    """How many NaNs and infinities each row has. None for a column that cannot have any."""
    if column["kind"] == "array" and column["values"].dtype.kind in "fc":
        return _counts(column["values"], column["values"].dtype)
    if column["kind"] != "frames" or (dtype := np.dtype(column["dtype"])).kind != "f":
        return None
    # A delta cannot be read without its key frame, so this column's frames are restored.
    factory, rows = ColumnFactory(Schema()), len(column["numbers"])
    if not rows:
        return None
    with factory.restoring(list(frames)):
        restored = factory.restored_frames(column, rows, 0)
    like = restored.take(np.arange(1))
    chunks = [np.r_[own] for own in ring.chunks([slice(0, rows)], like.nbytes)]
    return _counts(Stream(dtype, like.shape, lambda: map(restored.take, chunks)), dtype)


def _counts(values: Stream, dtype: np.dtype) -> Array:
    def in_rows(chunk: Array) -> Array:
        flat = np.ascontiguousarray(chunk).reshape(len(chunk), chunk[:1].size).view(dtype)
        return np.asarray(np.count_nonzero(~np.isfinite(flat), axis=1))

    return np.concatenate([np.empty(0, np.int64), *map(in_rows, values.chunks())])
