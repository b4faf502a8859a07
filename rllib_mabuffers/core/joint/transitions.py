"""Reads a team's transitions in drawn env steps. The cost is O(rows read)."""

from typing import Any

import numpy as np

from ..common.nests import Array, assign
from ..runs import kernels
from ..runs.links import LINKS, RUN
from ..runs.reader import RunReader
from ..runs.starts import Starts
from ..runs.window import Window
from ..windows import read_following, read_windows
from .teams import Team, TeamSample, shaped


def read_transitions(
    team: Team, ids: Array, window: Window, rng: np.random.Generator
) -> TeamSample:
    """Each agent's transition from the env steps `ids`. Its return stops where its run does."""
    schema, size = team.schema, len(ids) * len(team)
    layout = team.layout(window.reads) | {schema.reward: np.empty(0)}
    data = {name: schema.blank(name, like, size) for name, like in layout.items()}
    after = schema.blank(schema.observation, layout[schema.observation], size)
    endings, horizons = np.zeros((2, size), np.int64)
    for group, runs, positions, steps, slots in team.rows_in(ids):
        own = read_windows(
            RunReader(group.rows, runs), Starts(positions, steps, steps, steps), window, rng
        )
        values = own.data, own.following[schema.observation], own.endings, own.horizons
        targets = {name: data[name] for name in own.data}, after, endings, horizons
        assign(targets, steps * len(team) + slots, values)
    fields = data, horizons > 0, endings, after, horizons
    return TeamSample(*shaped(fields, len(ids), len(team)))


def read_states(state: Team, ids: Array, horizons: Array) -> tuple[Any, Any]:
    """The states before the env steps `ids`, and `horizons` steps later."""
    name, window = state.schema.observation, Window(reads=lambda _: False)
    like = state.layout(window.reads)[name]
    before, after = (state.schema.blank(name, like, len(ids)) for _ in range(2))
    for group, runs, positions, steps, _ in state.rows_in(ids):
        rows, links = group.rows, group.rows.array(LINKS)
        later = kernels.ahead(links, positions, np.maximum(horizons[steps], 1))
        following = read_following(
            RunReader(rows, runs), window, later, links[positions % rows.size, RUN]
        )[0]
        assign((before, after), steps, (rows.read(positions, [name])[name], following[name]))
    return before, after
