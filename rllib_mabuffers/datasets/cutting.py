"""Cuts a table whose rows are in order into runs: one agent's consecutive steps in one episode."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ..core import Array, Data, chunks, nests, observations, prioritization, snapshots
from .lookalikes import is_a_buffers_own
from .naming import CARRIED, FOLLOWS_RESET, NOT_STORED
from .order import Marks
from .values import as_id, missing_values

DEFAULT_MODULE = "default_policy"

IS_LATE, CONTINUES, GOES_ON = 1, 2, 4
"""The bits of a run's `places`: it starts after its episode's first env step; it continues the last
run of the block before; the next block continues it."""


class FlatRuns(NamedTuple):
    """Runs end to end. The first three fields have an entry for each row, the rest for each run."""

    data: Data
    env_steps: Array | None
    priorities: Array | None
    end: Data
    """The observation, and any state and infos, after the last step."""
    lengths: Array
    t_started: Array
    endings: Array
    places: Array
    episodes: Array
    modules: Array
    agents: Array | None

    def only(self, kept: Array) -> "FlatRuns":
        """The runs that are marked."""
        return self if kept.all() else self.selected(kept.repeat(self.lengths), kept)

    def selected(self, rows: Any, runs: Any) -> "FlatRuns":
        indexes = [rows] * 3 + [runs] * (len(self) - 3)
        return FlatRuns._make(
            own if own is None else nests.select(own, index)
            for own, index in zip(self, indexes, strict=True)
        )


def cut(table: Data, marks: Marks, t_before: int | None, next_row: Data | None) -> FlatRuns:
    """The runs in a checked table. A step is never paired with another run's observation.

    Args:
        t_before: If the first row continues a run of the block before, its step number.
        next_row: The row that follows the last one, unless the `marks` end a run there.
    """
    if np.isnan(table["rewards"]).any() and not is_a_buffers_own(table):
        raise missing_values("rewards")
    last, has_next = marks.last.copy(), "new_obs" in table
    if has_next:
        _check_following(table)
        after, seen = table["new_obs"], table["obs"]
        last[:-1] |= ~_same(nests.select(after, np.s_[:-1]), nests.select(seen, np.s_[1:]))
        if next_row is not None:
            last[-1] = not _same(nests.select(after, np.s_[-1:]), next_row["obs"]).all()
    goes_on, last[-1] = not last[-1], True
    ends = np.flatnonzero(last)
    lengths = np.diff(ends, prepend=-1)
    firsts, prefix = ends - lengths + 1, "new_" * has_next
    end = {
        n: nests.select(table[prefix + n], ends) for n in CARRIED if {n, prefix + n} <= table.keys()
    }
    t_started = np.zeros_like(lengths) if marks.t is None else marks.t[firsts]
    places = np.zeros(len(ends), np.uint8)
    if FOLLOWS_RESET in table:
        places[~table[FOLLOWS_RESET][firsts]] = IS_LATE
    if t_before is not None:
        t_started[0], places[0] = t_before, CONTINUES
    if goes_on and next_row is not None:
        places[-1] |= GOES_ON
        if not has_next:
            end = {n: nests.overlaid(own, np.s_[-1:], next_row[n]) for n, own in end.items()}
    if (priorities := table.get("priority")) is not None:
        priorities = prioritization.check_priorities(priorities, "column 'priority'")
    agents = _ids(table, "agent_id", firsts, None)
    runs = FlatRuns(
        {name: own for name, own in table.items() if name not in NOT_STORED},
        marks.env_steps, priorities,
        end, lengths, t_started, marks.endings[ends], places, marks.episodes[firsts],
        _ids(table, "module_id", firsts, DEFAULT_MODULE),
        agents if "agent_id" in table and set(agents) != {None} else None,
    )  # fmt: skip
    if has_next:
        return runs
    return _without_last_rows(
        runs, ends, ~(runs.endings & chunks.TERMINATED | places & GOES_ON).astype(bool)
    )


def _ids(table: Data, name: str, rows: Array, default: Hashable) -> Array:
    if name not in table:
        return nests.objects([default]).repeat(len(rows))
    ids = table[name][rows].ravel().tolist()
    return nests.objects([default if own is None else as_id(own) for own in ids])


def _same(after: Any, seen: Any) -> Array:
    """Observations that vary in size are objects, which are compared by their encoding."""

    def comparable(leaf: Array) -> Array:
        if leaf.dtype != object:
            return leaf
        return nests.objects([snapshots.to_text(row, True) for row in leaf.tolist()])

    return observations.same_rows(*nests.map_leaves(comparable, (after, seen)))


def _check_following(table: Data) -> None:
    for name in table.keys() & {"obs", "state"}:
        if f"new_{name}" not in table:
            raise ValueError(
                f"the column 'new_{name}' is missing, though there is 'new_obs'. Name it in "
                f"columns, or put {name!r}: None there"
            )
        before, after = (nests.row_shape(table[own]) for own in (name, f"new_{name}"))
        if before != after:
            raise ValueError(f"new_{name} has rows of shape {after}, but {name} {before}")


def _without_last_rows(runs: FlatRuns, ends: Array, dropped: Array) -> FlatRuns:
    """For data without next observations, where a run's last row serves only as its end.

    A step that terminates is kept, with its own observation as the next: no target uses that.
    """
    if not dropped.any():
        return runs
    kept = np.ones(ends[-1] + 1, bool)
    kept[ends[dropped]] = False
    lengths = runs.lengths - dropped
    return runs._replace(lengths=lengths).selected(np.flatnonzero(kept), lengths > 0)
