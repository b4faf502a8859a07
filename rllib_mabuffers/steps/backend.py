"""What a `StepReplay` holds: trajectories that its envs write side by side."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from ..core import (
    STATE,
    Array,
    ColumnFactory,
    Data,
    Dump,
    LaneRows,
    PriorityRule,
    Trajectories,
    VectorStep,
    VectorTrajectories,
    Window,
    check_priorities,
    flat_update,
    nests,
    options,
)
from ..datasets import importing
from ..datasets.contents import ModuleRows
from ..datasets.cutting import DEFAULT_MODULE, NOT_STORED, FlatRuns
from ..datasets.dataset import KNOWN
from ..joint.agents import Agents, everyone, parse_agents, teams_of
from ..joint.backend import TrajectoryBackend
from ..joint.output import to_columns
from .teams import TeamStep
from .values import SCHEMA, ValueReader, endings, following

GROUP = "steps"
"""The one group of a buffer without `agents`."""
_RESERVED = {"n_step", "loss_mask", "agents", *NOT_STORED, *KNOWN}
"""The names that samples, exports and data sets use."""


class StepBackend(TrajectoryBackend):
    """Its methods expect the caller to hold `guard` or `guard.lock`."""

    trajectories: VectorTrajectories

    def __init__(self, kind: type, settings: Mapping[str, Any], seed: Any, hindsight: Any) -> None:
        self._agents, self._autoreset = settings["agents"], settings["autoreset"]
        super().__init__(kind, settings, seed, hindsight)
        self._values = ValueReader(settings["num_envs"])
        self._lanes, self._state_lanes = (self.trajectories.lanes_of([n]) for n in (0, -1))

    def add(
        self, columns: Data, terminateds: Any, truncateds: Any, infos: Any, further: Data
    ) -> None:
        """`columns` has `obs`, `actions`, `rewards` and `new_obs`, and `further` the keywords."""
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
        self.trajectories.add_step(step, self._autoreset == "next_step", self._warn_of_cut_off)

    def sample(self, count: int, n_step: int, gamma: float, agents: Any, beta: Any) -> Data:
        trajectories, window = self.trajectories, Window((n_step, n_step), gamma)
        is_plain = not (self._agents or self.sources.shown) and agents is None
        if not is_plain or trajectories.table.held_groups != [GROUP]:
            return self.joint_columns(count, window, False, agents, beta)
        (data, *further), ids, weights = trajectories.sample_steps(
            self.rng, count, self.beta(beta), self.with_hindsight(window, False)
        )
        data["new_obs"], data["terminateds"], data["truncateds"], data["n_step"] = further
        data["weights"], data["batch_indexes"] = weights, ids
        return data

    def update(self, ids: Any, errors: Any) -> None:
        """It takes the lock itself. A single kernel call needs no guard against signals."""
        with self.guard.lock:
            sources = self.sources
            if sources.shown is None and not sources.own.joint.recent:
                sources.own.table.update_items(*flat_update((ids, errors)))
                return
        with self.guard:
            self.sources.update_joint(ids, errors)

    def iter_episodes(self, agents: Any) -> Iterator[Data]:
        slots = self._slots(parse_agents(agents))

        def read(trajectories: Trajectories, ids: Array) -> Data:
            sample = trajectories.joint.read(ids, ids, Window(), teams_of(slots), self.rng)
            columns = to_columns(sample, slots, self._named)
            del columns["weights"], columns["n_step"]
            return columns

        return self.each_episode(read)

    def _single_step(
        self, columns: Data, terminateds: Any, truncateds: Any, infos: Any
    ) -> VectorStep:
        values = self._values
        ends = endings(
            values.flags("terminateds", terminateds), values.flags("truncateds", truncateds)
        )
        if self._autoreset == "same_step" and ends.any():
            columns["new_obs"] = values.with_final(columns["new_obs"], infos, ends)
        data = {name: values.column(name, raw) for name, raw in columns.items()}
        end = following("obs", data["obs"], data.pop("new_obs"), len(ends))
        return VectorStep({GROUP: LaneRows(self._lanes, data, end)}, ends.reshape(-1, 1), ends)

    def _team_step(
        self, columns: Data, terminateds: Any, truncateds: Any, infos: Any, alive: Any
    ) -> VectorStep:
        team = TeamStep(self._values, self._agents, self.trajectories)
        acts = team.acting(columns["actions"], alive)
        ends = team.endings(terminateds, truncateds, acts)
        # new_obs tells of no joiner if it may be the next episode's, or has padded slots.
        resets = self._autoreset == "same_step"
        done = team.done(None if resets or alive is not None else columns["new_obs"], acts, ends)
        if resets and done.any():
            columns["new_obs"] = self._values.with_final(columns["new_obs"], infos, done)
        by_group = team.rows(columns, acts)
        if idlers := team.rewarded_idlers(columns["rewards"], acts, ends):
            self.trajectories.factory.warn(
                "idle", f"The agents {idlers} got a reward but have no action, so it is not stored."
            )
        return VectorStep(by_group, ends, done.view(np.uint8))

    def _add_state(self, step: VectorStep, state: Any, new_state: Any) -> None:
        if (given := state is not None) != (new_state is not None):
            raise ValueError("give both state and new_state, or neither")
        _check_state(self.trajectories, given)
        if given:
            before, after = (
                self._values.column("state", state),
                self._values.column("new_state", new_state),
            )
            end = following("state", before, after, len(self._lanes))
            step.by_group[STATE] = LaneRows(self._state_lanes, {"obs": before}, end)

    def _priorities(self, weight: Any) -> Any:
        priorities = check_priorities(weight, "weight")
        if len(priorities) not in (1, len(self._lanes)):
            raise ValueError(
                f"weight must be one number, or one for each env; got {len(priorities)}"
            )
        if not self.options["alpha"]:
            options.warn_once("step weight", "StepReplay ignores weight, since alpha is 0.")
            return None
        return np.broadcast_to(priorities, len(self._lanes))

    def _warn_of_cut_off(self) -> None:
        self.trajectories.factory.warn(
            "cut off",
            "An obs or state differs from the last new_obs or new_state, though no end flag was "
            "set. A new episode starts there, which shortens returns. After a reset by hand that "
            "is right; otherwise check that obs is not overwritten before add is called.",
        )

    def _slots(self, asked: Agents) -> Agents:
        if unknown := [agent for agent in everyone(asked) if agent not in (self._agents or ())]:
            raise ValueError(f"unknown agents {unknown}; this buffer has agents={self._agents}")
        return asked or self._agents

    def _imported(self, runs: FlatRuns) -> FlatRuns:
        agents = [] if runs.agents is None else runs.agents.tolist()
        if (runs.agents is None) != (self._agents is None) or set(agents) - set(self._agents or ()):
            found = (
                f"the agents {list(dict.fromkeys(agents))}" if agents else "no column 'agent_id'"
            )
            raise ValueError(f"it has {found}, but this buffer has agents={self._agents}")
        data, end = (
            {n: own for n, own in each.items() if n != "infos"} for each in (runs.data, runs.end)
        )
        for name in data.keys() - {"obs", "actions", "rewards"}:
            _check_name(name)
        groups = [next(iter(self.trajectories.groups_of(own)), own) for own in agents]
        modules = nests.objects(groups or [GROUP] * len(runs.lengths))
        return runs._replace(data=data, end=end, modules=modules)

    def _store(self, trajectories: Trajectories, block: list[FlatRuns]) -> None:
        for runs in block:
            _check_state(trajectories, "state" in runs.end)
        importing.store(trajectories, block, needs_chunks=False)

    def _flat_rows(self, ids: Array) -> list[ModuleRows]:
        states = self.trajectories.joint.states(ids, np.ones_like(ids))
        found = super()._flat_rows(ids)
        for rows in found if states[0] is not None else ():
            rows.table["state"], rows.table["new_state"] = nests.select(states, rows.places)
        return found if self._agents else [rows._replace(module=DEFAULT_MODULE) for rows in found]

    def _new_trajectories(self) -> VectorTrajectories:
        envs = self.options["num_envs"] or 1
        return VectorTrajectories(self.options["capacity"], *self._parts(), envs, self._agents)

    def _new_demonstrations(self, capacity: int) -> Trajectories:
        return Trajectories(capacity, *self._parts(), True, row_per_step=self._agents is None)

    def _parts(self) -> tuple[ColumnFactory, Callable[[Hashable], str], PriorityRule | None]:
        given = self.options
        rule = PriorityRule(given["alpha"], given["eps"]) if given["alpha"] else None
        label = _label if self._agents else _single_label
        return (
            ColumnFactory.of(SCHEMA, given, self.guard),
            label,
            rule,
        )

    def _dump_contents(self) -> Dump:
        return super()._dump_contents() | {"sampled": self.trajectories.table.sampled_steps}

    def _stage_contents(self, dump: Dump) -> Callable[[], None]:
        if dump["class"] != self.class_name:
            raise ValueError(f"it is the state of a {dump['class']}, not of a {self.class_name}")
        theirs, ours = dump["options"]["agents"], self._agents
        if (theirs is None) != (ours is None) or set(theirs or ()) - set(ours or ()):
            raise ValueError(f"it has agents={theirs}, but this buffer has agents={ours}")
        trajectories, shown = self._restored(dump)
        trajectories.table.sampled_steps = int(dump["sampled"])
        return lambda: self._hold(trajectories, shown)


def _check_name(name: str) -> None:
    if name in _RESERVED or name[:1] in ("", nests.PRIVATE):
        hint = "; for a priority give weight=" * (name in ("weights", "priority"))
        raise ValueError(f"a column cannot be named {name!r}, which is reserved{hint}")


def _check_state(trajectories: Trajectories, given: bool) -> None:
    if (held := trajectories.table.held_groups) and given != (STATE in held):
        earlier = "have none" if given else "have them"
        raise ValueError(
            f"state and new_state must come with all steps or none; earlier ones {earlier}"
        )


def _label(group: Hashable) -> str:
    return "the state" if group == STATE else f"agent {group!r} and those like it"


def _single_label(group: Hashable) -> str:
    return "the state" if group == STATE else "StepReplay"
