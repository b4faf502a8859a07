"""Correct, fast and lean replay buffers for Ray RLlib.

Each name is imported on first use, so that what does not need Ray does not load it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .algorithms.apex import ApexDQN as ApexDQN
    from .algorithms.apex import ApexDQNConfig as ApexDQNConfig
    from .algorithms.dqn import DQN as DQN
    from .algorithms.dqn import DQNConfig as DQNConfig
    from .algorithms.qmix import QMIX as QMIX
    from .algorithms.qmix import QMIXConfig as QMIXConfig
    from .algorithms.r2d2 import R2D2 as R2D2
    from .algorithms.r2d2 import R2D2Config as R2D2Config
    from .algorithms.registry import register as register
    from .algorithms.sac import SAC as SAC
    from .algorithms.sac import SACConfig as SACConfig
    from .batches.lockstep import timeslices as timeslices
    from .batches.mixin import MultiAgentMixInReplayBuffer as MultiAgentMixInReplayBuffer
    from .batches.prioritized import (
        MultiAgentPrioritizedReplayBuffer as MultiAgentPrioritizedReplayBuffer,
    )
    from .batches.uniform import MultiAgentReplayBuffer as MultiAgentReplayBuffer
    from .episodes.prioritized import (
        MultiAgentPrioritizedEpisodeReplayBuffer as MultiAgentPrioritizedEpisodeReplayBuffer,
    )
    from .episodes.prioritized import (
        PrioritizedEpisodeReplayBuffer as PrioritizedEpisodeReplayBuffer,
    )
    from .episodes.uniform import EpisodeReplayBuffer as EpisodeReplayBuffer
    from .episodes.uniform import MultiAgentEpisodeReplayBuffer as MultiAgentEpisodeReplayBuffer
    from .games.game import Game as Game
    from .games.grpc.client import RemoteGameReplay as RemoteGameReplay
    from .games.replay import GameReplay as GameReplay
    from .loading import load as load
    from .paths.ensemble import EnsembleReplayBuffer as EnsembleReplayBuffer
    from .paths.plain import PathReplayBuffer as PathReplayBuffer
    from .shards.replay import ShardedReplay as ShardedReplay
    from .steps.replay import StepReplay as StepReplay

_HOMES = {
    "ApexDQN": "algorithms.apex",
    "ApexDQNConfig": "algorithms.apex",
    "DQN": "algorithms.dqn",
    "DQNConfig": "algorithms.dqn",
    "EnsembleReplayBuffer": "paths.ensemble",
    "EpisodeReplayBuffer": "episodes.uniform",
    "Game": "games.game",
    "GameReplay": "games.replay",
    "MultiAgentEpisodeReplayBuffer": "episodes.uniform",
    "MultiAgentMixInReplayBuffer": "batches.mixin",
    "MultiAgentPrioritizedEpisodeReplayBuffer": "episodes.prioritized",
    "MultiAgentPrioritizedReplayBuffer": "batches.prioritized",
    "MultiAgentReplayBuffer": "batches.uniform",
    "PathReplayBuffer": "paths.plain",
    "PrioritizedEpisodeReplayBuffer": "episodes.prioritized",
    "QMIX": "algorithms.qmix",
    "QMIXConfig": "algorithms.qmix",
    "R2D2": "algorithms.r2d2",
    "R2D2Config": "algorithms.r2d2",
    "RemoteGameReplay": "games.grpc.client",
    "SAC": "algorithms.sac",
    "SACConfig": "algorithms.sac",
    "ShardedReplay": "shards.replay",
    "StepReplay": "steps.replay",
    "load": "loading",
    "register": "algorithms.registry",
    "timeslices": "batches.lockstep",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
