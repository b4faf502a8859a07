"""The interface of every store, and the values that pass through it.

A sample has *entries*, one for each draw. Its *parts* hold the rows that each group or team has in
those entries. A `Receipt` turns the errors on a part back into an update for the store.
"""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np

from .columns.schema import Schema
from .common.nests import PRIVATE, Array, Data, map_leaves, ranges, select
from .selection.prioritization import combined_errors, flattened
from .selection.quota import Mass

if TYPE_CHECKING:
    from .trajectories.hindsight import Hindsight

STATE = PRIVATE + "state"
"""The group, and the agent, whose observations are the global states of env steps."""
ITEMS = PRIVATE + "items"
"""In an update, the key of errors that are on whole items, and not on one group's rows."""
PADDING, BURN_IN = -1, -2
"""What stands in place of an id at the steps of a sequence that get no loss."""

Updates = Mapping[Hashable, tuple[Array, Array]]
"""``{group: (ids, errors)}``, as flat arrays of int64 and float64."""
Commit = Callable[[], None]
"""Makes a change that has been checked. It cannot fail."""

_UNUSED = np.empty(0, np.int64)


class Query(NamedTuple):
    """What to draw from a store, and what to read around each draw."""

    groups: Collection[Hashable] | None = None
    """Read only these groups, and draw only items in which one of them has rows."""

    # For tables.
    min_steps: int = 0
    """Draw further items if the sample would have fewer steps, and cut it to exactly this many."""
    replay_ratio: float = 1.0
    """Below 1, the sample starts with fresh items, oldest first."""
    fresh: int = 0
    """The sample starts with up to this many fresh items, besides those that are drawn."""

    # For trajectories.
    layout: Literal["steps", "rows", "joint"] = "steps"
    """Draw env "steps" and read each group's rows in them; or draw the "rows" of one group; or draw
    env steps and read them "joint"ly, with a slot for each agent of each of the `teams`."""
    agents: Collection[Hashable] | None = None
    """In the layout "steps", draw and read only these agents' rows."""
    teams: Sequence[tuple[Hashable, Sequence[Hashable]]] = ()
    """Each team's name and agents."""
    window: Literal["transition", "sequence", "episode"] = "transition"
    """A window never reaches beyond its episode. Only the joint layout has whole episodes."""
    n_step: tuple[int, int] = (1, 1)
    """The lowest and highest number of steps that a transition spans."""
    gamma: float = 1.0
    length: int = 0
    """The most steps in a sequence, burn-in included."""
    burn_in: int = 0
    is_trimmed: bool = False
    """Users get sequences padded to the longest in the sample, and not to `length`."""
    placement: Literal["start", "even"] = "start"
    """A sequence has the drawn step at its "start", or lies so that losses are spread "even"ly:
    as `draw.py` tiles an agent's run, or in the joint layout, at a random offset from the draw."""
    lookback: int = 0
    """How many rows before a window are read as well."""
    stack: int = 1
    """How many consecutive observations are joined into each one that is read."""
    columns: tuple[str, ...] = ("*",)
    """Shell patterns for the columns to read besides the observation, action and reward."""
    leading: tuple[str, ...] = ()
    """Columns to read at a sequence's lookback and first step alone, as its `Part.earlier`."""
    hindsight: "Hindsight | None" = None

    # For trajectories that are one of several, and serve their share of a sample.
    misses: Literal["redraw", "drop", "exclude"] = "redraw"
    """A draw *misses* if it gives no window. The store may "redraw" it. Or it may "drop" it, and
    leave it to the mixture to draw again among all stores. Or it may first "exclude" all items that
    would miss from its mass, in O(items held). In the last two cases, a count is one of draws."""
    layouts: Sequence[tuple[Hashable, bytes]] = ()
    """The `described` columns of the agents, and of the state, that other stores have had."""

    @property
    def width(self) -> int:
        """The steps to which users' sequences are padded, or 0 for those of the longest."""
        return 0 if self.is_trimmed else self.length

    @property
    def starts_at_draw(self) -> bool:
        """Whether it asks for single agents' sequences, each from its drawn step on."""
        return self.window == "sequence" and self.placement == "start" and self.layout != "joint"

    @property
    def steps_per_draw(self) -> int:
        """The most that one draw gives toward a sample's count."""
        return self.length if self.starts_at_draw else 1

    def reads(self, column: str) -> bool:
        return _matches(column, self.columns)


