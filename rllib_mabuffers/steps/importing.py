"""Gives the runs of a data set the columns and groups of a `StepReplay`."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..core import Array, Trajectories, nests
from ..datasets.cutting import FlatRuns
from ..trajectory_backend import others_than
from .teams import Grouping
from .values import GROUP, check_name, check_state


class Translator:
    """Translates the runs of one import, or refuses them.

    Args:
        keeps_infos: The buffer has hindsight, whose functions get the infos.
        takes_turns: The buffer has each agent's own states, since each sees its own turns.
    """

    def __init__(
        self, trajectories: Trajectories, agents: list[Hashable] | None,
        keeps_infos: bool, takes_turns: bool,
    ) -> None:  # fmt: skip
        self._trajectories, self._agents = trajectories, agents
        self._keeps_infos, self._takes_turns = keeps_infos, takes_turns
        self._grouping, self._has_state = Grouping(trajectories), set[bool]()

    def __call__(self, runs: FlatRuns) -> FlatRuns:
        agents = [] if runs.agents is None else runs.agents.tolist()
        self._check_agents(agents)
        data, end = dict(runs.data), dict(runs.end)
        infos, last_infos = data.pop("infos", None), end.pop("infos", None)
        for name in data.keys() - {"obs", "actions", "rewards"}:
            check_name(name)
        if self._keeps_infos and infos is not None:
            data["infos"] = infos if last_infos is None else _after(infos, last_infos, runs.lengths)
        if self._takes_turns:
            data.pop("agent", None)  # It is an index, and `agent_id` has said whose the run is.
            if "state" in end:
                data["new_state"] = _after(data["state"], end.pop("state"), runs.lengths)
        check_state(self._trajectories, "state" in end)
        self._has_state.add("state" in end)
        if len(self._has_state) > 1:
            raise ValueError("state and new_state must come with all steps or none")
        groups = [self._grouping.group_of(agent, lambda: data) for agent in agents] or [GROUP]
        modules = nests.objects(groups).repeat(1 if agents else len(runs.lengths))
        return runs._replace(data=data, end=end, modules=modules)

    def _check_agents(self, agents: list[Hashable]) -> None:
        if strangers := others_than(self._agents or (), agents):
            raise ValueError(
                f"it has steps of agent {strangers[0]!r}, but this buffer has agents={self._agents}"
            )
        if self._agents and not agents:
            raise ValueError(
                f"this buffer has agents={self._agents}, but the data set has no column "
                "'agent_id', and its rewards have no agent axis"
            )


def _after(before: Any, last: Any, lengths: Array) -> Any:
    """For runs that lie end to end, the value after each step, from those before and the last."""
    shifted = nests.map_leaves(lambda leaf: np.roll(leaf, -1, axis=0), before)
    return nests.overlaid(shifted, lengths.cumsum() - 1, last)
