"""Joins an agent's fragments into whole episodes, across `add` calls."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ..core.data import Data, concatenate, leaves, select
from ..core.rows import copy_data, dump_data, restore_data
from ..core.stream import Dump
from .cutting import run_begins, split
from .fragment import Fragment, flat_column

_PATIENCE = 100_000
"""An episode is given up when this many rows, or a whole capacity, arrive without its next."""


class _Open(NamedTuple):
    """An episode under way. It has no pieces if a step of it was never seen."""

    pieces: tuple[tuple[Data, int], ...]
    rows: int
    seen_at: int


class Unfinished(NamedTuple):
    """One policy's episodes under way, by (eps_id, agent_index). It is never changed."""

    episodes: dict[Hashable, _Open]
    seen: int = 0
    dropped: int = 0

    def extended(
        self, fragment: Fragment, capacity: int
    ) -> tuple["Unfinished", list[tuple[Data, int]]]:
        """What is under way after `fragment`, and the episodes that it finishes."""
        episodes, dropped, finished = dict(self.episodes), self.dropped, []
        seen = self.seen + fragment.rows
        starts, lengths = split(run_begins(fragment), fragment.rows)
        names = [flat_column(fragment, name) for name in ("eps_id", "agent_index")]
        flags = [flat_column(fragment, name) for name in ("terminateds", "truncateds")]
        ends = [column for column in flags if column is not None]
        t = flat_column(fragment, "t")
        for start, rows in zip(starts.tolist(), lengths.tolist(), strict=True):
            key = tuple(None if column is None else column.item(start) for column in names)
            piece = select(fragment.data, slice(start, start + rows))
            before = episodes.pop(key, None)
            if before is None if t is None else t[start] == 0:
                dropped += bool(before and before.pieces)
                before, whole = _Open((), 0, seen), True
            elif before is None or not before.pieces:
                dropped += before is None
                before, whole = _Open((), 0, seen), False
            else:
                whole = _continues(*before.pieces[-1], piece)
                dropped += not whole
            if whole and before.rows + rows > capacity:
                raise ValueError(
                    f"an episode of {before.rows + rows} steps or more is longer than the "
                    f"capacity, {capacity}"
                )
            if ends and not any(column[start + rows - 1] for column in ends):
                pieces = (*before.pieces, (copy_data(piece, rows), rows)) if whole else ()
                episodes[key] = _Open(pieces, before.rows + rows, seen)
            elif whole:
                finished.append((concatenate([*before.pieces, (piece, rows)]), before.rows + rows))
        patience = max(capacity, _PATIENCE)
        for stale in [k for k, episode in episodes.items() if seen - episode.seen_at > patience]:
            dropped += bool(episodes.pop(stale).pieces)
        return Unfinished(episodes, seen, dropped), finished

    def dump(self) -> Dump:
        episodes = [
            {
                "key": key,
                "seen_at": seen_at,
                "rows": dump_data(concatenate(pieces), rows) if pieces else None,
            }
            for key, (pieces, rows, seen_at) in self.episodes.items()
        ]
        return {"episodes": episodes, "seen": self.seen, "dropped": self.dropped}

    @classmethod
    def restored(cls, dump: Dump) -> "Unfinished":
        episodes = {}
        for node in dump["episodes"]:
            pieces = (restore_data(node["rows"]),) if node["rows"] else ()
            episodes[node["key"]] = _Open(pieces, sum(n for _, n in pieces), int(node["seen_at"]))
        return cls(episodes, int(dump["seen"]), int(dump["dropped"]))


def _continues(earlier: Data, rows: int, piece: Data) -> bool:
    """Whether no step is missing between two pieces. `t` skips where agents take turns."""
    last: Any = select(earlier, slice(rows - 1, rows))
    first: Any = select(piece, slice(1))
    concatenate([(last, 1), (first, 1)])  # Refuse now what could not be joined at the end.
    if "t" not in last or "t" not in first:
        return True
    gap = first["t"].item() - last["t"].item()
    if gap > 1 and "new_obs" in last and "obs" in first:
        return all(map(np.array_equal, leaves(last["new_obs"]), leaves(first["obs"])))
    return bool(gap >= 1)
