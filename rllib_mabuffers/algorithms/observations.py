"""What a network sees of an observation, which may have an action mask and a global state."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tree
from ray.rllib.core.models.catalog import Catalog
from ray.rllib.models.utils import get_filter_config
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from .model_versions import is_first_version

MASK, STATE = "action_mask", "state"
_FLAT = (gym.spaces.Box, gym.spaces.MultiBinary)
_ONE_HOT = (gym.spaces.Discrete, gym.spaces.MultiDiscrete)


def has_member(space: Any, name: str) -> bool:
    return isinstance(space, gym.spaces.Dict) and name in space.spaces


def with_members(space: Any, added: dict[str, Any]) -> Any:
    """`space` with the members `added`. If it is no Dict, it becomes the member `obs` of one."""
    members = space.spaces if isinstance(space, gym.spaces.Dict) else {"obs": space}
    return gym.spaces.Dict(members | added) if added else space


def members_of(observation: Any) -> dict[str, Any]:
    """An observation as a new dict, in the form that `with_members` gives its space."""
    return dict(observation) if isinstance(observation, Mapping) else {"obs": observation}


def has_bytes(space: Any) -> bool:
    """Whether `space` has uint8 values up to 255, as images do."""
    return isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and space.high.min() == 255


def needs_own_input(space: Any) -> bool:
    """RLlib's networks take only vectors and images of floats."""
    if not isinstance(space, gym.spaces.Box):
        return space is not None
    return not np.issubdtype(space.dtype, np.floating) or len(space.shape) not in (1, 3)


def has_goals(space: Any) -> bool:
    return has_member(space, "achieved_goal") and has_member(space, "desired_goal")


class Flattener:
    """Joins the members of a value of `space` into one vector. Discrete ones become one-hot.

    Of a Dict, it leaves out the members `unseen`. With `scales_bytes`, bytes come out in [0, 1].
    """

    def __init__(
        self, space: Any, unseen: tuple[str, ...] = (MASK, STATE), scales_bytes: bool = False
    ) -> None:
        is_dict = isinstance(space, gym.spaces.Dict)
        self._names = [name for name in space if name not in unseen] if is_dict else None
        self.leaves = self._leaves_of(get_base_struct_from_space(space))
        if not self.leaves or not all(isinstance(s, _FLAT + _ONE_HOT) for s in self.leaves):
            hidden = " and ".join(unseen)
            besides = f"besides {hidden}, which the network never sees, " * bool(unseen)
            raise ValueError(
                f"{besides}the {'observation' if unseen else 'state'} must have Box, Discrete, "
                f"MultiDiscrete or MultiBinary members, but it is {space}"
            )
        self.width = sum(map(gym.spaces.flatdim, self.leaves))
        self.scaled = [scales_bytes and has_bytes(leaf) for leaf in self.leaves]

    def __call__(self, given: Any) -> Any:
        """`given` has any leading axes. Arrays give an array, and tensors a tensor."""
        leaves, parts = self._leaves_of(given), list[Any]()
        are_arrays = all(isinstance(leaf, np.ndarray) for leaf in leaves)
        for space, leaf, is_scaled in zip(self.leaves, leaves, self.scaled, strict=True):
            batch = leaf.shape[: leaf.ndim - len(space.shape)]
            values = leaf.reshape(*batch, math.prod(space.shape))
            values = values / np.float32(255) if is_scaled else values
            parts += _one_hot(space, values) if isinstance(space, _ONE_HOT) else [values]
        if are_arrays:
            return np.concatenate(parts, -1, dtype=np.float32)
        floats = [torch.as_tensor(part).float() for part in parts]
        return floats[0] if len(floats) == 1 else torch.cat(floats, -1)

    def _leaves_of(self, nest: Any) -> list[Any]:
        members = [nest] if self._names is None else [nest[name] for name in self._names]
        return members if all(type(own) is np.ndarray for own in members) else tree.flatten(members)


class NetworkInput:
    """An observation, less its members `unseen`, as one array or tensor of floats.

    An image that is the only member stays one, if there are convolutions for it. They take its
    channels last, so a stack of frames of bytes is turned if its first axis is its shortest.
    """

    def __init__(self, space: Any, unseen: tuple[str, ...], model_config: Any) -> None:
        self._flatten = Flattener(space, unseen, scales_bytes=not is_first_version(model_config))
        first, *others = self._flatten.leaves
        given = () if others or not isinstance(first, gym.spaces.Box) else first.shape
        turns = self._flatten.scaled[0] and len(given) == 3 and given[0] < min(given[1:])
        image = (*given[1:], given[0]) if turns else given
        is_image = _has_convolutions(image, model_config.get("conv_filters"))
        self._channels_first = given if is_image and turns else None
        self.space = gym.spaces.Box(-np.inf, np.inf, image if is_image else (self._flatten.width,))

    def __call__(self, observations: Any) -> Any:
        flat = self._flatten(observations)
        values = flat.reshape(*flat.shape[:-1], *(self._channels_first or self.space.shape))
        return values.swapaxes(-3, -2).swapaxes(-2, -1) if self._channels_first else values


class OwnInput(Catalog):
    """A catalog whose networks take a `NetworkInput`. It comes before RLlib's among the bases."""

    def __init__(self, observation_space: Any, action_space: Any, model_config_dict: Any) -> None:
        config = model_config_dict
        config = config if isinstance(config, dict) else dataclasses.asdict(config)
        self.has_mask = has_member(observation_space, MASK)
        if self.has_mask:
            _check_mask(observation_space[MASK], action_space)
        unseen = self.unseen(observation_space, config)
        self.network_input = NetworkInput(observation_space, unseen, config)
        super().__init__(self.network_input.space, action_space, model_config_dict)

    @staticmethod
    def unseen(space: Any, model_config: Any) -> tuple[str, ...]:
        """The members of a Dict observation that the networks do not see."""
        return (MASK,)

    def allowed(self, observations: Any) -> torch.Tensor | None:
        """Which actions each observation allows, or None if there is no mask."""
        return observations[MASK].bool() if self.has_mask else None


def _check_mask(mask: Any, actions: Any) -> None:
    if not isinstance(actions, gym.spaces.Discrete) or mask.shape != (actions.n,):
        raise ValueError(
            f"{MASK} must have one entry for each action of {actions}, but it is {mask}"
        )


def _has_convolutions(shape: tuple[int, ...], conv_filters: Any) -> bool:
    try:
        return len(shape) == 3 and bool(conv_filters or get_filter_config(shape))
    except ValueError:  # RLlib has no default for this size, as for most boards.
        return False


def _one_hot(space: Any, values: Any) -> list[Any]:
    sizes = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
    choices = zip(np.ravel(space.start).tolist(), np.ravel(sizes).tolist(), strict=True)
    arange: Any = np.arange
    if torch.is_tensor(values):
        arange = functools.partial(torch.arange, device=values.device)
    return [values[..., i, None] == arange(low, low + n) for i, (low, n) in enumerate(choices)]
