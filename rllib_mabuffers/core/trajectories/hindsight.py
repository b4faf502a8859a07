"""Hindsight experience replay (Andrychowicz et al., 2017): relabels a sample, never the store."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..columns.column import NestedColumn
from ..columns.rows import Rows
from ..common import options
from ..common.kernel import kernel, prefetch
from ..common.nests import Array, as_array, leaves, map_leaves, objects, overlaid, select, unbatched
from . import kernels
from .links import ABOUT, LAST, LINKS, NEXT, PREVIOUS, RUN, STEP, Runs, next_row, previous_row

_ACHIEVED, _DESIRED = "achieved_goal", "desired_goal"
_STRATEGIES = ("future", "final", "episode")
_FUTURE, _FINAL, _EPISODE = range(3)
_MOST_SCANNED = 4096

GoalFunction = Callable[[Any, Any, Array], Any]
"""Takes batches of achieved goals, desired goals and infos, and gives one value for each."""


class Relabelled(NamedTuple):
    """What hindsight makes of some `entries` of a sample."""

    entries: Array
    goals: Any
    returns: Array
    terminated: Array | None
    """None if the stored flags stay."""

    def apply(self, returns: Array, *observations: Any, grids: Any = None) -> None:
        """Change a sample's `returns` and its desired goals, also in `grids` of observations."""
        returns[self.entries] = self.returns
        for seen in observations:
            seen[_DESIRED] = overlaid(seen[_DESIRED], self.entries, self.goals)
        if grids is not None:
            goals = select(self.goals, np.s_[:, None])
            grids[_DESIRED] = overlaid(grids[_DESIRED], self.entries, goals)


class Hindsight(NamedTuple):
    """Gives a `share` of the drawn transitions a goal that was achieved in their own run."""

    reward_fn: GoalFunction
    strategy: str = "future"
    share: float = 0.8
    terminated_fn: GoalFunction | None = None

    @classmethod
    def parse(cls, given: Any) -> "Hindsight | None":
        if given is None:
            return None
        if not isinstance(given, Mapping) or not callable(given.get("reward_fn")):
            raise ValueError(
                f"hindsight must be a dict with a function as reward_fn, got {given!r}"
            )
        if unknown := given.keys() - set(cls._fields):
            raise ValueError(f"hindsight has the unknown keys {unknown}; it takes {cls._fields}")
        parsed = cls(**given)
        if not (parsed.terminated_fn is None or callable(parsed.terminated_fn)):
            raise ValueError(
                f"hindsight's terminated_fn must be a function: {parsed.terminated_fn!r}"
            )
        return parsed._replace(
            strategy=options.choice("hindsight's strategy", parsed.strategy, _STRATEGIES),
            share=options.number("hindsight's share", parsed.share, 0, 1),
        )

    def relabel(
        self, runs: Runs, starts: Array, horizons: Array, gamma: float, rng: np.random.Generator
    ) -> Relabelled | None:
        """Choose goals and sum rewards for transitions from `starts`. None if none is chosen.

        It shortens `horizons` in place where `terminated_fn` ends a sum.
        """
        rows = runs.group.rows
        name = rows.schema.observation
        held, ends = rows.columns[name], runs.ends.columns[name]
        if not (isinstance(held, NestedColumn) and isinstance(ends, NestedColumn)) or not (
            _ACHIEVED in held.members and _DESIRED in held.members
        ):
            raise ValueError(
                f"{rows.label}: hindsight needs Dict observations with {_ACHIEVED} and {_DESIRED}, "
                "which no connector or wrapper has flattened"
            )
        entries, reads, chain, chosen, at_end = _plan(
            rows.array(LINKS), runs.ends.array(ABOUT), rows.head, starts, horizons,
            rng.random(len(starts)), self.share, _STRATEGIES.index(self.strategy),
        )  # fmt: skip
        if not chosen:
            return None
        last = reads[_AT_END, :at_end], reads[_END_SLOT, :at_end]
        achieved = held.members[_ACHIEVED].take(reads[_NEXT_SLOT])
        achieved = overlaid(achieved, last[0], ends.members[_ACHIEVED].take(last[1]))
        goals, achieved = select(achieved, slice(chosen)), select(achieved, slice(chosen, None))
        index, firsts = entries[:, :chosen]
        given = (
            achieved,
            map_leaves(lambda leaf: leaf.take(reads[_ENTRY, chosen:], 0), goals),
            _infos(rows, runs, reads, last, chosen),
        )
        rewards, stops = _called(self.reward_fn, "reward_fn", given), None
        if self.terminated_fn is not None:
            stops = _called(self.terminated_fn, "terminated_fn", given) != 0
            chain[stops, NEXT] = 0
        returns, steps, _ = kernels.n_step_returns(chain, rewards, firsts, horizons[index], gamma)
        if stops is None:
            return Relabelled(index, goals, returns, None)
        horizons[index] = steps
        return Relabelled(index, goals, returns, stops[firsts + steps - 1])


def _called(function: GoalFunction, name: str, given: tuple[Any, Any, Array]) -> Array:
    values, count = as_array(function(*given)), len(given[2])
    if values.shape != (count,) or values.dtype.kind not in "biuf":
        raise ValueError(
            f"hindsight's {name} must give one number for each goal, with shape ({count},), but "
            f"gave {values.dtype} of shape {values.shape}. The goals have shape "
            f"{next(leaves(given[0])).shape}"
        )
    return values.astype(np.float64)


