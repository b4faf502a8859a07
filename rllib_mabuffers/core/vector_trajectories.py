"""Trajectories that several envs write side by side, one step of all of them at a time."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from .columns.factory import ColumnFactory
from .common.dumps import Dump, Stream
from .common.nests import Array, Data, select
from .items.values import STATE, GroupRows, Items
from .runs import lanes as lane
from .runs.continuation import KERNEL_TYPES, same_rows
from .runs.joining import OpenRun
from .runs.links import ABOUT, ENDING, ITEM, LINKS, MOST, StagedRuns, whole_id
from .runs.owners import NewOwners
from .runs.window import Window
from .selection.priorities import PriorityRule
from .trajectories import Trajectories
from .windows import Transitions, read_transitions

_NO_RUNS = np.empty((0, 4), np.int64)


class LaneRows(NamedTuple):
    """One group's rows in one step of all envs."""

    lanes: Array
    """Each row's lane, in rising order. See `VectorTrajectories.lanes_of`."""
    data: Data
    end: Data
    """The observations after the step."""


class VectorStep(NamedTuple):
    """One step of all envs. It may still refer to the caller's arrays."""

    by_group: dict[Hashable, LaneRows]
    endings: Array
    """The `TERMINATED` and `TRUNCATED` bits as uint8, by env and agent."""
    done: Array
    """For each env, whether its episode is over."""
    priorities: Array | None = None
    """One for each env."""


