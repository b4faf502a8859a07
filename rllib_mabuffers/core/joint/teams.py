"""Teams: the agents that a joint sample has slots for, and where their rows are."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..columns.column import NO_SLOTS
from ..common.nests import PRIVATE, Array, Data, map_leaves, same_types
from ..items.group import Group
from ..runs.links import ABOUT, LINKS, OWNER, RUN, Runs
from ..runs.owners import Owners
from ..runs.starts import rows_in


class TeamSample(NamedTuple):
    """One team's part of a joint sample. The leading axes are (entry, slot) or (entry, step, slot).

    Values are blank where the slot's agent has no row.
    """

    data: Data
    """The stored columns. A sequence's observations have one step more than its other columns."""
    alive: Array
    endings: Array
    """The `TERMINATED` and `TRUNCATED` bits."""
    next_observations: Any = None
    """Only for transitions, as are `horizons`."""
    horizons: Any = None
    acts_next: Any = None
    """Only for sequences: whether the agent goes on after the step, or joins in the next."""


class TeamRows(NamedTuple):
    """The rows that a team has in one group and in some env steps."""

    group: Group
    runs: Runs
    positions: Array
    steps: Array
    """For each row, the index of its env step among those asked for."""
    slots: Array
    """For each row, its agent's slot in the team."""


class Team:
    """Finds the rows of `agents`. It is valid until the next add."""

    def __init__(
        self,
        agents: Sequence[Hashable],
        groups: Mapping[Hashable, Group],
        runs: Mapping[Hashable, Runs],
        owners: Owners,
    ) -> None:
        self.agents = agents
        self.slots = np.full(len(owners.agents), -1)
        """The slot of each agent's number, or -1."""
        keys: dict[Hashable, None] = {}
        for slot, agent in enumerate(agents):
            if agent in owners.numbers:
                self.slots[owners.numbers[agent]] = slot
                keys |= dict.fromkeys(owners.groups[agent])
        self.sources = [(groups[key], runs[key]) for key in keys if key in groups]
        if not self.sources:
            raise ValueError(f"no step of the agents {list(agents)} is held")
        self.schema = self.sources[0][0].rows.schema

    def __len__(self) -> int:
        return len(self.agents)

    def rows_in(self, steps: Array) -> Iterator[TeamRows]:
        """The team's rows in the env steps with the ids `steps`, group by group."""
        for group, runs in self.sources:
            positions, indexes = rows_in(group, steps)
            own = group.rows.array(LINKS)[positions % group.rows.size, RUN]
            slots = self.slots[runs.ends.array(ABOUT)[own, OWNER]]
            if not (wanted := slots >= 0).all():
                positions, indexes, slots = positions[wanted], indexes[wanted], slots[wanted]
            yield TeamRows(group, runs, positions, indexes, slots)

    def layout(self, reads: Callable[[str], bool]) -> Data:
        """The team's columns without rows, in dtypes that hold the values of all its groups."""
        schema, layouts = self.schema, []
        always = schema.observation, schema.action, schema.reward
        for group, runs in self.sources:
            names = [n for n in group.rows.columns if n in always or (n[0] != PRIVATE and reads(n))]
            layouts.append((group.rows.read(NO_SLOTS, names), 0))
            layouts.append((runs.ends.read(NO_SLOTS, [schema.observation]), 0))
        if len(self.sources) == 1 and same_types(*(own[schema.observation] for own, _ in layouts)):
            return layouts[0][0]
        try:
            return schema.merge(layouts)
        except ValueError as error:
            raise ValueError(
                f"the agents {list(self.agents)} cannot share arrays: {error}. Ask for unlike "
                "agents as a dict of lists, such as agents={'hunters': [...], 'prey': [...]}"
            ) from None


def shaped(values: Any, *axes: int) -> Any:
    """`values` with their first axis split into `axes`."""
    return map_leaves(lambda leaf: leaf.reshape(*axes, *leaf.shape[1:]), values)