class Receipt(NamedTuple):
    """Which items the errors on a sample belong to, and which errors do not count."""

    ids: Array
    """The items that were drawn."""
    step_ids: Array | None = None
    """For sequences, the item of each step, or `PADDING` or `BURN_IN`."""
    alive: Array | None = None
    """For a team, which slots have an agent."""
    width: int = 0
    """The steps to which users' sequences are padded. `step_ids` may have fewer."""

    def take(self, index: Any) -> "Receipt":
        """The receipt for the entries at `index`."""
        steps, alive = (None if grid is None else grid[index] for grid in self[1:3])
        return Receipt(self.ids[index], steps, alive, self.width)

    @property
    def lengths(self) -> Array:
        """The steps of each entry, burn-in included."""
        steps = self.step_ids
        return np.ones_like(self.ids) if steps is None else (steps != PADDING).sum(axis=1)

    def cut(self, starts: Array, lengths: Array) -> "Receipt":
        """The receipt for a piece of each sequence, of which as many steps are burn-in again."""
        if (whole := self.step_ids) is None:
            return self
        offsets = np.arange(whole.shape[1])
        steps = np.take_along_axis(whole, (starts[:, None] + offsets) % len(offsets), axis=1)
        steps[whole == BURN_IN] = BURN_IN
        steps[offsets >= lengths[:, None]] = PADDING
        return self._replace(step_ids=steps)

    def update(self, errors: Array) -> tuple[Array, Array]:
        """The flat (ids, errors) that a store takes for these float64 errors on the sample.

        A sequence's errors are combined into one, which goes to each of its steps that had a loss.
        It also goes to the drawn item, which would otherwise keep its priority if it is burn-in.
        """
        if self.step_ids is None:
            ids, flat = flattened(self.ids, errors)
            if self.alive is None or self.alive.shape != errors.shape[:2]:
                return ids, flat
            counted = self.alive.repeat(math.prod(errors.shape[2:]))
            return ids[counted], flat[counted]
        errors, counted = self._by_step(self.step_ids, errors), (self.step_ids >= 0)[..., None]
        if self.alive is not None and self.alive.shape == errors.shape[:3]:
            counted = counted & self.alive
        errors = np.ascontiguousarray(errors).reshape(*counted.shape, -1 if errors.size else 0)
        return combined_errors(self.ids, self.step_ids, counted, errors)

    def _by_step(self, step_ids: Array, errors: Array) -> Array:
        """`errors` shaped (entry, step, ...), from whichever shape they came in."""
        (count, longest), real = step_ids.shape, step_ids != PADDING
        if errors.shape[:2] in ((count, self.width), (count, longest)):
            return errors[:, :longest]
        if errors.size == count:
            return errors.reshape(count, 1).repeat(longest, axis=1)
        if errors.shape == (real.sum(),):  # A module that is not recurrent gets no padding.
            padded = np.zeros(real.shape)
            padded[real] = errors
            return padded
        if errors.shape[:1] == (errors.size,) and errors.size in (count * self.width, real.size):
            return errors.reshape(count, -1)[:, :longest]
        raise ValueError(
            f"got errors of shape {errors.shape} for {count} sequences of {self.width} steps"
        )


class Part(NamedTuple):
    """The rows that one group or team has in a sample. The fields that do not apply are empty.

    From trajectories, a row is one agent's window, or in the joint layout a team's, with an axis
    for its slots. A sequence has an axis for its steps before that: the query's lookback, the
    sequence itself, and one more with the last next observation. Whatever is not held is blank.
    """

    data: Data
    """The stored columns. A transition has its n-step return as its reward."""
    counts: Array | None = None
    """How many rows each entry has. None means one each."""
    following: Data = {}  # noqa: RUF012
    """The observation and infos after each transition."""
    earlier: Data = {}  # noqa: RUF012
    """The lookback of each transition, or the query's `leading` columns of each sequence."""
    lengths: Array = _UNUSED
    """The steps that each window spans."""
    endings: Array = _UNUSED
    """The `TERMINATED` and `TRUNCATED` bits, or 0 where the agent has not ended."""
    ids: Array = _UNUSED
    step_ids: Array = _UNUSED
    """With `ids`, as in a `Receipt`."""

    # In the joint layout.
    alive: Array = _UNUSED
    acts_next: Array = _UNUSED
    """In a sequence, whether the agent goes on after the step, or joins in the next."""

    # In the other layouts.
    agents: Array = _UNUSED
    episodes: Array = _UNUSED
    """Episodes are numbered in order of arrival."""
    runs: Array = _UNUSED
    """A number for each run, which is unique within its group."""
    env_steps: Array = _UNUSED
    """The id of each window's first env step."""
    t: Array = _UNUSED
    """How many steps the agent had made in its episode before the window."""

    @property
    def has_sequences(self) -> bool:
        return self.step_ids.ndim == 2

    @property
    def total_steps(self) -> int:
        """The size of a batch of these windows: a transition counts as one step."""
        return int(self.lengths.sum()) if self.has_sequences else len(self.ids)


