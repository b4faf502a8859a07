"""What a `StepReplay` holds: trajectories that its envs write side by side."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core import (
    STATE,
    Array,
    ColumnFactory,
    Data,
    Dump,
    Query,
    Receipt,
    Trajectories,
    nests,
    options,
    prioritization,
    step_writer,
)
from ..datasets.contents import ModuleRows
from ..datasets.cutting import DEFAULT_MODULE, FlatRuns
from ..datasets.naming import FOLLOWS_RESET, RESERVED
from ..trajectory_buffer import (
    Agents,
    TrajectoryBackend,
    TrajectorySettings,
    others_than,
    parse_agents,
)
from .teams import Grouping, TeamStep
from .values import SCHEMA, ValueReader, endings, following

GROUP = "steps"
"""The one group of a buffer without `agents`."""
_RESERVED = {"n_step", "loss_mask", "agents", *RESERVED}
"""The names that samples, exports and data sets use."""
_ADDED = ("new_obs", "terminateds", "truncateds", "n_step", "weights", "batch_indexes")


@dataclass(frozen=True)
class StepSettings(TrajectorySettings):
    num_envs: int | None
    agents: list[Hashable] | None
    autoreset: str | None


class StepBackend(TrajectoryBackend[StepSettings]):
    """Turns what an env returns into steps for the step writer."""

    def __init__(self, kind: type, settings: StepSettings, seed: Any, hindsight: Any) -> None:
        self._agents, self._autoreset = settings.agents, settings.autoreset
        super().__init__(kind, settings, seed, hindsight)
        self._values = ValueReader(settings.num_envs)
        self._lanes, self._state_lanes = map(self.trajectories.step_writer.lanes_of, ([0], [-1]))

    def add(
        self, columns: Data, terminateds: Any, truncateds: Any, infos: Any, further: Data
    ) -> None:
        """`columns` has `obs`, `actions`, `rewards` and `new_obs`. The caller holds `guard`."""
        weight, alive = further.pop("weight", None), further.pop("alive", None)
        state, new_state = further.pop("state", None), further.pop("new_state", None)
        for name in further:
            _check_name(name)
        if self._agents is not None:
            step = self._team_step(columns | further, terminateds, truncateds, infos, alive)
        elif alive is None:
            step = self._single_step(columns | further, terminateds, truncateds, infos)
        else:
            raise ValueError("alive is for a buffer with agents=[...]")
        self._add_state(step, state, new_state)
        if weight is not None:
            step = step._replace(priorities=self._priorities(weight))
        skips_resets = self._autoreset == "next_step"
        self.trajectories.step_writer.add(step, skips_resets, self._warn_of_cut_off)

    def sample(self, count: int, query: Query, agents: Any, beta: Any) -> Data:
        """One agent's transitions, without a state or demonstrations, take a direct path."""
        with self.guard.lock:
            trajectories = self.trajectories
            is_plain = self.store is trajectories and len(trajectories.runs) == 1
            if is_plain and self._agents is None and agents is None:
                data, *further = trajectories.sample_plain(
                    self.rng, count, self.beta(beta), self._with_hindsight(query)
                )
                data.update(zip(_ADDED, further, strict=True))
                if self.history.needs_receipts():
                    self.history.note(Receipt(further[-1].copy()), given_ids=further[-1])
                return data
        return self.sample_joint(count, query, agents, beta)

    def update(self, ids: Any, errors: Any) -> None:
        with self.guard.lock:  # The direct path is one kernel call, which no signal interrupts.
            if self.demonstrations is None and not self.history.needs_receipts():
                self.trajectories.update_plain(ids, errors)
                return
        self.update_joint(ids, errors)

    def iter_episodes(self, agents: Any) -> Iterator[Data]:
        slots = self._slots(parse_agents(agents))

        def read(trajectories: Trajectories, ids: Array) -> Data:
            columns = self._columns(
                trajectories.read_steps(ids, self._joint(Query(), slots)), slots
            )
            del columns["weights"], columns["n_step"]
            if slots:
                columns[FOLLOWS_RESET] = trajectories.episodes.follow_resets(ids)
            return columns

        return self.each_episode(read)

    def _single_step(
        self, columns: Data, terminateds: Any, truncateds: Any, infos: Any
    ) -> step_writer.VectorStep:
        values = self._values
        ends = endings(
            values.flags("terminateds", terminateds), values.flags("truncateds", truncateds)
        )
        if self._autoreset == "same_step" and ends.any():
            columns["new_obs"] = values.with_final(columns["new_obs"], infos, ends)
        data = {name: values.column(name, raw) for name, raw in columns.items()}
        end = following("obs", data["obs"], data.pop("new_obs"), len(ends))
        return step_writer.VectorStep(
            {GROUP: step_writer.LaneRows(self._lanes, data, end)}, ends.reshape(-1, 1), ends
        )

    def _team_step(
        self, columns: Data, terminateds: Any, truncateds: Any, infos: Any, alive: Any
    ) -> step_writer.VectorStep:
        team = TeamStep(self._values, self._agents or (), self.trajectories)
        acts = team.acting(columns["actions"], alive)
        ends = team.endings(terminateds, truncateds, acts)
        # new_obs tells of no joiner if it may be the next episode's, or has padded slots.
        resets = self._autoreset == "same_step"
        done = team.done(None if resets or alive is not None else columns["new_obs"], acts, ends)
        if resets and done.any():
            columns["new_obs"] = self._values.with_final(columns["new_obs"], infos, done)
        by_group = team.rows(columns, acts)
        if idlers := team.rewarded_idlers(columns["rewards"], acts, ends):
            self.warn(
                "idle", f"The agents {idlers} got a reward but have no action, so it is not stored."
            )
        return step_writer.VectorStep(by_group, ends, done.view(np.uint8))

    def _add_state(self, step: step_writer.VectorStep, state: Any, new_state: Any) -> None:
        if (given := state is not None) != (new_state is not None):
            raise ValueError("give both state and new_state, or neither")
        _check_state(self.trajectories, given)
        if given:
            before, after = (
                self._values.column("state", state),
                self._values.column("new_state", new_state),
            )
            end = following("state", before, after, len(self._lanes))
            step.by_group[STATE] = step_writer.LaneRows(self._state_lanes, {"obs": before}, end)

    def _priorities(self, weight: Any) -> Any:
        given = prioritization.check_priorities(weight, "weight")
        if len(given) not in (1, len(self._lanes)):
            raise ValueError(f"weight must be one number, or one for each env; got {len(given)}")
        if not self.settings.alpha:
            options.warn_once("step weight", "StepReplay ignores weight, since alpha is 0.")
            return None
        return np.broadcast_to(given, len(self._lanes))

    def _warn_of_cut_off(self) -> None:
        self.warn(
            "cut off",
            "An obs or state differs from the last new_obs or new_state, though no end flag was "
            "set. A new episode starts there, which shortens returns. After a reset by hand that "
            "is right; otherwise check that obs is not overwritten before add is called.",
        )

    def _slots(self, asked: Agents) -> Agents:
        if unknown := asked and others_than(self._agents or (), asked):
            raise ValueError(f"unknown agents {unknown}; this buffer has agents={self._agents}")
        return asked or self._agents

    def _translator(self) -> Callable[[FlatRuns], FlatRuns]:
        grouping, has_state = Grouping(self.trajectories), set[bool]()

        def translate(runs: FlatRuns) -> FlatRuns:
            agents = [] if runs.agents is None else runs.agents.tolist()
            if strangers := others_than(self._agents or (), agents):
                raise ValueError(
                    f"it has steps of agent {strangers[0]!r}, but this buffer has "
                    f"agents={self._agents}"
                )
            if self._agents and not agents:
                raise ValueError(
                    f"this buffer has agents={self._agents}, but the data set has no column "
                    "'agent_id', and its rewards have no agent axis"
                )
            data, end = (
                {n: v for n, v in own.items() if n != "infos"} for own in (runs.data, runs.end)
            )
            for name in data.keys() - {"obs", "actions", "rewards"}:
                _check_name(name)
            _check_state(self.trajectories, "state" in end)
            has_state.add("state" in end)
            if len(has_state) > 1:
                raise ValueError("state and new_state must come with all steps or none")
            groups = [grouping.group_of(agent, lambda: data) for agent in agents]
            modules = (
                nests.objects(groups)
                if groups
                else nests.objects([GROUP]).repeat(len(runs.lengths))
            )
            return runs._replace(data=data, end=end, modules=modules)

        return translate

    def _flat_rows(self, ids: Array) -> list[ModuleRows]:
        found = super()._flat_rows(ids)
        if state := self.trajectories.read_steps(ids, Query(layout="joint")).parts.get(STATE):
            for rows in found:
                states = state.data["obs"], state.following["obs"]
                rows.table["state"], rows.table["new_state"] = nests.select(states, rows.places)
        return found if self._agents else [rows._replace(module=DEFAULT_MODULE) for rows in found]

    def _new_trajectories(self, demonstration_steps: int | None) -> Trajectories:
        settings = self.settings
        return Trajectories(
            demonstration_steps or settings.capacity,
            ColumnFactory.of(SCHEMA, settings, self.guard),
            _label if self._agents else _single_label,
            prioritization.PriorityRule(settings.alpha, settings.eps) if settings.alpha else None,
            row_per_step=self._agents is None,
            num_envs=0 if demonstration_steps else settings.num_envs or 1,
            agents=self._agents,
        )

    def _dump_contents(self) -> Dump:
        return super()._dump_contents() | {"sampled": self.trajectories.table.sampled_steps}

    def _stage_contents(self, dump: Dump) -> Callable[[], None]:
        if dump["class"] != self.class_name:
            raise ValueError(f"it is the state of a {dump['class']}, not of a {self.class_name}")
        theirs, ours = dump["options"]["agents"], self._agents
        if (theirs is None) != (ours is None) or set(theirs or ()) - set(ours or ()):
            raise ValueError(f"it has agents={theirs}, but this buffer has agents={ours}")
        trajectories, commit = self._stage_trajectories(dump)
        trajectories.table.sampled_steps = int(dump["sampled"])
        return commit


def _check_name(name: str) -> None:
    if name in _RESERVED or name[:1] in ("", nests.PRIVATE):
        hint = "; for a priority give weight=" * (name in ("weights", "priority"))
        raise ValueError(f"a column cannot be named {name!r}, which is reserved{hint}")


def _check_state(trajectories: Trajectories, given: bool) -> None:
    if trajectories.runs and given != (STATE in trajectories.runs):
        earlier = "have none" if given else "have them"
        raise ValueError(
            f"state and new_state must come with all steps or none; earlier ones {earlier}"
        )


def _label(group: Hashable) -> str:
    return "the state" if group == STATE else f"agent {group!r} and those like it"


def _single_label(group: Hashable) -> str:
    return "the state" if group == STATE else "StepReplay"
