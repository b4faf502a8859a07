"""Trajectories: the store whose items are env steps, and whose rows are linked into runs."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..columns.column import NO_SLOTS
from ..columns.factory import ColumnFactory
from ..common import object_codec
from ..common.dumps import Dump, Stream
from ..common.nests import Array, Data, row_shape, select
from ..selection.prioritization import PriorityRule
from ..selection.quota import Mass
from ..store import ITEMS, STATE, Commit, Part, Query, Sample, Updates
from ..table import Items, Table
from . import read, spaces, state
from .chunk_reader import scan_chunks, steps_by_episode
from .chunk_writer import ChunkWriter
from .chunks import AgentSteps, EpisodeChunk
from .draw import Windows, WindowSource
from .episodes import Episodes
from .joint import Team, described
from .links import ENDING, MOST, OWNER, NewOwners, NewRows, Owners, Runs
from .step_writer import StepWriter

_MOST_LAYOUTS = 1024


class Counts(NamedTuple):
    """Counters of env steps and episodes. For a group or an agent they count rows and runs."""

    steps_added: int
    episodes_added: int
    steps_evicted: int
    episodes_evicted: int
    steps_sampled: int


class Trajectories:
    """A `Store` of episodes, on a `table`. Steps enter through `chunk_writer` or `step_writer`.

    Each observation is stored once. A row links to its agent's next row, and sampling follows the
    links to find next observations and n-step returns.

    Args:
        capacity: The env steps that may be held.
        factory: Its schema must name the observation, the action and the reward.
        label: Names a group in messages.
        rule: How draws are prioritized, if they are.
        synchronized: Priorities belong to the env steps. Otherwise they belong to the rows.
        row_per_step: Every group has one row in each env step.
        state_key: Names a global state in the chunks' observations or infos, which is stored once.
        num_envs, agents: What `step_writer` takes.
    """

    def __init__(
        self, capacity: int, factory: ColumnFactory, label: Callable[[Hashable], str],
        rule: PriorityRule | None, *, synchronized: bool = True, row_per_step: bool = False,
        state_key: Hashable = None, num_envs: int = 0, agents: Sequence[Hashable] | None = None,
    ) -> None:  # fmt: skip
        self.table = Table(
            capacity, factory, label, rule, by_row=not synchronized, row_per_step=row_per_step
        )
        self.factory, self.label, self.synchronized = factory, label, synchronized
        self.runs: dict[Hashable, Runs] = {}
        self.owners = Owners()
        store: Any = weakref.ref(self)  # With a cycle, a dropped buffer would keep its memory.
        self.episodes = Episodes(self.table, self.runs, lambda: store().open_episodes())
        self.chunk_writer = ChunkWriter(store)
        self.step_writer = StepWriter(store, num_envs, agents)
        self.spaces: dict[Hashable, tuple[Any, Any]] = {}
        """The observation and action space of each group that has rows."""
        self.steps_added = 0
        """Unlike the table's count, this includes env steps that completed no row."""
        self.known_groups: Counter[Hashable] = Counter()
        """The groups that have ever had rows, in order of arrival, and the runs that each had."""
        self._layouts: dict[Hashable, bytes] = {}
        """The columns of the latest `_MOST_LAYOUTS` agents to arrive, for joint samples."""
        self._state_key = state_key
        self._has_direct_path = row_per_step and capacity <= MOST // 2

    # What is held.

    @property
    def held_groups(self) -> list[Hashable]:
        return [group for group in self.runs if group != STATE]

    @property
    def held_agents(self) -> list[Hashable]:
        return [agent for agent in self.owners.numbers if agent != STATE]

    @property
    def layouts(self) -> dict[Hashable, bytes]:
        """What other stores need as `Query.layouts`."""
        return {a: own for a, own in self._layouts.items() if a != STATE or STATE in self.runs}

    def groups_of(self, agent: Hashable) -> list[Hashable]:
        """The groups that may hold an agent's rows. It is empty if the agent has none."""
        return self.owners.groups.get(agent, [])

    def open_episodes(self) -> Array:
        """The numbers of the episodes that a writer may still continue."""
        chunked = [episode.number for episode in self.chunk_writer.open.values()]
        return np.concatenate([np.array(chunked, np.int64), self.step_writer.open_episodes()])

    def counts(self) -> Counts:
        """The step writer's episodes count as added, but never as held."""
        added, table = self.episodes.added, self.table
        gone = added - len(self.chunk_writer.open) - len(self.episodes.finished)
        return Counts(self.steps_added, added, table.ids.start, gone, table.sampled_steps)

    def group_counts(self, group: Hashable) -> Counts:
        rows, runs = self.table.positions(group), self.known_groups[group]
        gone = runs - len(self.runs.get(group, ()))
        return Counts(rows.stop, runs, rows.start, gone, self.table.sampled_rows[group])

    def take_agent_counts(self) -> dict[Hashable, Counts]:
        """The counts since the last call, for each agent that has rows. Resets them."""
        counts = self.owners.take_counts().items()
        return {agent: Counts(*values) for agent, values in counts if agent != STATE}

    def stats(self, debug: bool) -> dict[str, Any]:
        """`Table.stats`, with the runs' final observations included in the size."""
        stats = self.table.stats(debug)
        stats["est_size_bytes"] += sum(runs.ends.nbytes for runs in self.runs.values())
        return stats

    def group_stats(self, group: Hashable, debug: bool) -> dict[str, Any]:
        stats = self.table.group_stats(group, debug)
        stats["est_size_bytes"] += self.runs[group].ends.nbytes if group in self.runs else 0
        return stats

    # Adding, for the writers.

    def runs_of(self, group: Hashable) -> Runs:
        """A group's runs, or new ones that are kept once they get rows."""
        return self.runs[group] if group in self.runs else Runs(self.factory, self.label(group))

    def with_state_apart(self, chunk: EpisodeChunk) -> EpisodeChunk:
        """`chunk` as it is stored. One that has the steps of `STATE` is like that already."""
        if (key := self._state_key) is None or any(own.group == STATE for own in chunk.agents):
            return chunk
        return state.with_state_apart(chunk, key, self.factory.schema)

    def append(
        self, count: int, new: Mapping[Hashable, NewRows], owners: NewOwners,
        priorities: Array | None, endings: Sequence[tuple[Hashable, int, int]], commit: Commit,
    ) -> None:  # fmt: skip
        """Store `count` env steps and evict the oldest, or refuse them and change nothing.

        Args:
            priorities: One for each env step, if those have priorities.
            endings: (group, slot, ending) of the runs that end without a new row.
            commit: Brings the writer up to date, once the rows are stored.
        """
        table, runs = self.table, self.runs
        if self._has_direct_path and len(runs) == 1 == len(new):
            ((key, planned),) = new.items()
            if key in runs:
                self._append_rows(key, planned, priorities, commit)
                return
        try:
            by_group = {key: planned.rows for key, planned in new.items()}
            staged = table.stage(Items(count, by_group, None, priorities))
            sizes = [rows.size for _, rows, _ in staged.groups.values()]
            if max([len(table) + count, *sizes]) > MOST:
                raise ValueError(f"at most {MOST:,} env steps, or rows of one kind, can be held")
            ends = [planned.runs.stage(planned) for planned in new.values()]
            self.owners.reserve(owners)
        except BaseException:
            self.factory.abandon()
            raise
        losing = staged.losing.items()
        left = {key: runs[key].leaving(group.spans.start(staged.head)) for key, group in losing}
        table.commit(staged)
        for (key, planned), staged_ends in zip(new.items(), ends, strict=True):
            runs[key], planned.runs.group = planned.runs, table.groups[key]
            planned.runs.commit(planned, staged_ends)
            self.spaces.setdefault(key, (None, None))
            if key != STATE:
                self.known_groups[key] += planned.opened
        for key, slot, ending in endings:
            runs[key].about[slot, ENDING] = ending
        if owners.memberships:
            self.owners.admit(owners)
            self._remember_layouts(list(owners.memberships))
        changed, idle = {**new, **left}, set()
        for key in changed:
            arrived = new[key].row_slots if key in new else NO_SLOTS
            if freed := runs[key].relink(arrived, left.get(key, NO_SLOTS), self.owners.counts):
                idle.update(runs[key].about[freed, OWNER].tolist())
        if idle and (departed := self.owners.forget_idle(idle)):
            self._remember_layouts(departed)  # Their columns may have changed since they came.
        commit()
        self.chunk_writer.forget_evicted(staged.head)
        table.tidy(staged)
        for key in changed:
            if key in table.groups:
                self._trim(key)
            else:
                runs.pop(key).ends.release()
                del self.spaces[key]

    # The methods of a `Store`.

    def mass(self, query: Query) -> Mass:
        if query.window == "episode":
            whole = self.episodes.whole()
            return Mass(len(whole), len(whole), 0, *whole.mass()) if len(whole) else Mass()
        if query.layout == "joint":
            return self.table.mass(query)._replace(fresh=0)
        return self._windows(groups, query).mass() if (groups := self._groups(query)) else Mass()

    def sample(self, rng: np.random.Generator, count: int, beta: float, query: Query) -> Sample:
        """A group without a window in the sample has no part, unless `count` is 0 in a share.

        A team always has one. The exception is a sample of whole episodes, if there are none.
        """
        if query.layout == "joint":
            return self._sample_joint(rng, count, beta, query)
        table, groups, parts = self.table, self._groups(query), {}
        if not groups:
            return Sample.of_nothing()
        source, by_rows = self._windows(groups, query), query.layout == "rows"
        (ids, weights), found, steps = source.draw(rng, count, beta)
        if by_rows and self.synchronized:
            ids = next(iter(groups.values())).env_steps_at(ids)
        for key, windows in found.items():
            reader = self._reader(key)
            if query.stack > 1:
                reader = read.StackReader(reader, query.stack)
                windows = windows.where(reader.has_stacks(windows.firsts))
            if len(windows.firsts) or not (count or query.misses == "redraw"):
                part = parts[key] = self._read(reader, windows, ids, query, rng)
                table.sampled_rows[key] += part.total_steps
        if parts and not by_rows:
            table.count_sample(count)
        return Sample(ids, weights, parts, steps, least=source.selector.least)

    def stage_update(self, updates: Updates) -> Commit:
        set_priorities = self.table.stage_update(updates)

        def commit() -> None:
            set_priorities()
            for ids, _ in updates.values():
                self.episodes.forget_priorities(ids)

        return commit

    def sample_plain(
        self, rng: np.random.Generator, count: int, beta: float, query: Query
    ) -> tuple[Data, Any, Array, Array, Array, Array, Array]:
        """The direct path of `sample` for one agent: `read.plain_transitions`, weights and ids."""
        (runs,) = self.runs.values()
        ids, weights = self.table.selector.draw(rng, count, beta)
        self.table.count_sample(count)
        return *read.plain_transitions(runs, ids, query, rng), weights, ids

    def update_plain(self, ids: Any, errors: Any) -> None:
        """The direct path of `stage_update`, for errors on env steps that need no receipt."""
        self.table.update_group(ITEMS, (ids, errors))
        self.episodes.forget_priorities(None)

    def read_steps(self, ids: Array, query: Query = Query()) -> Sample:  # noqa: B008
        """The single steps in the held env steps `ids`, in the layout "steps" or "joint"."""
        parts, unused = {}, np.random.default_rng(0)
        if query.layout == "joint":
            sample = self._read_joint(ids, np.ones(len(ids)), query, unused)
            for name, agents in query.teams:
                t = self._team(agents, query).step_numbers(ids)
                sample.parts[name] = sample.parts[name]._replace(t=t)
            return sample
        owners = self.owners.marked(query.agents)
        for key, runs in self._groups(query).items():
            rows, entries = runs.owned_by(owners, *runs.group.rows_in(ids))
            windows = Windows(entries, rows)
            parts[key] = self._read(self._reader(key), windows, ids, query, unused, False)
        return Sample(ids, np.ones(len(ids)), parts)

    def read_runs(self, ids: Array) -> dict[int, list[AgentSteps]]:
        """The agents' steps in the held env steps `ids`, by the numbers of their episodes."""
        return steps_by_episode(self, ids, self._reader, as_stored=False)

    def scan(self, blocks: int, name: str) -> Iterator[list[EpisodeChunk]]:
        """`scan_chunks`, for storing the steps elsewhere."""
        return scan_chunks(self, blocks, name)

    # Saving.

    def dump(self) -> Dump:
        groups = [
            {"key": key, "runs": runs.dump(), "spaces": list(map(spaces.encode, self.spaces[key]))}
            for key, runs in self.runs.items()
        ]
        episodes = {
            "table": self.table.dump(),
            "modules": groups,
            "agents": self.owners.dump(),
            "layouts": [list(entry) for entry in self._layouts.items()],
            "running": self.chunk_writer.dump(),
            "finished": Stream.of(np.array(self.episodes.finished, np.int64)),
            "episodes_added": self.episodes.added,
            "steps_added": self.steps_added,
            "runs_added": [list(entry) for entry in self.known_groups.items()],
            **self.step_writer.dump(),
        }
        reports = self.table.dump_pending_errors()
        return {"episodes": episodes, "frames": self.factory.dump(), "reports": reports}

    def restore(self, dump: Dump) -> None:
        """Fill these new trajectories from a dump, of which they may hold only the newest steps."""
        with self.factory.restoring(dump["frames"]):
            self._restore_episodes(dump["episodes"])
        self.table.restore_pending_errors(dump["reports"])
        for key in self.runs:
            self._trim(key)

    def resume_counting(self, undone: "Trajectories", agent_counts: Array) -> None:
        """Take over the counters that no dump has, from trajectories whose adds we have undone.

        `agent_counts` are their `owners.counts` from before those adds.
        """
        self.table.sampled_steps = undone.table.sampled_steps
        self.table.sampled_rows = undone.table.sampled_rows
        self.owners.counts[:] = agent_counts[: len(self.owners.counts)]

    def _restore_episodes(self, dump: Dump) -> None:
        self.table.restore(dump["table"])
        agents, nodes = list(dump["agents"]), {node["key"]: node for node in dump["modules"]}
        for key, group in self.table.groups.items():
            self.runs[key] = self.runs_of(key)
            self.runs[key].restore(nodes[key]["runs"], group, len(agents))
            observations, actions = map(spaces.decode, nodes[key]["spaces"])
            self.spaces[key] = observations, actions
            self._check_columns(key)
        self.owners.restore(agents, self.runs)
        self._layouts = dict(dump["layouts"])
        if any(map(object_codec.is_pickled, self._layouts.values())):
            raise ValueError("an agent's layout is malformed")
        if not self._layouts:
            self._remember_layouts([(a, groups[-1]) for a, groups in self.owners.groups.items()])
        self.episodes.count(dump["episodes_added"], dump["finished"].read().tolist())
        self.steps_added = dump["steps_added"]
        for key, runs in dump["runs_added"]:
            self.known_groups[key] += int(runs)
        self.chunk_writer.restore(dump)
        self.chunk_writer.forget_evicted(self.table.ids.start)
        self.step_writer.restore(dump)

    def _append_rows(
        self, key: Hashable, new: NewRows, priorities: Array | None, commit: Commit
    ) -> None:
        """The direct path of `append`, for one agent and no state."""
        runs, count = new.runs, new.rows.rows
        try:
            ends = runs.stage(new)
            left = runs.leaving(runs.group.rows.tail + count - self.table.capacity)
            self.table.add_rows(key, new.rows.data, count, priorities)
        except BaseException:
            self.factory.abandon()
            raise
        runs.commit(new, ends)
        if new.opened:
            self.known_groups[key] += new.opened
        is_any_gone = runs.relink(new.row_slots, left, self.owners.counts)
        commit()
        if is_any_gone:
            self._trim(key)

    def _trim(self, group: Hashable) -> None:
        if (slots := self.runs[group].trim()) is not None:
            self.chunk_writer.renumber(group, slots)
            self.step_writer.renumber(group, slots)

    def _remember_layouts(self, memberships: list[tuple[Hashable, Hashable]]) -> None:
        if self.synchronized:
            memberships = [(agent, group) for agent, group in memberships if group in self.runs]
            groups = {group: self.runs[group].group for _, group in memberships}
            layouts = {key: described(group.rows.read(NO_SLOTS)) for key, group in groups.items()}
            for agent, group in memberships:
                if not object_codec.is_pickled(layouts[group]):  # A Dict's keys may be any objects.
                    self._layouts[agent] = layouts[group]
            excess = max(0, len(self._layouts) - _MOST_LAYOUTS)
            for agent in list(itertools.islice(self._layouts, excess)):
                del self._layouts[agent]

    def _groups(self, query: Query) -> dict[Hashable, Runs]:
        if query.layout == "rows":
            (key,) = query.groups or ()
            return {key: self.runs[key]} if key in self.runs else {}
        wanted = self.runs if query.groups is None else query.groups
        if query.agents is not None:
            wanted = {key for a in query.agents for key in self.groups_of(a) if key in wanted}
        return {key: self.runs[key] for key in self.held_groups if key in wanted}

    def _windows(self, groups: dict[Hashable, Runs], query: Query) -> WindowSource:
        is_dense = self.synchronized and len(groups) == len(self.runs) - (STATE in self.runs)
        return WindowSource(self.table, groups, is_dense, self.owners.marked(query.agents), query)

    def _reader(self, key: Hashable) -> read.Reader:
        if self._state_key is None:
            return read.Reader(self.runs[key])
        return state.StateReader(self.runs[key], self.runs[STATE], self._state_key)

    def _read(
        self, reader: read.Reader, windows: Windows, drawn: Array,
        query: Query, rng: np.random.Generator, is_drawn: bool = True,
    ) -> Part:  # fmt: skip
        """One group's part of a sample with the ids `drawn`."""
        firsts, counts = windows.firsts, None
        if query.window == "sequence":
            part = read.sequences(reader, windows, query, self.synchronized)
        else:
            part = read.transitions(reader, firsts, windows.entries, query, rng)
        if query.layout == "rows" and len(firsts) == len(drawn):
            ids = drawn.copy()
        else:
            counts = np.bincount(windows.entries, minlength=len(drawn))
            # Where env steps are drawn but rows have the priorities, an update is for the rows.
            is_for_rows = query.layout == "steps" and not self.synchronized
            ids = firsts.copy() if is_for_rows else drawn.take(windows.entries)
        if is_drawn:
            self.owners.count_sampled(part.agents, part.lengths, part.has_sequences)
        return part._replace(counts=counts, ids=ids, agents=self.owners.agents.take(part.agents))

    def _team(self, agents: Sequence[Hashable], query: Query) -> Team:
        layouts = dict(query.layouts) | self._layouts if query.layouts else self._layouts
        return Team(agents, self.runs, self.owners, layouts, self.factory.schema, query)

    def _has_state(self, query: Query) -> bool:
        return STATE in self.runs or STATE in dict(query.layouts)

    def _sample_joint(
        self, rng: np.random.Generator, count: int, beta: float, query: Query
    ) -> Sample:
        """Which agents are asked for does not change the draw."""
        table, episodes = self.table, self.episodes
        if query.window == "transition":
            sample = self._read_joint(*table.draw(rng, count, beta), query, rng)
            table.count_sample(count)
            return sample
        teams = {name: self._team(agents, query) for name, agents in query.teams}
        if query.window == "sequence":
            episodes.refresh()
            selector, length = table.selector, query.length - query.burn_in
            ids, weights = selector.draw(rng, count, beta)
            offsets = rng.integers(length if query.placement == "even" else 1, size=count)
            grid, burn_ins, lengths = episodes.windows(ids, offsets, length, query.burn_in)
        elif selector := episodes.whole():
            chosen, weights = selector.draw(rng, count, beta)
            grid, burn_ins, lengths = episodes.whole_grid(chosen)
            ids = grid[:, 0].copy()
            table.selector.sample_age = table.ids.stop - 1 - ids.sum() / max(1, count)
        else:
            return Sample.of_nothing()
        step_ids = read.marked(grid[:, :-1], burn_ins, lengths)
        parts = {name: team.sequences(grid, lengths, step_ids) for name, team in teams.items()}
        if self._has_state(query):
            states = self._team([STATE], query).sequences(grid, lengths, step_ids).data
            parts[STATE] = Part(select(states, np.s_[:, :, 0]), step_ids=step_ids)
        table.count_sample(int(lengths.sum()))
        return Sample(ids, weights, parts, least=selector.least)

    def _read_joint(
        self, ids: Array, weights: Array, query: Query, rng: np.random.Generator
    ) -> Sample:
        parts = {name: self._team(team, query).transitions(ids, rng) for name, team in query.teams}
        if self._has_state(query):  # The next state follows the longest of the agents' returns.
            longest = np.max([np.ones_like(ids), *(p.lengths.max(1) for p in parts.values())], 0)
            parts[STATE] = self._team([STATE], query).states(ids, longest)
        return Sample(ids, weights, parts, least=self.table.selector.least)

    def _check_columns(self, key: Hashable) -> None:
        """Refuse a restored group whose rows and ends do not have the columns that kernels need."""
        schema, name = self.factory.schema, self.factory.schema.observation
        carried = [name] if key == STATE else schema.carried
        others = [] if key == STATE else [schema.action, schema.reward]
        first = row_shape(self.table.read_rows(key, NO_SLOTS, [*carried, *others]))
        end = row_shape(self.runs[key].ends.read(NO_SLOTS, carried))
        if first[name] != end[name] or first.get(schema.reward):
            raise ValueError(f"{self.label(key)}: the columns do not match each other")
