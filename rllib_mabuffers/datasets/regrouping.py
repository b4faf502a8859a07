"""Brings a source's rows into blocks, in the order that `order` has worked out.

A row's *rank* is its place in that order.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..core import Array, Data, Schema, nests
from . import dataset
from .order import Marks
from .spool import Spool

CHANGED = "it changed while it was being read"


class Ranked(NamedTuple):
    table: Data
    ranks: Array

    def in_order(self) -> "Ranked":
        if (self.ranks[1:] > self.ranks[:-1]).all():
            return self
        return Ranked(*nests.select(self, self.ranks.argsort()))


def block_stops(
    order: Array | None, sizes: Array, marks: Marks, has_teams: bool, has_next: bool
) -> Array:
    """The rank at which each block stops. Rows that are in order stay in their batches, uncopied.

    Args:
        sizes: Each batch's (rows, bytes a row).
        has_teams: Episodes are not split.
        has_next: All rows have next observations, so each is a step.
    """
    (rows, row_bytes), count = sizes.T, len(marks.last)
    if order is None:
        stops, totals = rows.cumsum(), (rows * row_bytes).cumsum()
    else:
        stops, totals = np.arange(1, count + 1), row_bytes.repeat(rows)[order].cumsum()
    stops = stops[(np.diff(2 * totals // dataset.BLOCK_BYTES, prepend=0) > 0) & (stops < count)]
    if has_teams:
        ends = np.append(np.flatnonzero(np.diff(marks.episodes)) + 1, count)
        stops = ends[ends.searchsorted(stops)]
    elif not has_next:  # A run's last row is then no step, so it must not stand alone.
        stops = stops + (marks.last[stops] & ~marks.last[stops - 1])
    return np.union1d(stops, count)


def regrouped(
    pieces: Iterable[tuple[Hashable, Ranked]], stops: Array, spool: Spool
) -> Iterator[dict[Hashable, Ranked]]:
    """Each block as soon as all its rows have come, with the pieces of each kind joined.

    Rows that come more than a block before their turn wait in the `spool`.
    """
    lacking, due = np.diff(stops, prepend=0), 0
    waiting: dict[int, list[tuple[Hashable, Ranked | int]]] = defaultdict(list)
    for kind, given in pieces:
        piece = given.in_order()
        bounds = np.append(0, piece.ranks.searchsorted(stops))
        for block in np.flatnonzero(np.diff(bounds)).tolist():
            part = Ranked(*nests.select(piece, slice(bounds[block], bounds[block + 1])))
            waiting[block].append((kind, part if block <= due + 1 else spool.put(part)))
            lacking[block] -= len(part.ranks)
            while due < len(lacking) and not lacking[due]:
                by_kind: dict[Hashable, list[Ranked]] = defaultdict(list)
                for key, own in waiting.pop(due):
                    by_kind[key].append(spool.get(own) if isinstance(own, int) else own)
                yield {key: _joined(parts) for key, parts in by_kind.items()}
                due += 1
    if due < len(lacking):
        raise ValueError(CHANGED)


def as_index(rising: Array) -> Array | slice:
    """A slice if it can be, which is faster and copies nothing."""
    return slice(rising[0], rising[-1] + 1) if rising[-1] - rising[0] < len(rising) else rising


def _joined(parts: list[Ranked]) -> Ranked:
    if len(parts) == 1:
        return parts[0]
    table = Schema().merge([(part.table, 0) for part in parts])
    return Ranked(table, np.concatenate([part.ranks for part in parts])).in_order()
