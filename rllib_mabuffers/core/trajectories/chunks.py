"""Episode chunks as plain arrays, and their n-step transitions without storing them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..columns.schema import Schema
from ..common.nests import PRIVATE, Array, Data, join, map_leaves, select
from . import kernels
from .links import NEXT, TERMINATED, TRUNCATED
from .observations import continues

__all__ = ["PRIORITY", "TERMINATED", "TRUNCATED", "AgentSteps", "EpisodeChunk", "TransitionStream"]

PRIORITY = PRIVATE + "priority"
"""A column of an agent's steps that gives their priorities, and is not stored with them."""


class AgentSteps(NamedTuple):
    """One agent's consecutive steps. It may have none, and only say how the agent ended."""

    group: Hashable
    agent: Hashable
    t_started: int
    """How many steps the agent had made in its episode before these."""
    rows: int
    data: Data
    end: Data
    """One row with the observation, and any infos, after the last step."""
    terminated: bool
    truncated: bool
    env_steps: Array
    """For each row, the chunk's env step in which it was completed."""
    spaces: tuple[Any, Any]
    """The observation and action space, each None if it is unknown."""
    is_unbroken: bool = False
    """Whether the steps are known to go on from the observation on which the agent's last ended."""

    @property
    def ending(self) -> int:
        return TERMINATED * self.terminated + TRUNCATED * self.truncated

    def with_end(self, name: str) -> Any:
        """A column with one more row: its value after the last step."""
        return map_leaves(_joined, self.data[name], self.end[name])


class EpisodeChunk(NamedTuple):
    """Consecutive env steps of one episode. It may still refer to the caller's arrays."""

    episode: Hashable
    steps: int
    done: bool
    terminated: bool
    agents: list[AgentSteps]
    is_late: bool = False
    """Whether the episode had steps before its first chunk, though no agent's count may show it."""

    def env_steps(self) -> int:
        return self.steps

    def agent_steps(self) -> int:
        return sum(own.rows for own in self.agents)


class Transitions(NamedTuple):
    """Consecutive transitions of one agent."""

    group: Hashable
    observations: Any
    actions: Any
    returns: Array
    next_observations: Any
    horizons: Array
    terminated: Array


class _Waiting(NamedTuple):
    """An agent's steps that are not transitions yet, with one more observation than steps."""

    group: Hashable
    next_t: int
    observations: Any
    actions: Any
    rewards: Array

    def after(self, earlier: "_Waiting") -> "_Waiting":
        old = select(earlier.observations, slice(-1)), earlier.actions, earlier.rewards
        return _Waiting(*self[:2], *map_leaves(_joined, old, tuple(self[2:])))

    def without_first(self, count: int) -> "_Waiting":
        return _Waiting(*self[:2], *select(tuple(self[2:]), slice(count, None)))


class TransitionStream:
    """Every step becomes one transition, which spans `n_step` steps unless its run ends sooner.

    A transition that reaches a chunk's last observation is held back until the episode's next
    chunk. That chunk may have no step, and only say that the agent has ended.

    Args:
        horizon_of: Gives a group's `n_step` and `gamma`.
    """

    def __init__(self, schema: Schema, horizon_of: Callable[[Hashable], tuple[int, float]]) -> None:
        self._schema, self._horizon_of = schema, horizon_of
        self._waiting: dict[tuple[Hashable, Hashable], _Waiting] = {}

    def advance(self, chunks: Sequence[EpisodeChunk]) -> Iterator[Transitions]:
        """Yield the transitions that `chunks` complete.

        If an episode has no chunk in this call, its held-back steps are yielded too, with the
        returns that they have so far.
        """
        for chunk in chunks:
            for steps in chunk.agents:
                yield from self._advance_agent(chunk, steps)
        ongoing = {chunk.episode for chunk in chunks if not chunk.done}
        terminated = {chunk.episode for chunk in chunks if chunk.terminated}
        for key in [key for key in self._waiting if key[0] not in ongoing]:
            run = self._waiting.pop(key)
            yield self._first(run, len(run.rewards), key[0] in terminated)

    def _advance_agent(self, chunk: EpisodeChunk, steps: AgentSteps) -> Iterator[Transitions]:
        key, schema = (chunk.episode, steps.agent), self._schema
        run = earlier = self._waiting.pop(key, None)
        if steps.rows:
            seen = steps.with_end(schema.observation)
            columns = seen, steps.data[schema.action], steps.data[schema.reward]
            run = _Waiting(steps.group, steps.t_started + steps.rows, *columns)
            if earlier is not None:
                last = select(earlier.observations, slice(-1, None))
                if continues(steps.t_started - earlier.next_t, last, seen, steps.spaces[0]):
                    run = run.after(earlier)
                else:
                    yield self._first(earlier, len(earlier.rewards), False)
        if run is None:
            return
        held_back = 0 if steps.ending or chunk.done else self._horizon_of(run.group)[0]
        count = max(0, len(run.rewards) - held_back)
        if count:
            yield self._first(run, count, steps.terminated if steps.ending else chunk.terminated)
        if count < len(run.rewards):
            self._waiting[key] = run.without_first(count)

    def _first(self, run: _Waiting, count: int, terminated: bool) -> Transitions:
        """The first `count` transitions of `run`."""
        starts, (n_step, gamma) = np.arange(count), self._horizon_of(run.group)
        links = np.ones((len(run.rewards), NEXT + 1), np.int32)
        links[-1:, NEXT] = 0
        returns, horizons, after = kernels.n_step_returns(
            links, run.rewards.copy(), starts, np.full(count, n_step), float(gamma)
        )
        observations, actions = select((run.observations, run.actions), slice(count))
        following, ended = select(run.observations, starts + horizons), (after < 0) & terminated
        return Transitions(run.group, observations, actions, returns, following, horizons, ended)


def _joined(earlier: Array, later: Array) -> Array:
    return join([earlier, later])
