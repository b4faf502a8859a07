"""The algorithms' names in Tune."""

from ray import tune

from .apex import ApexDQN
from .dqn import DQN
from .qmix import QMIX
from .r2d2 import R2D2
from .sac import SAC


def register() -> None:
    """Let Tune find "APEX", "R2D2", "QMIX", "mabuffers/DQN" and "mabuffers/SAC" by those names."""
    by_name = {"APEX": ApexDQN, "R2D2": R2D2, "QMIX": QMIX}
    by_name |= {"mabuffers/DQN": DQN, "mabuffers/SAC": SAC}
    for name, algorithm in by_name.items():
        tune.register_trainable(name, algorithm)
