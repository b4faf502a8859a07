"""Reads a team's rows in a grid of env steps. The cost is O(size of the result)."""

from collections.abc import Callable

import numpy as np

from ..columns.rows import Rows
from ..common.kernel import kernel, prefetch
from ..common.nests import Array, as_bytes, map_leaves
from ..runs.links import ABOUT, ENDING, LINKS, NEXT, OWNER, RUN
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
    like_seen = layout.pop(name)
    data = {column: schema.blank(column, like, size) for column, like in layout.items()}
    alive, endings = np.zeros(size, bool), np.zeros(size, np.uint8)
    acts, is_row = np.zeros((2, grid.size * len(team)), bool)
    cells = np.flatnonzero(grid >= 0)
    found: list[tuple[Rows, Array]] = []
    for group, runs in team.sources:
        rows, about = group.rows, runs.ends.array(ABOUT)
        seen_rows, own_rows, ends = _place_rows(
            rows.array(LINKS), about, team.slots, *group.spans.bounds(grid.ravel()[cells]),
            cells, lengths, width, len(team), alive, endings, acts, is_row,
        )  # fmt: skip
        rows.take_into(own_rows, data)
        # Rows come after ends: an agent that is reborn at once acts on its new observation.
        found = [(runs.ends, ends), *found, (rows, seen_rows)]
    seen = {name: map_leaves(lambda leaf: _blank_but_for(is_row, leaf), like_seen)}
    for rows, blocks in found:
        rows.take_into(blocks, seen)
    data, alive, endings = shaped((data, alive, endings), count, width - 1, len(team))
    seen, acts = shaped((seen, acts), count, width, len(team))
    return TeamSample(seen | data, alive, endings, acts_next=acts[:, 1:])


def _blank_but_for(filled: Array, like: Array) -> Array:
    """Zeros, except in the rows that are about to be `filled`, which are thus written only once."""
    shape = len(filled), *like.shape[1:]
    if like.dtype.hasobject or not all(shape):
        return np.zeros(shape, like.dtype)
    values = np.empty(shape, like.dtype)
    _zero_others(filled, as_bytes(values))
    return values


@kernel
def _zero_others(filled: Array, values: Array) -> None:
    flat, width, start = values.ravel(), values.shape[1], 0
    for row in range(len(filled) + 1):
        if row == len(filled) or filled[row]:
            if start < row:
                flat[start * width : row * width] = 0
            start = row + 1


@kernel
def _place_rows(
    links: Array, about: Array, slots: Array, starts: Array, counts: Array,
    cells: Array, lengths: Array, width: int, agents: int,
    alive: Array, endings: Array, acts: Array, is_row: Array,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Where one group's rows go. `starts` and `counts` are its rows in each of the grid's `cells`.

    It fills the arrays from `alive` on, and returns the blocks to copy: of the rows'
    observations, of their other columns, and of the runs' ends.
    """
    blocks = np.empty((3, counts.sum(), 3), np.int64)
    seen, own, ends = blocks[0], blocks[1], blocks[2]
    seen_blocks = own_blocks = end_blocks = 0
    for i in range(len(cells)):
        prefetch(links, starts[min(i + 16, len(starts) - 1)] % len(links) * links.shape[1])
        sequence, row = cells[i] // width, starts[i] % len(links) - 1
        is_step = cells[i] - sequence * width < lengths[sequence]
        for _ in range(counts[i]):
            row = row + 1 if row + 1 < len(links) else 0
            run = links[row, RUN]
            slot = slots[about[run, OWNER]]
            if slot < 0:
                continue
            seen_at = cells[i] * agents + slot
            seen_blocks = _extend(seen, seen_blocks, row, seen_at)
            acts[seen_at] = is_row[seen_at] = True
            if is_step:
                place = seen_at - sequence * agents
                own_blocks, alive[place] = _extend(own, own_blocks, row, place), True
                if links[row, NEXT] == 0:
                    end_blocks = _extend(ends, end_blocks, run, seen_at + agents)
                    endings[place] = about[run, ENDING]
                    acts[seen_at + agents] |= endings[place] == 0
    return seen[:seen_blocks], own[:own_blocks], ends[:end_blocks]


@kernel
def _extend(blocks: Array, used: int, slot: int, place: int) -> int:
    """Add a row to the `used` blocks, or to the last if it follows that. Returns their number."""
    last = max(used - 1, 0)
    follows = (blocks[last, 0] + blocks[last, 2] == slot) & (
        blocks[last, 1] + blocks[last, 2] == place
    )
    if follows & (used > 0):
        blocks[last, 2] += 1
        return used
    blocks[used, 0], blocks[used, 1], blocks[used, 2] = slot, place, 1
    return used + 1
