"""The argument `agents` of a joint sample."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ..core import options

Agents = Sequence[Hashable] | Mapping[Hashable, Sequence[Hashable]] | None
"""One list of agents, lists by the name of their group, or None for a sample with no agent axis."""


def parse_agents(agents: Any) -> Agents:
    """`agents` as a list of distinct ids, a dict of such lists, or None."""
    if isinstance(agents, Mapping) and agents:
        return {team: agent_list([] if own is None else own) or [] for team, own in agents.items()}
    return agent_list(agents)


def agent_list(agents: Any) -> list[Hashable] | None:
    """`agents` as a list of distinct ids, or None."""
    ids = options.optional_ids("agents", agents)
    if isinstance(agents, Mapping) or (ids is not None and not len(set(ids)) == len(ids) > 0):
        raise ValueError(f"agents must be a list of one or more distinct ids, got {agents!r}")
    return ids


def everyone(agents: Agents) -> list[Hashable]:
    """The agents of all groups."""
    lists = agents.values() if isinstance(agents, Mapping) else [agents or []]
    return [agent for own in lists for agent in own]


def teams_of(agents: Agents) -> Mapping[Hashable, Sequence[Hashable]]:
    return agents if isinstance(agents, Mapping) else {None: agents or [None]}
