"""Reads a team's rows in a grid of env steps. The cost is O(size of the result)."""

from collections.abc import Callable

import numpy as np

from ..common.nests import Array
from ..runs.links import ABOUT, ENDING, LINKS, NEXT, RUN
from .teams import Team, TeamSample, shaped


def read_sequences(
    team: Team, grid: Array, lengths: Array, reads: Callable[[str], bool]
) -> TeamSample:
    """The rows in the env steps of `grid`, whose shape is (sequences, steps + 1).

    Each sequence has the ids of its `lengths` steps, then that of the following step if one is
    held, and then -1. Only observations are read from the following step.
    """
    schema, (count, width), name = team.schema, grid.shape, team.schema.observation
    size, layout = count * (width - 1) * len(team), team.layout(reads)
    seen = {name: schema.blank(name, layout.pop(name), grid.size * len(team))}
    data = {column: schema.blank(column, like, size) for column, like in layout.items()}
    alive, endings = np.zeros(size, bool), np.zeros(size, np.uint8)
    acts = np.zeros(grid.size * len(team), bool)
    cells = np.flatnonzero(grid >= 0)
    sequences, offsets = np.divmod(cells, width)
    is_step, observations = offsets < lengths[sequences], []
    for group, runs, positions, steps, slots in team.rows_in(grid.ravel()[cells]):
        seen_at = cells[steps] * len(team) + slots
        observations.append((group.rows, positions, seen_at))
        inside = is_step[steps]
        positions, seen_at = positions[inside], seen_at[inside]
        places = seen_at - sequences[steps[inside]] * len(team)
        group.rows.read_into(positions, data, places)
        alive[places] = True
        links, row_slots = group.rows.array(LINKS), positions % group.rows.size
        last = np.flatnonzero(links[row_slots, NEXT] == 0)
        ends = links[row_slots[last], RUN].astype(np.int64)
        endings[places[last]] = own = runs.ends.array(ABOUT)[ends, ENDING]
        runs.ends.read_into(ends, seen, seen_at[last] + len(team))
        acts[seen_at[last] + len(team)] = own == 0
    # Rows come after the runs' ends: an agent that is reborn at once acts on its new observation.
    for rows, positions, seen_at in observations:
        rows.read_into(positions, seen, seen_at)
        acts[seen_at] = True
    data, alive, endings = shaped((data, alive, endings), count, width - 1, len(team))
    seen, acts = shaped((seen, acts), count, width, len(team))
    return TeamSample(seen | data, alive, endings, acts_next=acts[:, 1:])
