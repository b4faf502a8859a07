"""RLlib's SAC on this package's buffers."""

from typing import Any

from ray.rllib.algorithms import sac as rllib

from .config import ReplayConfig
from .off_policy import OffPolicy
from .sac_learner import SACLearner
from .sac_module import SACModule


class SACConfig(ReplayConfig, rllib.SACConfig):
    """RLlib's `SACConfig`, for either API stack, with our prioritized buffer by default.

    Example:
        >>> config = SACConfig().environment("Pendulum-v1")
        >>> config = config.training(replay_buffer_config={"type": "MultiAgentEpisodeReplayBuffer"})
        >>> config.replay_buffer_config["type"].__module__
        'rllib_mabuffers.episodes.uniform'
    """

    _learner = SACLearner

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or SAC)
        self.train_batch_size_per_learner = None  # RLlib's 256 would override `train_batch_size`.

    def get_default_rl_module_spec(self) -> Any:
        spec = super().get_default_rl_module_spec()
        spec.module_class = SACModule
        return spec

    @property
    def _model_config_auto_includes(self) -> dict[str, Any]:
        return super()._model_config_auto_includes | {"normalize_actions": self.normalize_actions}


class SAC(OffPolicy, rllib.SAC):
    """RLlib's `SAC`, with our losses, action masks, leagues and whole checkpoints.

    Example:
        >>> algorithm = SACConfig().environment("Pendulum-v1").build_algo()  # doctest: +SKIP
        >>> results = algorithm.train()  # doctest: +SKIP
        >>> algorithm.stop()  # doctest: +SKIP
    """

    @classmethod
    def get_default_config(cls) -> SACConfig:
        return SACConfig()
