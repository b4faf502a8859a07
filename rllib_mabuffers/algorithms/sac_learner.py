"""SAC's learner. Checkpoints name it by this module's path."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium as gym
import torch
from ray.rllib.algorithms.sac import sac_learner as rllib

from ..compat.sac import LeagueSACLearner
from .learner import OffPolicyLearner
from .returns import Batch
from .sac_loss import ENTROPY_SHARE, sac_loss


class SACLearner(OffPolicyLearner, LeagueSACLearner):
    """Learns each module's temperature too, and keeps it in the run state."""

    rllib_base = rllib.SACLearner

    def compute_loss_for_module(
        self, *, module_id: Hashable, config: Any, batch: Batch, fwd_out: Batch
    ) -> torch.Tensor:
        log_alpha, target_entropy = self.curr_log_alpha[module_id], self.target_entropy[module_id]
        loss = sac_loss(fwd_out, batch, config, log_alpha, target_entropy)
        self.minimise(module_id, loss.parts)
        return self.report(module_id, loss)

    def get_run_state(self) -> dict[str, Any]:
        log_alphas = {module_id: own.item() for module_id, own in self.curr_log_alpha.items()}
        return super().get_run_state() | {"log_alphas": log_alphas}

    def set_run_state(self, state: Mapping[str, Any]) -> None:
        super().set_run_state(state)
        self._set_log_alphas(state["log_alphas"])

    def infer_run_state(self, timesteps: Mapping[str, int], results: Mapping[Any, Any]) -> None:
        super().infer_run_state(timesteps, results)
        name = "log_alpha_value"
        self._set_log_alphas({key: own[name] for key, own in results.items() if name in own})

    def _set_log_alphas(self, values: Mapping[Hashable, float]) -> None:
        for module_id in values.keys() & self.curr_log_alpha.keys():
            self.curr_log_alpha[module_id].data.fill_(values[module_id])

    def _get_target_entropy(self, module_id: Hashable) -> float:
        given = self.config.get_config_for_module(module_id).target_entropy
        space = self.module[module_id].action_space
        if given not in (None, "auto"):
            return float(given)
        if isinstance(space, gym.spaces.Discrete):
            return ENTROPY_SHARE * math.log(space.n)
        return -float(math.prod(space.shape))
