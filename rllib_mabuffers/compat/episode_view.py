"""What an agent-to-module mapping is given where there is no episode object."""

from collections.abc import Callable, Hashable
from typing import Any

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode


class NeedsEpisodes(BaseException):
    """A mapping has asked for more than a view has. Its own `except Exception` lets this pass."""


class EpisodeView(MultiAgentEpisode):
    """An episode's `id_`, `env_t`, end flags, `custom_data` and modules, without its steps."""

    def __init__(self, mapping: Callable[[Hashable, Any], Hashable], id_: str) -> None:
        self.id_, self.env_t = id_, 0
        self.is_terminated = self.is_truncated = False
        self.agent_to_module_mapping_fn = mapping
        self._agent_to_module_mapping: dict[Hashable, Hashable] = {}
        self._custom_data: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        raise NeedsEpisodes if name in MultiAgentEpisode.__slots__ else AttributeError(name)
