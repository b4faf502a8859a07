"""Reads the `infos` of one step, in the forms that envs give them.

A vector env gives a list with a dict for each env, as Stable-Baselines3 does, or one dict whose
values have an env axis. In Gymnasium's, ``infos["_x"]`` marks the envs that have ``infos["x"]``.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..core import nests

FINAL_OBS = ("final_obs", "final_observation", "terminal_observation")
"""The keys of Gymnasium 1, ALE and Isaac Lab; of Gymnasium 0.29; and of Stable-Baselines3."""
_FINAL_INFO = "final_info"
_FRAMES = "frame_number", "episode_frame_number"


def tells_of_games(infos: Any) -> bool:
    """Whether these are the infos of ALE's vector env."""
    return isinstance(infos, dict) and "env_id" in infos and all(key in infos for key in _FRAMES)


class Infos:
    """The infos of `envs` envs, or with None, of one env whose values have no env axis."""

    def __init__(self, given: Any, envs: int | None, agents: Sequence[Hashable] | None) -> None:
        given = given.tolist() if isinstance(given, np.ndarray) else given
        self._is_list = envs is not None and isinstance(given, list | tuple) and len(given) > 0
        if self._is_list and len(given) != envs:
            raise ValueError(
                f"infos has {len(given)} entries, expected one for each of {envs} envs"
            )
        self._given = given if self._is_list or isinstance(given, Mapping) else {}
        self._envs, self._agents = None if self._is_list else envs, agents or ()
        self._arrays: dict[int, Any] = {}
        """Values by their `id`, as arrays. A tensor is thus copied from its device only once."""

    def may_have(self, keys: Sequence[str]) -> bool:
        """A quick test. If it is false, `find` finds none of `keys`."""
        return self._is_list or any(key in self._given for key in (*keys, *self._agents))

    def find(self, keys: Sequence[str], env: int, place: int | None = None) -> Any:
        """An env's value under the first of `keys` that it has, or None.

        With `place`, it is the value of that agent, which may also be in the agent's own infos.
        """
        infos = self._given[env] if self._is_list else self._given
        found = self._entry(infos, keys, env)
        if place is None:
            return found
        if found is None:
            own = infos.get(self._agents[place]) if isinstance(infos, Mapping) else None
            return self._entry(own, keys, env)
        if self._is_by_agent(found):
            return found.get(self._agents[place])
        return _row(nests.as_values(found), place, len(self._agents), keys[0], "agent")

    def after_step(self, env: int, place: int, has_ended: bool) -> dict[Any, Any]:
        """The info of an env, or of its agent at `place`, without that of a reset in the step."""
        info = self._given[env] if self._is_list else self._given
        info = info if self._envs is None else _of_env(info, env, self._envs)
        if not isinstance(info, Mapping):
            return {}
        if has_ended and isinstance(info.get(_FINAL_INFO), Mapping):
            info = info[_FINAL_INFO]
        if self._is_by_agent(info):
            info = info.get(self._agents[place]) or {}
        return {key: _plain(info[key]) for key in info if key not in (*FINAL_OBS, _FINAL_INFO)}

    def games(self) -> list[int]:
        """From ALE's vector env, the frame at which each env's game began. Otherwise nothing."""
        if not tells_of_games(self._given):
            return []
        total, in_game = (np.ravel(self._given[name]) for name in _FRAMES)
        return list((total - in_game).tolist())

    def _is_by_agent(self, value: Any) -> bool:
        return isinstance(value, Mapping) and any(agent in value for agent in self._agents)

    def _entry(self, infos: Any, keys: Sequence[str], env: int) -> Any:
        for key in keys if isinstance(infos, Mapping) else ():
            if (values := infos.get(key)) is None:
                continue
            if self._envs is None:
                return values
            if id(values) not in self._arrays:
                is_list = isinstance(values, list)
                self._arrays[id(values)] = (nests.objects if is_list else nests.as_values)(values)
            found = _row(self._arrays[id(values)], env, self._envs, key, "env")
            if f"_{key}" not in infos or infos[f"_{key}"][env]:
                return found
        return None


def _row(values: Any, index: int, count: int, key: str, axis: str) -> Any:
    if any(leaf.shape[:1] != (count,) for leaf in nests.leaves(values)):
        raise ValueError(f"infos[{key!r}] must have an entry for each {axis}")
    return nests.select(values, index)


def _of_env(infos: Mapping[Any, Any], env: int, envs: int) -> dict[Any, Any]:
    """One env's part of a vector env's dict. A value without an env axis is that of every env."""
    info = {}
    for key, values in infos.items():
        is_mask = isinstance(key, str) and key[:1] == "_" and key[1:] in infos
        if is_mask or not (f"_{key}" not in infos or infos[f"_{key}"][env]):
            continue
        if isinstance(values, Mapping):
            info[key] = _of_env(values, env, envs)
        else:
            axes = (len(values),) if isinstance(values, list) else getattr(values, "shape", ())
            info[key] = values[env] if tuple(axes[:1]) == (envs,) else values
    return info


def _plain(value: Any) -> Any:
    """`value` with arrays in place of tensors."""
    if isinstance(value, Mapping):
        return {key: _plain(member) for key, member in value.items()}
    return nests.as_array(value) if hasattr(value, "detach") else value
