"""One module's share of an `add`: pieces joined to their runs and put in order of env step."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..core.data import Array, Data, concatenate, leaves, select
from ..core.runs import ABOUT, ITEM, LINKS, RUN, Runs, StagedRuns, T
from ..core.selector import informative
from ..core.table import Part
from .chunks import OUTPUT, Piece


class Arrivals:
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

    def continues(self, slot: int, piece: Piece) -> bool:
        """Whether `piece` starts from the observation with which the run in `slot` ends."""
        end = self._ends.get(slot) or self.runs.ends.read(np.array([slot]), ["obs"])
        for held, given in zip(leaves(end["obs"]), leaves(piece.data["obs"]), strict=False):
            if held.dtype.kind == given.dtype.kind == "f":
                given = given[:1].astype(held.dtype)
            if held.tobytes() != given[:1].tobytes() and not _equal(held, given[:1]):
                return False
        return True

    def append(self, piece: Piece, slot: int | None, steps: Array, owner: int, episode: int) -> int:
        """Add `piece`, completed in env steps `steps`, to a run or a new one; return its slot."""
        if slot is None:
            slot, last = self.runs.vacant(self.opened), -1
            self.opened += 1
        else:
            last = self._ends[slot][ABOUT].item(0) if slot in self._ends else self.runs.last(slot)
        links = np.empty((piece.rows, 5), np.int64)
        links[:, RUN], links[:, ITEM] = slot, steps
        links[:, T] = np.arange(piece.t_started, piece.t_started + piece.rows)
        self._rows.append((piece.data | {LINKS: links}, piece.rows))
        self._ends[slot] = piece.end | {ABOUT: np.array([[last, owner, episode, piece.ending]])}
        self._in_order &= steps.item(0) >= self._last_step
        self._last_step, self.spaces = steps.item(-1), piece.spaces
        return slot

    def part(self, first: int, number: int, weight: float | None, ranked: bool) -> Part:
        """The rows, as part of the `number` env steps from `first` on."""
        data = self._rows[0][0] if len(self._rows) == 1 else concatenate(self._rows)
        if not self._in_order:
            data = select(data, data[LINKS][:, ITEM].argsort(kind="stable"))
        rows, lengths = len(data[LINKS]), None
        if not rows == number == 1:
            lengths = np.bincount(data[LINKS][:, ITEM] - first, minlength=number)
        priorities = None
        if weight is not None:
            priorities = np.full(rows, weight)
        elif ranked and np.shape(data.get(OUTPUT + "weights", 0)) == (rows,):
            priorities = informative(data[OUTPUT + "weights"])
        return Part(data, rows, lengths, priorities)

    def stage(self, part: Part) -> StagedRuns:
        """Check the runs' new ends."""
        ends = list(self._ends.values())
        data = ends[0] if len(ends) == 1 else concatenate([(end, 1) for end in ends])
        return self.runs.stage(data, list(self._ends), self.opened, part.data[LINKS][:, RUN].copy())


def _equal(held: Array, given: Array) -> bool:
    """Objects have no sure test of equality, and are taken on trust."""
    return object in (held.dtype, given.dtype) or np.array_equal(held, given)
