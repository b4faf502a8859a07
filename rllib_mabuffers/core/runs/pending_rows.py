"""One group's new rows during an add: assigned to their runs, and sorted by env step."""

from typing import Any

import numpy as np

from ..columns.column import NO_SLOTS
from ..columns.schema import Schema
from ..common.nests import Array, Data, select
from ..items.values import GroupRows
from .chunks import AgentSteps
from .links import ABOUT, ITEM, LINKS, RUN, Runs, StagedRuns, unlinked, whole_id
from .ragged import in_common_form


class PendingRows:
    """Collects one group's new steps and run ends until they are staged. `runs` is only read."""

    def __init__(self, runs: Runs, schema: Schema) -> None:
        self.runs = runs
        self.opened = 0
        """How many of the runs are new."""
        self.spaces: tuple[Any, Any] = (None, None)
        self._schema, self._observation = schema, schema.observation
        self._rows: list[tuple[Data, int]] = []
        self._ends: dict[int, Data] = {}
        self._in_order = True
        self._last_step = -1

    def last_observation(self, slot: int) -> Any:
        """The observation with which the run in `slot` ends, as a column of one row."""
        name = self._observation
        return (self._ends.get(slot) or self.runs.ends.read(np.array([slot]), [name]))[name]

    def append(
        self,
        steps: AgentSteps,
        slot: int | None,
        env_steps: Array,
        about: tuple[int, int],
        late: bool,
    ) -> int:
        """Add `steps` to the run in `slot`, or to a new run. Returns the run's slot.

        `about` is the run's (owner, episode). `late` says that the episode has earlier env steps.
        """
        joined = late and slot is None
        if slot is None:
            slot, last = self.runs.vacant(self.opened), -1
            self.opened += 1
        else:
            last = self._ends[slot][ABOUT].item(0) if slot in self._ends else self.runs.last(slot)
        links = unlinked(slot, int(steps.t_started), env_steps, joined)
        self._rows.append((steps.data | {LINKS: links}, steps.rows))
        self._ends[slot] = steps.end | {ABOUT: np.array([[last, *about, steps.ending]])}
        self._in_order &= env_steps.item(0) >= self._last_step
        self._last_step, self.spaces = env_steps.item(-1), steps.spaces
        return slot

    def group_rows(self, first: int, number: int) -> GroupRows:
        """The collected rows, split among the `number` env steps whose ids start at `first`."""
        self._agree_on_observations()
        data = self._rows[0][0] if len(self._rows) == 1 else self._schema.concatenate(self._rows)
        if not self._in_order:
            data = select(data, whole_id(data[LINKS][:, ITEM], first).argsort(kind="stable"))
        rows, lengths = len(data[LINKS]), None
        if not rows == number == 1:
            lengths = np.bincount(whole_id(data[LINKS][:, ITEM], first) - first, minlength=number)
        return GroupRows(data, rows, lengths)

    def stage(self, rows: GroupRows) -> StagedRuns:
        """Check the runs' new ends."""
        ends = list(self._ends.values())
        data = ends[0] if len(ends) == 1 else self._schema.concatenate([(end, 1) for end in ends])
        new_rows = rows.data[LINKS][:, RUN].astype(np.int64)
        return self.runs.stage(data, np.array(list(self._ends)), self.opened, new_rows)

    def _agree_on_observations(self) -> None:
        """If observations vary in size, convert the new ones to objects.

        The stored column converts itself when those objects are staged.
        """
        name = self._observation
        holders, stored = [data for data, _ in self._rows], self.runs.ends.columns.get(name)
        if stored is not None and len(holders) == 1:
            given = holders[0][name]
            if type(given) is np.ndarray and (given.dtype, given.shape[1:]) == stored.usual:
                return
        holders += self._ends.values()
        columns = [data[name] for data in holders] + ([stored.take(NO_SLOTS)] if stored else [])
        for data, column in zip(holders, in_common_form(columns, self.spaces[0]), strict=False):
            data[name] = column
