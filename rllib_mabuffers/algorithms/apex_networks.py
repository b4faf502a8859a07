"""Ape-X's module and learner. Checkpoints name them by this module's path."""

from typing import Any

from ray.rllib.utils.metrics import NUM_ENV_STEPS_TRAINED_LIFETIME

from ..compat.task_events import UnrecordedCalls, unrecorded
from .dqn_module import DQNModule
from .learner import DQNLearner


class ApexLearner(UnrecordedCalls, DQNLearner):
    """Updates target networks by steps trained, and learning rates by steps sampled."""

    target_clock = NUM_ENV_STEPS_TRAINED_LIFETIME

    @unrecorded
    def update(self, *args: Any, **kwargs: Any) -> Any:
        return super().update(*args, **kwargs)


class ApexModule(DQNModule):
    """Checkpoints of Ape-X name their modules by this class."""
