"""A dict of columns in memory or in a file. It is sliced, so only a batch at a time is loaded."""

import math
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...core import Array, Data, nests
from ..dataset import Batch, Wanted, rows_per_block
from ..flat_names import nested
from ..lookalikes import could_be_a_space
from ..naming import CARRIED, FLAGS, OURS, REQUIRED, Naming
from ..values import as_id

_CELLS_TO_JUDGE = 16


def batches(
    given: Mapping[Any, Any], naming: Naming, wanted: Wanted,
    *, episode: int | None = None, has_extras: bool = False, left_out: tuple[str, ...] = (),
) -> Iterator[Batch]:  # fmt: skip
    """The rows of `given`, whose arrays need only have a shape, a dtype and slices.

    Args:
        episode: Its number, if `given` is one episode. Observations may then have a row more than
            there are steps, and a single value, such as an id, holds for all steps. A single
            end flag is the last step's.
        has_extras: Leave out unknown arrays that have no value for each row, as files have them.
        left_out: See `Batch`.
    """
    table = {name: _sliceable(raw) for name, raw in given.items() if name != "agents"}
    rewards, agents = naming.find(nested(table), "rewards"), None
    if "agents" in given:
        if isinstance(rewards, dict) or (rewards is not None and len(rewards.shape) > 1):
            agents = _agent_lists(given["agents"])
        else:
            table["agents"] = _sliceable(given["agents"])
    lengths = {name: _lengths(values) for name, values in table.items()}
    found = [n for own in lengths.values() for n in own] if rewards is None else _lengths(rewards)
    if (rows := statistics.mode(found or [None])) is None:
        raise ValueError(
            f"the columns {list(table)} have no rows. A dict must have all steps of a data set or "
            "of an episode; for a list of single steps, give pandas.DataFrame(steps)"
        )
    longer = [] if episode is None else _fit_to_episode(table, lengths, rows, naming)
    if has_extras:
        is_needed = naming.wanted([*OURS, *naming.given])
        for name in [n for n, own in lengths.items() if own != [rows] and not is_needed(n)]:
            if not (isinstance(table[name], dict) and could_be_a_space(name)):
                del table[name], lengths[name]
                left_out += (name,)
    if any(own not in ([rows], []) for name, own in lengths.items() if name not in longer):
        raise ValueError(f"the columns must have equal lengths, but have {lengths}")
    row_bytes = sum(map(_row_bytes, nests.leaves(table)))
    row_bytes += sum(_row_bytes(leaf) for name in longer for leaf in nests.leaves(table[name]))
    table = {name: values for name, values in table.items() if wanted(name)}
    share = row_bytes // max(1, 2 * sum(map(_row_bytes, nests.leaves(table))))
    for start in range(0, rows, size := rows_per_block(row_bytes) * max(1, share)):
        stop = min(rows, start + size)
        columns = {n: _loaded(own, slice(start, stop + (n in longer))) for n, own in table.items()}
        seen = {name: columns[name] for name in longer if name in columns}
        columns |= nests.select(seen, slice(-1))
        following = nests.select(seen, slice(1, None))
        yield Batch(columns, stop - start, row_bytes, episode, following, agents, left_out=left_out)


def _sliceable(raw: Any) -> Any:
    if isinstance(raw, Mapping):
        return {key: _sliceable(member) for key, member in raw.items()}
    if isinstance(raw, tuple):
        return tuple(map(_sliceable, raw))
    if isinstance(raw, list) and raw and isinstance(raw[0], np.ndarray | Mapping):
        return nests.objects(raw)
    is_array = isinstance(getattr(raw, "dtype", None), np.dtype) and not hasattr(raw, "to_numpy")
    return raw if is_array else nests.as_values(raw)


def _lengths(values: Any) -> list[Any]:
    """The distinct lengths of a column's arrays. None stands for a single value."""
    found = (leaf.shape[0] if leaf.shape else None for leaf in nests.leaves(values))
    return list(dict.fromkeys(found))


def _fit_to_episode(table: Data, lengths: Data, rows: int, naming: Naming) -> list[str]:
    """Repeat the single values in `table`. Returns the columns that also have a last value."""
    is_required, is_flag, is_carried, is_ours = map(naming.wanted, (REQUIRED, FLAGS, CARRIED, OURS))
    for name in [name for name, own in lengths.items() if own == [None] and not is_required(name)]:
        table[name] = nests.map_leaves(lambda leaf: np.repeat(leaf[()], rows), table[name])
        if is_flag(name):
            nests.assign(table[name], slice(-1), False)
        lengths[name] = [rows]
    return [
        name
        for name, own in lengths.items()
        if own == [rows + 1] and (is_carried(name) or not is_ours(name))
    ]


def _agent_lists(given: Any) -> Any:
    if isinstance(given, Mapping):
        return {team: _agent_lists(ids) for team, ids in given.items()}
    return list(map(as_id, given if isinstance(given, list | tuple) else given[:].tolist()))


def _row_bytes(leaf: Any) -> int:
    if leaf.dtype != object or not leaf.shape[0]:
        return int(math.prod(leaf.shape[1:]) * leaf.dtype.itemsize)
    cells = np.asarray(leaf[:_CELLS_TO_JUDGE]).ravel()
    members: Iterator[Any] = (own for cell in cells for own in nests.leaves(cell))
    sizes = (getattr(own, "nbytes", 8 * len(own) if type(own) is list else 64) for own in members)
    return 8 + sum(sizes) // min(leaf.shape[0], _CELLS_TO_JUDGE)


def _loaded(column: Any, rows: slice) -> Any:
    def load(leaf: Any) -> Array:
        values: Array = leaf[rows]
        values = values if isinstance(values, np.ma.MaskedArray) else np.asarray(values)
        return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))

    return nests.map_leaves(load, column)
