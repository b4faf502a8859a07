"""RLlib's SAC on this package's buffers."""

from ray.rllib.algorithms import sac as rllib

from .config import ReplayConfig
from .off_policy import OffPolicy


class SACConfig(ReplayConfig, rllib.SACConfig):
    """RLlib's `SACConfig`, for either API stack, with our prioritized buffer by default."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or SAC)


class SAC(OffPolicy, rllib.SAC):
    """RLlib's `SAC`, with columnar replay, replay in checkpoints, and replay figures."""

    @classmethod
    def get_default_config(cls) -> SACConfig:
        return SACConfig()
