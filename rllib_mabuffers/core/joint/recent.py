"""Remembers recent joint samples, since an id alone does not say what was read around it."""

from collections import deque
from typing import NamedTuple

import numpy as np

from ..common.dumps import Dump, Stream
from ..common.nests import Array

REMEMBERED = 64


class Drawn(NamedTuple):
    """The entries of a sample, and the columns of each in which steps get a loss."""

    ids: Array
    starts: Array
    stops: Array
    width: int
    """The steps of the padded sequences, or 0 for transitions."""
    whole: bool
    """Whether the entries are whole episodes."""
    alive: Array | None = None
    """Which slots have an agent, if the sample has one list of agents."""

    def counted(self, shape: tuple[int, ...]) -> Array:
        """For errors of this `shape`, flat: whether each is on a step and an agent with a loss."""
        mask = self.loss_mask if self.width else np.ones(len(self.ids), bool)
        if self.alive is not None and self.alive.shape == shape[: self.alive.ndim]:
            mask = mask[..., None] & self.alive
        return mask.repeat(np.prod(shape) // mask.size)

    @property
    def loss_mask(self) -> Array:
        offsets = np.arange(self.width)
        return (offsets >= self.starts[:, None]) & (offsets < self.stops[:, None])


class RecentSamples:
    """The latest `REMEMBERED` samples, from the first one with sequences or agents on."""

    def __init__(self) -> None:
        self._samples: deque[Drawn] = deque(maxlen=REMEMBERED)

    def __bool__(self) -> bool:
        return bool(self._samples)

    def note(self, drawn: Drawn) -> None:
        """Remember a sample, which keeps `drawn`'s arrays."""
        self._samples.append(drawn)

    def note_transitions(self, ids: Array, alive: Array | None = None) -> None:
        """Remember a sample of transitions, if it has agents or could be taken for sequences."""
        if self._samples or alive is not None:
            ids = ids.copy()
            self._samples.append(Drawn(ids, ids, ids, 0, False, alive))

    def widen(self, width: int) -> None:
        """Say that the latest sample, if there is one, has been padded to `width` steps."""
        if self._samples:
            drawn = self._samples[-1]
            steps = (0, 0), (0, width - drawn.width), (0, 0)
            alive = None if drawn.alive is None else np.pad(drawn.alive, steps)
            self._samples[-1] = drawn._replace(width=width, alive=alive)

    def find(self, ids: Array, width: int | None) -> Drawn | None:
        """The entries with these ids, from the latest sample that is exactly them or has them all.

        `width` is the length of the errors' second axis, if they have one.
        """
        fitting = [
            own for own in reversed(self._samples) if width is None or own.width in (0, width)
        ]
        for drawn in fitting:
            if np.array_equal(drawn.ids, ids):
                return drawn
        for drawn in fitting:
            if np.isin(ids, drawn.ids).all():
                order = drawn.ids.argsort(kind="stable")
                entries = order[drawn.ids.searchsorted(ids, sorter=order)]
                alive = None if drawn.alive is None else drawn.alive[entries]
                return Drawn(ids, drawn.starts[entries], drawn.stops[entries], *drawn[3:5], alive)
        return None

    def dump(self) -> list[Dump]:
        return [
            {
                "entries": Stream.of(np.column_stack(own[:3])),
                "width": own.width,
                "whole": own.whole,
                "alive": None if own.alive is None else Stream.of(own.alive),
            }
            for own in self._samples
        ]

    def restore(self, dump: list[Dump]) -> None:
        for node in dump:
            ids, starts, stops = node["entries"].read().T
            alive = node["alive"].read() if node.get("alive") else None
            self.note(Drawn(ids, starts, stops, int(node["width"]), bool(node["whole"]), alive))
