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
        self.groups: dict[Hashable, list[Hashable]] = {}
        """The groups in which each agent has had a run since it got its number."""
        self.counts = np.zeros((0, RUNS_HELD + 1), np.int64)
        """A row for each number: the counts since the last `take_counts`, and the runs held."""
        self._free: list[int] = []

    def vacant(self, index: int) -> int:
        """The number for a new agent, if `index` other new agents come before it."""
        if index < len(self._free):
            return self._free[index]
        return len(self.agents) + index - len(self._free)

    def reserve(self, new: "NewOwners") -> None:
        """Make room for new agents."""
        if (needed := len(self.agents) + len(new.numbers)) > len(self.counts):
            self.counts = np.pad(self.counts, ((0, needed), (0, 0)))

    def admit(self, new: "NewOwners") -> None:
        """Take in new agents. `reserve` comes first."""
        numbers = new.numbers
        for agent, group in new.memberships:
            self.groups.setdefault(agent, []).append(group)
        self.agents += [None] * (len(numbers) - len(self._free))
        del self._free[: len(numbers)]
        for agent, number in numbers.items():
            self.agents[number], self.numbers[agent] = agent, number

    def forget_idle(self, numbers: Iterable[int]) -> None:
        """Free those of the distinct `numbers` whose agents have no run left."""
        for number in numbers:
            if not self.counts.item(number, RUNS_HELD):
                del self.numbers[self.agents[number]], self.groups[self.agents[number]]
                self.agents[number], self.counts[number] = None, 0
                bisect.insort(self._free, number)

    def take_counts(self) -> dict[Hashable, list[int]]:
        """Each agent's counts. All but `RUNS_HELD` are then reset to 0."""
        numbers = list(self.numbers.values())
        counts = dict(zip(self.numbers, self.counts[numbers].tolist(), strict=True))
        self.counts[numbers, :RUNS_HELD] = 0
        return counts

    def restore(self, agents: list[Hashable], by_group: Mapping[Hashable, Array]) -> None:
        """Fill this new object from `agents`, given the number of each held run's owner."""
        for group, numbers in by_group.items():
            for number in np.unique(numbers).tolist():
                self.groups.setdefault(agents[number], []).append(group)
        owners = np.concatenate([np.empty(0, np.int64), *by_group.values()])
        runs = np.bincount(owners, minlength=len(agents)).tolist()
        self.agents = [agent if held else None for agent, held in zip(agents, runs, strict=True)]
        self.numbers = {agents[number]: number for number, held in enumerate(runs) if held}
        self._free = [number for number, held in enumerate(runs) if not held]
        self.counts = np.zeros((len(agents), RUNS_HELD + 1), np.int64)
        self.counts[:, RUNS_HELD] = runs


class NewOwners:
    """What an add will change in `owners`, which is only read."""

    def __init__(self, owners: Owners) -> None:
        self.numbers: dict[Hashable, int] = {}
        self.memberships: dict[tuple[Hashable, Hashable], None] = {}
        """The (agent, group) pairs that are new."""
        self._owners = owners

    def number(self, agent: Hashable, group: Hashable) -> int:
        """The number of an agent that is about to get rows in `group`."""
        owners = self._owners
        if group not in owners.groups.get(agent, ()):
            self.memberships[agent, group] = None
        if agent in owners.numbers:
            return owners.numbers[agent]
        return self.numbers.setdefault(agent, owners.vacant(len(self.numbers)))
