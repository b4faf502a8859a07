"""The loss of QMIX and VDN. Checkpoints name the learner by this module's path."""

from collections.abc import Hashable
from typing import Any

import torch
from ray.rllib.algorithms.dqn import dqn_learner as keys
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.core import ALL_MODULES
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from torch import Tensor, nn

from ..compat.learners import log_td_errors
from .mixer import MIXER

_LOSSES: dict[str, Any] = {"mse": nn.functional.mse_loss, "huber": nn.functional.huber_loss}


class QMIXLearner(DQNTorchLearner):
    """Trains all modules on one loss. `team_batches.py` describes the batch."""

    @classmethod
    def rl_module_required_apis(cls) -> list[type]:
        return [TargetNetworkAPI]

    def should_module_be_updated(self, module_id: Hashable, multi_agent_batch: Any = None) -> bool:
        return True

    def compute_losses(self, *, fwd_out: dict[Any, Any], batch: dict[Any, Any]) -> dict[Any, Any]:
        modules = [module for module in fwd_out if module != MIXER]
        team = batch[modules[0]]["team"]
        values, next_values = (
            _by_slot(own, [batch[module] for module in modules], team["alive"])
            for own in zip(*(self._values(fwd_out[m], batch[m]) for m in modules), strict=True)
        )
        mixers = fwd_out.get(MIXER) or dict.fromkeys(["online", "target"], _sum)

        q_tot = mixers["online"](values.where(team["alive"], 0.0))
        next_q_tot = mixers["target"](next_values.where(team["next_alive"], 0.0))
        y_tot = team["rewards"] + team["discounts"] * team["next_alive"].any(-1) * next_q_tot

        mask, weights = team["loss_mask"], team["weights"][:, None]
        losses = _LOSSES[self.config.td_error_loss_fn](q_tot, y_tot.detach(), reduction="none")
        loss = (weights * losses)[mask].mean()
        self._report(loss.detach(), q_tot.detach(), (q_tot - y_tot).detach().abs(), mask)
        return {ALL_MODULES: loss}

    def _values(self, out: dict[str, Tensor], rows: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Each agent's value of its action, and the target network's of its best next action.

        Both are shaped (rows, T).
        """
        q, next_target_q = out[keys.QF_PREDS], out[keys.QF_TARGET_NEXT_PREDS]
        if Columns.STATE_IN in rows:
            q, next_target_q = (_delayed(each, rows["delay"]) for each in (q, next_target_q))
            q, next_q, next_target_q = q[:, :-1], q[:, 1:], next_target_q[:, 1:]
        else:
            next_q = out.get(keys.QF_NEXT_PREDS, next_target_q)
            q, next_q, next_target_q = q[:, None], next_q[:, None], next_target_q[:, None]
        best = (next_q if self.config.double_q else next_target_q).argmax(-1, keepdim=True)
        taken = rows[Columns.ACTIONS].long()[..., None]
        return q.gather(-1, taken)[..., 0], next_target_q.gather(-1, best)[..., 0]

    def _report(self, loss: Tensor, q_tot: Tensor, errors: Tensor, mask: Tensor) -> None:
        log_td_errors(self, ALL_MODULES, errors)
        figures = {
            keys.QF_LOSS_KEY: loss,
            keys.QF_MEAN_KEY: q_tot[mask].mean(),
            keys.QF_MAX_KEY: q_tot[mask].max(),
            keys.QF_MIN_KEY: q_tot[mask].min(),
            keys.TD_ERROR_MEAN_KEY: errors[mask].mean(),
        }
        self.metrics.log_dict(figures, key=ALL_MODULES, window=1)


def _sum(values: Tensor) -> Tensor:
    """VDN's mixer."""
    return values.sum(-1)


def _by_slot(values: tuple[Tensor, ...], batches: list[Any], like: Tensor) -> Tensor:
    """The modules' `values` side by side, shaped (B, T, N) as `like` is."""
    entries, slots = (torch.cat([rows[name] for rows in batches]) for name in ("entry", "slot"))
    joined = values[0].new_zeros(like.shape)
    joined[entries, :, slots] = torch.cat(values)
    return joined


def _delayed(q: Tensor, delays: Tensor) -> Tensor:
    """Each row of `q`, shaped (rows, T + 1, actions), moved later by its delay."""
    columns = torch.arange(q.shape[1], device=q.device) - delays[:, None]
    return q.take_along_dim(columns.clamp(min=0)[..., None], 1)
