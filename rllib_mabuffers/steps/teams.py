"""Reads one step of envs with several agents, from dicts by agent or arrays with an agent axis."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..core import Array, Data, LaneRows, Trajectories, VectorStep, nests
from .values import SCHEMA, ValueReader, endings, lane_rows

_ALL = "__all__"
_NOT_IN_FORM = ("rewards", "new_obs", "state", "new_state", "infos")
_OBSERVATIONS = ("obs", "new_obs")
"""PettingZoo allows further keys in these, such as "common"."""


class Grouping:
    """Sorts agents into groups whose columns are alike. A group is named after its first agent."""

    def __init__(self, trajectories: Trajectories) -> None:
        self._trajectories = trajectories
        self._forms: dict[Hashable, Any] = {}
        self._new: dict[Hashable, Hashable] = {}

    def group_of(self, agent: Hashable, columns: Callable[[], Data]) -> Hashable:
        """`columns` gives some of the agent's rows, and is called only if the agent is new."""
        if known := self._trajectories.groups_of(agent):
            return known[0]
        if agent not in self._new:
            if not self._forms:
                layout = self._trajectories.table.layout()
                self._forms = {key: _form(own) for key, own in layout.items() if "actions" in own}
            form = _form(columns())
            self._new[agent] = next((key for key, own in self._forms.items() if own == form), agent)
            self._forms.setdefault(self._new[agent], form)
        return self._new[agent]


