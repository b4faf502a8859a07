"""The loss of QMIX and VDN. Checkpoints name the learner by this module's path."""

from collections.abc import Hashable
from typing import Any

import torch
from ray.rllib.algorithms.dqn import dqn_learner as keys
from ray.rllib.core import ALL_MODULES
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from torch import Tensor

from .dqn_loss import TD_LOSSES, value_figures
from .learner import OffPolicyLearner
from .mixer import MIXER
from .returns import Loss, of_actions


class QMIXLearner(OffPolicyLearner):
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
        losses = TD_LOSSES[self.config.td_error_loss_fn](q_tot, y_tot.detach(), reduction="none")
        parts, errors = {keys.QF_LOSS_KEY: (weights * losses)[mask].mean()}, (q_tot - y_tot).abs()
        loss = Loss(parts, errors.detach(), value_figures(q_tot[mask], errors[mask]))
        return {ALL_MODULES: self.report(ALL_MODULES, loss)}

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
        best = (next_q if self.config.double_q else next_target_q).argmax(-1)
        return of_actions(q, rows[Columns.ACTIONS]), of_actions(next_target_q, best)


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
