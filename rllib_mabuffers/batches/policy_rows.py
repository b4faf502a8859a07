"""Checks one policy's incoming batch, and gives every column exactly one entry for each row."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import (
    DEFAULT_POLICY_ID,
    MultiAgentBatch,
    SampleBatch,
    attempt_count_timesteps,
)

from ..compat.columns import SCHEMA, weights_as_priorities
from ..compat.sample_batches import columns_of, make_multi_agent
from ..core import Array, Data, nests, refusals

BEGINS = nests.PRIVATE + "begins"
"""Marks the rows that begin a sequence, in place of `seq_lens`."""

OFFSET = nests.PRIVATE + "offset"
"""In lockstep, which of its item's env steps a row belongs to, where items have several."""

REAL = nests.PRIVATE + "real"
"""False in the zero rows that stand in for burn-in before a run's first step."""

STATE_IN = "state_in_"

_RESERVED = frozenset({BEGINS, OFFSET, REAL})


class PolicyRows(NamedTuple):
    """One policy's columns and their number of rows. The arrays may still be the caller's."""

    data: Data
    rows: int
    states_known: bool = True
    """False if the recurrent state is known only where the incoming sequences begin."""


def label(policy_id: Hashable) -> str:
    """Names a policy in a message."""
    return f"policy {policy_id!r}"


def as_multi_agent(batch: Any) -> MultiAgentBatch:
    """What `add` was given, as a `MultiAgentBatch`."""
    if isinstance(batch, dict):
        batch = batch if isinstance(batch, SampleBatch) else SampleBatch(batch)
        return make_multi_agent({DEFAULT_POLICY_ID: batch}, batch.count or _count(batch))
    if isinstance(batch, MultiAgentBatch):
        return batch
    first = batch[0] if isinstance(batch, list | tuple) and batch else batch
    if isinstance(first, SingleAgentEpisode | MultiAgentEpisode):
        raise ValueError(
            "this buffer stores SampleBatches, but got episodes, as RLlib's default API stack "
            "makes them. Use rllib_mabuffers.MultiAgentEpisodeReplayBuffer or "
            "rllib_mabuffers.MultiAgentPrioritizedEpisodeReplayBuffer"
        )
    raise ValueError(f"expected a SampleBatch or MultiAgentBatch, got {type(batch).__name__}")


def read_policy_rows(batch: MultiAgentBatch, warn: refusals.Warner) -> dict[Hashable, PolicyRows]:
    """The checked rows of each policy that has any in `batch`."""
    by_policy = {}
    for policy_id, policy_batch in batch.policy_batches.items():
        if count := policy_batch.count or _count(policy_batch):
            try:
                by_policy[policy_id] = _read(policy_batch, count, warn)
            except ValueError as error:
                raise refusals.located(label(policy_id), error) from None
    return by_policy


def _count(batch: SampleBatch) -> int:
    """A batch that was filled after it was made still has a count of 0."""
    return int(attempt_count_timesteps(dict(batch)))


def _read(batch: SampleBatch, count: int, warn: refusals.Warner) -> PolicyRows:
    if batch.time_major:
        raise ValueError("the batch is time-major, expected one row a step")
    data = columns_of(batch)
    if not _RESERVED.isdisjoint(data):
        raise ValueError(f"column {min(_RESERVED & data.keys())!r} has a name that is reserved")
    states: Data = {}
    if "seq_lens" in data:
        seq_lens = _checked_seq_lens(data.pop("seq_lens"))
        count = int(seq_lens.sum()) or count
        if len(seq_lens):
            states = _unpack_sequences(
                data, seq_lens, batch.max_seq_len if batch.zero_padded else None
            )
    for name, values in data.items():
        if type(values) is not np.ndarray or not values.ndim or len(values) != count:
            data[name] = _cut_to(count, name, values, warn)
    if not states:
        return PolicyRows(data, count)
    known = [_spread_state(data, name, values, count) for name, values in states.items()]
    return PolicyRows(data, count, all(known))