class Sample(NamedTuple):
    """What a store has drawn and read. It shares nothing with the store."""

    ids: Array
    weights: Array
    """The importance weights."""
    parts: dict[Hashable, Part]
    steps: Array = _UNUSED
    """From a table, how much of the capacity each entry takes. From trajectories that do not redraw
    their misses, how much each gives toward the sample's count."""
    excess: int = 0
    """The steps at the end of the last entry that were not asked for. The front cuts them off."""
    fresh: int = 0
    """How many entries, at the start, were fresh and not drawn."""
    least: float = 1.0
    """The smallest mass in the store, by which `weights` are normalised."""

    @classmethod
    def of_nothing(cls) -> "Sample":
        return cls(_UNUSED, np.empty(0), {})

    @property
    def total_steps(self) -> int:
        return int(self.steps.sum()) - self.excess

    def counts(self, key: Hashable) -> Array:
        """How many rows a part has in each entry."""
        if key not in self.parts:
            return np.zeros_like(self.ids)
        counts = self.parts[key].counts
        return np.ones_like(self.ids) if counts is None else counts

    def for_rows(self, key: Hashable, by_entry: Array) -> Array:
        """A value for each entry, such as its weight, repeated for each of a part's rows."""
        counts = self.parts[key].counts
        return by_entry if counts is None else by_entry.repeat(counts)

    def receipt(self, *keys: Hashable, width: int = 0) -> Receipt:
        """The receipt for one part, or for several teams whose slots lie side by side."""
        part, alive = self.parts[keys[0]], None
        ids = part.ids if len(part.ids) else self.for_rows(keys[0], self.ids)
        if part.alive.ndim > 1:
            alive = np.concatenate([self.parts[key].alive for key in keys], axis=-1)
        if not part.has_sequences:
            return Receipt(ids.copy(), None, alive)
        return Receipt(ids.copy(), part.step_ids, alive, width or part.step_ids.shape[1])

    def take(self, index: Array) -> "Sample":
        """The entries at `index`."""
        parts = {}
        for key, part in self.parts.items():
            counts = self.counts(key)
            rows = ranges((counts.cumsum() - counts)[index], counts[index])
            fields = {name: select(values, rows) for name, values in _filled(part).items()}
            parts[key] = part._replace(counts=counts[index], **fields)
        steps = self.steps[index] if len(self.steps) else self.steps
        return Sample(self.ids[index], self.weights[index], parts, steps)

    @classmethod
    def join(cls, samples: Sequence["Sample"], schema: Schema) -> "Sample":
        """The entries of all `samples`, in new arrays. Shorter sequences are padded."""
        parts = {}
        for key in dict.fromkeys(key for sample in samples for key in sample.parts):
            found = [(s.parts[key], int(s.counts(key).sum())) for s in samples if key in s.parts]
            counts = np.concatenate([sample.counts(key) for sample in samples])
            parts[key] = _joined(found, schema)._replace(counts=counts)
        ids, weights, steps = (
            np.concatenate([getattr(sample, name) for sample in samples])
            for name in ("ids", "weights", "steps")
        )
        return cls(ids, weights, parts, steps)


class Store(Protocol):
    """Something to draw from: a `Table`, `Trajectories`, a `Mixture`, or a set of shards.

    No method takes a lock: the buffer does.
    """

    def mass(self, query: Query) -> Mass:
        """The totals of the items that `query` draws from. Without items, nothing can be drawn."""

    def sample(self, rng: np.random.Generator, count: int, beta: float, query: Query) -> Sample:
        """Draw `count` items with replacement, each in proportion to its mass, and read them.

        For sequences outside the joint layout, `count` is the steps that they should cover.
        """

    def stage_update(self, updates: Updates) -> Commit:
        """Check errors, and return what sets the priorities. Those of evicted items are dropped."""


@functools.lru_cache(1024)
def _matches(column: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(column, pattern) for pattern in patterns)


def _filled(part: Part) -> dict[str, Any]:
    """The fields of `part` that have a value for each row."""
    fields = part._asdict().items()
    return {name: values for name, values in fields if name != "counts" and len(values)}


def _joined(found: list[tuple[Part, int]], schema: Schema) -> Part:
    """The rows of several (part, row count) pairs."""
    width = max(part.step_ids.shape[-1] for part, _ in found)
    pieces = [(_padded(part, width), rows) for part, rows in found]
    joined: dict[str, Any] = {}
    for name in {name for fields, _ in pieces for name in fields}:
        values = [(fields[name], rows) for fields, rows in pieces if name in fields]
        is_data = isinstance(values[0][0], dict)
        joined[name] = schema.merge(values) if is_data else np.concatenate([v for v, _ in values])
    return found[0][0]._replace(**joined)


def _padded(part: Part, width: int) -> dict[str, Any]:
    """`_filled`, with any sequences padded to `width` steps."""
    missing = width - part.step_ids.shape[-1]

    def pad(blank: int, leaf: Array) -> Array:
        if leaf.ndim < 2:
            return leaf
        padding = np.zeros((len(leaf), missing, *leaf.shape[2:]), leaf.dtype)
        return np.concatenate([leaf, padding + blank if blank else padding], axis=1)

    fields = _filled(part)
    if not (part.has_sequences and missing):
        return fields
    return fields | {
        name: map_leaves(functools.partial(pad, PADDING if name == "step_ids" else 0), values)
        for name, values in fields.items()
        if name != "earlier"
    }
