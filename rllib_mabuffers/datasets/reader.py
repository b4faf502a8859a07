"""The one reader of all sources. It finds the episodes, and then reads them block by block."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from ..core import Array, Data, Schema, nests
from . import agent_axis, dataset, lookalikes
from .cutting import GOES_ON, FlatRuns, cut
from .dataset import Batch, Source, everything
from .layout import IDS as NULLABLE_IDS
from .naming import FLAGS, IDS, LAST, OURS, STARTS, TIMES, Naming
from .order import STEP_COUNTER, in_order
from .progress import progress
from .spool import Spool
from .tables import Tables, checked, codes_of, flags

Block = list[FlatRuns]
"""Runs in order. Agents whose columns differ have an entry each. A team's episodes are whole."""

_Tables = dict[Hashable, tuple[Data, Array]]
"""A block's rows by their module and columns, with each row's *rank*: its place in order."""

_CHANGED = "it changed while it was being read"


class Reader:
    """Making it reads the ids and end flags of all rows, which takes some tens of bytes a row.

    Args:
        agents: Those of a team's arrays that do not name their own.
        directory: Where rows wait that come long before their turn.
    """

    def __init__(
        self, source: Source, naming: Naming, allow_pickle: bool, agents: Any, directory: str | None
    ) -> None:
        self.rows, self.actions = 0, source.actions
        self._source, self._naming, self._directory = source, naming, directory
        self._tables, self._allow_pickle = Tables(naming, allow_pickle), allow_pickle
        if (batch := next(source.batches(everything), None)) is None:
            return
        _, table, _ = next(self._tables(batch))
        lookalikes.check(table, naming, batch.episode is not None)
        self._agents = (batch.agents or agents) if agent_axis.has_agent_axis(table) else None
        if (counter := lookalikes.step_counter(table, naming)) is not None:
            naming = Naming(naming.given | {STEP_COUNTER: counter})
        keys, sizes = self._keys(naming, batch)
        self.rows = int(sizes[:, 0].sum())
        self._has_next = "new_obs" in table and batch.episode is None
        order, self._marks = in_order(keys, self.rows, "new_obs" in table, naming)
        self._ranks = None if order is None else order.argsort()
        self._stops = self._block_stops(order, sizes, bool(self._agents) or "agent_id" in keys)

    def blocks(self) -> Iterator[Block]:
        """Read all columns. It may be called again."""
        if not self.rows:
            return
        t_before: dict[Hashable, int] = {}
        with progress("Importing", self.rows) as bar, Spool(self._directory) as spool:
            blocks: Iterator[_Tables] = itertools.chain(self._regrouped(spool), [{}])
            for tables, following in itertools.pairwise(blocks):
                block = []
                for key, (table, ranks) in tables.items():
                    block += self._cut(table, ranks, t_before.pop(key, None), following.get(key))
                    if block and block[-1].places[-1] & GOES_ON and not self._marks.last[ranks[-1]]:
                        t_before[key] = block[-1].t_started[-1] + block[-1].lengths[-1]
                    bar.update(len(ranks))
                yield block

    def _keys(self, naming: Naming, first: Batch) -> tuple[Data, Array]:
        """The ids, times and flags of all rows, and each batch's (rows, bytes a row)."""
        names = {*IDS, *TIMES, *FLAGS, STEP_COUNTER, *["alive"] * bool(self._agents)}
        if first.layout is None and first.episode is None:  # Else they are just further columns.
            names |= {"env_id", STARTS}
        tables, sizes, start = Tables(naming, self._allow_pickle, names), [], 0
        pieces: dict[str, list[tuple[Array, Array]]] = defaultdict(list)
        numbers: dict[str, dict[Hashable, int]] = {name: {} for name in (*IDS, "env_id")}
        with progress("Finding episodes", None) as bar:
            for batch in self._source.batches(naming.wanted(names)):
                if self._agents and (batch.agents or self._agents) != self._agents:
                    raise ValueError(f"it has the agents {self._agents}, and later {batch.agents}")
                for _, table, rows in tables(batch):
                    rows += start
                    for name, values in self._keys_of(table, batch, len(rows), numbers).items():
                        pieces[name].append((rows, values))
                sizes.append((batch.rows, batch.row_bytes))
                start += batch.rows
                bar.update(batch.rows)
        keys = {name: _gathered(name, own, start, first) for name, own in pieces.items()}
        if list(numbers["agent_id"]) == [None]:
            del keys["agent_id"]
        return {name: own for name, own in keys.items() if own is not None}, np.array(sizes)

    def _keys_of(self, table: Data, batch: Batch, rows: int, numbers: Data) -> Data:
        if self._agents:
            table = agent_axis.env_keys(table, self._agents)
            if batch.episode is not None:  # Its agents may all end, and others join.
                table = {name: own for name, own in table.items() if name not in FLAGS}
        keys = checked(table)
        if STARTS in keys:
            keys[STARTS] = flags(STARTS, keys[STARTS])
        if batch.episode is not None:
            ids = keys.get("eps_id", np.zeros(rows, int))
            firsts = np.unique(codes := codes_of("eps_id", ids, {}), return_index=True)[1]
            pairs = nests.objects([(batch.episode, own) for own in ids[firsts].tolist()])
            keys["eps_id"] = pairs[codes]
        for name in keys.keys() & numbers.keys():
            keys[name] = codes_of(name, keys[name], numbers[name])
        return keys

    def _block_stops(self, order: Array | None, sizes: Array, has_teams: bool) -> Array:
        """The rank at which each block stops. Rows that are in order stay in their batches."""
        rows, row_bytes = sizes.T
        if order is None:
            stops, totals = rows.cumsum(), (rows * row_bytes).cumsum()
        else:
            stops, totals = np.arange(1, self.rows + 1), row_bytes.repeat(rows)[order].cumsum()
        stops = stops[np.diff(2 * totals // dataset.BLOCK_BYTES, prepend=0) > 0]
        stops, last = stops[stops < self.rows], self._marks.last
        if has_teams:
            ends = np.append(np.flatnonzero(np.diff(self._marks.episodes)) + 1, self.rows)
            stops = ends[ends.searchsorted(stops)]
        elif not self._has_next:  # A run's last row is then no step, so it must not stand alone.
            stops = stops + (last[stops] & ~last[stops - 1])
        return np.union1d(stops, self.rows)

    def _regrouped(self, spool: Spool) -> Iterator[_Tables]:
        """Each block, as soon as the source has given all its rows."""
        lacking, due = np.diff(self._stops, prepend=0), 0
        waiting: dict[int, list[Any]] = defaultdict(list)
        for key, table, ranks in self._ranked():
            bounds = np.append(0, ranks.searchsorted(self._stops))
            for block in np.flatnonzero(np.diff(bounds)).tolist():
                rows = slice(bounds[block], bounds[block + 1])
                piece = key, nests.select(table, rows), ranks[rows]
                waiting[block].append(piece if block <= due + 1 else spool.put(piece))
                lacking[block] -= len(ranks[rows])
                while due < len(lacking) and not lacking[due]:
                    pieces = waiting.pop(due)
                    yield _joined([spool.get(p) if isinstance(p, int) else p for p in pieces])
                    due += 1
        if due < len(lacking):
            raise ValueError(_CHANGED)

    def _ranked(self) -> Iterator[tuple[Hashable, Data, Array]]:
        """Each table of the source, with its rows in order."""
        start, ours_by_module = 0, dict[Hashable, Any]()
        for batch in self._source.batches(everything):
            if start + batch.rows > self.rows:
                raise ValueError(_CHANGED)
            for module, table, rows in self._tables(batch):
                if (key := (module, frozenset(table))) not in ours_by_module.values():
                    self._check_columns(table, batch, ours_by_module.get(module))
                    ours_by_module[module] = key
                rows += start
                ranks = rows if self._ranks is None else self._ranks[rows]
                if self._ranks is not None and (np.diff(ranks) < 0).any():
                    table, ranks = nests.select((table, ranks), ranks.argsort())
                yield key, table, ranks
            start += batch.rows

    def _check_columns(self, table: Data, batch: Batch, earlier: Any) -> None:
        lookalikes.check(table, self._naming, batch.episode is not None)
        if earlier is not None and batch.episode is None and batch.layout is None:
            for name in sorted((earlier[1] ^ table.keys()) & OURS - {"infos", "new_infos"}):
                raise _missing_values(name)

    def _cut(self, table: Data, ranks: Array, t_before: int | None, following: Any) -> Block:
        marks = self._marks.at(rows := _as_index(ranks))
        goes_on = not marks.last[-1]
        lacks_rest = goes_on and not (following and following[1][0] == ranks[-1] + 1)
        if lacks_rest or not (type(rows) is slice or marks.last[:-1][np.diff(ranks) > 1].all()):
            raise ValueError("some columns have values in only a part of an episode")
        if self._agents:
            found = [
                cut(*own, None, None) for own in agent_axis.by_agent(table, marks, self._agents)
            ]
        else:
            next_row = nests.select(following[0], slice(1)) if goes_on else None
            found = [cut(checked(table), marks, t_before, next_row)]
        return [runs for runs in found if len(runs.lengths)]


def translated(
    blocks: Iterator[Block], translate: Callable[[FlatRuns], FlatRuns]
) -> Iterator[Block]:
    """Runs that `translate` drops are left out, and so are blocks that have none left."""
    changed = ([runs for runs in map(translate, block) if len(runs.lengths)] for block in blocks)
    return filter(None, changed)


def _gathered(
    name: str, pieces: list[tuple[Array, Array]], rows: int, first: Batch
) -> Array | None:
    """One of `keys`, from (rows, values) pairs. A batch buffer's policies may not all have it."""
    if sum(len(places) for places, _ in pieces) < rows:
        if first.layout is None and name not in NULLABLE_IDS:
            raise _missing_values(name)
        if name in ("eps_id", *TIMES, LAST):
            return None
    values = np.full(rows, -(name in IDS), pieces[0][1].dtype)
    for places, own in pieces:
        values[_as_index(places)] = own
    return values


def _as_index(rising: Array) -> Array | slice:
    """A slice if it can be, which is faster and copies nothing."""
    return slice(rising[0], rising[-1] + 1) if rising[-1] - rising[0] < len(rising) else rising


def _missing_values(name: str) -> ValueError:
    return ValueError(
        f"column {name!r} has missing values. Fill them in, or put {name!r}: None in columns"
    )


def _joined(pieces: list[tuple[Hashable, Data, Array]]) -> _Tables:
    by_key: dict[Hashable, list[tuple[Data, Array]]] = defaultdict(list)
    for key, table, ranks in sorted(pieces, key=lambda piece: piece[2][0]):
        by_key[key].append((table, ranks))
    tables = {}
    for key, parts in by_key.items():
        table, ranks = parts[0]
        if len(parts) > 1:
            table = Schema().merge([(own, 0) for own, _ in parts])
            ranks = np.concatenate([own for _, own in parts])
            if (np.diff(ranks) < 0).any():
                table, ranks = nests.select((table, ranks), ranks.argsort())
        tables[key] = table, ranks
    return tables
