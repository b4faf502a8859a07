"""Turns the arguments of `add` into checked arrays with an env axis first."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core import Array, Schema, chunks, kernel, loose_rows, nests

SCHEMA = Schema(observation="obs", action="actions", reward="rewards")
_NUMERIC = ("obs", "new_obs", "actions", "state", "new_state")
_BOOL, _FLOATS = np.dtype(bool), (np.dtype(np.float32), np.dtype(np.float64))


class ValueReader:
    """Reads the values of one env, or of `num_envs`.

    In each method, `agents` is the length of the agent axis if the value has one, and `where` names
    the agent in messages.
    """

    def __init__(self, num_envs: int | None) -> None:
        self._envs = () if num_envs is None else (num_envs,)

    def column(self, name: str, raw: Any, agents: int | None = None, where: str = "") -> Any:
        """An array, or a nest of them. Rewards are single numbers."""
        if name == "rewards":
            rewards = self._scalars(name + where, raw, agents)
            return rewards if rewards.dtype in _FLOATS else rewards.astype(np.float64)
        axes = self._envs if agents is None else (*self._envs, agents)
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
        values = self._scalars(name, raw, agents)
        if values.dtype == _BOOL:
            return values
        if not ((values == 0) | (values == 1)).all():
            raise ValueError(f"{name} must be true or false, got {raw!r}")
        return values.astype(bool)

    def has_agent_axis(self, raw: Any) -> bool:
        """For flags, which may be given for each agent or for the whole team."""
        return nests.as_array(raw).ndim > len(self._envs)

    def with_final(self, new_obs: Any, infos: Any, done: Array) -> Any:
        """`new_obs`, with the last observations from `infos` for the envs that are `done`."""
        if not self._envs:
            return _final(infos, None)
        patched = nests.map_leaves(np.array, nests.as_values(new_obs))
        for env in done.nonzero()[0].tolist():
            final = nests.as_values(_final(infos, env))
            expected = nests.row_shape(patched)
            if (found := nests.map_leaves(lambda leaf: list(leaf.shape), final)) != expected:
                raise ValueError(f"infos['final_obs'] has shape {found}, but new_obs {expected}")
            patched = nests.map_leaves(_holding, patched, final)
            nests.assign(patched, env, final)
        return patched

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
        axes = [f"num_envs={n}" for n in self._envs] + [f"{agents} agents"] * (agents is not None)
        expected = (
            f"({', '.join(axes)}{rest})" if axes else "one number; for a vector env give num_envs"
        )
        return ValueError(f"{name} has shape {found.shape}, expected {expected}")


@kernel
def endings(terminateds: Array, truncateds: Array) -> Array:
    """The ending bits, as uint8."""
    bits: Array = (terminateds * chunks.TERMINATED + truncateds * chunks.TRUNCATED).astype(np.uint8)
    return bits


def following(name: str, before: Any, after: Any, count: int) -> dict[str, Any]:
    """The observations `after` a step as a run's end, in the form of those `before` it."""
    arrays = type(before) is type(after) is np.ndarray
    if arrays and before.dtype == after.dtype and before.shape == after.shape:
        return {"obs": after}
    if (shape := nests.row_shape(after)) != nests.row_shape(before):
        raise ValueError(f"new_{name} has shape {shape}, but {name} {nests.row_shape(before)}")
    if nests.same_types(before, after):
        return {"obs": after}
    return loose_rows.as_stored(SCHEMA, f"new_{name}", {"obs": before}, {"obs": after}, count)


def _holding(values: Array, final: Array) -> Array:
    """`values` in a dtype that also holds `final`, where a cast would not just round."""
    if np.can_cast(final.dtype, values.dtype, "safe") or values.dtype.kind == "f":
        return values
    return values.astype(np.result_type(values, final))


def _final(infos: Any, env: int | None) -> Any:
    """An env's last observation. Gymnasium gives an object array of them, and ALE a dense one."""
    if isinstance(infos, list | tuple) and env is not None and env < len(infos):
        infos, env = infos[env], None
    final = infos.get("final_obs") if isinstance(infos, Mapping) else None
    if final is not None and env is not None:
        try:
            final = nests.select(final, env) if infos.get("_final_obs", {env: True})[env] else None
        except (IndexError, TypeError):
            raise ValueError("infos['final_obs'] must have an entry for each env") from None
    if final is None:
        raise ValueError(
            "an episode ended, but infos['final_obs'] does not have its last observation, which "
            "autoreset='same_step' needs. Pass add the infos that the env returned"
        )
    return final
