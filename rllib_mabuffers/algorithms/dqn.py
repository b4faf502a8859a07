"""RLlib's DQN on this package's buffers."""

from typing import Any

from ray.rllib.algorithms import dqn as rllib

from .config import ReplayConfig
from .dqn_module import DQNModule
from .dqn_settings import LossSettings
from .learner import DQNLearner, OffPolicyLearner
from .off_policy import OffPolicy


class DQNConfig(ReplayConfig, LossSettings, rllib.DQNConfig):
    """RLlib's `DQNConfig`, for either API stack, with our prioritized buffer by default.

    Example:
        >>> config = DQNConfig().environment("CartPole-v1")
        >>> config = config.training(replay_buffer_config={"capacity": 100_000})
        >>> config.replay_buffer_config["type"].__name__
        'MultiAgentPrioritizedEpisodeReplayBuffer'
    """

    _learner: type[OffPolicyLearner] = DQNLearner

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or DQN)

    def get_default_rl_module_spec(self) -> Any:
        spec = super().get_default_rl_module_spec()
        spec.module_class = DQNModule
        return spec


class DQN(OffPolicy, rllib.DQN):
    """RLlib's `DQN`, with our loss, action masks, leagues and whole checkpoints.

    Example:
        >>> algorithm = DQNConfig().environment("CartPole-v1").build_algo()  # doctest: +SKIP
        >>> results = algorithm.train()  # doctest: +SKIP
        >>> algorithm.stop()  # doctest: +SKIP
    """

    @classmethod
    def get_default_config(cls) -> DQNConfig:
        return DQNConfig()
