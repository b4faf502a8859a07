"""Cuts a table of flat rows into runs: one agent's consecutive steps in one episode."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ..core import TERMINATED, TRUNCATED, Array, Data, check_priorities, nests, same_rows
from .dataset import LAST, checked, scalars

DEFAULT_MODULE = "default_policy"
_CARRIED = ("obs", "state", "infos")
_KEYS = ("eps_id", "module_id", "agent_id", "agent_index")
_NOT_STORED = {
    *_KEYS, *(f"new_{name}" for name in _CARRIED), LAST, "t", "env_step", "terminateds",
    "truncateds", "priority", "batch_indexes", "weights", "is_demonstration",
}  # fmt: skip


class FlatRuns(NamedTuple):
    """Runs end to end. The first three fields have an entry for each row, the rest for each run."""

    data: Data
    env_steps: Array
    priorities: Array | None
    end: Data
    """The observation, and any state and infos, after the last step."""
    lengths: Array
    t_started: Array
    endings: Array
    episodes: Array
    modules: Array
    agents: Array | None

    def only(self, kept: Array) -> "FlatRuns":
        """The runs that are marked."""
        if kept.all():
            return self
        masks = [kept.repeat(self.lengths)] * 3 + [kept] * (len(self) - 3)
        return FlatRuns._make(
            own if own is None else nests.select(own, mask)
            for own, mask in zip(self, masks, strict=True)
        )


def cut(given: Data) -> FlatRuns:
    """The runs in a table that has rows. A step is never paired with another run's observation."""
    table = {n: own for n, own in checked(given).items() if n not in _KEYS or not _is_null(own)}
    if "agent_id" in table and not ("eps_id" in table and table.keys() & {"env_step", "t"}):
        raise ValueError("rows with 'agent_id' also need 'eps_id', and 'env_step' or 't'")
    table, last = _sorted_by_key(table)
    blank = np.zeros(len(last), bool)
    terminated, truncated = table.get("terminateds", blank), table.get("truncateds", blank)
    if LAST in table:
        last |= table[LAST]
        truncated = truncated | (table[LAST] & ~terminated)
    elif "eps_id" not in table or "agent_id" in table:
        last |= terminated | truncated
    if "t" in table:
        last[:-1] |= np.diff(table["t"]) != 1
    if "new_obs" in table:
        _check_following(table)
        before, after = (
            nests.select(table["new_obs"], np.s_[:-1]),
            nests.select(table["obs"], np.s_[1:]),
        )
        last[:-1] |= ~same_rows(before, after)
    ends = np.flatnonzero(last)
    lengths = np.diff(ends, prepend=-1)
    firsts, prefix = ends - lengths + 1, "new_" * ("new_obs" in table)
    runs = FlatRuns(
        {name: own for name, own in table.items() if name not in _NOT_STORED},
        table.get("env_step", table.get("t", blank)),
        check_priorities(table["priority"], "column 'priority'") if "priority" in table else None,
        {
            n: nests.select(table[prefix + n], ends)
            for n in _CARRIED
            if n in table and prefix + n in table
        },
        lengths,
        table["t"][firsts] if "t" in table else np.zeros_like(lengths),
        terminated[ends] * TERMINATED + truncated[ends] * TRUNCATED,
        table["eps_id"][firsts] if "eps_id" in table else np.arange(len(ends)),
        _ids(table, "module_id", firsts, DEFAULT_MODULE),
        _ids(table, "agent_id", firsts, None) if "agent_id" in table else None,
    )
    return runs if prefix else _without_last_rows(runs, ends, ~terminated[ends])


def _is_null(ids: Any) -> bool:
    return bool(ids.dtype == object and all(own is None for own in ids))


def _ids(table: Data, name: str, rows: Array, default: Hashable) -> Array:
    ids = table[name][rows].tolist() if name in table else [None] * len(rows)
    return nests.objects([default if own is None else own for own in ids])


def _sorted_by_key(table: Data) -> tuple[Data, Array]:
    """The table with each agent's rows of each episode together, and which rows are their last."""
    times = [name for name in ("t", "env_step") if name in table]
    for name in times:
        values = scalars(name, table[name])
        if not (np.all(values % 1 == 0) and values.min() >= 0):
            raise ValueError(f"column {name!r} must have whole numbers from 0 on")
        table[name] = values.astype(np.int64)
    keys = [codes_of(table[name]) for name in _KEYS if name in table]
    last = np.zeros(len(table["rewards"]), bool)
    if keys:
        by_time = [table[name] for name in times[-1:] if "eps_id" in table]
        order = np.lexsort([*by_time, *reversed(keys)])
        if (np.diff(order) != 1).any():
            table = nests.select(table, order)
        last[:-1] = np.any([np.diff(key[order]) for key in keys], axis=0)
    last[-1] = True
    return table, last


def codes_of(ids: Array) -> Array:
    """A number for each distinct id, in order of first appearance."""
    changes = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
    seen: dict[Hashable, int] = {}
    codes = [seen.setdefault(own, len(seen)) for own in ids[changes].tolist()]
    return np.repeat(codes, np.diff(changes, append=len(ids)))


def _check_following(table: Data) -> None:
    for name in table.keys() & {"obs", "state"}:
        if f"new_{name}" not in table:
            raise ValueError(f"the column 'new_{name}' is missing, though there is 'new_obs'")
        before, after = (nests.row_shape(table[own]) for own in (name, f"new_{name}"))
        if before != after:
            raise ValueError(f"new_{name} has rows of shape {after}, but {name} {before}")


def _without_last_rows(runs: FlatRuns, ends: Array, dropped: Array) -> FlatRuns:
    """For data without next observations, where a run's last row serves only as its end.

    A step that terminates is kept, with its own observation as the next: no target uses that.
    """
    if not dropped.any():
        return runs
    kept = np.ones(len(runs.env_steps), bool)
    kept[ends[dropped]] = False
    rows = np.flatnonzero(kept)
    data, env_steps = nests.map_leaves(lambda leaf: leaf.take(rows, 0), runs[:2])
    priorities = None if runs.priorities is None else runs.priorities[rows]
    lengths = runs.lengths - dropped
    runs = runs._replace(data=data, env_steps=env_steps, priorities=priorities, lengths=lengths)
    return runs.only(lengths > 0)
