"""Reading and making RLlib's `SampleBatch`es."""

import contextlib
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.compression import unpack

from ..core import Array, Data, nests

_PACKED = "BCJNG"  # LZ4's magic number in base 64, with which RLlib's packed values start.
_COMPRESSIBLE = frozenset({"obs", "new_obs"})
_EMPTY = vars(SampleBatch())
_CONTAINERS = [(k, type(v)) for k, v in _EMPTY.items() if isinstance(v, list | set | dict)]


def columns_of(batch: SampleBatch) -> Data:
    """The columns as arrays. They are read as from a dict, which leaves no trace in `batch`."""
    data = dict(dict.items(batch))
    for name, values in data.items():
        if type(values) is not np.ndarray:
            is_infos = name == "infos" and isinstance(values, list | tuple)
            data[name] = nests.objects(values) if is_infos else nests.as_values(values)
        elif name not in _COMPRESSIBLE or values.dtype.kind not in "USO":
            continue
        if name in _COMPRESSIBLE:
            data[name] = nests.map_leaves(_decompressed, data[name])
    return data


def _decompressed(values: Array) -> Any:
    """Undo `compress_observations`. Text that merely is a string stays what it is."""
    first = values.item(0) if values.dtype.kind in "USO" and values.size else None
    with contextlib.suppress(UnicodeDecodeError):
        first = first.decode("ascii") if isinstance(first, bytes) else first
    if not (isinstance(first, str) and first.startswith(_PACKED)):
        return values
    try:
        rows = unpack(first) if values.ndim == 0 else [unpack(row) for row in values]
    except Exception as error:
        raise ValueError(f"the compressed observations are damaged ({error})") from error
    return nests.as_values(rows)


def make_batch(data: Data, count: int) -> SampleBatch:
    """A batch of `count` rows, without the constructor's slow look at every column."""
    batch = SampleBatch.__new__(SampleBatch)
    dict.update(batch, data)
    fields = batch.__dict__ = _EMPTY.copy()
    for name, container in _CONTAINERS:
        fields[name] = container()
    batch.count = count
    if "seq_lens" in data and count:
        batch.max_seq_len = int(data["seq_lens"].max())
    return batch


def make_multi_agent(batches: dict[Any, SampleBatch], env_steps: int) -> MultiAgentBatch:
    """As the constructor makes it, without its check of every batch's class."""
    batch = MultiAgentBatch.__new__(MultiAgentBatch)
    batch.policy_batches, batch.count = batches, env_steps
    return batch


def entries_of(batch: SampleBatch, entries: slice) -> SampleBatch:
    """Some of a batch's transitions, or of its padded sequences."""
    data = nests.select(dict(dict.items(batch)), entries)
    steps = data["seq_lens"].sum() if "seq_lens" in data else len(data["rewards"])
    return make_batch(data, int(steps))
