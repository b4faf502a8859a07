"""What a `StepReplay` holds: trajectories that its envs write side by side."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from ..core import (
    STATE,
    ColumnFactory,
    Data,
    Dump,
    LaneRows,
    PriorityRule,
    VectorStep,
    VectorTrajectories,
    Window,
    check_priorities,
    nests,
    options,
)
from ..joint.backend import JointBackend, everyone
from ..joint.output import Agents
from .teams import TeamStep
from .values import SCHEMA, ValueReader, endings, following

GROUP = "steps"
"""The one group of a buffer without `agents`."""
_RESERVED = ("n_step", "weights", "batch_indexes", "loss_mask", "agents")


class StepBackend(JointBackend):
    """Its methods expect the caller to hold `guard` or `guard.lock`."""

    trajectories: VectorTrajectories

    def __init__(self, kind: type, settings: Mapping[str, Any], seed: Any) -> None:
        super().__init__(kind, settings, seed)
        self._agents, self._autoreset = settings["agents"], settings["autoreset"]
        self._values = ValueReader(settings["num_envs"])
        self.trajectories = self._new_trajectories()
        self._lanes, self._state_lanes = (self.trajectories.lanes_of([n]) for n in (0, -1))

    def add(
        self, columns: Data, terminateds: Any, truncateds: Any, infos: Any, further: Data
    ) -> None:
        """`columns` has `obs`, `actions`, `rewards` and `new_obs`, and `further` the keywords."""
        weight, alive = further.pop("weight", None), further.pop("alive", None)
        state, new_state = further.pop("state", None), further.pop("new_state", None)
        for name in further:
            if name in _RESERVED or name[:1] in ("", nests.PRIVATE):
                hint = "; for a priority give weight=" * (name == "weights")
                raise ValueError(f"a column cannot be named {name!r}{hint}")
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
        trajectories = self.trajectories
        if self._agents or agents is not None or trajectories.table.held_groups != [GROUP]:
            return self.joint_columns(count, Window((n_step, n_step), gamma), False, agents, beta)
        (data, *further), ids, weights = trajectories.sample_steps(
            self.rng, count, self.beta(beta), n_step, gamma
        )
        data["new_obs"], data["terminateds"], data["truncateds"], data["n_step"] = further
        data["weights"], data["batch_indexes"] = weights, ids
        return data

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
        resets = self._autoreset == "same_step"  # Then new_obs may be the next episode's.
        done = team.done(None if resets else columns["new_obs"], acts, ends)
        if resets and done.any():
            columns["new_obs"] = self._values.with_final(columns["new_obs"], infos, done)
        by_group = team.rows(columns, acts)
        if idlers := team.rewarded_idlers(columns["rewards"], acts, ends):
            self.trajectories.factory.warn(
                "idle", f"The agents {idlers} got a reward but have no action, so it is not stored."
            )
        return VectorStep(by_group, ends, done.view(np.uint8))

    def _add_state(self, step: VectorStep, state: Any, new_state: Any) -> None:
        held, given = self.trajectories.table.held_groups, state is not None
        if given != (new_state is not None):
            raise ValueError("give both state and new_state, or neither")
        if held and given != (STATE in held):
            earlier = "have none" if given else "have them"
            raise ValueError(
                f"state and new_state must come with all steps or none; earlier ones {earlier}"
            )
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

    def _new_trajectories(self) -> VectorTrajectories:
        given = self.options
        rule = PriorityRule(given["alpha"], given["eps"]) if given["alpha"] else None
        factory = ColumnFactory(SCHEMA, given["frame_stack"], given["storage_dir"], self.guard)
        label = _label if self._agents else _single_label
        envs = given["num_envs"] or 1
        return VectorTrajectories(given["capacity"], factory, label, rule, envs, self._agents)

    def _steps_added(self) -> int:
        return self.trajectories.steps_added

    def _dump_contents(self) -> Dump:
        trajectories = self.trajectories
        sampled, frames = trajectories.table.sampled_steps, trajectories.factory.dump()
        return {"episodes": trajectories.dump(), "sampled": sampled, "frames": frames}

    def _stage_contents(self, dump: Dump) -> Callable[[], None]:
        if dump["class"] != self.class_name:
            raise ValueError(f"it is the state of a {dump['class']}, not of a {self.class_name}")
        theirs, ours = dump["options"]["agents"], self._agents
        if (theirs is None) != (ours is None) or set(theirs or ()) - set(ours or ()):
            raise ValueError(f"it has agents={theirs}, but this buffer has agents={ours}")
        trajectories = self._new_trajectories()
        with trajectories.factory.restoring(dump["frames"]):
            trajectories.restore(dump["episodes"])
        trajectories.table.sampled_steps = int(dump["sampled"])
        return lambda: setattr(self, "trajectories", trajectories)


def _label(group: Hashable) -> str:
    return "the state" if group == STATE else f"agent {group!r} and those like it"


def _single_label(group: Hashable) -> str:
    return "the state" if group == STATE else "StepReplay"
