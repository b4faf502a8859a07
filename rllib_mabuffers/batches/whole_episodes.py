"""Joins an agent's fragments into whole episodes, across `add` calls."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ..core.columns.rows import copy_data, dump_data, restore_data
from ..core.common import object_codec
from ..core.common.dumps import Dump
from ..core.common.errors import Warner
from ..core.common.nests import Data, concatenate, leaves, select
from .cutting import run_begins, split
from .policy_rows import PolicyRows, flat_column

_PATIENCE = 100_000
"""An episode is given up when this many rows, or a whole capacity, arrive without its next."""
_MOST_EPISODES = 1024
"""With more under way, or more than the capacity, those that have waited longest are given up."""


class _Piece(NamedTuple):
    """An episode's newest rows, and a link to those before."""

    data: Data
    rows: int
    before: "_Piece | None"

    def whole(self) -> Data:
        pieces, piece = [], self
        while True:
            pieces.append((piece.data, piece.rows))
            if piece.before is None:
                return concatenate(pieces[::-1])
            piece = piece.before


class _Open(NamedTuple):
    """An episode under way. It has no piece if a step of it was never seen."""

    newest: _Piece | None
    rows: int
    nbytes: int
    seen_at: int


class Progress(NamedTuple):
    """What a fragment does to the episodes under way."""

    episodes: dict[Hashable, _Open | None]
    """Those that it goes on with, or ends (None)."""
    finished: list[tuple[Data, int]]
    rows: int
    dropped: int


class Unfinished:
    """One policy's episodes under way, by (eps_id, agent_index), the longest waiting first."""

    def __init__(self, capacity: int) -> None:
        self.dropped = self.nbytes = 0
        self._capacity = capacity
        self._episodes: OrderedDict[Hashable, _Open] = OrderedDict()
        self._seen = 0

    def stage(self, fragment: PolicyRows, warn: Warner) -> Progress:
        """Work out what `fragment` finishes and leaves under way. Nothing is changed."""
        episodes: dict[Hashable, _Open | None] = {}
        finished, dropped, seen = [], 0, self._seen + fragment.rows
        starts, lengths = split(run_begins(fragment), fragment.rows)
        names = [flat_column(fragment, name) for name in ("eps_id", "agent_index")]
        flags = [flat_column(fragment, name) for name in ("terminateds", "truncateds")]
        ends = [column for column in flags if column is not None]
        t = flat_column(fragment, "t")
        for start, rows in zip(starts.tolist(), lengths.tolist(), strict=True):
            key = tuple(None if column is None else column.item(start) for column in names)
            data = select(fragment.data, slice(start, start + rows))
            before = episodes.pop(key, self._episodes.get(key))
            if before is None if t is None else t[start] == 0:
                dropped += bool(before and before.newest)
                before, whole = _Open(None, 0, 0, seen), True
            elif before is None or before.newest is None:
                dropped += before is None
                before, whole = _Open(None, 0, 0, seen), False
            else:
                whole = _continues(before.newest, data)
                dropped += not whole
            total, episodes[key] = before.rows + rows, None
            if whole and total > self._capacity:
                raise ValueError(
                    f"an episode of {total} steps or more is longer than the capacity, "
                    f"{self._capacity}"
                )
            if not ends or any(column[start + rows - 1] for column in ends):
                finished += [(_Piece(data, rows, before.newest).whole(), total)] if whole else []
            elif whole:
                piece = _Piece(copy_data(data, rows), rows, before.newest)
                episodes[key] = _Open(piece, total, before.nbytes + _nbytes(piece.data), seen)
            else:
                episodes[key] = _Open(None, 0, 0, seen)
        self._watch_crowding(episodes, warn)
        return Progress(episodes, finished, fragment.rows, dropped)

    def commit(self, progress: Progress) -> None:
        self._seen += progress.rows
        self.dropped += progress.dropped
        for key, episode in progress.episodes.items():
            if key in self._episodes:
                self.nbytes -= self._episodes.pop(key).nbytes
            if episode is not None:
                self._keep(key, episode)
        last_chance = self._seen - max(self._capacity, _PATIENCE)
        while self._episodes and (
            len(self._episodes) > max(self._capacity, _MOST_EPISODES)
            or next(iter(self._episodes.values())).seen_at < last_chance
        ):
            _, given_up = self._episodes.popitem(last=False)
            self.nbytes -= given_up.nbytes
            self.dropped += given_up.newest is not None

    def dump(self) -> Dump:
        episodes = [
            {"key": key, "seen_at": seen_at, "rows": newest and dump_data(newest.whole(), rows)}
            for key, (newest, rows, _, seen_at) in self._episodes.items()
        ]
        return {"episodes": episodes, "seen": self._seen, "dropped": self.dropped}

    def restore(self, dump: Dump) -> None:
        """Fill this new register from a dump."""
        self._seen, self.dropped = int(dump["seen"]), int(dump["dropped"])
        for node in dump["episodes"]:
            data, rows = restore_data(node["rows"]) if node["rows"] else ({}, 0)
            piece = _Piece(data, rows, None) if rows else None
            self._keep(node["key"], _Open(piece, rows, _nbytes(data), int(node["seen_at"])))

    def _keep(self, key: Hashable, episode: _Open) -> None:
        self._episodes[key] = episode
        self.nbytes += episode.nbytes

    def _watch_crowding(self, changes: dict[Hashable, _Open | None], warn: Warner) -> None:
        most = max(self._capacity, _MOST_EPISODES)
        growth = sum((new is not None) - (key in self._episodes) for key, new in changes.items())
        if len(self._episodes) + growth > most:
            warn(
                "unfinished",
                f"More than {most:,} episodes are under way at once, so those that have waited "
                "longest are dropped. Check that episodes end, or raise the capacity.",
            )


def _nbytes(data: Data) -> int:
    """As a table counts rows: objects by their encoded size."""
    objects = (value for leaf in leaves(data) if leaf.dtype == object for value in leaf.flat)
    return sum(leaf.nbytes for leaf in leaves(data)) + sum(
        map(len, map(object_codec.encode, objects))
    )


def _continues(earlier: _Piece, piece: Data) -> bool:
    """Whether no step is missing between two pieces. `t` skips where agents take turns."""
    last: Any = select(earlier.data, slice(earlier.rows - 1, earlier.rows))
    first: Any = select(piece, slice(1))
    concatenate([(last, 1), (first, 1)])  # Refuse now what could not be joined at the end.
    if "t" not in last or "t" not in first:
        return True
    gap = first["t"].item() - last["t"].item()
    if gap > 1 and "new_obs" in last and "obs" in first:
        return all(map(np.array_equal, leaves(last["new_obs"]), leaves(first["obs"])))
    return bool(gap >= 1)
