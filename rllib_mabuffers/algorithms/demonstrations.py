"""Fits demonstrations to the modules that learn from them."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import tree
from ray.rllib.utils.spaces.space_utils import (
    get_base_struct_from_space,
    normalize_action,
    unsquash_action,
)

from ..core import nests
from ..datasets.cutting import FlatRuns
from ..datasets.dataset import Actions


def fitted(
    spaces: Mapping[Hashable, tuple[Any, Any]], normalizes: bool, runs: FlatRuns, scale: Actions
) -> FlatRuns:
    """`runs` with the dtypes of their modules' `spaces`, and with actions as the modules give them.

    If RLlib `normalizes`, a module's bounded continuous actions lie in [-1, 1]. `scale` says
    how those of `runs` are.
    """
    modules = list(dict.fromkeys(runs.modules.tolist()))
    if strangers := [module for module in modules if module not in spaces]:
        raise ValueError(
            f"it has steps of the modules {strangers}, but the algorithm has {list(spaces)}. Give "
            "it a column 'module_id', or set store_others_as"
        )
    if not modules:
        return runs
    if any(spaces[module] != spaces[modules[0]] for module in modules):
        raise ValueError(f"the modules {modules} share its columns, but their spaces differ")
    seen, actions = map(get_base_struct_from_space, spaces[modules[0]])
    data, end = dict(runs.data), dict(runs.end)
    data["obs"], end["obs"] = (_in_space("obs", own["obs"], seen) for own in (data, end))
    data["actions"] = _in_space("actions", data["actions"], actions)
    rescale = functools.partial(_rescaled, normalizes, scale)
    data["actions"] = tree.map_structure(rescale, data["actions"], actions)
    return runs._replace(data=data, end=end)


def _in_space(name: str, values: Any, space: Any) -> Any:
    def fit(leaf: Any, member: Any) -> Any:
        # Files often have a column of width 1 for a scalar, or the other way round.
        if leaf.shape[1:] != member.shape and not {leaf.shape[1:], member.shape} <= {(), (1,)}:
            raise ValueError
        cast = leaf.astype(member.dtype, copy=False)
        if member.dtype.kind != "f" and not np.array_equal(cast, leaf):
            raise ValueError
        is_discrete = isinstance(member, gym.spaces.Discrete)
        if is_discrete and ((cast < member.start) | (cast >= member.start + member.n)).any():
            raise ValueError
        return cast.reshape(len(leaf), *member.shape)

    try:
        return tree.map_structure(fit, values, space, check_types=False)
    except (ValueError, TypeError):
        raise ValueError(
            f"its {name}, with rows of shape {nests.row_shape(values)}, do not fit the shape or "
            f"the values of the module's space {space}"
        ) from None


def _rescaled(normalizes: bool, scale: Actions, actions: Any, space: Any) -> Any:
    """RLlib scales only a Box of floats that is bounded everywhere, and clips to its bounds."""
    if not (actions.dtype.kind == "f" and space.is_bounded()):
        return actions
    is_unit = np.all(space.low == -1) and np.all(space.high == 1)
    if scale == "unknown" and not is_unit:
        raise ValueError(
            "its actions could be the env's, or be normalized to [-1, 1]. Say which, as in "
            "demonstrations={'source': ..., 'actions': 'env'} or 'normalized'"
        )
    if normalizes:
        return normalize_action(actions, space) if scale == "env" else actions.clip(-1, 1)
    return unsquash_action(actions, space) if scale == "normalized" else actions
