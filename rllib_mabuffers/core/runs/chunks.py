"""The input of `Trajectories.add`: episode chunks, split by agent."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from ..common.nests import PRIVATE, Array, Data

TERMINATED, TRUNCATED = 1, 2
"""The bits of an ending, as a run stores it. A run that has not ended has neither."""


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

    @property
    def ending(self) -> int:
        return TERMINATED * self.terminated + TRUNCATED * self.truncated


class EpisodeChunk(NamedTuple):
    """Consecutive env steps of one episode. It may still refer to the caller's arrays."""

    episode: Hashable
    steps: int
    done: bool
    terminated: bool
    agents: list[AgentSteps]


class WholeRuns(NamedTuple):
    """Whole episodes of a single agent, end to end. It may still refer to the caller's arrays."""

    data: Data
    end: Data
    """For each episode, the observation and any infos after its last step."""
    lengths: Array
    t_started: Array
    endings: Array
    unfinished: Array
    """Which episodes had not ended when they were recorded. They never count as whole."""
    priorities: Array | None
    """One for each row."""


def imported_id(number: int) -> Hashable:
    """An id for the episode with this number, which no later chunk will continue."""
    return PRIVATE + "imported", number
