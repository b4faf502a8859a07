"""Cuts one policy's rows into items: steps, slices, sequences or whole runs."""

from collections.abc import Hashable, Iterator

import numpy as np

from ..compat.columns import SCHEMA
from ..core import Array, Data, GroupRows, Items, kernel, nests, prioritization, refusals
from .policy_rows import BEGINS, REAL, STATE_IN, PolicyRows, check_states, flat_column, row_weights
from .settings import Settings


def run_begins(policy_rows: PolicyRows) -> Array:
    """Marks the rows that begin a run: one agent's consecutive steps in one episode."""
    begins = np.zeros(policy_rows.rows, bool)
    begins[0] = True
    episodes, agents, t = (flat_column(policy_rows, n) for n in ("eps_id", "agent_index", "t"))
    for column in (episodes, agents):
        if column is not None:
            begins[1:] |= column[1:] != column[:-1]
    if t is not None:
        begins |= t == 0
        begins[1:] |= t[1:] < t[:-1]
    elif episodes is None:  # Otherwise flags do not cut: n-step returns flag the last n rows.
        for name in ("terminateds", "truncateds"):
            if (ended := flat_column(policy_rows, name)) is not None:
                begins[1:] |= ended[:-1].astype(bool)
    return begins


@kernel
def split(begins: Array, limit: int) -> tuple[Array, Array]:
    """(starts, lengths) of the pieces that begin where marked and have at most `limit` rows."""
    starts, lengths = np.empty(len(begins), np.int64), np.zeros(len(begins), np.int64)
    last = -1
    for row in range(len(begins)):
        if last < 0 or begins[row] or lengths[last] == limit:
            last += 1
            starts[last] = row
        lengths[last] += 1
    return starts[: last + 1], lengths[: last + 1]


def cut(
    policy_id: Hashable, policy_rows: PolicyRows, settings: Settings, warn: refusals.Warner
) -> Items:
    """Cut one policy's rows into items. An item's priority is the mean of its `weights`."""
    if settings.storage_unit == "sequences":
        return _sequences(policy_id, policy_rows, settings, warn)
    in_sequences = BEGINS in policy_rows.data
    sliced = settings.storage_unit == "timesteps"
    if sliced and settings.replay_sequence_length == 1 and not in_sequences:
        return as_items(policy_id, policy_rows, None, settings)
    begins, limit = run_begins(policy_rows), policy_rows.rows
    if sliced and in_sequences:
        begins |= policy_rows.data[BEGINS]
    elif sliced:
        limit = settings.replay_sequence_length
    starts, lengths = split(begins, limit)
    check_states(policy_rows, starts, warn)
    return as_items(policy_id, policy_rows, lengths, settings)


def as_items(
    policy_id: Hashable, policy_rows: PolicyRows, lengths: Array | None, settings: Settings
) -> Items:
    """The rows, unchanged, as items of these `lengths`. With None, each row is an item."""
    number = policy_rows.rows if lengths is None else len(lengths)
    priorities = _mean_weights(policy_rows, lengths, settings)
    return Items(
        number,
        {policy_id: GroupRows(policy_rows.data, policy_rows.rows, lengths)},
        lengths,
        priorities,
    )


def _mean_weights(
    policy_rows: PolicyRows, lengths: Array | None, settings: Settings
) -> Array | None:
    if "weights" not in policy_rows.data or settings.priority_rule is None:
        return None
    weights = row_weights(policy_rows)
    if weights is None or lengths is None:
        return weights
    return prioritization.mean_priorities(len(lengths), [(weights, lengths)])


def _sequences(
    policy_id: Hashable, policy_rows: PolicyRows, settings: Settings, warn: refusals.Warner
) -> Items:
    """Cut rows into sequences. Each is stored with a copy of its burn-in before its own steps.

    Where the run has too few earlier steps, the burn-in starts with rows of zeros.
    """
    length, burn_in = settings.replay_sequence_length, settings.replay_burn_in
    begins = run_begins(policy_rows)
    if settings.replay_sequence_override or BEGINS not in policy_rows.data:
        starts, own = split(begins, length - burn_in)
    else:
        starts, own = split(begins | policy_rows.data[BEGINS], policy_rows.rows)
        if own.max() + burn_in > length:
            raise ValueError(
                f"column 'seq_lens' has a sequence of {own.max()} steps, expected at most "
                f"{length - burn_in} (replay_sequence_length less replay_burn_in); "
                "set replay_sequence_override=True to recut"
            )
    lengths = own + burn_in
    rows, firsts = int(lengths.sum()), starts
    data = {name: values for name, values in policy_rows.data.items() if name != BEGINS}
    if burn_in:
        run_starts = np.flatnonzero(begins)[begins.cumsum()[starts] - 1]
        firsts = np.maximum(starts - burn_in, run_starts)
        real = starts + own - firsts
        data = nests.select(
            data | {REAL: np.ones(policy_rows.rows, bool)}, nests.ranges(firsts, real)
        )
        data = SCHEMA.spread(data, nests.ranges(lengths.cumsum() - real, real), rows)
    for name in data:
        if name.startswith(STATE_IN):
            data[name] = nests.map_leaves(np.zeros_like, data[name])
            if not settings.replay_zero_init_states:
                check_states(policy_rows, firsts, warn)
                nests.assign(
                    data[name],
                    lengths.cumsum() - lengths,
                    nests.select(policy_rows.data[name], firsts),
                )
    priorities = _mean_weights(policy_rows, own, settings)
    return Items(len(own), {policy_id: GroupRows(data, rows, lengths)}, lengths, priorities)


def episode_pieces(rows: PolicyRows) -> Iterator[tuple[Hashable, Data, int, bool]]:
    """Each agent's steps in each episode, as `UnfinishedEpisodes` takes them."""
    starts, lengths = split(run_begins(rows), rows.rows)
    names = [flat_column(rows, name) for name in ("eps_id", "agent_index")]
    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        key = tuple(None if column is None else column.item(start) for column in names)
        piece = PolicyRows(nests.select(rows.data, slice(start, start + length)), length)
        yield key, piece.data, length, ends_episode(piece)


def ends_episode(rows: PolicyRows) -> bool:
    """Whether the last row has an end flag. Rows with no such columns count as a whole episode."""
    flags = [flat_column(rows, name) for name in ("terminateds", "truncateds")]
    ends = [column[-1] for column in flags if column is not None]
    return not ends or any(ends)
