"""What a network sees of a Dict observation that has an action mask."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tree
from ray.rllib.models.utils import get_filter_config
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

MASK = "action_mask"
_UNSEEN = (MASK, "state")
_FLAT = (gym.spaces.Box, gym.spaces.MultiBinary)
_ONE_HOT = (gym.spaces.Discrete, gym.spaces.MultiDiscrete)


def has_mask(space: Any) -> bool:
    return isinstance(space, gym.spaces.Dict) and MASK in space.spaces


class NetworkInput:
    """Joins an observation's members, except the mask and `state`, into one tensor of floats.

    An image that is the only member stays one, if there are convolutions for it. Otherwise the
    members are flattened, and discrete ones become one-hot.
    """

    def __init__(self, space: gym.spaces.Dict, actions: Any, conv_filters: Any) -> None:
        if not isinstance(actions, gym.spaces.Discrete) or space[MASK].shape != (actions.n,):
            raise ValueError(
                f"{MASK} must have one entry for each action of {actions}, but it is {space[MASK]}"
            )
        if actions.start:
            raise ValueError(f"RLlib's DQN counts actions from 0, but the space is {actions}")
        self._names = [name for name in space if name not in _UNSEEN]
        self._leaves = tree.flatten([get_base_struct_from_space(space[n]) for n in self._names])
        if not self._leaves or not all(isinstance(s, _FLAT + _ONE_HOT) for s in self._leaves):
            raise ValueError(
                f"besides {MASK} and state, which the network never sees, the observation must "
                f"have Box, Discrete, MultiDiscrete or MultiBinary members, but it is {space}"
            )
        (first, *others), width = self._leaves, sum(map(gym.spaces.flatdim, self._leaves))
        is_image = not others and _is_image(first, conv_filters)
        self.space = gym.spaces.Box(-np.inf, np.inf, first.shape if is_image else (width,))

    def __call__(self, observations: dict[str, Any]) -> torch.Tensor:
        batch = observations[MASK].shape[:-1]
        given = tree.flatten([observations[name] for name in self._names])
        parts: list[torch.Tensor] = []
        for space, values in zip(self._leaves, given, strict=True):
            values = values.reshape(*batch, math.prod(space.shape))
            parts += _one_hot(space, values) if isinstance(space, _ONE_HOT) else [values.float()]
        return torch.cat(parts, -1).reshape(*batch, *self.space.shape)


def _is_image(space: Any, conv_filters: Any) -> bool:
    if not isinstance(space, gym.spaces.Box) or len(space.shape) != 3:
        return False
    try:
        return bool(conv_filters or get_filter_config(space.shape))
    except ValueError:  # RLlib has no default for this size, as for most boards.
        return False


def _one_hot(space: Any, values: torch.Tensor) -> list[torch.Tensor]:
    sizes = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
    choices = zip(np.ravel(space.start).tolist(), np.ravel(sizes).tolist(), strict=True)
    return [
        (values[..., i, None] == torch.arange(start, start + size, device=values.device)).float()
        for i, (start, size) in enumerate(choices)
    ]
