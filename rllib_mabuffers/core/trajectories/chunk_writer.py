"""Plans the add of episode chunks, each of which may go on with runs that are stored."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..columns.column import NO_SLOTS
from ..common.dumps import Dump
from ..common.nests import Array, Data, select
from ..common.refusals import located
from ..selection.prioritization import mean_priorities
from ..store import STATE
from ..table import GroupRows
from .chunks import PRIORITY, AgentSteps, EpisodeChunk
from .links import (
    ABOUT,
    ENDING,
    EPISODE,
    LAST,
    LINKS,
    OWNER,
    RUN,
    NewOwners,
    NewRows,
    Runs,
    unlinked,
)  # fmt: skip
from .observations import continues, in_common_form

if TYPE_CHECKING:
    from .store import Trajectories

RowPriorities = Callable[[Hashable, GroupRows], Array | None]
"""Gives the priorities of a group's new rows, or None for their `PRIORITY` or the default."""


class _OpenRun(NamedTuple):
    """A run whose agent has not ended, and will make step `t` next."""

    group: Hashable
    slot: int
    t: int
    last_step: int
    """The id of the env step of its newest row."""


class _OpenEpisode(NamedTuple):
    number: int
    last_step: int
    runs: dict[Hashable, _OpenRun]
    """By agent."""


class ChunkWriter:
    """Writes chunks into the trajectories that `store` gives, and knows the open episodes."""

    def __init__(self, store: Callable[[], "Trajectories"]) -> None:
        self._store = store
        self.open: OrderedDict[Hashable, _OpenEpisode] = OrderedDict()
        """Unfinished episodes by the caller's id, the least recently extended first."""

    def add(
        self,
        chunks: list[EpisodeChunk],
        priorities: RowPriorities = lambda *_: None,
        warn_of_unended: Callable[[list[Hashable]], None] = lambda _: None,
    ) -> None:
        """Store all of `chunks`, or nothing. A chunk that continues an earlier one is joined to it.

        `warn_of_unended` is given the agents, if any, whose episode ended before they did.
        """
        store, first = self._store(), self._store().table.ids.stop
        plan = _Plan(store, self.open)
        for chunk in chunks:
            plan.add(store.with_state_apart(chunk))
        if plan.unended:
            warn_of_unended(plan.unended)
        count, new, shared = plan.next_step - first, {}, None
        for group, pending in plan.rows.items():
            try:
                new[group] = pending.joined(group, first, count, priorities)
            except ValueError as error:
                raise located(store.label(group), error) from None
        if store.synchronized:
            by_group = [(each.rows.priorities, each.rows.lengths) for each in new.values()]
            shared = mean_priorities(count, by_group)

        def commit() -> None:
            for episode_id, episode in plan.episodes.items():
                self.open.pop(episode_id, None)
                if episode is not None:
                    self.open[episode_id] = episode
            store.episodes.count(plan.next_episode, plan.finished)
            store.steps_added += sum(chunk.steps for chunk in chunks)
            for group, pending in plan.rows.items():
                store.spaces[group] = pending.spaces

        store.append(count, new, plan.owners, shared, plan.endings, commit)

    def add_episodes(
        self, group: Hashable, data: Data, ends: Data,
        lengths: Array, t_started: Array, endings: Array, priorities: Array | None,
        first_id: Hashable = None, last_id: Hashable = None,
    ) -> None:  # fmt: skip
        """The direct path of `add`, for many episodes of a single agent.

        `data` and `priorities` have their rows end to end. The others have one value an episode.

        Args:
            first_id: The open episode that the first one continues, without a gap.
            last_id: The last one stays open, under this id.
        """
        store, owners, count = self._store(), NewOwners({}, {}), int(lengths.sum())
        runs, first, episodes = store.runs_of(group), store.table.ids.stop, store.episodes.added
        earlier = self.open.get(first_id)
        opened, stops = len(lengths) - (earlier is not None), first + lengths.cumsum()
        slots, about = np.empty(len(lengths), np.int64), np.empty((len(lengths), 4), np.int64)
        slots[len(slots) - opened :] = runs.vacancies(opened)
        about[:, LAST], about[:, OWNER] = -1, store.owners.number(None, group, owners)
        about[:, EPISODE] = np.arange(opened - len(slots), opened) + episodes
        if earlier is not None:
            slots[0] = earlier.runs[None].slot
            about[0] = runs.about[slots[0]]
        about[:, ENDING] = endings
        pieces = np.column_stack([slots, t_started, lengths, np.zeros_like(slots)])
        links = unlinked(pieces.astype(np.int64, copy=False), np.arange(first, first + count))

        def commit() -> None:
            finished = (stops - 1).tolist()
            self.open.pop(first_id, None)
            if last_id is not None:
                t, last_step = t_started.item(-1) + lengths.item(-1), finished.pop()
                run = _OpenRun(group, slots.item(-1), t, last_step)
                self.open[last_id] = _OpenEpisode(about.item(-1, EPISODE), last_step, {None: run})
            store.episodes.count(episodes + opened, finished)
            store.steps_added += count

        rows = GroupRows(data | {LINKS: links}, count, None, priorities)
        new = NewRows(runs, rows, slots.repeat(lengths), ends | {ABOUT: about}, slots, opened)
        store.append(count, {group: new}, owners, priorities, (), commit)

    def forget_evicted(self, head: int) -> None:
        while self.open and next(iter(self.open.values())).last_step < head:
            self.open.popitem(last=False)

    def renumber(self, group: Hashable, slots: Array) -> None:
        """Follow a group's runs to their new slots. `slots` maps old slots to new ones."""
        for episode, agent, run in self._held_runs():
            if run.group == group:
                episode.runs[agent] = run._replace(slot=slots.item(run.slot))

    def dump(self) -> list[Any]:
        return [
            [episode_id, number, last_step, [[agent, *run] for agent, run in runs.items()]]
            for episode_id, (number, last_step, runs) in self.open.items()
        ]

    def restore(self, dump: Dump) -> None:
        for episode_id, number, last_step, runs in dump["running"]:
            open_runs = {agent: _OpenRun(*fields) for agent, *fields in runs}
            self.open[episode_id] = _OpenEpisode(int(number), int(last_step), open_runs)
        for episode, agent, (group, slot, t, last_step) in self._held_runs():
            owner = self._store().owners.numbers.get(agent)
            self._store().runs[group].check_open(slot, owner, episode.number, t, last_step)

    def _held_runs(self) -> Iterator[tuple[_OpenEpisode, Hashable, _OpenRun]]:
        head = self._store().table.ids.start
        for episode in self.open.values():
            yield from ((episode, a, r) for a, r in episode.runs.items() if r.last_step >= head)


