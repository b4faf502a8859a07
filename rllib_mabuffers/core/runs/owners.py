"""The agents that runs belong to."""

import bisect
from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from ..common.nests import Array

ROWS_ADDED, RUNS_ADDED, ROWS_EVICTED, RUNS_EVICTED, ROWS_SAMPLED, RUNS_HELD = range(6)
"""The columns of `Owners.counts`."""


class Owners:
    """Numbers the agents that have runs, and keeps their counters.

    An agent's number is freed for reuse once its last run is evicted.
    """

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        self.agents: list[Hashable] = []
        """The agent that each number stands for."""
        self.counts = np.zeros((0, RUNS_HELD + 1), np.int64)
        """A row for each number: the counts since the last `take_counts`, and the runs held."""
        self._free: list[int] = []

    def vacant(self, index: int) -> int:
        """The number for a new agent, if `index` other new agents come before it."""
        if index < len(self._free):
            return self._free[index]
        return len(self.agents) + index - len(self._free)

    def reserve(self, agents: int) -> None:
        """Make room for so many new agents."""
        if (needed := len(self.agents) + agents) > len(self.counts):
            self.counts = np.pad(self.counts, ((0, needed), (0, 0)))

    def admit(self, numbers: Mapping[Hashable, int]) -> None:
        """Take in new agents, under the numbers that `vacant` gave. `reserve` comes first."""
        self.agents += [None] * (len(numbers) - len(self._free))
        del self._free[: len(numbers)]
        for agent, number in numbers.items():
            self.agents[number], self.numbers[agent] = agent, number

    def forget_idle(self, numbers: Iterable[int]) -> None:
        """Free those of the distinct `numbers` whose agents have no run left."""
        for number in numbers:
            if not self.counts.item(number, RUNS_HELD):
                del self.numbers[self.agents[number]]
                self.agents[number], self.counts[number] = None, 0
                bisect.insort(self._free, number)

    def take_counts(self) -> dict[Hashable, list[int]]:
        """Each agent's counts. All but `RUNS_HELD` are then reset to 0."""
        numbers = list(self.numbers.values())
        counts = dict(zip(self.numbers, self.counts[numbers].tolist(), strict=True))
        self.counts[numbers, :RUNS_HELD] = 0
        return counts

    def restore(self, agents: list[Hashable], owners: Array) -> None:
        """Fill this new object from `agents`, given the number of each held run's owner."""
        runs = np.bincount(owners, minlength=len(agents)).tolist()
        self.agents = [agent if held else None for agent, held in zip(agents, runs, strict=True)]
        self.numbers = {agents[number]: number for number, held in enumerate(runs) if held}
        self._free = [number for number, held in enumerate(runs) if not held]
        self.counts = np.zeros((len(agents), RUNS_HELD + 1), np.int64)
        self.counts[:, RUNS_HELD] = runs
