"""SAC's losses, on the outputs of a module's `forward_train`.

They are equations 5, 9 and 18 of Haarnoja et al. (2018), "Soft Actor-Critic Algorithms and
Applications". For discrete actions, the expectations are exact sums (Christodoulou, 2019).
"""

from typing import Any, NamedTuple

import torch
from ray.rllib.algorithms.sac import sac_learner as keys
from ray.rllib.core.columns import Columns
from torch import Tensor

from .dqn_loss import value_figures
from .returns import Batch, Loss, n_step_returns, of_actions

ALLOWED, NEXT_ALLOWED = "allowed_actions", "next_allowed_actions"
"""Outputs of a module with action masks: which actions the observations allow."""

ENTROPY_SHARE = 0.7
"""The automatic target for discrete actions, as a share of the highest possible entropy."""

_CRITICS = {keys.QF_LOSS_KEY: keys.QF_PREDS, keys.QF_TWIN_LOSS_KEY: keys.QF_TWIN_PREDS}


class _Expectations(NamedTuple):
    """For each step, the policy's mean Q-value and entropy, before the step and after it."""

    q: Tensor
    entropy: Tensor
    next_q: Tensor
    """By the target critics."""
    next_entropy: Tensor


def sac_loss(
    out: Batch, batch: Batch, config: Any, log_alpha: Tensor, target_entropy: Tensor
) -> Loss:
    """The gradient of each part reaches only the critic, actor or temperature that it is for."""
    returns = n_step_returns(batch, config.gamma, config.n_step)
    critics = {name: out[key] for name, key in _CRITICS.items() if key in out}
    if keys.ACTION_PROBS in out:
        policy = _summed(out, torch.stack(list(critics.values())).amin(0).detach())
        critics = {name: of_actions(q, batch[Columns.ACTIONS]) for name, q in critics.items()}
        target_entropy = _within_reach(target_entropy, out, config)
    else:
        policy = _sampled(out)
    alpha = log_alpha.exp()[0]

    target = returns.targets(policy.next_q + alpha * policy.next_entropy)
    parts = {name: batch["weights"] * (q - target) ** 2 / 2 for name, q in critics.items()}
    parts["policy_loss"] = -(policy.q + alpha.detach() * policy.entropy)
    parts["alpha_loss"] = alpha * (policy.entropy.detach() - target_entropy)

    errors = torch.stack([(q.detach() - target).abs() for q in critics.values()]).mean(0)
    figures = value_figures(returns.counted(policy.q), returns.counted(errors)) | {
        "alpha_value": alpha.item(),
        "log_alpha_value": log_alpha.item(),
        "target_entropy": target_entropy.float().mean().item(),
        keys.LOGPS_KEY: -returns.counted(policy.entropy.detach()).mean().item(),
    }
    return Loss({name: returns.counted(own).mean() for name, own in parts.items()}, errors, figures)


def _sampled(out: Batch) -> _Expectations:
    """Estimates from one action a step, which the module has drawn."""
    return _Expectations(
        out["q_curr"], -out["logp_resampled"], out[keys.QF_TARGET_NEXT], -out["logp_next_resampled"]
    )


def _summed(out: Batch, q: Tensor) -> _Expectations:
    def mean(probs: Tensor, values: Tensor) -> Tensor:
        return (probs * values.where(probs > 0, 0.0)).sum(-1)

    probs, next_probs = out[keys.ACTION_PROBS], out[keys.ACTION_PROBS_NEXT]
    if NEXT_ALLOWED in out:  # Where no action is allowed, the value is 0.
        next_probs = next_probs * out[NEXT_ALLOWED]
    return _Expectations(
        mean(probs, q),
        -mean(probs, out[keys.ACTION_LOG_PROBS]),
        mean(next_probs, out[keys.QF_TARGET_NEXT]),
        -mean(next_probs, out[keys.ACTION_LOG_PROBS_NEXT]),
    )


def _within_reach(target_entropy: Tensor, out: Batch, config: Any) -> Tensor:
    """Each step's target. Under a mask, the entropy is at most ln(allowed actions)."""
    if ALLOWED not in out:
        return target_entropy
    highest: Tensor = out[ALLOWED].sum(-1).clamp(min=1).log()
    is_automatic = config.target_entropy in (None, "auto")
    return ENTROPY_SHARE * highest if is_automatic else highest.minimum(target_entropy)