class _Plan:
    """What an add of chunks will change. Making the plan changes nothing."""

    def __init__(self, store: "Trajectories", open_episodes: dict[Hashable, _OpenEpisode]) -> None:
        self.rows: dict[Hashable, _PendingRows] = {}
        self.episodes: dict[Hashable, _OpenEpisode | None] = {}
        self.finished: list[int] = []
        """The last env step of each episode that ends."""
        self.endings: list[tuple[Hashable, int, int]] = []
        """(group, slot, ending) of the runs whose ending arrived without a new step."""
        self.unended: list[Hashable] = []
        """The agents whose episode ended before they did."""
        self.owners, held = NewOwners({}, {}), store.table.ids
        self.next_step, self.next_episode = held.stop, store.episodes.added
        self._store, self._open, self._head = store, open_episodes, held.start

    def add(self, chunk: EpisodeChunk) -> None:
        episode = self.episodes.get(chunk.episode, self._open.get(chunk.episode))
        agents, count = chunk.agents, chunk.steps
        if self._store.synchronized and all(steps.rows != count for steps in agents):
            # An env step that completes no row gets no id, since it could never be updated.
            used = np.unique(np.concatenate([NO_SLOTS, *(steps.env_steps for steps in agents)]))
            agents = [own._replace(env_steps=used.searchsorted(own.env_steps)) for own in agents]
            count = len(used)
        if episode is None:
            if not count:
                return
            number, is_late, runs = self.next_episode, chunk.is_late, {}
            self.next_episode += 1
        else:
            number, runs = episode.number, dict(episode.runs)
            is_late = chunk.is_late or episode.last_step >= 0
        episode = _OpenEpisode(number, self.next_step + count - 1, runs)
        for steps in agents:
            self._add_steps(episode, steps, is_late)
        self.next_step += count
        self.episodes.pop(chunk.episode, None)
        self.episodes[chunk.episode] = None if chunk.done else episode
        if chunk.done:
            self.finished.append(episode.last_step)
            self.unended += runs

    def _add_steps(self, episode: _OpenEpisode, steps: AgentSteps, is_late: bool) -> None:
        """`is_late` says that the episode has steps before this chunk."""
        store, ending, runs = self._store, steps.ending, episode.runs
        run = runs.pop(steps.agent, None) if ending else runs.get(steps.agent)
        if run and (run.last_step < self._head or run.group != steps.group):
            run = None
        if run and steps.group == STATE:  # A chunk does not say how many states came before it.
            steps = steps._replace(t_started=run.t)
        if not steps.rows:
            if run and ending and steps.t_started == run.t:
                self.endings.append((run.group, run.slot, ending))
            return
        if (rows := self.rows.get(steps.group)) is None:
            rows = self.rows[steps.group] = _PendingRows(store.runs_of(steps.group))
        slot = run.slot if run and rows.continues(run, steps) else None
        about = store.owners.number(steps.agent, steps.group, self.owners), episode.number
        slot = rows.append(steps, slot, self.next_step, about, is_late)
        if not ending:
            runs[steps.agent] = _OpenRun(
                steps.group, slot, steps.t_started + steps.rows, rows.last_step
            )


