"""What a buffer holds, as flat rows: one for each agent's step."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ..core import Array, Data, Table, Trajectories, chunks, nests
from . import dataset
from .naming import FOLLOWS_RESET

UNKNOWN = np.dtype("V1")
"""The dtype of a column whose values are all missing."""


class ModuleRows(NamedTuple):
    module: Hashable
    table: Data
    """Every column except `module_id`."""
    places: Array
    """The rows of a block's modules are merged in the order of these numbers."""


class Contents(NamedTuple):
    """It refers to live storage, so use it under the buffer's lock."""

    layouts: dict[Hashable, Data]
    """Each module's columns, without rows."""
    agents: list[Hashable] | None
    """All that `agent_id` holds, if that is a column of objects."""
    rows: int
    blocks: Iterator[list[ModuleRows]]
    has_rllib_actions: bool


def rows_per_block(layouts: dict[Hashable, Data]) -> int:
    leaves = (leaf for table in layouts.values() for leaf in nests.leaves(table))
    return dataset.rows_per_block(sum(a.itemsize * math.prod(a.shape[1:]) for a in leaves))


def has_unit_actions(table: Table) -> bool:
    """Whether all continuous actions lie in [-1, 1], as those that RLlib's modules give do."""
    for key, layout in table.layout().items():
        held, size = table.positions(key), rows_per_block({key: layout})
        for start in held[::size] if "actions" in layout else ():
            rows = table.read_rows(key, np.arange(start, min(start + size, held.stop)), ["actions"])
            if any(leaf.dtype.kind == "f" and (abs(leaf) > 1).any() for leaf in nests.leaves(rows)):
                return False
    return True


def end_flags(endings: Array) -> Data:
    return {
        "terminateds": endings & chunks.TERMINATED > 0,
        "truncateds": endings & chunks.TRUNCATED > 0,
    }


def step_rows(trajectories: Trajectories, ids: Array) -> list[ModuleRows]:
    """Each group's flat rows in the env steps `ids`."""
    sample, found = trajectories.read_steps(ids), []
    has_teams = any(agent is not None for agent in trajectories.held_agents)
    of_teams = {FOLLOWS_RESET: trajectories.episodes.follow_resets(ids)} if has_teams else {}
    for key, part in sample.parts.items():
        places = sample.for_rows(key, np.arange(len(ids)))
        identities = {
            "eps_id": part.episodes,
            "t": part.t,
            "env_step": ids[places],
            "agent_id": part.agents,
            "priority": trajectories.table.priorities_of(part.ids, key),
            "batch_indexes": part.ids,
            **nests.select(of_teams, places),
        }
        following = {f"new_{name}": values for name, values in part.following.items()}
        table = identities | part.data | following | end_flags(part.endings) | identities
        found.append(ModuleRows(key, table, places))
    return found


def step_contents(
    trajectories: Trajectories, flat_rows: Callable[[Array], list[ModuleRows]], for_rllib: bool
) -> Contents:
    """Episode by episode. `flat_rows` is `step_rows` with a front's names."""
    table, (order, _) = trajectories.table, trajectories.episodes.in_order()
    layouts = {rows.module: rows.table for rows in flat_rows(np.empty(0, np.int64))}
    rows = sum(len(table.positions(key)) for key in trajectories.held_groups)
    steps = max(1, rows_per_block(layouts) * len(layouts) * len(order) // max(1, rows))
    ids = (
        order[n : n + steps].astype(np.int64) + table.ids.start for n in range(0, len(order), steps)
    )
    blocks = ([rows for rows in flat_rows(block) if len(rows.places)] for block in ids)
    is_scaled = for_rllib and has_unit_actions(table)
    return Contents(layouts, trajectories.held_agents, rows, blocks, is_scaled)


def have_same_steps(first: Trajectories, second: Trajectories) -> bool:
    """Whether both hold the same observations, actions, rewards and ends of episodes."""

    def values(trajectories: Trajectories, ids: Array) -> Iterator[Array]:
        for part in trajectories.read_steps(ids).parts.values():
            stored = map(part.data.get, ("obs", "actions", "rewards"))
            yield from nests.leaves((*stored, part.following["obs"], part.endings))

    ids = first.table.ids
    if ids != second.table.ids or first.held_groups != second.held_groups:
        return False
    size = rows_per_block(first.table.layout())
    blocks = (np.arange(start, min(start + size, ids.stop)) for start in ids[::size])
    pairs = (itertools.zip_longest(values(first, block), values(second, block)) for block in blocks)
    return all(np.array_equal(*pair) for pair in itertools.chain.from_iterable(pairs))


def merged_order(block: list[ModuleRows]) -> Array:
    return np.concatenate([own.places for own in block]).argsort(kind="stable")