def _checked_seq_lens(seq_lens: Any) -> Array:
    lengths = np.asarray(seq_lens)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iuf" or (lengths % 1 != 0).any():
        raise ValueError(f"column 'seq_lens' must be a list of whole numbers, got {seq_lens!r}")
    if (lengths < 0).any():
        raise ValueError(f"column 'seq_lens' must not be negative, got {seq_lens!r}")
    return lengths.astype(np.int64)


def _length(values: Any) -> int:
    return min((len(leaf) if leaf.ndim else 0 for leaf in nests.leaves(values)), default=0)


def _unpack_sequences(data: Data, seq_lens: Array, padded_to: int | None) -> Data:
    """Unpad `data` in place, and mark the first row of each sequence in `BEGINS`.

    The state columns that have one entry for each sequence are removed and returned.
    """
    used = seq_lens > 0
    names = [n for n in data if n.startswith(STATE_IN) and _length(data[n]) == len(seq_lens)]
    states = {name: nests.select(data.pop(name), used) for name in names}
    if padded_to:
        if seq_lens.max() > padded_to:
            raise ValueError(f"column 'seq_lens' exceeds the padded length, {padded_to}")
        real = nests.ranges(np.arange(len(seq_lens)) * int(padded_to), seq_lens)
        for name, values in data.items():
            if _length(values) == len(seq_lens) * padded_to:
                data[name] = nests.select(values, real)
    data[BEGINS] = np.zeros(seq_lens.sum(), bool)
    data[BEGINS][(seq_lens.cumsum() - seq_lens)[used]] = True
    return states


def _cut_to(count: int, name: str, values: Any, warn: refusals.Warner) -> Any:
    def cut(leaf: Array) -> Array:
        if leaf.ndim == 0 or len(leaf) < count:
            found = f"{len(leaf)} rows" if leaf.ndim else "a single value"
            raise ValueError(f"column {name!r} has {found}, expected {count} rows")
        if len(leaf) > count:
            warn("long", f"Column {name!r} has {len(leaf)} rows and is cut to the batch's {count}.")
        return leaf[:count]

    return nests.map_leaves(cut, values)


def _spread_state(data: Data, name: str, values: Any, count: int) -> bool:
    """Expand the recurrent state `values`, one for each sequence, to one for each row.

    A sequence's first row gets the sequence's state, and any other row the previous row's
    `state_out_*`. Returns False if there is no such column, in which case those rows get zeros.
    """
    states = data[name] = SCHEMA.blank(name, values, count)
    outputs = data.get(name.replace("_in_", "_out_", 1))
    if outputs is not None:
        nests.assign(states, slice(1, None), nests.select(outputs, slice(-1)))
    nests.assign(states, data[BEGINS], values)
    return outputs is not None


def check_states(policy_rows: PolicyRows, firsts: Any, warn: refusals.Warner) -> None:
    """Warn if any of the rows `firsts` needs a recurrent state that the batch did not have."""
    if not policy_rows.states_known and not policy_rows.data[BEGINS][firsts].all():
        warn(
            "states",
            "A sequence is cut in two, but the batch has no 'state_out_*' column to start "
            "the second part from. It starts from zeros.",
        )


def flat_column(policy_rows: PolicyRows, name: str) -> Array | None:
    """A column that must have one value a row, or None if there is no such column."""
    values = policy_rows.data.get(name)
    if values is None:
        return None
    if type(values) is not np.ndarray or values.size != policy_rows.rows:
        raise ValueError(f"column {name!r} must have one value a row")
    return values if values.ndim == 1 else values.ravel()


def row_weights(policy_rows: PolicyRows) -> Array | None:
    """The `weights` column as priorities, if it is not RLlib's placeholder of all ones.

    A batch with `batch_indexes` is a sample, whose weights are importance weights instead.
    """
    if "weights" not in policy_rows.data or "batch_indexes" in policy_rows.data:
        return None
    return weights_as_priorities(flat_column(policy_rows, "weights"))
