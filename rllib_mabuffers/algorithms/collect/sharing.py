"""Gives the agents of an env their modules, where the config has not."""

import logging
from collections.abc import Hashable
from typing import Any

from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from ...compat.runners import is_registered
from . import adapters

logger = logging.getLogger(__name__)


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
    except Exception as error:
        if adapters.is_function(config.env):
            raise
        # It may exist only where the runners are, or only as a vector env.
        logger.warning(
            "%s is taken to have one agent, as making it here gave %r.", config.env, error
        )
        return None
    try:
        agents = adapters.adapted(env, None) or env.unwrapped
        return BySpaces(agents) if isinstance(agents, MultiAgentEnv) else None
    finally:
        env.close()


def _may_have_agents(config: Any) -> bool:
    env = config.env
    if isinstance(env, str):
        is_told = config.action_space is not None and not adapters.are_tuples(config.action_space)
        return not (is_registered(env) or is_told)
    return adapters.is_function(env) or (isinstance(env, type) and issubclass(env, MultiAgentEnv))
