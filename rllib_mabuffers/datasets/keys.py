"""Reads the *keys* of all rows of a source: their ids, times and end flags."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from ..core import Array, Data, nests
from . import agent_axis
from .dataset import Batch, Source, rows_per_block
from .layout import IDS as OPTIONAL_IDS
from .naming import FLAGS, IDS, LAST, STARTS, TIMES, Naming
from .order import SEAMS, STEP_COUNTER
from .progress import progress
from .regrouping import as_index
from .tables import Tables
from .values import checked, codes_of, flags, missing_values


def read_keys(
    source: Source, naming: Naming, allow_pickle: bool, first: Batch, agents: Any
) -> tuple[Data, Array]:
    """The keys, with a number for each id, and the (rows, bytes a row) of each full batch.

    Args:
        first: The source's first batch.
        agents: Those of the arrays' agent axis, if they have one.
    """
    names = {*IDS, *TIMES, *FLAGS, STEP_COUNTER, *["alive"] * bool(agents)}
    if first.layout is None and first.episode is None:  # Else they are just further columns.
        names |= {"env_id", STARTS}
    tables, sizes, start = Tables(naming, allow_pickle, names), [], 0
    seams: list[int] = []
    pieces: dict[str, list[tuple[Array, Array]]] = defaultdict(list)
    numbers: dict[str, dict[Hashable, int]] = {name: {} for name in (*IDS, "env_id")}
    with progress("Finding episodes", None) as bar:
        for batch in source.batches(naming.wanted(names)):
            if agents and (batch.agents or agents) != agents:
                raise ValueError(f"it has the agents {agents}, and later {batch.agents}")
            for _, table, rows in tables(batch):
                rows += start
                for name, own in _keys_of(table, len(rows), batch.episode, agents).items():
                    values = codes_of(name, own, numbers[name]) if name in numbers else own
                    pieces[name].append((rows, values))
            seams += [start] * batch.is_seam
            size = rows_per_block(batch.row_bytes)
            sizes += [(min(size, left), batch.row_bytes) for left in range(batch.rows, 0, -size)]
            start += batch.rows
            bar.update(batch.rows)
    for name in numbers.keys() - OPTIONAL_IDS:
        if any(own is None or own != own for own in numbers[name]):
            raise missing_values(name)
    if list(numbers["agent_id"]) == [None]:
        del pieces["agent_id"]
    keys = {name: _joined(name, own, start, first) for name, own in pieces.items()}
    if seams:
        keys[SEAMS] = np.bincount(seams, minlength=start).cumsum()
    return {name: own for name, own in keys.items() if own is not None}, np.array(sizes)


def _keys_of(table: Data, rows: int, episode: int | None, agents: Any) -> Data:
    if agents:
        table = agent_axis.env_keys(table, agents)
        if episode is not None:  # Its agents may all end, and others join.
            table = {name: own for name, own in table.items() if name not in FLAGS}
    keys = checked(table)
    if STARTS in keys:
        keys[STARTS] = flags(STARTS, keys[STARTS])
    if episode is not None:  # The same id in two episodes' dicts does not make them one.
        ids: dict[Hashable, int] = {}
        codes = codes_of("eps_id", keys.get("eps_id", np.zeros(rows, int)), ids)
        keys["eps_id"] = nests.objects([(episode, own) for own in ids])[codes]
    return keys


def _joined(name: str, pieces: list[tuple[Array, Array]], rows: int, first: Batch) -> Array | None:
    """One key from (rows, values) pairs. In a batch buffer's export, some policies may lack it."""
    if sum(len(places) for places, _ in pieces) < rows:
        if first.layout is None and name not in OPTIONAL_IDS:
            raise missing_values(name)
        if name in ("eps_id", *TIMES, LAST):
            return None
    values = np.full(rows, -1 if name in IDS else 0, pieces[0][1].dtype)
    for places, own in pieces:
        values[as_index(places)] = own
    return values
