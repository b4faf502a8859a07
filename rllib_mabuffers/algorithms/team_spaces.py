"""The agents of a cooperative env, and what their mixer sees."""

from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium as gym

from .observations import STATE, Flattener, has_member


class TeamSpaces:
    """Reads RLlib's `spaces`, which has (observation space, action space) for each agent.

    The mixer sees the observations' `state`, or without one, all agents' observations joined.
    """

    def __init__(self, spaces: Mapping[Hashable, tuple[Any, Any]]) -> None:
        # RLlib keeps the spaces of the whole env under keys such as "__env__".
        self.agents = sorted((key for key in spaces if not str(key).startswith("__")), key=repr)
        for agent in self.agents:
            actions = spaces[agent][1]
            if not isinstance(actions, gym.spaces.Discrete) or actions.start:
                raise ValueError(
                    f"QMIX needs Discrete actions that start at 0, but agent {agent!r} has {actions}"
                )
        seen = [spaces[agent][0] for agent in self.agents]
        states = [space[STATE] if has_member(space, STATE) else None for space in seen]
        if any(state != states[0] for state in states):
            raise ValueError(
                "all agents' observations must have the same state, or none; they have "
                f"{dict(zip(self.agents, states, strict=True))}"
            )
        self.has_state = states[0] is not None
        self.inputs = [Flattener(states[0], ())] if self.has_state else list(map(Flattener, seen))
        """Flattens the state, or else each agent's observation."""
        self.state_size = sum(flatten.width for flatten in self.inputs)
