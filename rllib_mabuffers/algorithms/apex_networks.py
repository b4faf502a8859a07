"""RLlib's DQN module and learner, as Ape-X uses them."""

from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.algorithms.dqn.dqn_learner import QF_PREDS
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from ..compat.dqn_learner import LeanDQNLearner
from ..compat.learners import rewind_target_updates
from ..compat.task_events import UnrecordedCalls, unrecorded
from .dqn_module import DQNModule

_SAMPLED = "apex_env_steps_sampled"


def learner_clock(sampled: int, trained: int) -> dict[str, int]:
    """The `timesteps` argument for a learner's update.

    RLlib's DQN learner schedules target updates by the entry for steps sampled. Ape-X schedules
    them by steps trained, so that entry holds `trained`, and `sampled` goes under another key.
    """
    return {NUM_ENV_STEPS_SAMPLED_LIFETIME: trained, _SAMPLED: sampled}


class _SchedulesBySampledSteps(TorchLearner):
    """Puts the steps sampled back into `timesteps`, undoing the swap of `learner_clock`.

    Its place among the bases makes it run after the DQN learner's target update, and before
    learning rates are set.
    """

    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        if _SAMPLED in timesteps:
            timesteps = timesteps | {NUM_ENV_STEPS_SAMPLED_LIFETIME: timesteps[_SAMPLED]}
        super().after_gradient_based_update(timesteps=timesteps)


class ApexLearner(UnrecordedCalls, LeanDQNLearner, _SchedulesBySampledSteps):
    """Updates target networks by steps trained, and learning rates by steps sampled."""

    @unrecorded
    def update(self, *args: Any, **kwargs: Any) -> Any:
        return super().update(*args, **kwargs)

    def configure_optimizers_for_module(self, module_id: Any, config: Any = None) -> None:
        super().configure_optimizers_for_module(module_id, config)
        for group in self.get_optimizer(module_id).param_groups:
            group["eps"] = config.adam_epsilon

    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        # Restoring an earlier checkpoint turns the clock back.
        rewind_target_updates(self, timesteps.get(NUM_ENV_STEPS_SAMPLED_LIFETIME, 0))
        super().after_gradient_based_update(timesteps=timesteps)


def learner_class(given: Any) -> Any:
    """The class to use for a config's `learner_class`. A DQN learner of the user's is extended."""
    if given in (DQNTorchLearner, LeanDQNLearner):
        return ApexLearner
    if issubclass(given, ApexLearner) or not issubclass(given, DQNTorchLearner):
        return given
    return type(given.__name__, (given, ApexLearner), {})


class ApexModule(DQNModule):
    """The DQN module, with cheaper exploration.

    Most of RLlib's time goes into switching every layer's mode twice a step, and into building
    action distributions. A runner's module never trains, and needs only the best action.
    """

    def forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        if not self.inference_only or "state_in" in batch:
            found: dict[str, Any] = super().forward_exploration(batch, **kwargs)
            return found
        if self.training:
            self.eval()
        with torch.inference_mode():
            return self._explore(batch, kwargs.get("t", 0))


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
    errors = rows["rewards"] + future - now[np.arange(len(now)), rows["actions"]]
    return np.abs(np.nan_to_num(errors, posinf=0.0, neginf=0.0)).astype(np.float32)