class TeamStep:
    """The per-agent arguments of one `add`, checked and sorted into groups of like agents.

    Args:
        ended: By env and agent, whether the agent has ended in an episode that goes on.
    """

    def __init__(
        self, values: ValueReader, agents: Sequence[Hashable],
        trajectories: Trajectories, ended: Array,
    ) -> None:  # fmt: skip
        self._values, self._agents, self._trajectories = values, agents, trajectories
        self._places, self._ended = {agent: place for place, agent in enumerate(agents)}, ended

    def read(
        self, columns: Data, terminateds: Any, truncateds: Any, alive: Any, resets_at_once: bool
    ) -> VectorStep:
        """`columns` includes `new_obs`."""
        acts = self._acting(columns["actions"], alive)
        ends, joiners = self._endings(terminateds, truncateds, acts), None
        done = ends.any(axis=1) & ~(acts & (ends == 0)).any(axis=1)
        obs, new_obs = columns["obs"], columns["new_obs"]
        if done.any() and self._is_by_agent("new_obs", new_obs):
            if not resets_at_once and alive is None:  # Otherwise it has padded slots.
                joiners = done[:, None] & (ends == 0) & [agent in new_obs for agent in self._agents]
                done &= ~joiners.any(axis=1)
            elif resets_at_once and done.all() and self._is_by_agent("obs", obs):
                # The next episode may lack some agents, whose final observations take these places.
                columns = columns | {"new_obs": {**obs, **new_obs}}
        step = VectorStep(self._rows(columns, acts), ends, done.view(np.uint8), None, joiners)
        if idlers := self._rewarded_idlers(columns["rewards"], acts, ends):
            problem = "got a reward but have no action, so it is not stored"
            self._trajectories.factory.warn("idle", f"The agents {idlers} {problem}.")
        return step

    def _acting(self, actions: Any, alive: Any) -> Array:
        """By env and agent, whether the agent has an action."""
        acts = np.ones(self._ended.shape, bool)
        if self._is_by_agent("actions", actions):
            acts[:, [agent not in actions for agent in self._agents]] = False
        return acts if alive is None else acts & self._flags("alive", alive, acts)[0]

    def _endings(self, terminateds: Any, truncateds: Any, acts: Array) -> Array:
        """The ending bits by env and agent. The team's flags are for agents without their own."""
        terminated, all_terminated = self._flags("terminateds", terminateds, acts)
        truncated, all_truncated = self._flags("truncateds", truncateds, acts)
        bits = endings(terminated, truncated)
        return np.where(bits, bits, endings(all_terminated, all_truncated)[:, None])

    def _rewarded_idlers(self, rewards: Any, acts: Array, ends: Array) -> list[Hashable]:
        """The agents that get a reward but no row."""
        idle = ~acts | (self._ended & (ends > 0))
        if not idle.any():
            return []
        if not self._is_by_agent("rewards", rewards):
            idle &= self._values.column("rewards", rewards, len(self._agents)) != 0
            return [self._agents[place] for place in _in_any_env(idle)]
        return [
            agent
            for agent in rewards
            if self._of("rewards", rewards, agent)[idle[:, self._places[agent]]].any()
        ]

    def _rows(self, columns: Data, acts: Array) -> dict[Hashable, LaneRows]:
        """The rows of the agents that act, by group."""
        places = _in_any_env(acts)
        read = {name: self._column(name, raw, places) for name, raw in columns.items()}
        by_group = {}
        for group, members in self._groups(read, places).items():
            data = {name: self._stacked(name, values, members) for name, values in read.items()}
            chosen = self._trajectories.step_writer.lanes_of(members, len(acts))
            if not (kept := acts[:, members].ravel()).all():
                chosen, data = chosen[kept], nests.select(data, kept)
            by_group[group] = lane_rows(chosen, data)
        return by_group

    def _is_by_agent(self, name: str, raw: Any) -> bool:
        """Whether `raw` is a dict by agent, and not an array or a Dict space's arrays."""
        if not isinstance(raw, Mapping):
            return False
        strangers = [key for key in raw if key not in self._places and key != _ALL]
        if name in _OBSERVATIONS and len(strangers) < len(raw):
            return True
        if strangers and (len(strangers) < len(raw) or not self._has_agent_axis(name, raw)):
            raise ValueError(f"{name} has the unknown agents {strangers}; agents={self._agents}")
        return not strangers

    def _has_agent_axis(self, name: str, raw: Any) -> bool:
        try:
            self._values.column(name, raw, len(self._agents))
        except ValueError:
            return False
        return True

    def _flags(self, name: str, raw: Any, acts: Array) -> tuple[Array, Array]:
        """The agents' own flags, and the team's."""
        by_agent, team = np.zeros(acts.shape, bool), np.zeros(len(acts), bool)
        if not isinstance(raw, Mapping):
            if name == "alive" or self._values.has_agent_axis(raw):
                return self._values.flags(name, raw, len(self._agents)), team
            return by_agent, self._values.flags(name, raw)
        self._is_by_agent(name, raw)
        for agent, value in raw.items():
            flags = self._values.flags(f"{name} of agent {agent!r}", value)
            (team if agent == _ALL else by_agent[:, self._places[agent]])[:] = flags
        if _ALL not in raw and name != "alive":
            for place in _in_any_env(acts):
                self._require(name, raw, self._agents[place])
        return by_agent, team

    def _column(self, name: str, raw: Any, places: list[int]) -> Any:
        """A list of the acting agents' values by place, or arrays with an agent axis."""
        if not self._is_by_agent(name, raw):
            return self._values.column(name, raw, len(self._agents))
        if _ALL in raw and name not in _OBSERVATIONS:
            raise ValueError(
                f"{name} has the key '__all__', which only end flags can have. Give each agent its "
                "own value, with the team's added to it if it should count"
            )
        values = [None] * len(self._agents)
        for place in places:
            self._require(name, raw, self._agents[place])
            values[place] = self._of(name, raw, self._agents[place])
        return values

    def _of(self, name: str, raw: Mapping[Hashable, Any], agent: Hashable) -> Any:
        return self._values.column(name, raw[agent], None, f" of agent {agent!r}")

    def _require(self, name: str, raw: Mapping[Hashable, Any], agent: Hashable) -> None:
        if agent not in raw:
            raise ValueError(f"{name} has no value for agent {agent!r}, which has an action")

    def _groups(self, read: Data, places: list[int]) -> dict[Hashable, list[int]]:
        """The places of the acting agents by group."""
        groups: dict[Hashable, list[int]] = {}
        grouping = Grouping(self._trajectories)
        for place in places:
            columns = functools.partial(_at, read, place)
            groups.setdefault(grouping.group_of(self._agents[place], columns), []).append(place)
        return groups

    def _stacked(self, name: str, values: Any, places: list[int]) -> Any:
        """The values of the agents at `places`, as rows env by env."""
        envs = len(self._ended)
        if isinstance(values, list):
            try:
                rows = SCHEMA.merge([({name: values[place]}, envs) for place in places])[name]
            except ValueError as error:
                shapes = {self._agents[place]: nests.row_shape(values[place]) for place in places}
                raise ValueError(f"{error}; the shapes by agent are {shapes}") from None
            order = np.arange(envs * len(places)).reshape(len(places), envs).T.ravel()
            return rows if envs == 1 else nests.select(rows, order)
        if len(places) < len(self._agents):
            values = nests.select(values, np.s_[:, places])
        rows = envs * len(places)
        return nests.map_leaves(lambda leaf: leaf.reshape(rows, *leaf.shape[2:]), values)


def _in_any_env(marked: Array) -> list[int]:
    """The places of the agents that are marked in at least one env."""
    return list(np.flatnonzero(marked.any(axis=0)).tolist())


def _at(read: Data, place: int) -> Data:
    return {
        name: values[place] if isinstance(values, list) else nests.select(values, np.s_[:, place])
        for name, values in read.items()
    }


def _form(data: Data) -> Any:
    """What agents must have in common to share columns."""
    names = (name for name in data if name not in _NOT_IN_FORM and name[0] != "@")
    return nests.map_leaves(lambda a: [a.shape[1:], a.dtype.str], {n: data[n] for n in names})
