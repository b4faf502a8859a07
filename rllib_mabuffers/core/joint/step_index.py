"""Links env steps into episodes.

The index is derived from the rows' links when a joint sample needs it, so it is not saved and
costs other users nothing. Bringing it up to date is O(rows added since, plus open episodes).
"""

from collections import deque
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from ..common.kernel import kernel
from ..common.memory import allocate
from ..common.nests import Array
from ..runs import links as link
from ..runs.links import Runs, previous_row, whole_id
from ..table import Table

_NEXT, _PREVIOUS = range(2)
"""An env step's record: the distances to its episode's next and previous step, or 0 for none."""

NUMBER, FIRST, LAST, LENGTH = range(4)
"""An episode's record: its number, the ids of its first and newest step, and its steps.

`FIRST` is -1 if the episode's start or a later step is missing.
"""

_EPISODE, _EARLIEST, _KIND = range(3)
"""What a new env step's rows say: its episode, the earliest env step in which one of them has its
previous row (-1 if that is evicted), and the largest of their kinds."""
_OPENS_EPISODE, _GOES_ON, _FOLLOWS_GAP = range(3)
_NEVER = np.iinfo(np.int64).max


class StepIndex:
    """For each env step of a synchronized table, the next and the previous one of its episode."""

    def __init__(self, table: Table, runs: Mapping[Hashable, Runs]) -> None:
        self.finished: deque[Array] = deque()
        """Records of whole episodes that have ended. The reader may take them away."""
        self._table, self._runs = table, runs
        self._steps = np.empty((0, 2), np.int32)
        self._open = np.empty((0, 4), np.int64)
        self._indexed, self._last_wait = 0, -1

    @property
    def is_turn_based(self) -> bool:
        """Whether an agent that is held has waited while others made an env step."""
        return self._last_wait >= self._table.ids.start

    def refresh(self, open_episodes: Callable[[], Array]) -> None:
        """Take in the env steps that have been added, and the episodes that have ended."""
        table, held = self._table, self._table.ids
        if (first := max(self._indexed, held.start)) < held.stop:
            if not len(self._steps):
                self._steps = allocate((table.capacity, 2), np.int32)
            facts = np.tile(np.array([-1, _NEVER, _OPENS_EPISODE]), (held.stop - first, 1))
            for key, group in table.groups.items():
                rows, about = group.rows, self._runs[key].ends.array(link.ABOUT)
                links, start = rows.array(link.LINKS), group.spans.start(first)
                _gather_facts(links, about, rows.head, start, rows.tail, held.start, first, facts)
            numbers = np.union1d(self._open[:, NUMBER], facts[:, _EPISODE])
            episodes = np.full((len(numbers), 4), -1)
            episodes[:, NUMBER] = numbers
            episodes[numbers.searchsorted(self._open[:, NUMBER])] = self._open
            facts[:, _EPISODE] = numbers.searchsorted(facts[:, _EPISODE])
            last_wait = _link_steps(self._steps, episodes, facts, held.start, first)
            self._open, self._indexed = episodes, held.stop
            self._last_wait = max(self._last_wait, last_wait)
        if len(episodes := self._open):
            goes_on = np.isin(episodes[:, NUMBER], open_episodes())
            if len(whole := episodes[~goes_on & (episodes[:, FIRST] >= held.start)]):
                self.finished.append(whole)
            self._open = episodes[goes_on & (episodes[:, LAST] >= held.start)]
        while self.finished and self.finished[0][:, FIRST].max() < held.start:
            self.finished.popleft()

    def windows(
        self, drawn: Array, offsets: Array, length: int, burn_in: int
    ) -> tuple[Array, Array, Array]:
        """The windows in which each `drawn` step has this offset among `length` steps with a loss.

        Returns a grid as `read_sequences` takes it, each window's burn-in and its length in all.
        """
        grid = np.full((len(drawn), burn_in + length + 1), -1)
        head = self._table.ids.start
        return grid, *_fill_windows(self._steps, head, drawn, offsets, length, burn_in, grid)

    def steps_of(self, episodes: Array) -> Array:
        """The ids of the steps of the `episodes` with these records, end to end."""
        return _walk(self._steps, episodes[:, FIRST].copy(), episodes[:, LENGTH].copy())


@kernel
def _gather_facts(
    links: Array, about: Array, head: int, start: int, stop: int,
    oldest: int, first: int, facts: Array,
) -> None:  # fmt: skip
    """Record what the rows `start` to `stop` say of their env steps, whose ids start at `first`."""
    for position in range(start, stop):
        own = links[position % len(links)]
        fact = facts[whole_id(own[link.ITEM], first) - first]
        fact[_EPISODE] = about[own[link.RUN], link.EPISODE]
        before = previous_row(links, position)
        if before >= head:
            step = whole_id(links[before % len(links), link.ITEM], oldest)
            fact[_EARLIEST] = min(fact[_EARLIEST], step)
        elif before >= 0:
            fact[_EARLIEST] = -1
        if before < 0 and own[link.STEP]:
            fact[_KIND] = _FOLLOWS_GAP
        elif own[link.PREVIOUS] and fact[_KIND] == _OPENS_EPISODE:
            fact[_KIND] = _GOES_ON


@kernel
def _link_steps(steps: Array, episodes: Array, facts: Array, head: int, first: int) -> int:
    """Append new env steps to their episodes. Returns the last that an agent sat out, or -1."""
    last_wait = -1
    for i in range(len(facts)):
        step, episode, kind = first + i, episodes[facts[i, _EPISODE]], facts[i, _KIND]
        last = episode[LAST]
        steps[step % len(steps)] = 0
        if last >= head and kind != _FOLLOWS_GAP:
            steps[last % len(steps), _NEXT] = steps[step % len(steps), _PREVIOUS] = step - last
            episode[LENGTH] += 1
            if facts[i, _EARLIEST] < last:
                last_wait = max(last_wait, last)
        else:
            episode[FIRST], episode[LENGTH] = step if last < 0 and kind == _OPENS_EPISODE else -1, 1
        episode[LAST] = step
    return last_wait


@kernel
def _fill_windows(
    steps: Array, head: int, drawn: Array, offsets: Array, length: int, burn_in: int, grid: Array
) -> tuple[Array, Array]:
    burn_ins, lengths = np.zeros_like(drawn), np.zeros_like(drawn)
    for i in range(len(drawn)):
        first, earlier = drawn[i], 0
        for _ in range(offsets[i] + burn_in):
            back = steps[first % len(steps), _PREVIOUS]
            if 0 < back <= first - head:
                first -= back
                earlier += 1
            else:
                break
        most = earlier + length - offsets[i]
        burn_ins[i], grid[i, 0] = max(0, earlier - offsets[i]), first
        for column in range(most):
            lengths[i] += 1
            ahead = steps[grid[i, column] % len(steps), _NEXT]
            if ahead == 0:
                break
            grid[i, column + 1] = grid[i, column] + ahead
    return burn_ins, lengths


@kernel
def _walk(steps: Array, firsts: Array, lengths: Array) -> Array:
    ids, done = np.empty(lengths.sum(), np.int64), 0
    for i in range(len(firsts)):
        step = firsts[i]
        for _ in range(lengths[i]):
            ids[done], done = step, done + 1
            step += steps[step % len(steps), _NEXT]
    return ids
