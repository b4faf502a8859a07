"""Works out which stored runs and episodes new chunks continue."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ..columns.column import NO_SLOTS
from ..columns.schema import Schema
from ..common.dumps import Dump, Stream
from ..common.nests import Array
from ..items.values import STATE
from .chunks import AgentSteps, EpisodeChunk, imported_id
from .continuation import continues
from .links import Runs
from .owners import NewOwners, Owners
from .pending_rows import PendingRows


class OpenRun(NamedTuple):
    """A run whose agent has not ended."""

    group: Hashable
    slot: int
    t: int
    """The step that the agent makes next."""
    last_step: int
    """The id of the env step of its newest row."""


class OpenEpisode(NamedTuple):
    """An episode that has not ended: its number, its newest env step, and open runs by agent."""

    number: int
    last_step: int
    runs: dict[Hashable, OpenRun]


class Episodes:
    """The episodes that have a step in a table. They are numbered in order of arrival."""

    def __init__(self) -> None:
        self.added = 0
        self.open: OrderedDict[Hashable, OpenEpisode] = OrderedDict()
        """Unfinished episodes by the caller's episode id, least recently extended first."""
        self.finished: deque[int] = deque()
        """Each finished episode's last env step."""

    def __len__(self) -> int:
        return len(self.open) + len(self.finished)

    def commit(self, plan: "JoinPlan", head: int) -> None:
        """Apply `plan`, and forget the episodes whose env steps all lie before `head`."""
        for episode_id, episode in plan.episodes.items():
            self.open.pop(episode_id, None)
            if episode is not None:
                self.open[episode_id] = episode
        self.finished += plan.finished
        self.added = plan.next_episode
        self._forget_before(head)

    def add_whole(self, last_steps: Array, unfinished: Array, head: int) -> None:
        """Count episodes that no chunk will continue, and whose newest env steps are these."""
        self.finished += last_steps[~unfinished].tolist()
        for index in np.flatnonzero(unfinished).tolist():
            number = self.added + index
            self.open[imported_id(number)] = OpenEpisode(number, last_steps.item(index), {})
        self.added += len(last_steps)
        self._forget_before(head)

    def held_runs(self, head: int) -> Iterator[tuple[OpenEpisode, Hashable, OpenRun]]:
        """(episode, agent, run) of the open runs that have a row from env step `head` on."""
        for episode in self.open.values():
            for agent, run in episode.runs.items():
                if run.last_step >= head:
                    yield episode, agent, run

    def renumber(self, group: Hashable, slots: Array, head: int) -> None:
        """Update a group's open runs after `Runs.trim`. `slots` maps old slots to new ones."""
        for episode, agent, run in self.held_runs(head):
            if run.group == group:
                episode.runs[agent] = run._replace(slot=slots.item(run.slot))

    def dump(self) -> Dump:
        running = [
            [episode_id, number, last_step, [[agent, *run] for agent, run in runs.items()]]
            for episode_id, (number, last_step, runs) in self.open.items()
        ]
        finished = Stream.of(np.array(self.finished, np.int64))
        return {"running": running, "finished": finished, "episodes_added": self.added}

    def restore(self, dump: Dump, head: int) -> None:
        for episode_id, number, last_step, runs in dump["running"]:
            open_runs = {agent: OpenRun(*fields) for agent, *fields in runs}
            self.open[episode_id] = OpenEpisode(int(number), int(last_step), open_runs)
        self.finished, self.added = deque(dump["finished"].read().tolist()), dump["episodes_added"]
        self._forget_before(head)

    def _forget_before(self, head: int) -> None:
        while self.finished and self.finished[0] < head:
            self.finished.popleft()
        while self.open and next(iter(self.open.values())).last_step < head:
            self.open.popitem(last=False)


class JoinPlan:
    """What an add of chunks will change. Making the plan changes nothing.

    Args:
        held: The ids of the env steps in the table.
        runs_of: Gives a group's runs, which are new if it has none.
        dense: Env steps that complete no row get no id. They could never be updated.
    """

    def __init__(
        self,
        episodes: Episodes,
        owners: Owners,
        held: range,
        runs_of: Callable[[Hashable], Runs],
        schema: Schema,
        dense: bool,
    ) -> None:
        self.rows: dict[Hashable, PendingRows] = {}
        self.episodes: dict[Hashable, OpenEpisode | None] = {}
        self.finished: list[int] = []
        self.endings: list[tuple[OpenRun, int]] = []
        """(run, ending bits) for agents whose end arrived without a new step."""
        self.unended: list[Hashable] = []
        """The agents whose episode ended before they did."""
        self.new_owners = NewOwners(owners)
        self.next_step, self.next_episode = held.stop, episodes.added
        self._open, self._head = episodes.open, held.start
        self._runs_of, self._schema, self._dense = runs_of, schema, dense

    def add(self, chunk: EpisodeChunk) -> None:
        episode = self.episodes.get(chunk.episode, self._open.get(chunk.episode))
        env_steps, count = [steps.env_steps for steps in chunk.agents], chunk.steps
        if self._dense and all(steps.rows != count for steps in chunk.agents):
            used = np.unique(np.concatenate([NO_SLOTS, *env_steps]))
            env_steps, count = [used.searchsorted(own) for own in env_steps], len(used)
        if episode is None:
            if not count:
                return
            episode = OpenEpisode(self.next_episode, -1, {})
            self.next_episode += 1
        runs = dict(episode.runs)
        for steps, own in zip(chunk.agents, env_steps, strict=True):
            late = episode.last_step >= 0 or bool(steps.rows and own.item(0))
            self._add_steps(steps, own + self.next_step, runs, episode.number, late)
        self.next_step += count
        self.episodes.pop(chunk.episode, None)
        if chunk.done:
            self.episodes[chunk.episode] = None
            self.finished.append(self.next_step - 1)
            self.unended += runs
        else:
            self.episodes[chunk.episode] = OpenEpisode(episode.number, self.next_step - 1, runs)

    def _add_steps(
        self,
        steps: AgentSteps,
        env_steps: Array,
        runs: dict[Hashable, OpenRun],
        episode: int,
        late: bool,
    ) -> None:
        ending = steps.ending
        run = runs.pop(steps.agent, None) if ending else runs.get(steps.agent)
        if run and (run.last_step < self._head or run.group != steps.group):
            run = None
        if run and steps.group == STATE:  # A chunk does not say how many states came before it.
            steps = steps._replace(t_started=run.t)
        if not steps.rows:
            if run and ending and continues(steps.t_started - run.t, None, None):
                self.endings.append((run, ending))
            return
        if (rows := self.rows.get(steps.group)) is None:
            rows = self.rows[steps.group] = PendingRows(self._runs_of(steps.group), self._schema)
        slot = None
        if run:
            last, first = rows.last_observation(run.slot), steps.data[self._schema.observation]
            if continues(steps.t_started - run.t, last, first, steps.spaces[0]):
                slot = run.slot
        owner = self.new_owners.number(steps.agent, steps.group)
        slot = rows.append(steps, slot, env_steps, (owner, episode), late)
        if not ending:
            t = steps.t_started + steps.rows
            runs[steps.agent] = OpenRun(steps.group, slot, t, env_steps.item(-1))
