"""Computes, clips and applies gradients as RLlib and torch do, in fewer calls."""

import functools
import math
import operator
from typing import Any

import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.utils.torch_utils import clip_gradients

_ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")


class QuickGradients(TorchLearner):
    """It comes last among the bases, so that SAC's `compute_gradients` reaches it too."""

    def compute_gradients(self, loss_per_module: Any, **kwargs: Any) -> Any:
        """As RLlib's, without each optimizer's slow `zero_grad`."""
        if self._grad_scalers is not None:
            return super().compute_gradients(loss_per_module, **kwargs)
        for weights in self._params.values():
            weights.grad = None
        if not (losses := [loss for loss in loss_per_module.values() if loss.requires_grad]):
            return {}
        functools.reduce(operator.add, losses).backward()
        return {reference: weights.grad for reference, weights in self._params.items()}

    @staticmethod
    def _get_clip_function() -> Any:
        return _clip


def global_norm(gradients: list[torch.Tensor]) -> float:
    return math.hypot(*torch.stack(torch._foreach_norm(gradients)).tolist())


def _clip(gradients: dict[Any, Any], *, grad_clip: float, grad_clip_by: str) -> Any:
    """As RLlib's function, which makes several calls for each tensor."""
    tensors = list(gradients.values())
    if (
        grad_clip_by != "global_norm"
        or not tensors
        or not math.isfinite(norm := global_norm(tensors))
    ):
        return clip_gradients(gradients, grad_clip=grad_clip, grad_clip_by=grad_clip_by)
    if norm > grad_clip:
        torch._foreach_mul_(tensors, grad_clip / (norm + 1e-6))
    return norm


def step_optimizer(optimizer: Any) -> None:
    """As `optimizer.step`, which for a small network is mostly checks before Adam's one call."""
    group, *others = optimizer.param_groups
    weights = group["params"]
    states, gradients = list(map(optimizer.state.get, weights)), [own.grad for own in weights]
    is_plain = type(optimizer) is torch.optim.Adam and group["fused"] and not group["amsgrad"]
    is_watched = "step" in vars(optimizer) or (  # Schedulers replace the method.
        optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    )
    is_complete = all(states) and not any(own is None for own in gradients)
    if others or is_watched or group.get("weight_decay") or not (is_plain and is_complete):
        optimizer.step()
        return
    means, squares, steps = ([own[name] for own in states] for name in _ADAM_STATE)
    with torch.no_grad():
        torch._foreach_add_(steps, 1)
        torch._fused_adam_(
            weights, gradients, means, squares, [], steps,
            lr=group["lr"], beta1=group["betas"][0], beta2=group["betas"][1], eps=group["eps"],
            weight_decay=0.0, amsgrad=False, maximize=group["maximize"],
        )  # fmt: skip
