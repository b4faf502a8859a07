"""RLlib's SAC on this package's buffers."""

from typing import Any

from ray.rllib.algorithms import sac as rllib

from ..compat.sac import LeagueSACLearner
from .config import ReplayConfig
from .off_policy import OffPolicy
from .sac_module import SACModule


class SACConfig(ReplayConfig, rllib.SACConfig):
    """RLlib's `SACConfig`, for either API stack, with our prioritized buffer by default.

    Example:
        >>> config = SACConfig().environment("Pendulum-v1")
        >>> config = config.training(replay_buffer_config={"type": "MultiAgentEpisodeReplayBuffer"})
        >>> config.replay_buffer_config["type"].__module__
        'rllib_mabuffers.episodes.uniform'
    """

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or SAC)

    def get_default_rl_module_spec(self) -> Any:
        spec = super().get_default_rl_module_spec()
        spec.module_class = SACModule
        return spec

    def get_default_learner_class(self) -> Any:
        super().get_default_learner_class()  # Refuses other frameworks than torch.
        return LeagueSACLearner


class SAC(OffPolicy, rllib.SAC):
    """RLlib's `SAC`, with leagues, columnar replay and replay in checkpoints.

    Example:
        >>> algorithm = SACConfig().environment("Pendulum-v1").build_algo()  # doctest: +SKIP
        >>> results = algorithm.train()  # doctest: +SKIP
        >>> algorithm.stop()  # doctest: +SKIP
    """

    @classmethod
    def get_default_config(cls) -> SACConfig:
        return SACConfig()
