"""The loss of QMIX and VDN. Checkpoints name the learner by this module's path."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from ray.rllib.algorithms.dqn import dqn_learner as keys
from ray.rllib.core import ALL_MODULES
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from torch import Tensor

from .dqn_loss import TD_LOSSES, unmasked, value_figures
from .learner import DQNLearner
from .mixer import MIXER
from .returns import Loss, of_actions
from .team_returns import lambda_returns
from .team_settings import AUTO

_TARGET_LAG = 50
"""The updates by which the targets trail, whatever `tau` is."""


class QMIXLearner(DQNLearner):
    """Trains all modules on one loss. `team_batches.py` describes the batch.

    The loss is in the batch's units. Errors and the other figures are in those of the rewards.
    """

    @classmethod
    def rl_module_required_apis(cls) -> list[type]:
        return [TargetNetworkAPI]

    def should_module_be_updated(self, module_id: Hashable, multi_agent_batch: Any = None) -> bool:
        return True

    def _target_time(self, config: Any, timesteps: Mapping[str, Any]) -> tuple[int, int]:
        """By default the clock counts updates, since how often they come depends on the env."""
        if config.target_network_update_freq != AUTO:
            return super()._target_time(config, timesteps)
        return self.num_updates, round(_TARGET_LAG * config.tau)

    def compute_losses(self, *, fwd_out: dict[Any, Any], batch: dict[Any, Any]) -> dict[Any, Any]:
        modules = [module for module in fwd_out if module != MIXER]
        team = batch[modules[0]]["team"]
        cells = torch.cat([batch[module]["cells"].flatten() for module in modules])
        taken, best = (
            _in_cells(own, cells, int(team["points"]), team["alive"].shape[1])
            for own in zip(*(self._values(fwd_out[m], batch[m]) for m in modules), strict=True)
        )
        mixers = fwd_out.get(MIXER) or dict.fromkeys(["online", "target"], _sum)
        q_tot = mixers["online"](taken.index_select(0, team["now"]).where(team["alive"], 0.0))
        next_q_tot = mixers["target"](best.index_select(0, team["later"]))

        steps = team["rewards"], team["discounts"], team["goes_on"], next_q_tot.float()
        rewards, discounts, goes_on, next_values = (own.numpy(force=True) for own in steps)
        returns = lambda_returns(rewards, discounts, goes_on, next_values, float(team["td_lambda"]))
        y_tot = torch.from_numpy(returns).to(q_tot)
        losses = TD_LOSSES[self.config.td_error_loss_fn](q_tot, y_tot, reduction="none")
        parts = {keys.QF_LOSS_KEY: (team["weights"] * losses).mean()}
        values, scale = q_tot.detach(), team["scale"]
        errors = (values - y_tot).abs() * scale
        figures = value_figures(values * scale + team["shift"], errors)
        figures["discounted_return_mean"] = float(team["discounted_return"])
        return {ALL_MODULES: self.report(ALL_MODULES, Loss(parts, errors, figures))}

    def _values(self, out: dict[str, Tensor], rows: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Each agent's value of its action, and the target network's of its best one."""
        q, target_q = out[keys.QF_PREDS], out[keys.QF_TARGET_NEXT_PREDS].detach()
        best = (q if self.config.double_q else target_q).detach().argmax(-1)
        return of_actions(q, rows[Columns.ACTIONS]), of_actions(target_q, best)


def _sum(values: Tensor) -> Tensor:
    """VDN's mixer."""
    return values.sum(-1)


def _in_cells(by_module: tuple[Tensor, ...], cells: Tensor, points: int, agents: int) -> Tensor:
    """The modules' values in a grid of points by agents, with 0 for an absent agent."""
    values = unmasked(torch.cat([own.flatten() for own in by_module]))
    return values.new_zeros(points * agents + 1).index_add(0, cells, values)[:-1].view(-1, agents)
