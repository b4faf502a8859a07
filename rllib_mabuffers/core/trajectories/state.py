"""Stores once an env step the global state that each agent's observation or info has a copy of.

The states become the observations of the pseudo-agent `STATE`. In a Dict observation the member
stays, as an array of width 0. An info loses its entry.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from ..columns.schema import Schema
from ..common import nests
from ..common.nests import Array, Data, map_leaves, select
from ..store import STATE
from .chunks import AgentSteps, EpisodeChunk
from .links import LAST, NEXT, RUN, Runs
from .observations import same_rows
from .read import Reader


def with_state_apart(chunk: EpisodeChunk, key: Hashable, schema: Schema) -> EpisodeChunk:
    """`chunk` with its agents' copies of the state replaced by the steps of `STATE`."""
    name, acting = schema.observation, [steps for steps in chunk.agents if steps.rows]
    data, end, env_steps = Data(), Data(), np.arange(0)
    if acting:
        env_steps = np.unique(np.concatenate([steps.env_steps for steps in acting]))
        states = _agreed_states(acting, env_steps, key, schema)
        data, end = {name: select(states, slice(-1))}, {name: select(states, slice(-1, None))}
    shared = AgentSteps(
        STATE, STATE, 0, len(env_steps), data, end, False, chunk.done, env_steps, (None, None)
    )
    agents = [
        steps._replace(
            data=_stripped(steps.data, key, schema), end=_stripped(steps.end, key, schema)
        )
        for steps in chunk.agents
    ]
    return chunk._replace(agents=[*agents, shared])


class StateReader(Reader):
    """Puts the `states` back into the observations or infos that it reads."""

    def __init__(self, runs: Runs, states: Runs, key: Hashable) -> None:
        super().__init__(runs)
        self._states, self._key, self._name = states, key, self.rows.schema.observation

    def rows_at(self, positions: Array, names: Iterable[str]) -> Data:
        states = self._states.group.rows.read(self._state_rows(positions), [self._name])
        return self._with_states(super().rows_at(positions, names), states[self._name])

    def ends_at(self, slots: Array, names: Iterable[str]) -> Data:
        rows, name = self._states.group.rows, self._name
        before = self._state_rows(self.runs.about[slots, LAST])
        links = self._states.links[before % rows.size]
        later = rows.read(before + links[:, NEXT], [name])[name]
        ends = self._states.ends.read(links[:, RUN], [name])[name]
        states = map_leaves(lambda a, b: np.where(links[:, NEXT] == 0, b.T, a.T).T, later, ends)
        return self._with_states(super().ends_at(slots, names), states)

    def _state_rows(self, positions: Array) -> Array:
        return self._states.group.spans.bounds(self.runs.env_steps_at(positions))[0]

    def _with_states(self, data: Data, states: Any) -> Data:
        observations = data.get(self._name)
        if isinstance(observations, dict) and self._key in observations:
            observations[self._key] = states
        elif (infos := data.get(self.rows.schema.infos)) is not None:
            for info, state in zip(infos, nests.unbatched(states), strict=True):
                info[self._key] = state
        return data


def _agreed_states(
    agents: list[AgentSteps], env_steps: Array, key: Hashable, schema: Schema
) -> Any:
    """The state before each of `env_steps`, and after the last one.

    An agent that ends may get a made-up last observation, so that is neither checked nor preferred.
    """
    copies, places, owners = [], [], []
    for steps in agents:
        taken = env_steps.searchsorted(steps.env_steps)
        copies.append(_states_in(steps.data, steps, key, schema))
        if not steps.ending:
            copies.append(_states_in(steps.end, steps, key, schema))
            taken = np.append(taken, taken[-1] + 1)
        places.append(taken)
        owners += [steps.agent] * len(taken)
    if not any(taken[-1] == len(env_steps) for taken in places):
        last = [steps for steps in agents if steps.env_steps[-1] == env_steps[-1]]
        copies.append(_last_state(last, key, schema))
        places.append(np.array([len(env_steps)]))
        owners.append(last[0].agent)
    every = schema.merge([({str(key): copy}, 0) for copy in copies])[str(key)]
    _, first, index = np.unique(np.concatenate(places), return_index=True, return_inverse=True)
    if not (same := same_rows(select(every, first[index]), every)).all():
        wrong = same.argmin()
        raise ValueError(
            f"the agents {owners[first[index[wrong]]]!r} and {owners[wrong]!r} disagree on the "
            f"state under {key!r}; state_key is for a state that all agents share in an env step"
        )
    return select(every, first)


def _last_state(ending: list[AgentSteps], key: Hashable, schema: Schema) -> Any:
    """The state after a step in which all agents end: a new one if any of them has that."""
    before = select(_states_in(ending[0].data, ending[0], key, schema), slice(-1, None))
    for steps in sorted(ending, key=lambda steps: steps.terminated):
        if _in_observation(steps.end, key, schema) or _in_infos(steps.end, key, schema):
            state = _states_in(steps.end, steps, key, schema)
            if not same_rows(before, state).all():
                return state
    return before


def _in_observation(data: Data, key: Hashable, schema: Schema) -> bool:
    return isinstance(data.get(schema.observation), dict) and key in data[schema.observation]


def _in_infos(data: Data, key: Hashable, schema: Schema) -> bool:
    return all(isinstance(info, Mapping) and key in info for info in data[schema.infos])


def _states_in(data: Data, steps: AgentSteps, key: Hashable, schema: Schema) -> Any:
    if _in_observation(data, key, schema):
        states = data[schema.observation][key]
    elif _in_infos(data, key, schema):
        rows = [nests.as_values(info[key]) for info in data[schema.infos]]
        states = schema.merge([({str(key): select(row, None)}, 1) for row in rows])[str(key)]
    else:
        raise ValueError(
            f"state_key={key!r} is in neither the observations of agent {steps.agent!r} nor all "
            "its infos, those of the reset included"
        )
    if any(leaf.dtype.hasobject for leaf in nests.leaves(states)):
        raise ValueError(
            f"the state under {key!r} must be an array of one shape, or a nest of them"
        )
    return states


def _stripped(data: Data, key: Hashable, schema: Schema) -> Data:
    if not data:
        return data
    infos = data[schema.infos]
    if _in_observation(data, key, schema):
        observations = data[schema.observation] | {key: np.empty((len(infos), 0), bool)}
        return data | {schema.observation: observations}
    kept = [{name: value for name, value in (info or {}).items() if name != key} for info in infos]
    return data | {schema.infos: nests.objects(kept)}
