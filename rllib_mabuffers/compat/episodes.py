"""Makes `SingleAgentEpisode`s several times as fast as their constructor does."""

from typing import Any

from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

_GIVEN = (
    "id_", "agent_id", "module_id", "multi_agent_episode_id", "t", "t_started",
    "observations", "infos", "actions", "rewards", "extra_model_outputs",
    "is_terminated", "is_truncated", "_custom_data",
)  # fmt: skip
# Before Ray 2.52, `space_struct` is a plain attribute and not a property.
_STRUCT_IS_PROPERTY = hasattr(InfiniteLookbackBuffer, "space_struct")


class EpisodeMaker:
    """Copies what the constructor derives from two spaces, and skips its validation."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        model = SingleAgentEpisode(observation_space=observation_space, action_space=action_space)
        fixed = (name for name in SingleAgentEpisode.__slots__ if name not in _GIVEN)
        self._fixed = [(name, getattr(model, name)) for name in fixed]
        self._observations, self._actions = model.observations, model.actions
        self._rewards, self._plain = model.rewards, model.infos

    def __call__(
        self,
        observations: list[Any],
        infos: list[Any],
        actions: list[Any],
        rewards: list[Any],
        outputs: dict[str, list[Any]],
        lookback: int,
    ) -> SingleAgentEpisode:
        """An episode of lists. Its ids, `t`, `t_started` and end flags remain to be set."""
        episode = SingleAgentEpisode.__new__(SingleAgentEpisode)
        self.fill(episode, observations, infos, actions, rewards, outputs, lookback)
        return episode

    def fill(
        self,
        episode: SingleAgentEpisode,
        observations: list[Any],
        infos: list[Any],
        actions: list[Any],
        rewards: list[Any],
        outputs: dict[str, list[Any]],
        lookback: int,
    ) -> None:
        """Give `episode` its spaces and its data."""
        for name, value in self._fixed:
            setattr(episode, name, value)
        episode.observations = _buffer(self._observations, observations, lookback)
        episode.infos = _buffer(self._plain, infos, lookback)
        episode.actions = _buffer(self._actions, actions, lookback)
        episode.rewards = _buffer(self._rewards, rewards, lookback)
        for name, values in outputs.items():
            outputs[name] = _buffer(self._plain, values, lookback)
        episode.extra_model_outputs, episode._custom_data = outputs, {}


def _buffer(model: Any, data: list[Any], lookback: int) -> Any:
    buffer = InfiniteLookbackBuffer.__new__(InfiniteLookbackBuffer)
    buffer.data, buffer.lookback, buffer.finalized = data, lookback, False
    if _STRUCT_IS_PROPERTY:
        buffer._space, buffer._space_struct = model._space, model._space_struct
    else:
        buffer._space, buffer.space_struct = model._space, model.space_struct
    return buffer
