"""The one reader of all sources. It finds the episodes, and then reads them block by block."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from ..core import nests
from . import agent_axis, lookalikes
from .cutting import GOES_ON, FlatRuns, cut
from .dataset import Source, everything
from .keys import read_keys
from .naming import OURS, Naming
from .order import STEP_COUNTER, in_order
from .progress import progress
from .regrouping import CHANGED, Ranked, as_index, block_stops, regrouped
from .spool import Spool
from .tables import Tables
from .values import checked, missing_values

Block = list[FlatRuns]
"""Agents whose columns differ have an entry each. A team's episodes are whole."""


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
        self._tables = Tables(naming, allow_pickle)
        batches = source.batches(everything)
        if (batch := next(batches, None)) is None:
            return
        self._begun = [itertools.chain(iter([batch]), batches)]
        _, table, _ = next(self._tables(batch))
        lookalikes.check_names(table, naming, batch)
        lookalikes.check_values(table, naming)
        self._agents = (batch.agents or agents) if agent_axis.has_agent_axis(table) else None
        if (counter := lookalikes.step_counter(table, naming)) is not None:
            naming = Naming(naming.given | {STEP_COUNTER: counter})
        keys, sizes = read_keys(source, naming, allow_pickle, batch, self._agents)
        self.rows, has_next = int(sizes[:, 0].sum()), "new_obs" in table
        order, self._marks = in_order(keys, self.rows, has_next, naming)
        self._ranks = None if order is None else order.argsort()
        has_teams = bool(self._agents) or "agent_id" in keys
        all_have_next = has_next and batch.episode is None
        self._stops = block_stops(order, sizes, self._marks, has_teams, all_have_next)

    def blocks(self) -> Iterator[Block]:
        """Read all columns. It may be called again."""
        if not self.rows:
            return
        t_before: dict[Hashable, int] = {}
        with progress("Importing", self.rows) as bar, Spool(self._directory) as spool:
            blocks = regrouped(self._pieces(), self._stops, spool)
            for pieces, following in itertools.pairwise(itertools.chain(blocks, [{}])):
                block = []
                for kind, piece in pieces.items():
                    found = self._cut(piece, t_before.pop(kind, None), following.get(kind))
                    if found and found[0].places[-1] & GOES_ON:
                        t_before[kind] = found[0].t_started[-1] + found[0].lengths[-1]
                    block += found
                    bar.update(len(piece.ranks))
                yield block

    def _pieces(self) -> Iterator[tuple[Hashable, Ranked]]:
        """Each table of the source, with its kind: its module and the names of its columns."""
        start, names_by_module = 0, dict[Hashable, frozenset[str]]()
        for batch in self._begun.pop() if self._begun else self._source.batches(everything):
            if start + batch.rows > self.rows:
                raise ValueError(CHANGED)
            for module, table, rows in self._tables(batch):
                earlier, names = names_by_module.get(module), frozenset(table)
                if names != earlier:
                    lookalikes.check_names(table, self._naming, batch)
                    if earlier and batch.episode is None and batch.layout is None:
                        for name in sorted((earlier ^ names) & OURS - {"infos", "new_infos"}):
                            raise missing_values(name)
                    names_by_module[module] = names
                lookalikes.check_values(table, self._naming)
                rows += start
                yield (
                    (module, names),
                    Ranked(table, rows if self._ranks is None else self._ranks[rows]),
                )
            start += batch.rows

    def _cut(self, piece: Ranked, t_before: int | None, following: Ranked | None) -> Block:
        """`following` is the next block's piece of the same kind."""
        table, ranks = piece
        marks, next_row = self._marks.at(rows := as_index(ranks)), None
        if following is not None and following.ranks[0] == ranks[-1] + 1 and not marks.last[-1]:
            next_row = nests.select(following.table, slice(1))
        has_gaps = type(rows) is not slice and not marks.last[:-1][np.diff(ranks) > 1].all()
        if has_gaps or (next_row is None and not marks.last[-1]):
            raise ValueError("some columns have values in only a part of an episode")
        if self._agents:
            members = agent_axis.by_agent(table, marks, self._agents)
            found = [cut(*member, None, None) for member in members]
        else:
            found = [cut(checked(table), marks, t_before, next_row)]
        return [runs for runs in found if len(runs.lengths)]


def translated(
    blocks: Iterator[Block], translate: Callable[[FlatRuns], FlatRuns]
) -> Iterator[Block]:
    """Runs that `translate` drops are left out, and so are blocks that have none left."""
    changed = ([runs for runs in map(translate, block) if len(runs.lengths)] for block in blocks)
    return filter(None, changed)
