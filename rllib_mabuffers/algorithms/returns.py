"""What the losses share: a batch's n-step returns, and which of its steps count.

A batch has transitions, shaped (B, ...), whose returns replay has summed. Or it has padded
sequences, shaped (B, T, ...), with a reward a step.
"""

from typing import Any, NamedTuple

import torch
from ray.rllib.core.columns import Columns
from torch import Tensor

from ..compat.columns import BURN_IN

Batch = dict[str, Any]

_SLOPE = 1e-3
"""The linear term of `rescaled`, which keeps its inverse from growing steep."""


class Loss(NamedTuple):
    parts: dict[str, Tensor]
    """The terms whose sum is minimised, under the names that results give them."""
    errors: Tensor
    """Each step's error, from which replay sets its priority."""
    figures: dict[str, float]


class Returns(NamedTuple):
    """A step's target is ``rewards + discounts * later(next_values)``."""

    rewards: Tensor
    discounts: Tensor
    """gamma ** n, or 0 where the agent terminates within the n steps."""
    last_steps: Tensor | None = None
    """In sequences, the column of the last step of each return."""
    loss_mask: Tensor | None = None
    """In sequences, the steps that are neither padding nor burn-in."""

    def later(self, next_values: Tensor) -> Tensor:
        """Each step's value after its n steps, given the value after each single step."""
        if self.last_steps is None:
            return next_values
        return next_values[torch.arange(len(next_values))[:, None], self.last_steps]

    def targets(self, next_values: Tensor, are_rescaled: bool = False) -> Tensor:
        """If the values `are_rescaled`, so are the targets."""
        future = self.later(next_values).where(self.discounts > 0, 0.0).detach()
        targets = self.rewards.addcmul(self.discounts, unscaled(future) if are_rescaled else future)
        return rescaled(targets) if are_rescaled else targets

    def counted(self, values: Tensor) -> Tensor:
        """The `values` of the steps that get a loss."""
        return values if self.loss_mask is None else values[self.loss_mask]


def n_step_returns(batch: Batch, gamma: float, n_step: int | tuple[int, int]) -> Returns:
    """A return stops at its sequence's end. A range of `n_step` gives each sequence its own n."""
    rewards, continues = batch[Columns.REWARDS], ~batch[Columns.TERMINATEDS].bool()
    if Columns.LOSS_MASK not in batch:
        return Returns(rewards, torch.pow(gamma, batch["n_step"]) * continues)
    real = batch[Columns.LOSS_MASK].bool()
    (count, width), device = real.shape, real.device
    low, high = n_step if isinstance(n_step, tuple) else (n_step, n_step)
    horizons = torch.randint(low, high + 1, (count, 1), device=device)
    columns = torch.arange(width, device=device)
    steps = (real.sum(1, keepdim=True) - columns).minimum(horizons).clamp(min=1)
    returns = torch.zeros_like(rewards)
    for k in range(min(high, width)):
        returns += gamma**k * rewards.roll(-k, 1).where(k < steps, 0.0)
    last_steps = columns + steps - 1
    discounts = gamma**steps * continues.gather(1, last_steps)
    return Returns(returns, discounts, last_steps, real & ~batch[BURN_IN])


def rescaled(returns: Tensor) -> Tensor:
    """The function h of Pohlen et al. (2018), which lets a network learn returns of any size."""
    return returns.sign() * ((returns.abs() + 1).sqrt() - 1) + _SLOPE * returns


def unscaled(values: Tensor) -> Tensor:
    """The inverse of `rescaled`. The paper's form of it loses four digits in 32-bit floats."""
    shifted = values.abs() + 1 + _SLOPE
    root = 2 * shifted / ((1 + 4 * _SLOPE * shifted).sqrt() + 1)
    return values.sign() * (root.square() - 1)


def of_actions(values: Tensor, actions: Tensor) -> Tensor:
    """The entries of `values` for `actions`, whose axis follows those of the batch."""
    axis = actions.ndim
    index = actions.long().reshape(*actions.shape, *[1] * (values.ndim - axis))
    if values.ndim > axis + 1:
        index = index.expand(*actions.shape, 1, *values.shape[axis + 1 :])
    return values.gather(axis, index).squeeze(axis)
