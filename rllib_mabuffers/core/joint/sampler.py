"""Draws joint transitions and sequences, and takes their errors back."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..common.nests import Array, as_array, select
from ..items.values import STATE
from ..runs.links import Runs
from ..runs.owners import Owners
from ..runs.window import Window
from ..selection.priorities import flat_update
from ..table import Table
from .recent import REMEMBERED, Drawn, RecentSamples
from .sequences import read_sequences
from .step_index import StepIndex
from .teams import Team, TeamSample
from .transitions import read_states, read_transitions
from .whole_episodes import WholeEpisodes

Teams = Mapping[Hashable, Sequence[Hashable]]


class JointSample(NamedTuple):
    ids: Array
    weights: Array
    by_team: dict[Hashable, TeamSample]
    state: Any
    """The global state, or None if none is stored. Sequences have it as they have observations."""
    next_state: Any = None
    """Only for transitions: the state after the longest of the agents' horizons."""
    loss_mask: Any = None
    """Only for sequences: which steps are real and past the burn-in."""


class JointSampler:
    """Joint samples of a synchronized table. Which agents are asked for does not change the draw.

    The methods take `open_episodes`, which gives the numbers of the episodes that have not ended.
    """

    def __init__(self, table: Table, runs: Mapping[Hashable, Runs], owners: Owners) -> None:
        self._table, self._runs, self._owners = table, runs, owners
        self._index = StepIndex(table, runs)
        self._whole = WholeEpisodes(table, self._index)
        self.recent = RecentSamples()

    def refresh(self, open_episodes: Callable[[], Array]) -> None:
        """Follow the adds so far. Refuses turn-based data."""
        self._index.refresh(open_episodes)
        if self._index.is_turn_based:
            raise ValueError(
                "joint samples are for agents that move simultaneously, but here an agent waits "
                "while others act. Use sample_batch for turn-based data"
            )

    def count_whole_episodes(self) -> int:
        """How many episodes `sequences` can draw without a length. `refresh` comes first."""
        self._whole.refresh()
        return len(self._whole)

    def transitions(
        self, rng: np.random.Generator, count: int, beta: float, window: Window, teams: Teams
    ) -> JointSample:
        """`count` env steps, with each agent's n-step transition from there."""
        sample = self.read(*self._table.draw(rng, count, beta), window, teams, rng)
        self._table.count_sample(count)
        self.recent.note_transitions(sample.ids, self._alive(sample.by_team, teams))
        return sample

    def read(
        self, ids: Array, weights: Array, window: Window, teams: Teams, rng: np.random.Generator
    ) -> JointSample:
        """The transitions from the env steps `ids`."""
        by_team = {
            n: read_transitions(self._team(own), ids, window, rng) for n, own in teams.items()
        }
        horizons = np.max([own.horizons.max(axis=1) for own in by_team.values()], axis=0)
        return JointSample(ids, weights, by_team, *self.states(ids, horizons))

    def states(self, ids: Array, horizons: Array) -> tuple[Any, Any]:
        """The states before the env steps `ids` and `horizons` steps later, or two Nones."""
        if STATE not in self._owners.numbers:
            return None, None
        return read_states(self._team([STATE]), ids, horizons)

    def sequences(
        self, rng: np.random.Generator, count: int, beta: float, window: Window, teams: Teams
    ) -> JointSample:
        """`count` windows, or whole episodes if the window has no length. `refresh` comes first."""
        found = {name: self._team(agents) for name, agents in teams.items()}
        if window.length:
            ids, weights = self._table.draw(rng, count, beta)
            length = window.length - window.burn_in
            offsets = rng.integers(1 if window.starts_at_draw else length, size=count)
            grid, starts, stops = self._index.windows(ids, offsets, length, window.burn_in)
        elif self.count_whole_episodes():
            (ids, weights), grid, stops = self._whole.draw(rng, count, beta)
            starts = np.zeros_like(stops)
        else:
            raise ValueError("no finished episode is wholly held yet; wait, or give a length")
        by_team = {n: read_sequences(team, grid, stops, window.reads) for n, team in found.items()}
        state = None
        if STATE in self._owners.numbers:
            (states,) = read_sequences(self._team([STATE]), grid, stops, window.reads).data.values()
            state = select(states, np.s_[:, :, 0])
        alive = self._alive(by_team, teams)
        drawn = Drawn(ids.copy(), starts, stops, grid.shape[1] - 1, not window.length, alive)
        self._table.count_sample(int(stops.sum()))
        if self._table.rule:
            self.recent.note(drawn)
        return JointSample(ids, weights, by_team, state, loss_mask=drawn.loss_mask)

    def stage_update(
        self, ids: Any, errors: Any, open_episodes: Callable[[], Array]
    ) -> Callable[[], None]:
        """Check one error for each id, or a row of them. Returns what sets the priorities.

        Errors on a sequence's burn-in and padding, or on an absent agent, are ignored. An episode's
        errors set all its steps.
        """
        flat_ids, flat_errors = flat_update((ids, errors))
        drawn = None
        if self.recent and len(flat_ids):
            shape = as_array(errors).shape
            if len(shape) < 2 or shape[0] == len(flat_ids):
                drawn = self.recent.find(flat_ids, None)
            elif drawn := self.recent.find(flat_ids[:: len(flat_ids) // shape[0]], shape[1]):
                counted = drawn.counted(shape)
                flat_ids, flat_errors = flat_ids[counted], flat_errors[counted]
            else:
                raise ValueError(
                    f"errors of shape {shape} fit none of the latest {REMEMBERED} samples with "
                    "these batch_indexes; give one error for each index, or one for each step"
                )
        self._table.selector.check_update(flat_ids, flat_errors)
        if drawn is None or not drawn.whole:
            return lambda: self._table.selector.update(flat_ids, flat_errors)
        self._index.refresh(open_episodes)
        self._whole.refresh()
        return lambda: self._whole.update(flat_ids, flat_errors)

    def _alive(self, by_team: dict[Hashable, TeamSample], teams: Teams) -> Array | None:
        """What an update needs to ignore absent agents, where errors have an agent axis."""
        if not self._table.rule or None not in teams or list(teams[None]) == [None]:
            return None
        return by_team[None].alive.copy()

    def _team(self, agents: Sequence[Hashable]) -> Team:
        return Team(agents, self._table.groups, self._runs, self._owners)
