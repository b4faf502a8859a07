"""Adds QMIX's `agent_ids` and `last_actions` to an env's observations."""

from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from ..observations import MASK, STATE, NetworkInput, has_member, members_of, with_members
from .roster import ByAgent

AGENT_ID, LAST_ACTION = "agent_id", "last_action"


class TeamInputs(MultiAgentEnv):
    """`env` with one-hot members in each observation, which replay then stores like any other.

    An id is the agent's place in `possible_agents`. Its last action starts as all zeros.
    """

    def __init__(self, env: Any, agent_ids: bool, last_actions: bool) -> None:
        super().__init__()
        self.env, inner = env, env.unwrapped
        self.metadata, self.render_mode = env.metadata, env.render_mode
        self.possible_agents, self.agents = list(inner.possible_agents), inner.agents
        self.action_spaces = {a: inner.get_action_space(a) for a in self.possible_agents}
        self.observation_spaces, self._firsts = {}, {}
        ids = np.eye(len(self.possible_agents), dtype=np.int8)
        for one_hot, (agent, actions) in zip(ids, self.action_spaces.items(), strict=True):
            first = self._firsts[agent] = {AGENT_ID: one_hot} if agent_ids else {}
            if last_actions and isinstance(actions, gym.spaces.Discrete):  # QMIX refuses others.
                first[LAST_ACTION] = np.zeros(int(actions.n), np.int8)
            own = inner.get_observation_space(agent)
            if taken := [name for name in first if has_member(own, name)]:
                raise ValueError(f"{taken[0]}s=True would replace the env's own {taken[0]!r}")
            added = {name: gym.spaces.MultiBinary(len(value)) for name, value in first.items()}
            self.observation_spaces[agent] = with_members(own, added)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observations, infos = self.env.reset(seed=seed, options=options)
        return self._completed(observations, {}), infos

    def step(self, actions: ByAgent) -> Any:
        taken = dict(actions)  # The env may change them.
        observations, *rest = self.env.step(actions)
        return self._completed(observations, taken), *rest

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _completed(self, observations: ByAgent, actions: ByAgent) -> ByAgent:
        self.agents = self.env.unwrapped.agents
        return {
            agent: members_of(own) | self._added(agent, actions.get(agent))
            for agent, own in observations.items()
            if own is not None
        }

    def _added(self, agent: Hashable, action: Any) -> dict[str, Any]:
        if agent not in self._firsts:
            raise ValueError(f"the agent {agent!r} is not among the env's possible_agents")
        added = dict(self._firsts[agent])
        if action is not None and LAST_ACTION in added:
            added[LAST_ACTION] = added[LAST_ACTION].copy()
            added[LAST_ACTION][action - self.action_spaces[agent].start] = 1
        return added


def refuse_spaces_without_inputs(by_module: Mapping[Hashable, Any]) -> None:
    """A module that was told the env's own observation space would not see the added members."""
    for module_id, (seen, _) in by_module.items():
        if not (has_member(seen, AGENT_ID) or has_member(seen, LAST_ACTION)):
            raise ValueError(
                f"agent_ids and last_actions add to the observations, but {module_id!r} was given "
                f"the space {seen}. Leave its observation_space unset"
            )


def refuse_images(learner: Any) -> None:
    """Beside the added members, our networks would flatten an image instead of convolving it."""
    for module_id, wrapped in learner.module.items():
        if getattr(module := wrapped.unwrapped(), "finds_masks", False):
            seen, unseen = module.observation_space, (MASK, STATE, AGENT_ID, LAST_ACTION)
            if len(NetworkInput(seen, unseen, module.model_config).space.shape) > 1:
                raise ValueError(
                    f"{module_id!r} convolves an image, beside which it cannot take agent_ids or "
                    "last_actions. Draw them into the image, or use a catalog of your own"
                )
