"""The agents of a cooperative env, and what their mixer sees."""

from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium as gym
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES

from .observations import STATE, Flattener, has_member


class TeamSpaces:
    """The mixer sees the observations' `state`, or without one, all agents' observations joined.

    Args:
        of_env: What RLlib's `get_spaces` gives.
        by_module: Each module's observation and action space.
    """

    def __init__(self, of_env: Mapping[str, Any], by_module: Mapping[Hashable, Any]) -> None:
        self.agents = sorted(of_env[INPUT_ENV_SINGLE_SPACES][1].keys(), key=repr)
        for module, (_, actions) in by_module.items():
            if not isinstance(actions, gym.spaces.Discrete):
                raise ValueError(f"QMIX needs Discrete actions; {module!r} has {actions}")
        seen = {module: own[0] for module, own in by_module.items()}
        states = {
            m: space[STATE] if has_member(space, STATE) else None for m, space in seen.items()
        }
        state, *others = states.values()
        if any(other != state for other in others):
            raise ValueError(
                f"all modules must observe the same state, or none; they have {states}"
            )
        self.flatten_state = None if state is None else Flattener(state, ())
        self.flatten_obs = {m: Flattener(space) for m, space in seen.items() if state is None}

    @property
    def mixer_inputs(self) -> int:
        """Joined observations are padded to the widest, since any agent may have any module."""
        if self.flatten_state is not None:
            return self.flatten_state.width
        return len(self.agents) * max(flatten.width for flatten in self.flatten_obs.values())
