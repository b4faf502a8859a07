"""Holds rows back until their episode is whole, for tables whose items are whole episodes."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from ..core import Data, Dump, Schema, loose_rows, nests, observations, refusals

_PATIENCE = 100_000
"""An episode is dropped once over max(this, capacity) rows have arrived since its last ones."""
_MOST_EPISODES = 1024
"""Above max(this, capacity) unfinished episodes, the least recently extended are dropped."""


class _Link(NamedTuple):
    """A node in a linked list of an episode's rows: the newest batch, and the node before it."""

    data: Data
    rows: int
    before: "_Link | None"

    def whole(self, schema: Schema) -> Data:
        pieces, piece = [], self
        while True:
            pieces.append((piece.data, piece.rows))
            if piece.before is None:
                return schema.concatenate(pieces[::-1])
            piece = piece.before


class _Open(NamedTuple):
    """An unfinished episode. `newest` is None if it missed a step and so will not be stored."""

    newest: _Link | None
    rows: int
    nbytes: int
    seen_at: int


class Progress(NamedTuple):
    """The staged effect of new rows on the unfinished episodes."""

    episodes: dict[Hashable, _Open | None]
    """The new state of each episode that got rows, or None if it has ended."""
    finished: list[tuple[Data, int]]
    rows: int
    dropped: int


class UnfinishedEpisodes:
    """Collects the rows of one table's unfinished episodes, and hands each over when it ends.

    An episode that misses a step, or gets no new rows for too long, is dropped and counted.
    """

    def __init__(self, capacity: int, schema: Schema) -> None:
        self.dropped = self.nbytes = 0
        self._capacity, self._schema = capacity, schema
        self._episodes: OrderedDict[Hashable, _Open] = OrderedDict()
        self._seen = 0

    def stage(
        self, pieces: Iterable[tuple[Hashable, Data, int, bool]], warn: refusals.Warner
    ) -> Progress:
        """Work out which episodes the new rows extend or finish. Nothing is changed.

        `pieces` has tuples of (episode key, consecutive rows, row count, whether the episode ends).
        """
        pieces, schema = list(pieces), self._schema
        episodes: dict[Hashable, _Open | None] = {}
        finished, dropped, arrived = [], 0, sum(piece[2] for piece in pieces)
        seen = self._seen + arrived
        for key, data, rows, ends in pieces:
            before, t = episodes.pop(key, self._episodes.get(key)), data.get(schema.step)
            if before is None if t is None else t.item(0) == 0:
                dropped += bool(before and before.newest)
                before, whole = _Open(None, 0, 0, seen), True
            elif before is None or before.newest is None:
                dropped += before is None
                before, whole = _Open(None, 0, 0, seen), False
            else:
                whole = _continues(schema, before.newest, data)
                dropped += not whole
            total, episodes[key] = before.rows + rows, None
            if whole and total > self._capacity:
                raise ValueError(
                    f"an episode of {total} steps or more is longer than the capacity, "
                    f"{self._capacity}"
                )
            if ends:
                finished += (
                    [(_Link(data, rows, before.newest).whole(schema), total)] if whole else []
                )
            elif whole:
                piece = _Link(loose_rows.copy_rows(schema, data, rows), rows, before.newest)
                episodes[key] = _Open(
                    piece, total, before.nbytes + loose_rows.nbytes(piece.data), seen
                )
            else:
                episodes[key] = _Open(None, 0, 0, seen)
        self._watch_crowding(episodes, warn)
        return Progress(episodes, finished, arrived, dropped)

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
        schema = self._schema
        episodes = [
            {
                "key": key,
                "seen_at": seen_at,
                "rows": new and loose_rows.dump_rows(schema, new.whole(schema), rows),
            }
            for key, (new, rows, _, seen_at) in self._episodes.items()
        ]
        return {"episodes": episodes, "seen": self._seen, "dropped": self.dropped}

    def restore(self, dump: Dump) -> None:
        """Fill this new object from a dump."""
        self._seen, self.dropped = int(dump["seen"]), int(dump["dropped"])
        for node in dump["episodes"]:
            data, rows = (
                loose_rows.restore_rows(self._schema, node["rows"]) if node["rows"] else ({}, 0)
            )
            piece = _Link(data, rows, None) if rows else None
            self._keep(
                node["key"], _Open(piece, rows, loose_rows.nbytes(data), int(node["seen_at"]))
            )

    def _keep(self, key: Hashable, episode: _Open) -> None:
        self._episodes[key] = episode
        self.nbytes += episode.nbytes

    def _watch_crowding(self, changes: dict[Hashable, _Open | None], warn: refusals.Warner) -> None:
        most = max(self._capacity, _MOST_EPISODES)
        growth = sum((new is not None) - (key in self._episodes) for key, new in changes.items())
        if len(self._episodes) + growth > most:
            warn(
                "unfinished",
                f"More than {most:,} episodes are under way at once, so those that have waited "
                "longest are dropped. Check that episodes end, or raise the capacity.",
            )


def _continues(schema: Schema, earlier: _Link, data: Data) -> bool:
    last: Any = nests.select(earlier.data, slice(earlier.rows - 1, earlier.rows))
    first: Any = nests.select(data, slice(1))
    schema.concatenate([(last, 1), (first, 1)])  # Refuse now what could not be joined at the end.
    if schema.step not in last or schema.step not in first:
        return True
    skipped = first[schema.step].item() - last[schema.step].item() - 1
    # With n-step rows, the next observation is several steps ahead and would not match. So it is
    # compared only if the step numbers have a gap, as when an agent skips turns.
    observation = last.get(schema.next_observation) if skipped else None
    return observations.continues(
        skipped, observation, first.get(schema.observation), may_skip=True
    )
