"""Gives the agents of an env their modules, where the config has not."""

from collections.abc import Hashable
from typing import Any

import gymnasium as gym
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from ...compat.runners import is_registered
from . import adapters


class BySpaces:
    """A `policy_mapping_fn` under which agents with equal spaces share a module.

    Checkpoints name this class by this module's path.
    """

    def __init__(self, env: MultiAgentEnv) -> None:
        kinds: list[tuple[Any, Any]] = []
        self.modules: dict[Hashable, str] = {}
        for agent in env.possible_agents:
            spaces = env.get_observation_space(agent), env.get_action_space(agent)
            if spaces not in kinds:
                kinds.append(spaces)
            index = kinds.index(spaces)
            self.modules[agent] = f"policy_{index}" if index else DEFAULT_MODULE_ID

    def __call__(self, agent: Hashable, *_: Any, **__: Any) -> str:
        return self.modules.get(agent, DEFAULT_MODULE_ID)


def mapping_for(config: Any) -> BySpaces | None:
    """The mapping for the config's env, which is made once to see it. None for a single agent."""
    if not _may_have_agents(config):
        return None
    try:
        env = adapters.made(config.env, EnvContext(config.env_config, worker_index=0))
    except Exception:
        if adapters.is_function(config.env):
            raise
        return None  # It may exist only where the runners are. If not, they will say why.
    try:
        agents = adapters.adapted(env, None) or env.unwrapped
        return BySpaces(agents) if isinstance(agents, MultiAgentEnv) else None
    finally:
        env.close()


def _may_have_agents(config: Any) -> bool:
    env = config.env
    if isinstance(env, str):
        is_told = config.action_space and not isinstance(config.action_space, gym.spaces.Tuple)
        return not (is_registered(env) or is_told)
    return adapters.is_function(env) or (isinstance(env, type) and issubclass(env, MultiAgentEnv))
