"""Trajectories: rows linked into agents' runs, and env steps linked into episodes."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .columns.column import NO_SLOTS
from .columns.factory import ColumnFactory
from .common.dumps import Dump
from .common.nests import Array, row_shape
from .common.refusals import located
from .items.item_ring import StagedItems
from .items.values import STATE, GroupRows, Items
from .joint.sampler import JointSampler
from .runs import old_links, spaces
from .runs.chunks import EpisodeChunk, WholeRuns
from .runs.episode_order import EpisodeOrder
from .runs.joining import Episodes, JoinPlan, OpenRun
from .runs.links import ABOUT, ENDING, LINKS, MOST, Runs, StagedRuns, unlinked_runs
from .runs.owners import ROWS_SAMPLED, RUNS_HELD, NewOwners, Owners
from .runs.reader import RunReader
from .runs.shared_state import StateReader, with_state_apart
from .runs.stacks import StackReader, with_whole_stacks
from .runs.starts import Starts, draw_starts, rows_in
from .runs.tiles import tiles_at
from .runs.window import Window
from .selection.priorities import PriorityRule, mean_priorities
from .table import Table
from .windows import WindowSample, read_windows

RowPriorities = Callable[[Hashable, GroupRows], Array | None]
"""Gives the priorities of a group's new rows, or None for the default."""


class Counts(NamedTuple):
    """Counters of env steps and episodes. For a group or an agent they count rows and runs."""

    steps_added: int
    episodes_added: int
    steps_evicted: int
    episodes_evicted: int
    steps_sampled: int


