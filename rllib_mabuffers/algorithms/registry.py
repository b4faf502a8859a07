"""The algorithms' names in Tune."""

from ray import tune

from .apex import ApexDQN
from .dqn import DQN
from .qmix import QMIX
from .sac import SAC


def register() -> None:
    """Let Tune find the algorithms as "APEX", "QMIX", "mabuffers/DQN" and "mabuffers/SAC"."""
    by_name = {"APEX": ApexDQN, "QMIX": QMIX, "mabuffers/DQN": DQN, "mabuffers/SAC": SAC}
    for name, algorithm in by_name.items():
        tune.register_trainable(name, algorithm)