def _infos(rows: Rows, runs: Runs, reads: Array, last: tuple[Array, Array], skipped: int) -> Array:
    """The infos after the steps to sum. If rows hold those, their further columns join them."""
    schema, name, slots = rows.schema, rows.schema.infos, reads[_OWN_SLOT, skipped:]
    if name in runs.ends.columns:
        after = rows.columns[name].take(reads[_NEXT_SLOT])
        infos: Array = overlaid(after, last[0], runs.ends.columns[name].take(last[1]))[skipped:]
        return infos
    further = rows.columns.keys() - {schema.observation, schema.action, schema.reward, name, LINKS}
    has_infos = name in rows.columns
    infos = rows.columns[name].take(slots) if has_infos else np.full(len(slots), {}, object)
    if not further:
        return infos
    columns = unbatched(rows.take(slots, further))
    return objects([info | values for info, values in zip(infos, columns, strict=True)])


_OWN_SLOT, _NEXT_SLOT, _ENTRY, _AT_END, _END_SLOT = range(5)


@kernel
def _plan(
    links: Array, about: Array, head: int, starts: Array, horizons: Array,
    uniforms: Array, share: float, strategy: int,
) -> tuple[Array, Array, Array, int, int]:  # fmt: skip
    """Choose the transitions to relabel, and find the rows whose next observations are needed.

    Returns:
        For each chosen transition, its index and its first step in the chain. The reads, first of
        each one's goal and then of each step to sum. A chain that links those steps. How many are
        chosen, and how many reads are of a run's end, which `_AT_END` and `_END_SLOT` list.
    """
    size, width, entries = len(links), links.shape[1], np.empty((2, len(starts)), np.int64)
    lasts, lengths = np.empty_like(starts), np.empty_like(starts)
    chosen = steps = at_end = 0
    # Each pass starts to load what the next one needs, so that cache misses overlap.
    for i in range(len(starts)):
        if uniforms[i] < share:
            entries[0, chosen], chosen = i, chosen + 1
            prefetch(links, starts[i] % size * width)
    firsts = starts[entries[0, :chosen]]
    for n in range(chosen):
        lasts[n] = about[links[firsts[n] % size, RUN], LAST]
        prefetch(links, lasts[n] % size * width)
    places = np.empty(chosen)
    for n in range(chosen):
        t, newest = links[firsts[n] % size, STEP], links[lasts[n] % size, STEP]
        entries[1, n], lengths[n] = steps, max(1, min(newest + 1 - t, horizons[entries[0, n]]))
        steps += lengths[n]
        oldest = newest if strategy == _FINAL else t if strategy == _FUTURE else 0
        # Below `share`, the number that chose the transition is still uniform.
        places[n] = oldest + uniforms[entries[0, n]] / share * (newest + 1 - oldest)
        prefetch(links, _guess(links, head, firsts[n], lasts[n], int(places[n]))[0] % size * width)
    reads, chain = np.empty((5, chosen + steps), np.int64), np.ones((steps, NEXT + 1), np.int32)
    for n in range(chosen):
        reads[_OWN_SLOT, n] = _goal_row(links, head, firsts[n], lasts[n], places[n])
        chain[entries[1, n] + lengths[n] - 1, NEXT] = 0
    for offset in range(lengths[:chosen].max() if chosen else 0):
        for n in range(chosen):
            if offset < lengths[n]:
                read = chosen + entries[1, n] + offset
                reads[_OWN_SLOT, read], reads[_ENTRY, read] = firsts[n], n
                firsts[n] = max(firsts[n], next_row(links, firsts[n]))
                prefetch(links, firsts[n] % size * width)
    for read in range(chosen + steps):
        slot = reads[_OWN_SLOT, read] % size
        reads[_OWN_SLOT, read], reads[_NEXT_SLOT, read] = slot, (slot + links[slot, NEXT]) % size
        if links[slot, NEXT] == 0:
            reads[_AT_END, at_end], reads[_END_SLOT, at_end] = read, links[slot, RUN]
            at_end += 1
    return entries, reads, chain, chosen, at_end


@kernel
def _goal_row(links: Array, head: int, start: int, last: int, place: float) -> int:
    """The row, in the run of `start`, whose step number is `place` rounded down."""
    newest = links[last % len(links), STEP]
    if place >= newest:
        return last
    found = _row_at(links, head, start, last, int(place))
    held = links[found % len(links), STEP]
    if held <= place:
        return found
    # That step is not held. Given that, `place` is uniform below `held`, and serves for a new draw.
    return _row_at(
        links, head, start, last, min(held + int(place / held * (newest + 1 - held)), newest)
    )


@kernel
def _row_at(links: Array, head: int, start: int, last: int, step: int) -> int:
    """The row with this `step` number in the run of `start`, or else its oldest row held.

    Envs take turns evenly, so it looks for the run near a guess, and walks only the rest.
    """
    size, run, row = len(links), links[start % len(links), RUN], start
    guess, stride = _guess(links, head, start, last, step)
    for near in range(guess, min(guess + min(int(2 * stride), _MOST_SCANNED), last) + 1):
        if links[near % size, RUN] == run:
            row = near
            break
    while links[row % size, STEP] < step and next_row(links, row) >= 0:
        row = next_row(links, row)
    while links[row % size, STEP] > step and previous_row(links, row) >= head:
        row = previous_row(links, row)
    return row


@kernel
def _guess(links: Array, head: int, start: int, last: int, step: int) -> tuple[int, float]:
    """Where a run's row with this `step` number is if its rows lie evenly, and how far apart."""
    t = links[start % len(links), STEP]
    left = links[last % len(links), STEP] - t
    stride = (last - start) / left if left > 0 else max(links[start % len(links), PREVIOUS], 1)
    return min(max(start + int((step - t) * stride + 0.5), head), last), float(stride)
