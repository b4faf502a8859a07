"""Plans the add of episode chunks, each of which may go on with runs that are stored."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..columns.column import NO_SLOTS
from ..common.dumps import Dump
from ..common.kernel import kernel
from ..common.nests import Array, Data, select
from ..common.refusals import located
from ..selection.prioritization import mean_priorities
from ..store import STATE
from ..table import GroupRows
from .chunks import AgentSteps, EpisodeChunk
from .links import (
    ABOUT,
    ENDING,
    EPISODE,
    ITEM,
    LAST,
    LINKS,
    MOST,
    OWNER,
    RUN,
    STEP,
    NewOwners,
    NewRows,
    Runs,
    unlinked,
    whole_id,
)  # fmt: skip
from .observations import continues, in_common_form

if TYPE_CHECKING:
    from .store import Trajectories

RowPriorities = Callable[[Hashable, GroupRows], Array | None]
"""Gives the priorities of a group's new rows, or None for the default."""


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
        priorities: RowPriorities,
        warn_of_unended: Callable[[list[Hashable]], None],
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
        about[:, ENDING], links = endings, np.zeros((count, 5), np.int32)
        _fill_links(links, slots, t_started, lengths, first)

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
        env_steps, count = [steps.env_steps for steps in chunk.agents], chunk.steps
        if self._store.synchronized and all(steps.rows != count for steps in chunk.agents):
            # An env step that completes no row gets no id, since it could never be updated.
            used = np.unique(np.concatenate([NO_SLOTS, *env_steps]))
            env_steps, count = [used.searchsorted(each) for each in env_steps], len(used)
        if episode is None:
            if not count:
                return
            episode = _OpenEpisode(self.next_episode, -1, {})
            self.next_episode += 1
        episode = _OpenEpisode(episode.number, episode.last_step, dict(episode.runs))
        for steps, offsets in zip(chunk.agents, env_steps, strict=True):
            self._add_steps(episode, steps, offsets, chunk.is_late or episode.last_step >= 0)
        self.next_step += count
        self.episodes.pop(chunk.episode, None)
        going_on = _OpenEpisode(episode.number, self.next_step - 1, episode.runs)
        self.episodes[chunk.episode] = None if chunk.done else going_on
        if chunk.done:
            self.finished.append(self.next_step - 1)
            self.unended += episode.runs

    def _add_steps(
        self, episode: _OpenEpisode, steps: AgentSteps, offsets: Array, is_late: bool
    ) -> None:
        """Plan one agent's steps, which lie at these `offsets` among the chunk's env steps."""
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
        env_steps = offsets + self.next_step
        slot = rows.append(steps, slot, env_steps, about, is_late or bool(offsets.item(0)))
        if not ending:
            t = steps.t_started + steps.rows
            runs[steps.agent] = _OpenRun(steps.group, slot, t, env_steps.item(-1))


class _PendingRows:
    """Collects one group's new steps, and their runs' new ends. `runs` is only read."""

    def __init__(self, runs: Runs) -> None:
        self.spaces: tuple[Any, Any] = (None, None)
        self._runs, self._schema = runs, runs.ends.schema
        self._rows: list[tuple[Data, int]] = []
        self._ends: dict[int, Data] = {}
        self._opened, self._last_step, self._in_order = 0, -1, True

    def continues(self, run: _OpenRun, steps: AgentSteps) -> bool:
        name = self._schema.observation
        end = self._ends.get(run.slot) or self._runs.ends.read(np.array([run.slot]), [name])
        return continues(steps.t_started - run.t, end[name], steps.data[name], steps.spaces[0])

    def append(
        self, steps: AgentSteps, slot: int | None, env_steps: Array,
        about: tuple[int, int], is_late: bool,
    ) -> int:  # fmt: skip
        """Add `steps` to the run in `slot`, or to a new run. Returns the run's slot.

        `about` is the run's (owner, episode). `is_late` says that the episode has earlier steps.
        """
        joins = is_late and slot is None
        if slot is None:
            slot, last = self._runs.vacant(self._opened), -1
            self._opened += 1
        elif slot in self._ends:
            last = self._ends[slot][ABOUT].item(0, LAST)
        else:
            last = self._runs.about.item(slot, LAST)
        links = unlinked(slot, int(steps.t_started), env_steps, joins)
        self._rows.append((steps.data | {LINKS: links}, steps.rows))
        self._ends[slot] = steps.end | {ABOUT: np.array([[last, *about, steps.ending]])}
        self._in_order &= env_steps.item(0) >= self._last_step
        self._last_step, self.spaces = env_steps.item(-1), steps.spaces
        return slot

    def joined(self, group: Hashable, first: int, count: int, priorities: RowPriorities) -> NewRows:
        """The collected rows, sorted into the `count` env steps whose ids start at `first`."""
        self._agree_on_observations()
        schema, ends = self._schema, [(end, 1) for end in self._ends.values()]
        data = self._rows[0][0] if len(self._rows) == 1 else schema.concatenate(self._rows)
        if not self._in_order:
            data = select(data, whole_id(data[LINKS][:, ITEM], first).argsort(kind="stable"))
        links, lengths = data[LINKS], None
        if not len(links) == count == 1:
            lengths = np.bincount(whole_id(links[:, ITEM], first) - first, minlength=count)
        rows = GroupRows(data, len(links), lengths)
        if group != STATE and (given := priorities(group, rows)) is not None:
            rows = rows._replace(priorities=given)
        end = ends[0][0] if len(ends) == 1 else schema.concatenate(ends)
        row_slots, end_slots = links[:, RUN].astype(np.int64), np.array(list(self._ends))
        return NewRows(self._runs, rows, row_slots, end, end_slots, self._opened)

    def _agree_on_observations(self) -> None:
        """If observations vary in size, convert the new ones to objects.

        The stored column converts itself when those objects are staged.
        """
        name = self._schema.observation
        holders, stored = [data for data, _ in self._rows], self._runs.ends.columns.get(name)
        if stored is not None and len(holders) == 1:
            given = holders[0][name]
            if type(given) is np.ndarray and (given.dtype, given.shape[1:]) == stored.usual:
                return
        holders += self._ends.values()
        columns = [data[name] for data in holders] + ([stored.take(NO_SLOTS)] if stored else [])
        for data, column in zip(holders, in_common_form(columns, self.spaces[0]), strict=False):
            data[name] = column


@kernel
def _fill_links(links: Array, slots: Array, t_started: Array, lengths: Array, first: int) -> None:
    """For runs that lie end to end, with one row in each env step from the id `first` on."""
    row = 0
    for run in range(len(slots)):
        for t in range(t_started[run], t_started[run] + lengths[run]):
            links[row, RUN], links[row, STEP], links[row, ITEM] = (
                slots[run],
                min(t, MOST),
                first + row,
            )
            row += 1
