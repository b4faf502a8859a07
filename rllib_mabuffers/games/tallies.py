"""Each agent's and network's count of games and average total value, which outlive eviction."""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core import Dump, dumps, refusals
from .players import UNKNOWN, read_id

MOST_IDS = 10_000
"""The ids that are kept in each role, besides `UNKNOWN`. Games of further ids count as that."""
RECENT_GAMES = 1000
"""The games that an agent's average covers."""


@dataclass(slots=True)
class _Record:
    games: int
    totals: "array[float]"
    """The total values of the latest games, oldest first. Without a window, just their sum."""


class Tally:
    """The figures of every id in one role.

    Args:
        role: The prefix of the figures' names.
        key: The entry of a game's metadata that has the id.
        window: The latest games of an id that its average covers. None is all of them.
    """

    def __init__(self, role: str, key: str, window: int | None) -> None:
        self.role, self._key, self._window = role, key, window
        self._records: dict[str, _Record] = {}
        self._warn = refusals.Warner()

    def __len__(self) -> int:
        return len(self._records)

    def id_of(self, metadata: Mapping[str, Any]) -> str:
        """The id under which a game will be counted. It warns once when there are too many."""
        name, records = read_id(metadata.get(self._key)), self._records
        if name in records or name == UNKNOWN or len(records) - (UNKNOWN in records) < MOST_IDS:
            return name
        self._warn(
            "ids",
            f"The statistics keep {MOST_IDS:,} values of {self._key}. Games with further ones "
            f"count as '{self.role}/{UNKNOWN}'.",
        )
        return UNKNOWN

    def count(self, name: str, total_value: float) -> None:
        """Count a game under the id that `id_of` gave."""
        if (record := self._records.get(name)) is None:
            self._records[name] = _Record(1, array("d", [total_value]))
            return
        record.games += 1
        if self._window is None:
            record.totals[0] += total_value
        else:
            record.totals.append(total_value)
            del record.totals[: -self._window]

    def figures(self) -> Iterator[tuple[str, float]]:
        for name, record in self._records.items():
            covered = record.games if self._window is None else len(record.totals)
            yield f"{self.role}/{name}: games played", record.games
            yield f"{self.role}/{name}: average total value", sum(record.totals) / covered

    def dump(self) -> Dump:
        records = self._records.values()
        totals = np.frombuffer(b"".join(record.totals for record in records), np.float64)
        return {
            "ids": list(self._records),
            "games": dumps.Stream.of(np.array([record.games for record in records], np.int64)),
            "totals": dumps.Stream.of(totals),
        }

    def restore(self, dump: Dump) -> None:
        """Fill this new tally from a dump."""
        names = dump["ids"]
        games = dump["games"].expect(np.int64, len(names)).read()
        distinct = len({name for name in names if isinstance(name, str)})
        if distinct != len(names) or (games < 1).any():
            raise ValueError(f"the statistics of {self._key} are malformed")
        lengths = np.minimum(games, self._window or 1)
        totals = dump["totals"].expect(np.float64, int(lengths.sum())).read()
        for name, count, own in zip(names, games, np.split(totals, lengths.cumsum()), strict=False):
            self._records[name] = _Record(int(count), array("d", own.tobytes()))


def new_tallies() -> tuple[Tally, Tally]:
    """Empty tallies of the agents and of the networks."""
    return Tally("Agents", "agent_id", RECENT_GAMES), Tally("Networks", "network_id", None)
