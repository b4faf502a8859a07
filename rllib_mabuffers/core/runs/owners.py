"""The agents that runs belong to."""

import bisect
from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from ..common.nests import Array

ROWS_ADDED, RUNS_ADDED, ROWS_EVICTED, RUNS_EVICTED, ROWS_SAMPLED, RUNS_HELD = range(6)
"""The columns of `Owners.counts`."""


class Owners:
    """Gives each agent that has a run a small number, which is free again once it has none."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        self.agents: list[Hashable] = []
        """The agent that each number stands for."""
        self.counts = np.zeros((0, RUNS_HELD + 1), np.int64)
        """For each number, the runs held, and what has happened since `take_counts`."""
        self._free: list[int] = []

    def vacant(self, index: int) -> int:
        """The number that the `index`-th next agent will get."""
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
        """Each agent's counts. Those of what has happened start again from 0."""
        numbers = list(self.numbers.values())
        counts = dict(zip(self.numbers, self.counts[numbers].tolist(), strict=True))
        self.counts[numbers, :RUNS_HELD] = 0
        return counts

    def restore(self, agents: list[Hashable], owners: Array) -> None:
        """Fill this new register from `agents`, given the number of each held run's owner."""
        runs = np.bincount(owners, minlength=len(agents)).tolist()
        self.agents = [agent if held else None for agent, held in zip(agents, runs, strict=True)]
        self.numbers = {agents[number]: number for number, held in enumerate(runs) if held}
        self._free = [number for number, held in enumerate(runs) if not held]
        self.counts = np.zeros((len(agents), RUNS_HELD + 1), np.int64)
        self.counts[:, RUNS_HELD] = runs
