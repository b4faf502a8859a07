"""Ape-X's module and learner. Checkpoints name them by this module's path."""

from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.algorithms.dqn.dqn_learner import QF_PREDS
from ray.rllib.utils.metrics import NUM_ENV_STEPS_TRAINED_LIFETIME

from ..compat.task_events import UnrecordedCalls, unrecorded
from .actions import first_action
from .dqn_module import DQNModule
from .learner import DQNLearner


class ApexLearner(UnrecordedCalls, DQNLearner):
    """Updates target networks by steps trained, and learning rates by steps sampled."""

    target_clock = NUM_ENV_STEPS_TRAINED_LIFETIME

    @unrecorded
    def update(self, *args: Any, **kwargs: Any) -> Any:
        return super().update(*args, **kwargs)

    def configure_optimizers_for_module(self, module_id: Any, config: Any = None) -> None:
        super().configure_optimizers_for_module(module_id, config)
        for group in self.get_optimizer(module_id).param_groups:
            group["eps"] = config.adam_epsilon


class ApexModule(DQNModule):
    """Checkpoints of Ape-X name their modules by this class."""


def td_errors(module: Any, rows: dict[str, Any], gamma: float, device: Any) -> Any:
    """Each transition's absolute TD error.

    A runner has no target network, so the online network gives the bootstrap value.
    """

    def both(now: Any, later: Any) -> torch.Tensor:
        joined = torch.as_tensor(np.concatenate([now, later]), device=device)
        return joined.float() if joined.is_floating_point() else joined

    with torch.inference_mode():
        batch = {"obs": tree.map_structure(both, rows["obs"], rows["new_obs"])}
        now, later = np.split(module.compute_q_values(batch)[QF_PREDS].cpu().numpy(), 2)
    future = np.where(rows["terminateds"], 0.0, gamma ** rows["n_step"] * later.max(-1))
    actions = rows["actions"] - first_action(module.action_space)
    errors = rows["rewards"] + future - now[np.arange(len(now)), actions]
    return np.abs(np.nan_to_num(errors, posinf=0.0, neginf=0.0)).astype(np.float32)
