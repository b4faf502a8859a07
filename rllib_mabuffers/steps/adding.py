"""Takes the arguments of `add` to the step writer."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ..core import STATE, Data, LaneRows, StepRules, Trajectories, VectorStep, nests
from .infos import Infos
from .resets import Resets
from .teams import TeamStep
from .values import (
    GROUP,
    ValueReader,
    check_name,
    check_state,
    checked_env_ids,
    checked_priorities,
    endings,
    following,
    lane_rows,
)


class StepAdder:
    """Adds the steps of envs whose agents, if there are several, move simultaneously.

    Args:
        keeps_infos: Store each row's infos, for hindsight's functions.
    """

    def __init__(
        self, num_envs: int | None, agents: Sequence[Hashable] | None,
        autoreset: str | None, keeps_infos: bool,
    ) -> None:  # fmt: skip
        self.resets = Resets(autoreset, agents)
        self._agents, self._autoreset, self._keeps_infos = agents, autoreset, keeps_infos
        self._values, self._rules = ValueReader(num_envs), StepRules(autoreset == "next_step")
        self._width = len(agents or [None]) + 1
        self._first_lanes = np.arange(num_envs or 1) * self._width

    def add(
        self, trajectories: Trajectories, columns: Data,
        terminateds: Any, truncateds: Any, infos: Any, env_ids: Any, further: Data,
    ) -> None:  # fmt: skip
        """Store the whole step or nothing. `columns` has `obs`, `actions`, `rewards`, `new_obs`."""
        values, resets, ids, ended = self._values, self.resets, None, None
        if env_ids is not None:
            ids = checked_env_ids(env_ids, values.envs)
            values = ValueReader(len(ids), "len(env_ids)")
            if not len(ids):
                return
        weight = alive = state = new_state = None
        if further:
            weight, alive, state, new_state = _take_special(further)
            columns = columns | further
        if self._agents is not None:
            ended = trajectories.step_writer.have_ended()[slice(None) if ids is None else ids]
            team = TeamStep(values, self._agents, trajectories, ended)
            step = team.read(
                columns, terminateds, truncateds, alive, self._autoreset == "same_step"
            )
        elif alive is None:
            ends = endings(
                values.flags("terminateds", terminateds), values.flags("truncateds", truncateds)
            )
            lanes = self._first_lanes if ids is None else self._first_lanes[: len(ids)]
            rows = lane_rows(lanes, {name: values.column(name, x) for name, x in columns.items()})
            step = VectorStep({GROUP: rows}, ends[:, None], ends)
        else:
            raise ValueError("alive is for a buffer with agents=[...]")
        check_state(trajectories, state is not None)
        if state is not None:
            step.by_group[STATE] = self._state_rows(values, state, new_state)
        if weight is not None:
            priorities = checked_priorities(weight, len(step.done), trajectories)
            step = step._replace(priorities=priorities)
        is_reused = _is_same_array(columns["obs"], columns["new_obs"])
        # A bandit may give one array as both, if it is constant or every step is an episode.
        is_suspect = is_reused and values.envs and (self._autoreset or not step.done.all())
        if is_suspect and _differs_by_env(columns["obs"]):
            _refuse_reused(trajectories)
        commit = None
        if resets.reviews(step, infos):
            envs = range(len(step.done)) if ids is None else ids.tolist()
            step, commit = resets.review(step, Infos(infos, values.envs, self._agents), envs, ended)
        if self._keeps_infos and infos is not None:
            self._add_infos(step, Infos(infos, values.envs, self._agents))
        if ids is not None:
            step = step.spread(ids, len(self._first_lanes))
        trajectories.step_writer.add(
            step, self._rules, _refuse_reused if is_reused else warn_of_break
        )
        if commit is not None:
            commit()

    def mark_reset(self, trajectories: Trajectories, env_ids: Any) -> None:
        ids = np.arange(len(self._first_lanes))
        ids = ids if env_ids is None else checked_env_ids(env_ids, self._values.envs)
        trajectories.step_writer.mark_reset(ids)
        self.resets.forget(ids)

    def _state_rows(self, values: ValueReader, state: Any, new_state: Any) -> LaneRows:
        lanes = self._first_lanes[: values.envs] + self._width - 1
        before, after = values.column("state", state), values.column("new_state", new_state)
        return LaneRows(
            lanes, {"obs": before}, {"obs": following("state", before, after, len(lanes))}
        )

    def _add_infos(self, step: VectorStep, infos: Infos) -> None:
        for rows in (rows for group, rows in step.by_group.items() if group != STATE):
            lanes = (divmod(lane, self._width) for lane in rows.lanes.tolist())
            after = [infos.after_step(env, place, step.done[env]) for env, place in lanes]
            rows.data["infos"] = nests.objects(after)


def warn_of_break(trajectories: Trajectories) -> None:
    trajectories.factory.warn(
        "break",
        "An obs or state differs from the last new_obs or new_state, though no end flag was set. A "
        "new episode starts there, which is right after a reset by hand; mark_reset() tells the "
        "buffer so. If a normaliser has changed it, add the raw values.",
    )


def _refuse_reused(_: Trajectories) -> NoReturn:
    raise ValueError(
        "obs and new_obs are the same array, so the env has overwritten obs, as a vector env with "
        "copy=False does. Copy obs before you step, also if they are meant to be equal"
    )


def _take_special(further: Data) -> tuple[Any, Any, Any, Any]:
    """Remove `weight`, `alive`, `state` and `new_state` from `further`, and check the rest."""
    weight, alive, state = (further.pop(name, None) for name in ("weight", "alive", "state"))
    spelling = "new_state" if "new_state" in further or state is None else "next_state"
    new_state = further.pop(spelling, None)
    if (state is None) != (new_state is None):
        raise ValueError("give both state and new_state, or neither")
    for name in further:
        check_name(name)
    return weight, alive, state, new_state


def _is_same_array(obs: Any, new_obs: Any) -> bool:
    """Whether `obs` and `new_obs` lie in the same memory, so that one has replaced the other."""
    if type(obs) is type(new_obs) is np.ndarray:
        if new_obs.base is None:
            is_related = obs is new_obs or obs.base is new_obs
        else:
            is_related = np.may_share_memory(obs, new_obs)
        return is_related and obs.ctypes.data == new_obs.ctypes.data
    if isinstance(obs, Mapping) and isinstance(new_obs, Mapping):
        members = (_is_same_array(obs[key], new_obs.get(key)) for key in obs)
        return len(obs) > 0 and (obs is new_obs or all(members))
    if type(obs) is type(new_obs) is tuple:
        return len(obs) > 0 and all(map(_is_same_array, obs, new_obs))
    if hasattr(obs, "data_ptr") and hasattr(new_obs, "data_ptr"):
        return bool(obs.data_ptr() == new_obs.data_ptr())
    return type(obs) is list and obs is new_obs


def _differs_by_env(obs: Any) -> bool:
    leaves = nests.leaves(nests.as_values(obs))
    return any(leaf.ndim and (leaf != leaf[:1]).any() for leaf in leaves)
