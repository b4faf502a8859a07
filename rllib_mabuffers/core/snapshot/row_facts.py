"""Reads single columns of a dump, and its runs, without restoring it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..columns.frames import frame_words
from ..common.dumps import Dump, Stream
from ..common.nests import Array
from ..runs.links import ABOUT, ENDING, EPISODE, LAST, LINKS, RUN, STEP


class RunFacts(NamedTuple):
    """For each of a group's rows, oldest first."""

    runs: Array
    episodes: Array
    steps: Array
    endings: Array
    """The ending bits on a run's last row, and elsewhere 0."""
    end_slots: Array
    """On a run's last row, the index of its end among the runs' ends. Elsewhere -1."""


def run_facts(rows: Dump, ends: Dump) -> RunFacts:
    links, about = rows["columns"][LINKS]["values"].read(), ends["columns"][ABOUT]["values"].read()
    runs = links[:, RUN]
    is_last = about[runs, LAST] == np.arange(rows["head"], rows["tail"])
    endings, end_slots = about[runs, ENDING] * is_last, np.where(is_last, runs, -1)
    return RunFacts(runs, about[runs, EPISODE], links[:, STEP], endings, end_slots)


def non_finite_counts(column: Dump, frames: Sequence[Stream]) -> Array | None:
    """How many NaNs and infinities each row has. None for a column that cannot have any."""
    if column["kind"] == "array" and column["values"].dtype.kind in "fc":
        return _counts(column["values"], column["values"].dtype)
    if column["kind"] != "frames" or (dtype := np.dtype(column["dtype"])).kind != "f":
        return None
    numbers = column["numbers"].read()
    words = frame_words(np.empty((0, *column["shape"]), dtype), numbers.shape[1])
    pools = (_counts(pool, dtype) for pool in frames if pool.shape[1] == words)
    by_frame = np.concatenate([[0], *pools])
    return np.asarray(by_frame[numbers].sum(axis=1))


def _counts(values: Stream, dtype: np.dtype) -> Array:
    def in_rows(chunk: Array) -> Array:
        flat = np.ascontiguousarray(chunk).reshape(len(chunk), chunk[:1].size).view(dtype)
        return np.asarray(np.count_nonzero(~np.isfinite(flat), axis=1))

    return np.concatenate([np.empty(0, np.int64), *map(in_rows, values.chunks())])