class VectorTrajectories(Trajectories):
    """Synchronized trajectories that also take one step of `num_envs` envs at a time.

    A run goes on while its agent acts in every step, from the observation that it last saw. An
    agent whose end flag stays set gets no further rows in that episode. `counts` numbers these
    episodes, but does not know which of them are still held.

    Args:
        agents: The agents that each env may have, or None for envs with a single one.
    """

    def __init__(
        self,
        capacity: int,
        factory: ColumnFactory,
        label: Callable[[Hashable], str],
        rule: PriorityRule | None,
        num_envs: int,
        agents: Sequence[Hashable] | None,
    ) -> None:
        super().__init__(capacity, factory, label, rule, True, row_per_step=agents is None)
        self._agents = [*(agents or [None]), STATE]
        self._envs = np.tile(np.array([-1, -1, lane.IDLE]), (num_envs, 1))
        self._lanes = np.tile(np.array([0, 0, 0, -1, 0]), (num_envs * len(self._agents), 1))
        self._has_one_lane, self._is_direct = agents is None, False
        """Whether `add_step` can take its direct path."""

    def lanes_of(self, agents: Sequence[int]) -> Array:
        """The lanes of the agents with these indexes, env by env. Index -1 is the state's."""
        lanes: Array = np.arange(len(self._lanes)).reshape(len(self._envs), -1)[:, agents].ravel()
        return lanes

    def have_ended(self) -> Array:
        """By env and agent, whether the agent has ended in an episode that goes on."""
        ended = self._lanes[:, lane.HAS_ENDED].reshape(len(self._envs), -1)[:, :-1] > 0
        return np.asarray(ended & (self._envs[:, [lane.PHASE]] == lane.RUNNING))

    def add_step(
        self, step: VectorStep, skips_resets: bool, warn_of_cut_off: Callable[[], None]
    ) -> None:
        """Store all of `step`, or nothing.

        Args:
            skips_resets: Drop an env's first step after an episode's end, if it starts from that
                episode's last observations and ends nothing.
            warn_of_cut_off: Called if an unexpected observation starts a new episode.
        """
        head, first = self.table.selector.head, self.table.selector.tail
        envs, lanes = self._envs.copy(), self._lanes.copy()
        fates, stepped, next_episode, unusual, cut_off = lane.plan(
            envs, lanes, self._compare(step, head), step.endings, step.done,
            skips_resets, head, first, self._episodes.added,
        )  # fmt: skip
        if cut_off:
            warn_of_cut_off()
        new_owners, by_group, runs = NewOwners(self._owners), {}, {}
        count, has_one_lane = len(stepped), self._has_one_lane
        priorities = None if step.priorities is None else step.priorities[stepped]
        try:
            for group, rows in step.by_group.items():
                opened = 0
                if unusual or count < len(envs) or not has_one_lane:
                    rows, opened = self._place(group, rows, fates, lanes, new_owners)
                if len(rows.lanes):
                    links, runs[group] = self._stage_ends(
                        group, rows, opened, envs, lanes, fates, step
                    )
                    lengths = None
                    if not has_one_lane:
                        steps = whole_id(links[:, ITEM], first) - first
                        lengths = np.bincount(steps, minlength=count)
                    by_group[group] = GroupRows(rows.data | {LINKS: links}, len(links), lengths)
            if self._is_direct and by_group:
                self._add_rows(group, by_group[group], priorities, runs[group])
                staged = None
            else:
                staged = self._stage(Items(count, by_group, None, priorities), new_owners)
        except BaseException:
            self.factory.abandon()
            raise
        if unusual and not has_one_lane:
            self._end_without_rows(np.flatnonzero(fates == lane.ENDS), step.endings)
        self._envs, self._lanes, self._episodes.added = envs, lanes, next_episode
        self.steps_added += count
        if staged is None:
            self._trim_runs(group)
        elif by_group:
            self._commit(staged, runs, new_owners)
            self.spaces |= dict.fromkeys(by_group, (None, None))
            self._tidy(staged)
            self._is_direct = self._has_plain_rows()

    def sample_steps(
        self, rng: np.random.Generator, count: int, beta: float, window: Window
    ) -> tuple[Transitions, Array, Array]:
        """The direct path of `sample` for one agent and no state. Also returns ids and weights."""
        ((key, group),) = self.table.groups.items()
        ids, weights = self.table.selector.draw(rng, count, beta)
        self.table.count_sample(count)
        self.joint.recent.note_transitions(ids)
        return read_transitions(group.rows, self._runs[key], ids, window, rng), ids, weights

    def dump(self) -> Dump:
        envs = {"agents": self._agents, "envs": Stream.of(self._envs)}
        return super().dump() | {"vector": envs | {"lanes": Stream.of(self._lanes)}}

    def restore(self, dump: Dump) -> None:
        """Episodes under way go on only if the envs and agents are those of the dump."""
        super().restore(dump)
        self._is_direct = self._has_plain_rows()
        saved = dump["vector"]
        if saved["agents"] != self._agents or len(saved["envs"]) != len(self._envs):
            return
        for name, records in (("envs", self._envs), ("lanes", self._lanes)):
            if (saved[name].dtype, saved[name].shape) != (records.dtype, records.shape):
                raise ValueError("the running episodes are malformed")
            saved[name].into(records)
        for index in self._held_lanes().tolist():
            env, agent = divmod(index, len(self._agents))
            slot, owner, t, last_step, _ = self._lanes[index].tolist()
            run = OpenRun(self._group_of(index), slot, t, last_step)
            self._check_run(run, self._agents[agent], self._envs.item(env, lane.EPISODE))
            if owner != self._owners.numbers[self._agents[agent]]:
                raise ValueError("a running episode does not match its agent")

    def open_episodes(self) -> Array:
        running = self._envs[self._envs[:, lane.PHASE] == lane.RUNNING, lane.EPISODE]
        return np.concatenate([super().open_episodes(), running])

    def _compare(self, step: VectorStep, head: int) -> Array:
        """For each lane, `NO_ROW`, or how its observation compares with its run's last."""
        given, name = np.zeros(len(self._lanes), np.int8), self.factory.schema.observation
        for group, rows in step.by_group.items():
            if group not in self._runs:
                given[rows.lanes] = lane.DIFFERENT
                continue
            ends, obs = self._runs[group].ends, rows.data[name]
            usual = (
                type(obs) is np.ndarray and (obs.dtype, obs.shape[1:]) == ends.columns[name].usual
            )
            if usual and obs.dtype.char in KERNEL_TYPES and obs.size:
                lane.compare(self._lanes, rows.lanes, head, ends.array(name), obs, given)
            else:
                held = ends.take(lane.held_slots(self._lanes, rows.lanes, head), [name])[name]
                given[rows.lanes] = lane.DIFFERENT - same_rows(held, obs)
        return given

    def _has_plain_rows(self) -> bool:
        """Whether there are rows, of one agent and with no state, and links can span them all."""
        return self._has_one_lane and len(self._runs) == 1 and self.table.capacity <= MOST // 2

    def _add_rows(
        self, key: Hashable, new: GroupRows, priorities: Array | None, staged: StagedRuns
    ) -> None:
        """The direct path of `_stage` and `_commit`. If the rows are refused, nothing changes."""
        runs, rows = staged.runs, self.table.groups[key].rows
        leaving = runs.leaving(rows, rows.tail + new.rows - self.table.capacity)
        self.table.add_rows(key, new.data, new.rows, priorities)
        self._runs_added[key] += staged.opened
        runs.commit(rows, staged, leaving, self._owners.counts)

    def _place(
        self, group: Hashable, rows: LaneRows, fates: Array, lanes: Array, new_owners: NewOwners
    ) -> tuple[LaneRows, int]:
        """Leave out the dropped rows, and give new runs their slots. Also returns their number."""
        own, runs = fates[rows.lanes], self._runs_of(group)
        opening = rows.lanes[own >= lane.OPENS].tolist()
        for before, index in enumerate(opening):
            lanes[index, lane.SLOT] = runs.vacant(before)
            agent = self._agents[index % len(self._agents)]
            lanes[index, lane.OWNER] = new_owners.number(agent, group)
        kept = (own >= lane.CONTINUES).nonzero()[0]
        return rows if len(kept) == len(own) else LaneRows(*select(tuple(rows), kept)), len(opening)

    def _stage_ends(
        self, group: Hashable, rows: LaneRows, opened: int,
        envs: Array, lanes: Array, fates: Array, step: VectorStep,
    ) -> tuple[Array, StagedRuns]:  # fmt: skip
        """The new rows' links, and their runs' new ends."""
        runs = self._runs_of(group)
        about = runs.ends.array(ABOUT) if runs.ends.tail else _NO_RUNS
        links, about, slots = lane.new_records(envs, lanes, rows.lanes, fates, step.endings, about)
        return links, runs.stage(rows.end | {ABOUT: about}, slots, opened, slots)

    def _end_without_rows(self, ending: Array, endings: Array) -> None:
        for index in ending.tolist():
            about = self._runs[self._group_of(index)].ends.array(ABOUT)
            about[self._lanes[index, lane.SLOT], ENDING] = endings[divmod(index, len(self._agents))]

    def _renumber(self, group: Hashable, slots: Array) -> None:
        super()._renumber(group, slots)
        own = [index for index in self._held_lanes().tolist() if self._group_of(index) == group]
        self._lanes[own, lane.SLOT] = slots[self._lanes[own, lane.SLOT]]

    def _held_lanes(self) -> Array:
        return np.flatnonzero(self._lanes[:, lane.LAST_ROW_STEP] >= self.table.selector.head)

    def _group_of(self, index: int) -> Hashable:
        return self.groups_of(self._agents[index % len(self._agents)])[0]
