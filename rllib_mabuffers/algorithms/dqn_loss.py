"""DQN's loss, on the outputs of a module's `forward_train`.

It follows Mnih et al. (2015), with double Q-learning (van Hasselt et al., 2016), distributions of
returns (Bellemare et al., 2017), their combination (Hessel et al., 2018) and sequences with
rescaled values (Kapturowski et al., 2019). Dueling heads and masks are the module's business.
"""

from typing import Any

import torch
from ray.rllib.algorithms.dqn import dqn_learner as keys
from ray.rllib.core.columns import Columns
from torch import Tensor, nn

from .returns import Batch, Loss, Returns, n_step_returns, of_actions

TD_LOSSES: dict[str, Any] = {"mse": nn.functional.mse_loss, "huber": nn.functional.huber_loss}


def dqn_loss(out: Batch, batch: Batch, config: Any) -> Loss:
    returns, actions = n_step_returns(batch, config.gamma, config.n_step), batch[Columns.ACTIONS]
    q = unmasked(of_actions(out[keys.QF_PREDS], actions))
    # In double Q-learning, the online network chooses the actions that the target one values.
    is_double = config.double_q and keys.QF_NEXT_PREDS in out
    best = out[keys.QF_NEXT_PREDS if is_double else keys.QF_TARGET_NEXT_PREDS].argmax(-1)
    if keys.ATOMS in out:
        target = _projected(returns, of_actions(out[keys.QF_TARGET_NEXT_PROBS], best), out)
        # With double Q-learning, RLlib's module gives the next observations' logits too.
        log_probs = of_actions(out[keys.QF_LOGITS][: len(q)], actions).log_softmax(-1)
        losses = -(target * log_probs).sum(-1)
        errors = (losses.detach() + target.xlogy(target).sum(-1)).clamp(min=0)  # The KL divergence.
    else:
        next_values = unmasked(of_actions(out[keys.QF_TARGET_NEXT_PREDS], best))
        target = returns.targets(next_values, config.rescales_values)
        losses = TD_LOSSES[config.td_error_loss_fn](q, target, reduction="none")
        errors = (q.detach() - target).abs()
    loss = returns.counted(batch["weights"] * losses).mean()
    figures = value_figures(returns.counted(q), returns.counted(errors))
    return Loss({keys.QF_LOSS_KEY: loss}, errors, figures | _distribution_figures(out))


def value_figures(q: Tensor, errors: Tensor) -> dict[str, float]:
    """They are worked out in plain numbers, which for a small batch is quicker."""
    values, sizes = q.tolist(), errors.tolist()
    return {
        keys.QF_MEAN_KEY: sum(values) / len(values),
        keys.QF_MAX_KEY: max(values),
        keys.QF_MIN_KEY: min(values),
        keys.TD_ERROR_MEAN_KEY: sum(sizes) / len(sizes),
    }


def unmasked(q: Tensor) -> Tensor:
    """A masked action, as padding or a demonstration may have, counts as being worth 0."""
    return q.masked_fill(q.isneginf(), 0.0)


@torch.no_grad()
def _projected(returns: Returns, next_probs: Tensor, out: Batch) -> Tensor:
    """The distribution of the n-step return, on the atoms: equation 7 of Bellemare et al."""
    atoms = out[keys.ATOMS]
    moved = returns.rewards[..., None] + returns.discounts[..., None] * atoms
    distances = (moved.clamp(atoms[0], atoms[-1])[..., None] - atoms).abs()
    shares = (1 - distances / (atoms[1] - atoms[0])).clamp(min=0)
    target: Tensor = (returns.later(next_probs)[..., None] * shares).sum(-2)
    return target


def _distribution_figures(out: Batch) -> dict[str, float]:
    """How the actions' mean distributions differ, under the names and signs of RLlib's results."""
    if keys.ATOMS not in out or out[keys.QF_PROBS].shape[-2] < 2:
        return {}
    atoms, probs = out[keys.ATOMS], out[keys.QF_PROBS].detach().flatten(end_dim=-3).mean(0)
    gaps = probs.diff(dim=0)
    figures = {
        keys.ATOMS: atoms.mean(),
        "expectations_abs_diff": (gaps @ atoms).mean().abs(),
        "dist_total_variation_dist": gaps.abs().sum() / 2,
        "dist_max_abs_distance": gaps.abs().max(),
        "action_dist_mean_entropy": probs.xlogy(probs).sum(-1).mean(),
    }
    return {name: value.item() for name, value in figures.items()}
