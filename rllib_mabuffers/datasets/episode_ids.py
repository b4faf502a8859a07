"""Works out which rows of a flat table belong to one agent's episode, and their order."""

from collections.abc import Hashable

import numpy as np

from ..core import Array, Data, nests
from .dataset import scalars

KEYS = ("eps_id", "module_id", "agent_id", "agent_index")
TIMES = ("t", "env_step")
NUMBER = nests.PRIVATE + "episode"
"""The column for `episode_numbers`, where a reader has split the rows of episodes over tables."""


def times_in(table: Data) -> Data:
    """The checked columns that count steps."""
    times = {name: scalars(name, table[name]) for name in TIMES if name in table}
    for name, values in times.items():
        if not (np.all(values % 1 == 0) and values.min() >= 0):
            raise ValueError(f"column {name!r} must have whole numbers from 0 on")
    return {name: values.astype(np.int64) for name, values in times.items()}


def episode_numbers(table: Data) -> Array:
    """A number for each row's episode, in order of first appearance.

    An id that has the same step of an agent twice stands for several episodes, as when two exports
    are joined. Each stretch of adjacent rows is then an episode, as long as time does not go back.
    """
    if NUMBER in table:
        return np.asarray(table[NUMBER])
    codes, times = codes_of(table["eps_id"]), list(times_in(table).values())
    keys = [codes, *(codes_of(table[name]) for name in KEYS[1:] if name in table)]
    if not any(_has_repeats([*keys, time]) for time in times):
        return codes
    starts = (np.diff(codes) != 0) | (np.diff(times[-1]) < 0)
    return np.append(0, starts.cumsum())


def codes_of(ids: Array) -> Array:
    """A number for each distinct id, in order of first appearance."""
    changes = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
    seen: dict[Hashable, int] = {}
    codes = [seen.setdefault(own, len(seen)) for own in ids[changes].tolist()]
    return np.repeat(codes, np.diff(changes, append=len(ids)))


def _has_repeats(columns: list[Array]) -> bool:
    order = np.lexsort(columns)
    return not np.any([np.diff(column[order]) for column in columns], axis=0).all()
