"""Turns stored rows back into `SampleBatch`es."""

from collections.abc import Hashable

import numpy as np
from ray.rllib.policy.sample_batch import SampleBatch

from ..compat.columns import SCHEMA
from ..compat.sample_batches import make_batch
from ..core import Array, Data, Sample, nests
from .policy_rows import BEGINS, OFFSET, REAL, STATE_IN
from .settings import Settings


def to_sample_batches(sample: Sample, settings: Settings) -> dict[Hashable, SampleBatch]:
    """A batch for each policy that has rows in `sample`. An empty sample has all policies."""
    batches = {key: _to_sample_batch(sample, key, settings) for key in sample.parts}
    return {key: batch for key, batch in batches.items() if batch.count or not len(sample.ids)}


def _to_sample_batch(sample: Sample, key: Hashable, settings: Settings) -> SampleBatch:
    data, rows = sample.parts[key].data, sample.counts(key).copy()
    offsets = data.pop(OFFSET, None)
    if sample.excess:
        last_steps, others = int(sample.steps[-1]) - sample.excess, int(rows[:-1].sum())
        kept = last_steps if offsets is None else int((offsets[others:] < last_steps).sum())
        rows[-1] = min(rows[-1], kept)
        data = nests.select(data, slice(others + rows[-1]))
    if prioritized := settings.priority_rule is not None:
        data["weights"] = sample.weights.repeat(rows)
        data["batch_indexes"] = sample.ids.repeat(rows)
    if settings.storage_unit != "sequences":
        return plain_batch(data, int(rows.sum()), rows)
    width = settings.replay_sequence_length
    row_ids = sample.ids.repeat(width)
    if sample.excess:  # Mark the rows that were cut off, so that their errors are ignored.
        row_ids[len(row_ids) - width + last_steps :] = -1
    return _padded_batch(data, rows, width, row_ids if prioritized else None)


def plain_batch(data: Data, count: int, lengths: Array | None) -> SampleBatch:
    """An unpadded batch of `count` rows, in items of these `lengths`. None is one row each.

    If the rows were added with `seq_lens`, the batch has it too, and one state for each sequence.
    """
    if BEGINS in data:
        begins = data.pop(BEGINS)
        if lengths is None:
            begins[:] = True
        else:
            begins[(lengths.cumsum() - lengths)[lengths > 0]] = True
        starts = np.flatnonzero(begins)
        data |= _states(data, starts)
        data["seq_lens"] = np.diff(starts, append=count).astype(np.int32)
    return make_batch(data, count)


def _padded_batch(data: Data, lengths: Array, width: int, ids: Array | None) -> SampleBatch:
    """Each item as a sequence, zero-padded to `width` rows. `ids` covers the padding too."""
    count = int(lengths.sum())
    states = _states(data, lengths.cumsum() - lengths)
    data = {"weights": np.ones(count, np.float32), REAL: np.ones(count, bool)} | data
    if count < len(lengths) * width:
        rows = {name: values for name, values in data.items() if name not in states}
        data = SCHEMA.spread(
            rows, nests.ranges(np.arange(len(lengths)) * width, lengths), len(lengths) * width
        )
    padding = ~data.pop(REAL)
    nests.map_leaves(lambda weights: weights.__setitem__(padding, 0), data["weights"])
    if ids is not None:
        data["batch_indexes"] = ids
    batch = make_batch(data | states | {"seq_lens": lengths.astype(np.int32)}, count)
    batch.zero_padded, batch.max_seq_len = True, width
    return batch


def _states(data: Data, starts: Array) -> Data:
    return {name: nests.select(v, starts) for name, v in data.items() if name.startswith(STATE_IN)}
