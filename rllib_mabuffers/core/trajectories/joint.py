"""Reads a team's rows side by side, with a slot for each agent. It takes O(size of the result)."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..columns.column import NO_SLOTS
from ..columns.rows import Rows
from ..columns.schema import Schema
from ..common import object_codec
from ..common.kernel import kernel, prefetch
from ..common.nests import (
    PRIVATE,
    Array,
    Data,
    as_bytes,
    assign,
    map_leaves,
    overlaid,
    row_shape,
    same_types,
    select,
)
from ..store import Part, Query
from . import kernels
from .links import ENDING, NEXT, OWNER, RUN, STEP, Owners, Runs
from .read import Reader, shaped, transitions


def described(layout: Data) -> bytes:
    """Columns without rows as a few plain bytes, which give a team's blanks once they are gone."""
    dtypes = map_leaves(lambda leaf: [leaf.dtype.str, list(leaf.shape[1:])], layout)
    return object_codec.encode(dtypes)


class Team:
    """Reads the rows of `agents`, and blanks where they have none. It is valid until the next add.

    Args:
        layouts: The `described` columns of the agents that have had rows.
    """

    def __init__(
        self, agents: Sequence[Hashable], runs: Mapping[Hashable, Runs], owners: Owners,
        layouts: Mapping[Hashable, bytes], schema: Schema, query: Query,
    ) -> None:  # fmt: skip
        self._agents, self._schema, self._query = agents, schema, query
        self._slots = np.full(len(owners.agents), -1)
        """The slot of each agent's number, or -1."""
        keys: dict[Hashable, None] = {}
        for slot, agent in enumerate(agents):
            if agent in owners.numbers:
                self._slots[owners.numbers[agent]] = slot
                keys |= dict.fromkeys(owners.groups[agent])
        self._sources = [runs[key] for key in keys if key in runs]
        self._layout = self._held_layout() if self._sources else self._former_layout(layouts)

    def transitions(self, ids: Array, rng: np.random.Generator) -> Part:
        """Each agent's transition from the env steps `ids`. Its return stops where its run does."""
        schema, name, width = self._schema, self._schema.observation, len(self._agents)
        layout, size = self._layout | {schema.reward: np.empty(0)}, len(ids) * width
        data = {column: schema.blank(column, like, size) for column, like in layout.items()}
        following = {name: schema.blank(name, layout[name], size)}
        endings, lengths = np.zeros((2, size), np.int64)
        for runs, positions, steps, slots in self._rows_in(ids):
            part = transitions(Reader(runs), positions, steps, self._query, rng)
            targets = {column: data[column] for column in part.data}, following, endings, lengths
            values = part.data, part.following, part.endings, part.lengths
            assign(targets, steps * width + slots, values)
        fields = {"data": data, "following": following, "lengths": lengths, "endings": endings}
        return Part(**shaped(fields | {"alive": lengths > 0}, len(ids), width))

    def step_numbers(self, ids: Array) -> Array:
        """How many steps each slot's agent had made in its episode before the env steps `ids`."""
        numbers = np.zeros((len(ids), len(self._agents)), np.int64)
        for runs, positions, steps, slots in self._rows_in(ids):
            numbers[steps, slots] = runs.links[positions % runs.group.rows.size, STEP]
        return numbers

    def states(self, ids: Array, horizons: Array) -> Part:
        """For the team of the state: those before the env steps `ids`, and `horizons` steps on."""
        name = self._schema.observation
        before = {name: self._schema.blank(name, self._layout[name], len(ids))}
        after = map_leaves(np.copy, before)
        for runs, positions, steps, _ in self._rows_in(ids):
            later = kernels.ahead(runs.links, positions, np.maximum(horizons[steps], 1))
            following = Reader(runs).following(later, runs.slots_at(positions), Query(columns=()))
            assign((before, after), steps, (runs.group.rows.read(positions, [name]), following))
        return Part(before, following=after)

    def sequences(self, grid: Array, lengths: Array, step_ids: Array) -> Part:
        """The rows in a `grid` from `Episodes.windows`.

        Of the next step it has the observations, and the columns that have a value after the step.
        """
        schema, (count, width), agents = self._schema, grid.shape, len(self._agents)
        size, layout = count * (width - 1) * agents, dict(self._layout)
        pairs = {
            after: name
            for after, name in schema.observed_pairs(layout).items()
            if row_shape(layout[after]) == row_shape(layout[name])
        }
        like_seen = {n: layout.pop(n) for n in dict.fromkeys([schema.observation, *pairs.values()])}
        data = {column: schema.blank(column, like, size) for column, like in layout.items()}
        alive, endings = np.zeros(size, bool), np.zeros(size, np.uint8)
        acts, is_row = np.zeros((2, grid.size * agents), bool)
        cells = np.flatnonzero(grid >= 0)
        found: list[tuple[Rows, Array]] = []
        for runs in self._sources:
            seen_rows, step_rows, ends = _place_rows(
                runs.links, runs.about, self._slots, *runs.group.spans.bounds(grid.ravel()[cells]),
                cells, lengths, width, agents, alive, endings, acts, is_row,
            )  # fmt: skip
            runs.group.rows.take_into(step_rows, data)
            # Rows come after ends: an agent that is reborn at once acts on its new observation.
            found = [(runs.ends, ends), *found, (runs.group.rows, seen_rows)]
        seen = map_leaves(lambda leaf: _blank_but_for(is_row, leaf), like_seen)
        seen |= {name: schema.blank(name, like_seen[name], len(is_row)) for name in pairs.values()}
        for rows, blocks in found:
            rows.take_into(blocks, seen)
        data, alive, endings = shaped((data, alive, endings), count, width - 1, agents)
        seen, acts, is_row = shaped((seen, acts, is_row), count, width, agents)
        for after, name in pairs.items():
            entries, steps, slots = lasts = (alive & ~is_row[:, 1:]).nonzero()
            values = select(data.pop(after), lasts)
            seen[name] = overlaid(seen[name], (entries, steps + 1, slots), values)
        return Part(
            seen | data, endings=endings, step_ids=step_ids, alive=alive, acts_next=acts[:, 1:]
        )

    def _rows_in(self, ids: Array) -> Iterator[tuple[Runs, Array, Array, Array]]:
        """By group: the runs, the rows in the env steps `ids`, and their entries and slots."""
        for runs in self._sources:
            positions, entries = runs.group.rows_in(ids)
            slots = self._slots[runs.about[runs.slots_at(positions), OWNER]]
            if not (wanted := slots >= 0).all():
                positions, entries, slots = positions[wanted], entries[wanted], slots[wanted]
            yield runs, positions, entries, slots

    def _wants(self, column: str) -> bool:
        always = self._schema.observation, self._schema.action, self._schema.reward
        return column in always or (column[0] != PRIVATE and self._query.reads(column))

    def _held_layout(self) -> Data:
        """The team's columns without rows, in dtypes that hold the values of all its groups."""
        name, layouts = self._schema.observation, []
        for runs in self._sources:
            rows = runs.group.rows
            layouts.append((rows.read(NO_SLOTS, filter(self._wants, rows.columns)), 0))
            layouts.append((runs.ends.read(NO_SLOTS, [name]), 0))
        if len(self._sources) == 1 and same_types(*(layout[name] for layout, _ in layouts)):
            return layouts[0][0]
        try:
            return self._schema.merge(layouts)
        except ValueError as error:
            raise ValueError(
                f"the agents {list(self._agents)} cannot share arrays: {error}. Ask for unlike "
                "agents as a dict of lists, such as agents={'hunters': [...], 'prey': [...]}"
            ) from None

    def _former_layout(self, layouts: Mapping[Hashable, bytes]) -> Data:
        def empty(leaf: Any) -> Array:
            return np.empty((0, *leaf[1]), leaf[0])

        for agent in self._agents:
            if agent in layouts:
                columns = object_codec.decode(layouts[agent]).items()
                return {
                    name: map_leaves(empty, like) for name, like in columns if self._wants(name)
                }
        raise ValueError(
            f"no step of the agents {list(self._agents)} is held, and their shapes are not known"
        )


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
    seen, steps, ends = blocks[0], blocks[1], blocks[2]
    seen_blocks = step_blocks = end_blocks = 0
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
                step_blocks, alive[place] = _extend(steps, step_blocks, row, place), True
                if links[row, NEXT] == 0:
                    end_blocks = _extend(ends, end_blocks, run, seen_at + agents)
                    endings[place] = about[run, ENDING]
                    acts[seen_at + agents] |= endings[place] == 0
    return seen[:seen_blocks], steps[:step_blocks], ends[:end_blocks]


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
