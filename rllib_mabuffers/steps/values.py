"""Turns the arguments of `add` into checked arrays with an env axis first."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core import (
    STATE,
    Array,
    Data,
    LaneRows,
    Schema,
    Trajectories,
    chunks,
    kernel,
    loose_rows,
    nests,
    options,
    prioritization,
)
from ..datasets.naming import RESERVED

SCHEMA = Schema(
    observation="obs", action="actions", reward="rewards",
    infos="infos", infos_follow=True, after_prefixes=("new_", "next_"),
)  # fmt: skip
GROUP = "steps"
"""The one group of a buffer without `agents`."""
_RESERVED = {"n_step", "loss_mask", "agents", *RESERVED}
"""The names that samples, exports and data sets use."""
_ONLY_IN_ADD = ("alive", "env_ids")
_NUMERIC = ("obs", "new_obs", "actions", "state", "new_state")
_BOOL, _FLOATS = np.dtype(bool), (np.dtype(np.float32), np.dtype(np.float64))


class ValueReader:
    """Reads the values of one env, or of `envs` envs. Messages call that number `label`.

    In each method, `agents` is the length of the agent axis if the value has one, and `where` names
    the agent in messages.
    """

    def __init__(self, envs: int | None, label: str = "num_envs") -> None:
        self.envs, self._label = envs, label
        self._envs = () if envs is None else (envs,)
        self._usual_flags = _BOOL, (envs,), None

    def column(self, name: str, raw: Any, agents: int | None = None, where: str = "") -> Any:
        """An array, or a nest of them. Rewards are single numbers."""
        axes = self._envs if agents is None else (*self._envs, agents)
        if name == "rewards":
            if type(raw) is np.ndarray and raw.shape == axes and raw.dtype in _FLOATS:
                return raw if self._envs else raw[None]
            rewards = self._scalars(name + where, raw, agents)
            return rewards if rewards.dtype in _FLOATS else rewards.astype(np.float64)
        if type(raw) is np.ndarray and raw.shape[: len(axes)] == axes and not raw.dtype.hasobject:
            return raw if self._envs else raw[None]

        def checked(leaf: Array) -> Array:
            if leaf.dtype.hasobject and name in _NUMERIC:
                raise ValueError(
                    f"{name}{where} must be an array, or a dict or tuple of arrays, but it has "
                    "None, other objects or rows of unequal shape"
                )
            if leaf.shape[: len(axes)] != axes:
                raise self._shape_error(name + where, leaf, agents, ", ...")
            return leaf if self._envs else leaf[None]

        if not axes and name not in _NUMERIC and isinstance(raw, list):
            return nests.as_values([raw])
        return nests.map_leaves(checked, nests.as_values(raw))

    def flags(self, name: str, raw: Any, agents: int | None = None) -> Array:
        """Booleans, which may have been given as 0 and 1."""
        if type(raw) is np.ndarray and (raw.dtype, raw.shape, agents) == self._usual_flags:
            return raw
        values = self._scalars(name, raw, agents)
        if values.dtype == _BOOL:
            return values
        if not ((values == 0) | (values == 1)).all():
            raise ValueError(f"{name} must be true or false, got {raw!r}")
        return values.astype(bool)

    def has_agent_axis(self, raw: Any) -> bool:
        """For flags, which may be given for each agent or for the whole team."""
        return nests.as_array(raw).ndim > len(self._envs)

    def _scalars(self, name: str, raw: Any, agents: int | None) -> Array:
        try:
            values = raw if type(raw) is np.ndarray else nests.as_array(raw)
        except ValueError:
            raise ValueError(f"{name} has rows of unequal shape") from None
        if values.dtype.kind not in "biuf":
            hint = ". Dicts by agent need agents=[...]" if isinstance(raw, Mapping) else ""
            raise ValueError(f"{name} must be numbers, got {raw!r}{hint}")
        if values.shape != (self._envs if agents is None else (*self._envs, agents)):
            raise self._shape_error(name, values, agents, "")
        return values if self._envs else values[None]

    def _shape_error(self, name: str, found: Array, agents: int | None, rest: str) -> ValueError:
        axes = [f"{self._label}={n}" for n in self._envs]
        axes += [f"{agents} agents"] * (agents is not None)
        expected = (
            f"({', '.join(axes)}{rest})" if axes else "one number; for a vector env give num_envs"
        )
        is_part = self._label == "num_envs" and (0,) < found.shape[:1] < self._envs
        hint = ". For a step of only some envs give env_ids" * is_part
        return ValueError(f"{name} has shape {found.shape}, expected {expected}{hint}")


def endings(terminateds: Array, truncateds: Array) -> Array:
    """The ending bits, as uint8."""
    bits = np.empty(terminateds.shape, np.uint8)
    _fill_endings(terminateds, truncateds, bits)
    return bits


@kernel
def _fill_endings(terminateds: Array, truncateds: Array, bits: Array) -> None:
    for place in np.ndindex(bits.shape):
        bits[place] = terminateds[place] * chunks.TERMINATED + truncateds[place] * chunks.TRUNCATED


def following(name: str, before: Any, after: Any, count: int) -> Any:
    """The `count` rows of a value `after` a step, in the form of those `before` it."""
    arrays = type(before) is type(after) is np.ndarray
    if arrays and before.dtype == after.dtype and before.shape == after.shape:
        return after
    if (shape := nests.row_shape(after)) != nests.row_shape(before):
        raise ValueError(f"new_{name} has shape {shape}, but {name} {nests.row_shape(before)}")
    if nests.same_types(before, after):
        return after
    return loose_rows.as_stored(SCHEMA, f"new_{name}", {name: before}, {name: after}, count)[name]


def lane_rows(lanes: Array, data: Data) -> LaneRows:
    """Checked columns, which include `new_obs`, as the step writer takes them."""
    end = {"obs": following("obs", data["obs"], data.pop("new_obs"), len(lanes))}
    for after, name in SCHEMA.pairs(data).items() if len(data) > 3 else ():
        data[after] = following(name, data[name], data[after], len(lanes))
    return LaneRows(lanes, data, end)


def check_name(name: str, is_turn: bool = False) -> None:
    """Refuse a name that a further column cannot have."""
    if is_turn and name.startswith(SCHEMA.after_prefixes):
        raise ValueError(
            f"add_turn takes no {name!r}: samples have each column x also as new_x, from the "
            "agent's next turn"
        )
    if name in _RESERVED or name[:1] in ("", nests.PRIVATE) or (is_turn and name in _ONLY_IN_ADD):
        hint = "; for a priority give weight=" * (name in ("weights", "priority"))
        raise ValueError(f"a column cannot be named {name!r}, which is reserved{hint}")


def check_state(trajectories: Trajectories, given: bool) -> None:
    if trajectories.runs and given != (STATE in trajectories.runs):
        earlier = "have none" if given else "have them"
        raise ValueError(
            f"state and new_state must come with all steps or none; earlier ones {earlier}"
        )


def checked_env_ids(given: Any, num_envs: int | None) -> Array:
    """Distinct envs, from their indexes or from a mask."""
    if num_envs is None:
        raise ValueError("env_ids is for a buffer with num_envs")
    ids = np.atleast_1d(nests.as_array(list(given) if isinstance(given, set) else given))
    if ids.dtype == bool and ids.shape == (num_envs,):
        return ids.nonzero()[0]
    if ids.ndim == 1 and (ids.dtype.kind in "iu" or not len(ids)):
        listed = ids.tolist()
        if len(set(listed)) == len(ids) and all(0 <= env < num_envs for env in listed):
            return ids.astype(np.int64)
    raise ValueError(
        f"env_ids must be distinct integers from 0 to {num_envs - 1}, or a mask of all {num_envs} "
        f"envs; got {given!r}"
    )


def checked_priorities(weight: Any, envs: int, trajectories: Trajectories) -> Array | None:
    """One for each env, or None if `trajectories` have no priorities."""
    given = prioritization.check_priorities(weight, "weight")
    if len(given) not in (1, envs):
        raise ValueError(f"weight must be one number, or one for each env; got {len(given)}")
    if trajectories.table.rule is None:
        options.warn_once("step weight", "StepReplay ignores weight, since alpha is 0.")
        return None
    return np.broadcast_to(given, envs)