class _PendingRows:
    """Collects one group's new steps, and their runs' new ends. `runs` is only read."""

    def __init__(self, runs: Runs) -> None:
        self.spaces: tuple[Any, Any] = (None, None)
        self._runs, self._schema = runs, runs.ends.schema
        self.last_step = -1
        """The id of the env step of the latest row."""
        self._rows: list[tuple[Data, int]] = []
        self._pieces: list[tuple[int, int, int, bool]] = []
        self._env_steps: list[Array] = []
        self._firsts: list[int] = []
        """For each piece, the id from which its `_env_steps` count."""
        self._ends: dict[int, Data] = {}
        self._about: dict[int, tuple[int, int, int, int]] = {}
        self._opened, self._in_order = 0, True

    def continues(self, run: _OpenRun, steps: AgentSteps) -> bool:
        name, skipped = self._schema.observation, steps.t_started - run.t
        if steps.is_unbroken:
            return not skipped
        end = self._ends.get(run.slot) or self._runs.ends.read(np.array([run.slot]), [name])
        return continues(skipped, end[name], steps.data[name], steps.spaces[0])

    def append(
        self, steps: AgentSteps, slot: int | None, first: int, about: tuple[int, int], is_late: bool
    ) -> int:
        """Add `steps` to the run in `slot`, or to a new run. Returns the run's slot.

        `first` is the id of the chunk's first env step, and `about` the run's (owner, episode).
        """
        offset = steps.env_steps.item(0)
        joins = slot is None and (is_late or offset > 0)
        if slot is None:
            slot, last = self._runs.vacant(self._opened), -1
            self._opened += 1
        elif slot in self._about:
            last = self._about[slot][LAST]
        else:
            last = self._runs.about.item(slot, LAST)
        self._rows.append((dict(steps.data), steps.rows))
        self._pieces.append((slot, steps.t_started, steps.rows, joins))
        self._env_steps.append(steps.env_steps)
        self._firsts.append(first)
        self._ends[slot], self._about[slot] = dict(steps.end), (last, *about, steps.ending)
        self._in_order &= first + offset >= self.last_step
        self.last_step, self.spaces = first + steps.env_steps.item(-1), steps.spaces
        return slot

    def joined(self, group: Hashable, first: int, count: int, priorities: RowPriorities) -> NewRows:
        """The collected rows, sorted into the `count` env steps whose ids start at `first`."""
        self._agree_on_observations()
        schema, ends = self._schema, [(end, 1) for end in self._ends.values()]
        pieces = np.array(self._pieces, np.int64)
        if len(pieces) == 1:
            data, items = self._rows[0][0], self._env_steps[0] + self._firsts[0]
        else:
            data = schema.concatenate(self._rows)
            items = np.concatenate(self._env_steps) + np.repeat(self._firsts, pieces[:, 2])
        data[LINKS] = unlinked(pieces, items)
        if not self._in_order:
            data = select(data, items.argsort(kind="stable"))
        lengths = None if len(items) == count == 1 else np.bincount(items - first, minlength=count)
        rows = GroupRows(data, len(items), lengths, data.pop(PRIORITY, None))
        if group != STATE and (given := priorities(group, rows)) is not None:
            rows = rows._replace(priorities=given)
        end = ends[0][0] if len(ends) == 1 else schema.concatenate(ends)
        end[ABOUT] = np.array(list(self._about.values()), np.int64)
        row_slots, end_slots = data[LINKS][:, RUN].astype(np.int64), np.array(list(self._ends))
        return NewRows(self._runs, rows, row_slots, end, end_slots, self._opened)

    def _agree_on_observations(self) -> None:
        """If observations vary in size, convert the new ones to objects.

        The stored column converts itself when those objects are staged.
        """
        name = self._schema.observation
        holders, stored = [data for data, _ in self._rows], self._runs.ends.columns.get(name)
        if stored is not None and all(
            type(given := data[name]) is np.ndarray
            and (given.dtype, given.shape[1:]) == stored.usual
            for data in holders
        ):
            return
        holders += self._ends.values()
        columns = [data[name] for data in holders] + ([stored.take(NO_SLOTS)] if stored else [])
        for data, column in zip(holders, in_common_form(columns, self.spaces[0]), strict=False):
            data[name] = column
