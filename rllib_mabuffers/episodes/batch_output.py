"""Turns a sample into the columns that RLlib's learner connector would make of it."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch

from ..compat.chunks import OUTPUT, STATE_OUT
from ..compat.columns import SCHEMA
from ..compat.sample_batches import make_batch
from ..core import Array, Data, Part, Query, Sample, nests
from ..datasets.contents import end_flags
from .request import Request


def to_batch(samples: Mapping[Hashable, Sample], request: Request) -> MultiAgentBatch:
    query, batches = request.query, {}
    for module, sample in samples.items():
        part, weights = sample.parts[module], sample.for_rows(module, sample.weights)
        batch = batches[module] = make_batch(_columns(part, weights, request), part.total_steps)
        if query.length:
            batch.zero_padded, batch.max_seq_len = True, query.width or part.step_ids.shape[1]
    if query.layout == "steps" and batches and not query.length:
        return MultiAgentBatch(batches, request.count)
    return MultiAgentBatch(batches, sum(map(len, batches.values())))


def _columns(part: Part, weights: Array, request: Request) -> Data:
    if part.has_sequences:
        data, added = _padded(part, weights, request.query)
    else:
        data = part.data | {"new_obs": part.following["obs"], "n_step": part.lengths.copy()}
        if request.infos:
            data["new_infos"] = part.following["infos"]
        added = end_flags(part.endings) | {"weights": weights, "batch_indexes": part.ids}
        if part.earlier and STATE_OUT in data:
            added["state_in"] = nests.select(part.earlier[STATE_OUT], np.s_[:, -1])
    outputs = {name.removeprefix(OUTPUT): data[name] for name in data if name.startswith(OUTPUT)}
    return outputs | {name: data[name] for name in data if not name.startswith(OUTPUT)} | added


def _padded(part: Part, weights: Array, query: Query) -> tuple[Data, Data]:
    """A sample of sequences, zero-padded: the stored columns, and those that sampling adds."""
    first, longest = query.lookback, part.step_ids.shape[1]
    offsets = np.arange(query.width or longest)
    real = offsets < part.lengths[:, None]
    last = offsets == part.lengths[:, None] - 1

    def steps_from(name: str, start: int) -> Any:
        rows = nests.select(
            nests.select(part.data[name], np.s_[:, start : start + longest]), real[:, :longest]
        )
        padded = SCHEMA.spread({name: rows}, np.flatnonzero(real), real.size)[name]
        return nests.map_leaves(lambda leaf: leaf.reshape(*real.shape, *leaf.shape[1:]), padded)

    data = {name: steps_from(name, first) for name in part.data}
    data["new_obs"] = steps_from("obs", first + 1)
    if (states := part.earlier.get(STATE_OUT)) is not None:
        before, data["next_state_in"] = (
            nests.select(states, np.s_[:, n]) for n in (first - 1, first)
        )
        data["state_in"] = before if first else nests.map_leaves(np.zeros_like, before)
    ids = np.full(real.shape, -1)
    ids[:, :longest] = np.where(part.step_ids < 0, -1, part.ids[:, None])
    return data, {
        **{name: flags[:, None] & last for name, flags in end_flags(part.endings).items()},
        "weights": weights[:, None] * real,
        "n_step": real.astype(np.int64),
        "batch_indexes": ids,
        "loss_mask": real,
        "seq_lens": part.lengths.astype(np.int32),
    }
