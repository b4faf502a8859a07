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

    @property
    def loss_mask(self) -> Array:
        offsets = np.arange(self.width)
        return (offsets >= self.starts[:, None]) & (offsets < self.stops[:, None])


class RecentSamples:
    """The latest `REMEMBERED` samples, from the first one of sequences on."""

    def __init__(self) -> None:
        self._samples: deque[Drawn] = deque(maxlen=REMEMBERED)

    def __bool__(self) -> bool:
        return bool(self._samples)

    def note(self, drawn: Drawn) -> None:
        """Remember a sample, which keeps `drawn`'s arrays."""
        self._samples.append(drawn)

    def note_transitions(self, ids: Array) -> None:
        """Remember a sample of transitions, if its ids could be taken for those of sequences."""
        if self._samples:
            ids = ids.copy()
            self._samples.append(Drawn(ids, ids, ids, 0, False))

    def widen(self, width: int) -> None:
        """Say that the latest sample, if there is one, has been padded to `width` steps."""
        if self._samples:
            self._samples[-1] = self._samples[-1]._replace(width=width)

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
                return Drawn(ids, drawn.starts[entries], drawn.stops[entries], *drawn[3:])
        return None

    def dump(self) -> list[Dump]:
        return [
            {"entries": Stream.of(np.column_stack(own[:3])), "width": own.width, "whole": own.whole}
            for own in self._samples
        ]

    def restore(self, dump: list[Dump]) -> None:
        for node in dump:
            ids, starts, stops = node["entries"].read().T
            self._samples.append(Drawn(ids, starts, stops, int(node["width"]), bool(node["whole"])))
