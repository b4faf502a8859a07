"""Turns a sample into the columns that RLlib's learner connector would make of it."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch

from ..compat.chunks import OUTPUT, STATE_OUT
from ..compat.columns import SCHEMA
from ..compat.sample_batches import make_batch
from ..core import Array, Data, Window, WindowSample, nests
from .request import Request


def to_batch(samples: Mapping[Hashable, WindowSample], request: Request) -> MultiAgentBatch:
    window, batches = request.window, {}
    for module, sample in samples.items():
        batch = batches[module] = make_batch(_columns(sample, request), int(sample.lengths.sum()))
        if window.length:
            batch.zero_padded, batch.max_seq_len = True, window.length
    if window.synchronized and batches and not window.length:
        return MultiAgentBatch(batches, request.count)
    return MultiAgentBatch(batches, sum(map(len, batches.values())))


def _columns(sample: WindowSample, request: Request) -> Data:
    if request.window.length:
        data, own = _padded(sample, request.window)
    else:
        data = sample.data | {"new_obs": sample.following["obs"], "n_step": sample.horizons.copy()}
        if request.infos:
            data["new_infos"] = sample.following["infos"]
        own = {
            "terminateds": sample.terminated,
            "truncateds": sample.truncated,
            "weights": sample.weights,
            "batch_indexes": sample.ids,
        }
        if sample.earlier is not None and STATE_OUT in data:
            own["state_in"] = nests.select(sample.earlier[STATE_OUT], np.s_[:, -1])
    outputs = {name.removeprefix(OUTPUT): data[name] for name in data if name.startswith(OUTPUT)}
    return outputs | {name: data[name] for name in data if not name.startswith(OUTPUT)} | own


def _padded(sample: WindowSample, window: Window) -> tuple[Data, Data]:
    """A sample of sequences, zero-padded: the stored columns, and those that sampling adds."""
    first, longest, offsets = window.lookback, sample.lengths.max(), np.arange(window.length)
    real = offsets < sample.lengths[:, None]
    last = offsets == sample.lengths[:, None] - 1

    def steps_from(name: str, start: int) -> Any:
        rows = nests.select(
            nests.select(sample.data[name], np.s_[:, start : start + longest]), real[:, :longest]
        )
        padded = SCHEMA.spread({name: rows}, np.flatnonzero(real), real.size)[name]
        return nests.map_leaves(lambda leaf: leaf.reshape(*real.shape, *leaf.shape[1:]), padded)

    data = {name: steps_from(name, first) for name in sample.data}
    data["new_obs"] = steps_from("obs", first + 1)
    if STATE_OUT in data:
        states = sample.data[STATE_OUT]
        data["next_state_in"] = nests.select(states, np.s_[:, first])
        # The grid's last column never has a step, so without a lookback this gives zeros.
        data["state_in"] = nests.select(states, np.s_[:, first - 1])
    return data, {
        "terminateds": sample.terminated[:, None] & last,
        "truncateds": sample.truncated[:, None] & last,
        "weights": sample.weights[:, None] * real,
        "n_step": real.astype(np.int64),
        "batch_indexes": id_grid(sample.ids, sample.lengths, sample.burn_ins, window.length),
        "loss_mask": real,
        "seq_lens": sample.lengths.astype(np.int32),
    }


def id_grid(ids: Array, lengths: Array, burn_ins: Any, width: int) -> Array:
    """Each sequence's id at its steps, with -1 on burn-in and padding."""
    offsets = np.arange(width)
    counted = (offsets >= burn_ins[:, None]) & (offsets < lengths[:, None])
    return np.where(counted, ids[:, None], -1)
