"""The algorithms' names in Tune."""

from ray import tune

from .apex import ApexDQN
from .dqn import DQN
from .sac import SAC


def register() -> None:
    """Let Tune find the algorithms as "APEX", "mabuffers/DQN" and "mabuffers/SAC"."""
    for name, algorithm in {"APEX": ApexDQN, "mabuffers/DQN": DQN, "mabuffers/SAC": SAC}.items():
        tune.register_trainable(name, algorithm)
