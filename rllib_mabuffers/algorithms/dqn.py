"""RLlib's DQN on this package's buffers."""

from ray.rllib.algorithms import dqn as rllib

from .config import ReplayConfig
from .off_policy import OffPolicy


class DQNConfig(ReplayConfig, rllib.DQNConfig):
    """RLlib's `DQNConfig`, for either API stack, with our prioritized buffer by default."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or DQN)


class DQN(OffPolicy, rllib.DQN):
    """RLlib's `DQN`, with columnar replay, replay in checkpoints, and replay figures."""

    @classmethod
    def get_default_config(cls) -> DQNConfig:
        return DQNConfig()