class Trajectories:
    """A `table` whose items are env steps, and whose groups have rows that are linked into runs.

    Each observation is stored once. A row links to its agent's next row, and sampling follows the
    links to find next observations and n-step returns.

    Args:
        capacity: The env steps that may be held.
        factory: Its schema must name the observation, the action and the reward.
        label: Names a group in messages.
        rule: How draws are prioritized, if they are.
        synchronized: Priorities belong to the env steps. Otherwise they belong to the rows.
        row_per_step: Every group has one row in each env step.
        state_key: Names a global state in the agents' observations or infos, which is stored once.
    """

    def __init__(
        self,
        capacity: int,
        factory: ColumnFactory,
        label: Callable[[Hashable], str],
        rule: PriorityRule | None,
        synchronized: bool,
        row_per_step: bool = False,
        state_key: Hashable = None,
    ) -> None:
        self.table = Table(
            capacity, factory, label, rule, by_row=not synchronized, row_per_step=row_per_step
        )
        self.factory = factory
        self.spaces: dict[Hashable, tuple[Any, Any]] = {}
        """The observation and action space of each group that has rows."""
        self.steps_added = 0
        """Unlike the table's count, this includes env steps that completed no row."""
        self._label, self._synchronized, self._state_key = label, synchronized, state_key
        self._runs: dict[Hashable, Runs] = {}
        self._runs_added: Counter[Hashable] = Counter()
        self._owners = Owners()
        self._episodes = Episodes()
        self.joint = JointSampler(self.table, self._runs, self._owners)
        """Samples all agents' rows side by side, if the trajectories are synchronized."""

    @property
    def known_groups(self) -> Collection[Hashable]:
        """The groups that have ever had rows, in order of arrival."""
        return self._runs_added.keys()

    @property
    def held_groups(self) -> list[Hashable]:
        return [group for group in self.table.groups if group != STATE]

    @property
    def held_agents(self) -> list[Hashable]:
        return [agent for agent in self._owners.numbers if agent != STATE]

    def groups_of(self, agent: Hashable) -> list[Hashable]:
        """The groups that may hold an agent's rows. It is empty if the agent has none."""
        return self._owners.groups.get(agent, [])

    def open_episodes(self) -> Array:
        """The numbers of the episodes that have not ended."""
        return np.fromiter((episode.number for episode in self._episodes.open.values()), np.int64)

    def counts(self) -> Counts:
        episodes, table = self._episodes, self.table
        evicted = table.ids.start, episodes.added - len(episodes)
        return Counts(self.steps_added, episodes.added, *evicted, table.sampled_steps)

    def group_counts(self, group: Hashable) -> Counts:
        rows, runs = self.table.positions(group), self._runs_added[group]
        gone = runs - len(self._runs.get(group, ()))
        return Counts(rows.stop, runs, rows.start, gone, self.table.sampled_rows[group])

    def take_agent_counts(self) -> dict[Hashable, Counts]:
        """The counts since the last call, for each agent that has rows. Resets them."""
        counts = self._owners.take_counts()
        counts.pop(STATE, None)
        return {agent: Counts(*own[:RUNS_HELD]) for agent, own in counts.items()}

    def count_by_agent(self, sample: WindowSample) -> None:
        """Count a sample's steps for `take_agent_counts`."""
        by_owner = np.bincount(sample.owners, sample.lengths).astype(np.int64)
        self._owners.counts[: len(by_owner), ROWS_SAMPLED] += by_owner

    def agents(self, owners: Array) -> list[Hashable]:
        """The agent ids for a sample's `owners`. Call it before an add reuses those numbers."""
        return [self._owners.agents[owner] for owner in owners.tolist()]

    def stats(self, debug: bool) -> dict[str, Any]:
        """`Table.stats`, with the runs' final observations included in the size."""
        stats = self.table.stats(debug)
        stats["est_size_bytes"] += sum(runs.ends.nbytes for runs in self._runs.values())
        return stats

    def group_stats(self, group: Hashable, debug: bool) -> dict[str, Any]:
        """`Table.group_stats`, with the runs' final observations included in the size."""
        stats = self.table.group_stats(group, debug)
        stats["est_size_bytes"] += self._runs[group].ends.nbytes if group in self._runs else 0
        return stats

    def add(
        self,
        chunks: list[EpisodeChunk],
        priorities: RowPriorities,
        warn_of_unended: Callable[[list[Hashable]], None],
    ) -> None:
        """Store all of `chunks`, or nothing. A chunk that continues an earlier one is joined to it.

        `warn_of_unended` is given the agents, if any, whose episode ended before they did.
        """
        first = self.table.selector.tail
        plan = JoinPlan(
            self._episodes, self._owners, self.table.ids, self._runs_of, self.factory.schema,
            dense=self._synchronized,
        )  # fmt: skip
        try:
            for chunk in chunks:
                if self._state_key is not None:
                    chunk = with_state_apart(chunk, self._state_key, self.factory.schema)
                plan.add(chunk)
            if plan.unended:
                warn_of_unended(plan.unended)
            number, by_group = plan.next_step - first, {}
            for group, pending in plan.rows.items():
                try:
                    rows = pending.group_rows(first, number)
                    by_group[group] = GroupRows(
                        *rows[:3], None if group == STATE else priorities(group, rows)
                    )
                except ValueError as error:
                    raise located(self._label(group), error) from None
            shared = None
            if self._synchronized:
                shared = mean_priorities(
                    number, [(r.priorities, r.lengths) for r in by_group.values()]
                )
            staged = self._stage(Items(number, by_group, None, shared), plan.new_owners)
            runs = {group: pending.stage(by_group[group]) for group, pending in plan.rows.items()}
        except BaseException:
            self.factory.abandon()
            raise
        self._commit(staged, runs, plan.new_owners)
        self._episodes.commit(plan, staged.head)
        self.steps_added += sum(chunk.steps for chunk in chunks)
        for group, pending in plan.rows.items():
            self.spaces[group] = pending.spaces
        for run, ending in plan.endings:
            self._runs[run.group].ends.array(ABOUT)[run.slot, ENDING] = ending
        self._tidy(staged)

    def add_whole(self, group: Hashable, new: WholeRuns) -> None:
        """The direct path of `add`, for many whole episodes of the single agent None."""
        runs, count, first = self._runs_of(group), len(new.lengths), self.table.ids.stop
        slots, new_owners = runs.vacancies(count), NewOwners(self._owners)
        links = unlinked_runs(slots, new.t_started, new.lengths, first)
        episodes, owner = np.arange(count) + self._episodes.added, new_owners.number(None, group)
        about = np.stack(np.broadcast_arrays(-1, owner, episodes, new.endings), 1)
        shared, own = (new.priorities, None) if self._synchronized else (None, new.priorities)
        rows = GroupRows(new.data | {LINKS: links}, len(links), None, own)
        try:
            staged = self._stage(Items(len(links), {group: rows}, None, shared), new_owners)
            ends = runs.stage(new.end | {ABOUT: about}, slots, count, slots.repeat(new.lengths))
        except BaseException:
            self.factory.abandon()
            raise
        self._commit(staged, {group: ends}, new_owners)
        self._episodes.add_whole(first + new.lengths.cumsum() - 1, new.unfinished, staged.head)
        self.steps_added += len(links)
        self.spaces.setdefault(group, (None, None))
        self._tidy(staged)

    def episode_order(self) -> EpisodeOrder:
        return EpisodeOrder(self.table, self._runs)

    def read_steps(self, ids: Array) -> dict[Hashable, WindowSample]:
        """Each group's single steps in the held env steps `ids`, with priorities as `weights`."""
        found, unused = {}, np.random.default_rng(0)
        for key in self.held_groups:
            group = self.table.groups[key]
            rows, draws = rows_in(group, ids)
            own = ids[draws] if self._synchronized else rows.copy()
            priorities = (self.table if self._synchronized else group).selector.priorities_of(own)
            starts = Starts(rows, priorities, draws, own)
            found[key] = read_windows(self._reader(key), starts, Window(), unused)
        return found

    def sample(
        self,
        rng: np.random.Generator,
        steps: int,
        beta: float,
        window: Window,
        groups: Collection[Hashable] | None = None,
    ) -> dict[Hashable, WindowSample]:
        """Sample transitions or sequences by group. `steps` is the batch size, in steps.

        Groups without rows are left out, and so are those not in `groups` if it is given.
        """
        table, samples = self.table, {}
        chosen = {key: own for key, own in table.groups.items() if groups is None or key in groups}
        chosen.pop(STATE, None)
        plan = window._replace(length=0) if window.tiled else window
        drawn = draw_starts(table, chosen, self._synchronized, rng, steps, beta, plan)
        if window.tiled:
            drawn = tiles_at(chosen, dict(drawn), window, rng)
        for key, starts in drawn:
            reader = self._reader(key)
            if window.stack > 1:
                reader = StackReader(reader, window.stack)
                starts = with_whole_stacks(reader.rows, window, starts)
            if len(starts.rows):
                sample = read_windows(reader, starts, window, rng)
                if len(sample.ids):
                    samples[key] = sample
        table.count_sample(steps * bool(samples))
        for key, sample in samples.items():
            table.sampled_rows[key] += int(sample.lengths.sum())
        return samples

    def dump(self) -> Dump:
        groups = [
            {"key": key, "runs": runs.dump(), "spaces": list(map(spaces.encode, self.spaces[key]))}
            for key, runs in self._runs.items()
        ]
        return {
            "table": self.table.dump(),
            "modules": groups,
            "agents": list(self._owners.agents),
            **self._episodes.dump(),
            "joint_samples": self.joint.recent.dump(),
            "steps_added": self.steps_added,
            "runs_added": [list(entry) for entry in self._runs_added.items()],
        }

    def restore(self, dump: Dump) -> None:
        """Fill these new trajectories from a dump."""
        self.table.restore(old_links.upgraded(dump["table"]))
        agents, nodes = list(dump["agents"]), {node["key"]: node for node in dump["modules"]}
        for key, group in self.table.groups.items():
            self._runs[key] = self._runs_of(key)
            self._runs[key].restore(nodes[key]["runs"], group.rows, len(agents))
            observations, actions = map(spaces.decode, nodes[key]["spaces"])
            self.spaces[key] = observations, actions
        self._owners.restore(agents, {key: runs.owners() for key, runs in self._runs.items()})
        self.joint.recent.restore(dump.get("joint_samples", []))
        self._episodes.restore(dump, self.table.selector.head)
        # Format 1 has [group, owner, rows, runs] under "added".
        for key, *_, opened in dump["runs_added" if "runs_added" in dump else "added"]:
            self._runs_added[key] += int(opened)
        self.steps_added = dump["steps_added"]
        self._check_layout()

    def _reader(self, key: Hashable) -> RunReader:
        group, runs = self.table.groups[key], self._runs[key]
        if self._state_key is None:
            return RunReader(group.rows, runs)
        return StateReader(
            group, runs, self.table.groups[STATE], self._runs[STATE], self._state_key
        )

    def _runs_of(self, group: Hashable) -> Runs:
        return self._runs[group] if group in self._runs else Runs(self.factory, self._label(group))

    def _stage(self, items: Items, new_owners: NewOwners) -> StagedItems:
        staged = self.table.stage(items)
        longest = len(self.table) + items.number
        for _, rows, _ in staged.groups.values():
            longest = max(longest, rows.size)
        if longest > MOST:
            raise ValueError(f"at most {MOST:,} env steps, or rows of one kind, can be held")
        self._owners.reserve(new_owners)
        return staged

    def _commit(
        self, staged: StagedItems, runs: Mapping[Hashable, StagedRuns], new_owners: NewOwners
    ) -> None:
        """Store and evict rows, and bring their runs up to date. `_tidy` comes last."""
        leaving = {
            key: self._runs[key].leaving(group.rows, group.spans.start(staged.head))
            for key, group in staged.losing.items()
        }
        self.table.commit(staged)
        if new_owners.memberships:
            self._owners.admit(new_owners)
        for key, own in runs.items():
            self._runs[key] = own.runs
            if key != STATE:
                self._runs_added[key] += own.opened
        owners: set[int] = set()
        for key in {**runs, **leaving}:
            rows, gone = self.table.groups[key].rows, leaving.get(key, NO_SLOTS)
            owners.update(self._runs[key].commit(rows, runs.get(key), gone, self._owners.counts))
        self._owners.forget_idle(owners)

    def _tidy(self, staged: StagedItems) -> None:
        """Give back the memory that evicted rows and runs took."""
        self.table.tidy(staged)
        for key in staged.losing | staged.groups:
            if key not in self.table.groups:
                self._runs.pop(key).ends.release()
                del self.spaces[key]
            else:
                self._trim_runs(key)

    def _trim_runs(self, group: Hashable) -> None:
        if (slots := self._runs[group].trim(self.table.groups[group].rows)) is not None:
            self._renumber(group, slots)

    def _renumber(self, group: Hashable, slots: Array) -> None:
        """Follow a group's runs to their new slots. `slots` maps old slots to new ones."""
        self._episodes.renumber(group, slots, self.table.selector.head)

    def _check_layout(self) -> None:
        """Refuse a restored dump whose columns, runs and open episodes are inconsistent."""
        schema = self.factory.schema
        for key, runs in self._runs.items():
            name = schema.observation
            carried = [name] if key == STATE else schema.carried
            own = [] if key == STATE else [schema.action, schema.reward]
            first = row_shape(self.table.read_rows(key, NO_SLOTS, [*carried, *own]))
            end = row_shape(runs.ends.read(NO_SLOTS, carried))
            if first[name] != end[name] or first.get(schema.reward):
                raise ValueError(f"{self._label(key)}: the columns do not match each other")
        for episode, agent, run in self._episodes.held_runs(self.table.selector.head):
            self._check_run(run, agent, episode.number)

    def _check_run(self, run: OpenRun, agent: Hashable, episode: int) -> None:
        rows, about = self.table.groups[run.group].rows, (self._owners.numbers.get(agent), episode)
        if not self._runs[run.group].has_run(run.slot, rows, about, run.t, run.last_step):
            raise ValueError("a running episode does not match its rows")
