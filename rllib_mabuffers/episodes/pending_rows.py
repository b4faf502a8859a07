"""One module's share of an `add`: pieces joined to their runs and put in order of env step."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..core.columns.column import NO_SLOTS
from ..core.common.nests import Array, Data, concatenate, leaves, map_leaves, row_shape, select
from ..core.runs.links import ABOUT, ITEM, LINKS, RUN, Runs, StagedRuns, unlinked
from ..core.selection.selector import informative
from ..core.table import GroupRows
from .chunks import OUTPUT, AgentSteps
from .ragged import in_common_form

_WEIGHTS = OUTPUT + "weights"


class PendingRows:
    """Collects pieces, and changes nothing."""

    def __init__(self, module: Hashable, runs: Runs) -> None:
        self.module = module
        self.runs = runs
        self.opened = 0
        self.spaces: tuple[Any, Any] = (None, None)
        self._rows: list[tuple[Data, int]] = []
        self._ends: dict[int, Data] = {}
        self._in_order = True
        self._last_step = -1

    def continues(self, slot: int, piece: AgentSteps) -> bool:
        """Whether `piece` starts from the observation with which the run in `slot` ends."""
        end = (self._ends.get(slot) or self.runs.ends.read(np.array([slot]), ["obs"]))["obs"]
        start = piece.data["obs"]
        if type(end) is type(start) is np.ndarray:
            return _same(end, start)
        end, start = in_common_form([end, start], piece.spaces[0])
        return row_shape(end) == row_shape(start) and all(leaves(map_leaves(_same, end, start)))

    def append(
        self, piece: AgentSteps, slot: int | None, steps: Array, owner: int, episode: int
    ) -> int:
        """Add `piece`, completed in env steps `steps`, to a run or a new one; return its slot."""
        if slot is None:
            slot, last = self.runs.vacant(self.opened), -1
            self.opened += 1
        else:
            last = self._ends[slot][ABOUT].item(0) if slot in self._ends else self.runs.last(slot)
        links = unlinked(slot, int(piece.t_started), steps)
        self._rows.append((piece.data | {LINKS: links}, piece.rows))
        self._ends[slot] = piece.end | {ABOUT: np.array([[last, owner, episode, piece.ending]])}
        self._in_order &= steps.item(0) >= self._last_step
        self._last_step, self.spaces = steps.item(-1), piece.spaces
        return slot

    def part(self, first: int, number: int, weight: float | None, prioritized: bool) -> GroupRows:
        """The rows, as part of the `number` env steps from `first` on."""
        self._agree_on_observations()
        data = self._rows[0][0] if len(self._rows) == 1 else concatenate(self._rows)
        if not self._in_order:
            data = select(data, data[LINKS][:, ITEM].argsort(kind="stable"))
        rows, lengths = len(data[LINKS]), None
        if not rows == number == 1:
            lengths = np.bincount(data[LINKS][:, ITEM] - first, minlength=number)
        priorities = None
        if weight is not None:
            priorities = np.full(rows, weight)
        elif prioritized and _WEIGHTS in data and np.shape(data[_WEIGHTS]) == (rows,):
            priorities = informative(data[_WEIGHTS])
        return GroupRows(data, rows, lengths, priorities)

    def _agree_on_observations(self) -> None:
        """Where observations vary in size, turn the new ones into objects. The stored follow."""
        holders, stored = [data for data, _ in self._rows], self.runs.ends.columns.get("obs")
        if stored is not None and len(holders) == 1:
            given = holders[0]["obs"]
            if type(given) is np.ndarray and (given.dtype, given.shape[1:]) == stored.usual:
                return
        holders += self._ends.values()
        columns = [data["obs"] for data in holders] + ([stored.take(NO_SLOTS)] if stored else [])
        for data, column in zip(holders, in_common_form(columns, self.spaces[0]), strict=False):
            data["obs"] = column

    def stage(self, part: GroupRows) -> StagedRuns:
        """Check the runs' new ends."""
        ends = list(self._ends.values())
        data = ends[0] if len(ends) == 1 else concatenate([(end, 1) for end in ends])
        return self.runs.stage(data, list(self._ends), self.opened, part.data[LINKS][:, RUN].copy())


def _same(held: Array, given: Array) -> bool:
    """Whether `given` starts with the row `held`. Objects have no sure test, and are trusted."""
    given = given[:1]
    if held.dtype != given.dtype and held.dtype.kind == given.dtype.kind == "f":
        given = given.astype(held.dtype)
    if held.tobytes() == given.tobytes():
        return True
    return object in (held.dtype, given.dtype) or np.array_equal(held, given)
