"""Reads a team's arrays, whose rows are env steps and whose second axis is the agents."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from ..core import Array, Data, chunks, nests
from .naming import FLAGS, FOLLOWS_RESET, IDS, LAST, STARTS
from .order import STEP_COUNTER, Marks
from .values import checked, flags

_OF_THE_ENV = {
    *IDS, "env_id", "env_step", STARTS, LAST, STEP_COUNTER, FOLLOWS_RESET,
    "state", "new_state", "infos", "new_infos", "priority", "batch_indexes", "weights",
}  # fmt: skip
_OF_EACH_AGENT = ("obs", "new_obs", "actions", "rewards", "alive")


def has_agent_axis(table: Data) -> bool:
    rewards = table["rewards"]
    return "agent_id" not in table and (isinstance(rewards, dict) or rewards.ndim > 1)


def env_keys(table: Data, agents: Any) -> Data:
    """The ids and flags of the env steps. An episode ends where no agent goes on."""
    keys = {name: table[name] for name in table.keys() & _OF_THE_ENV}
    if isinstance(t := table.get("t"), np.ndarray) and t.ndim == 1:
        keys["t"] = t
    members = [member for _, member in _members(table, agents)]
    if names := {"terminateds", "truncateds"} & members[0].keys():
        alive = np.array([_alive(member) for member in members])
        ended = np.array([_endings(member) > 0 for member in members])
        done = alive.any(axis=0) & ~(alive & ~ended).any(axis=0)
        for name in names:
            keys[name] = done & (alive & [member[name] for member in members]).any(axis=0)
    return keys


def by_agent(table: Data, marks: Marks, agents: Any) -> Iterator[tuple[Data, Marks]]:
    """The rows in which each agent acts. `table` has whole episodes."""
    rows = len(marks.last)
    opens = np.append(True, marks.last[:-1])
    for agent, member in _members(table, agents):
        endings = np.broadcast_to(_endings(member), rows)
        had_ended = np.append(False, endings[:-1] > 0) & ~opens
        if "alive" not in member and (had_ended & (endings == 0)).any():
            raise ValueError(
                f"agent {agent!r} ends before its episode does, and its later rows could be steps "
                "or padding. Give 'alive', which marks the agents that act"
            )
        acts = _alive(member) & ~(had_ended & (endings > 0))  # The flag may stay set.
        if acts.any():
            last = marks.last | (endings > 0) | ~np.append(acts[1:], False)
            t = member.get("t", marks.t)
            if t is not None and np.ndim(table["t"]) == 1 and not isinstance(table["t"], dict):
                t = t * opens  # The env's count is not that of an agent that joins.
            endings = np.where(endings > 0, endings, marks.endings)
            member = {name: own for name, own in member.items() if name != "alive"}
            member["agent_id"] = nests.objects([agent]).repeat(rows)
            own_marks = Marks(last, endings, marks.episodes, t, np.arange(rows))
            yield nests.select(member, acts), own_marks.at(acts)


def _members(table: Data, agents: Any) -> Iterator[tuple[Hashable, Data]]:
    """Each agent's checked table. `agents` is a list, or has the lists of several teams."""
    teams = agents if isinstance(agents, Mapping) else {None: agents}
    for team, ids in teams.items():
        for slot, agent in enumerate(ids):
            member = {}
            for name, values in table.items():
                if name in _OF_THE_ENV:
                    member[name] = values
                elif team is None and isinstance(values, dict) and values.keys() == set(ids):
                    member[name] = values[agent]
                else:
                    values = (
                        values[team] if team is not None and isinstance(values, dict) else values
                    )
                    member[name] = _slot(name, values, slot, len(ids))
            yield agent, checked(member)


def _slot(name: str, values: Any, slot: int, count: int) -> Any:
    """One agent's values. An end flag or a further column may be the whole team's instead."""
    if all(leaf.shape[1:2] == (count,) for leaf in nests.leaves(values)):
        return nests.select(values, np.s_[:, slot])
    is_shared = name not in FLAGS or (type(values) is np.ndarray and values.size == len(values))
    if name in _OF_EACH_AGENT or not is_shared:
        raise ValueError(
            f"column {name!r} has rows of shape {nests.row_shape(values)}, expected an axis of "
            f"{count} agents first, or a dict with just the agents as its keys"
        )
    return values


def _alive(member: Data) -> Array:
    if "alive" in member:
        return flags("alive", member["alive"])
    return np.ones(len(next(nests.leaves(member))), bool)


def _endings(member: Data) -> Array:
    terminated, truncated = (member.get(name, False) for name in ("terminateds", "truncateds"))
    return np.asarray(terminated * chunks.TERMINATED + truncated * chunks.TRUNCATED)
