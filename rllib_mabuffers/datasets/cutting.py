"""Cuts a table of flat rows into runs: one agent's consecutive steps in one episode."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ..core import Array, Data, chunks, nests, observations, prioritization
from .dataset import FLAGS, LAST, checked
from .episode_ids import KEYS, NUMBER, codes_of, episode_numbers, times_in

DEFAULT_MODULE = "default_policy"
_CARRIED = ("obs", "state", "infos")
NOT_STORED = {
    *KEYS, NUMBER, *(f"new_{name}" for name in _CARRIED), LAST, "t", "env_step", "terminateds",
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
    table = {n: own for n, own in checked(given).items() if n not in KEYS or not _is_null(own)}
    if "agent_id" in table and not ("eps_id" in table and table.keys() & {"env_step", "t"}):
        raise ValueError("rows with 'agent_id' also need 'eps_id', and 'env_step' or 't'")
    table, last = _sorted_by_key(table)
    blank = np.zeros(len(last), bool)
    terminated, truncated = table.get("terminateds", blank), table.get("truncateds", blank)
    if LAST in table:
        last |= table[LAST]
        truncated = truncated | (table[LAST] & ~terminated)
    else:
        last |= terminated | truncated
    if "t" in table:
        last[:-1] |= np.diff(table["t"]) != 1
    if "new_obs" in table:
        _check_following(table)
        before, after = (
            nests.select(table["new_obs"], np.s_[:-1]),
            nests.select(table["obs"], np.s_[1:]),
        )
        last[:-1] |= ~observations.same_rows(before, after)
    ends = np.flatnonzero(last)
    lengths = np.diff(ends, prepend=-1)
    firsts, prefix = ends - lengths + 1, "new_" * ("new_obs" in table)
    runs = FlatRuns(
        {name: own for name, own in table.items() if name not in NOT_STORED},
        table.get("env_step", table.get("t", blank)),
        prioritization.check_priorities(table["priority"], "column 'priority'")
        if "priority" in table
        else None,
        {
            n: nests.select(table[prefix + n], ends)
            for n in _CARRIED
            if n in table and prefix + n in table
        },
        lengths,
        table["t"][firsts] if "t" in table else np.zeros_like(lengths),
        terminated[ends] * chunks.TERMINATED + truncated[ends] * chunks.TRUNCATED,
        table["eps_id"][firsts] if "eps_id" in table else np.arange(len(ends)),
        _ids(table, "module_id", firsts, DEFAULT_MODULE),
        _ids(table, "agent_id", firsts, None) if "agent_id" in table else None,
    )
    return runs if prefix else _without_last_rows(runs, ends, ~terminated[ends])


def _is_null(ids: Any) -> bool:
    return bool(ids.dtype == object and all(own is None for own in ids))


def _ids(table: Data, name: str, rows: Array, default: Hashable) -> Array:
    if name not in table:
        return nests.objects([default] * len(rows))
    return nests.objects([default if own is None else own for own in table[name][rows].tolist()])


def _sorted_by_key(table: Data) -> tuple[Data, Array]:
    """The table with each agent's rows of each episode together, and which rows are their last."""
    times, last = times_in(table), np.zeros(len(table["rewards"]), bool)
    table = table | times | ({"eps_id": episode_numbers(table)} if "eps_id" in table else {})
    if keys := [codes_of(table[name]) for name in KEYS if name in table]:
        by_time = list(times.values())[-1:] if "eps_id" in table else []
        order = np.lexsort([*by_time, *reversed(keys)])
        last[:-1] = np.any([np.diff(key[order]) for key in keys], axis=0)
        if (is_moved := np.diff(order) != 1).any():
            table = nests.select(table, order)
        if not (times or "new_obs" in table):
            ended = [table[name][:-1] for name in table.keys() & FLAGS]
            if (is_moved & ~np.any([last[:-1], *ended], axis=0)).any():
                raise ValueError(
                    "an episode's rows lie apart, and nothing shows that they follow each other; "
                    "give 't' or 'new_obs'"
                )
    last[-1] = True
    return table, last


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
