"""RLlib's DQN learner, with a cheaper optimizer step that gives the same weights."""

from typing import Any

import torch
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner


class LeanDQNLearner(DQNTorchLearner):
    """Checks all gradients for finiteness at once, and steps Adam on all tensors together.

    RLlib checks each gradient twice. Anything but the plain case is left to it.
    """

    def apply_gradients(self, gradients_dict: dict[Any, Any]) -> None:
        for optimizer in self._named_optimizers.values():
            for group in optimizer.param_groups:
                # Ray 2.49 restores the settings as tensors, with which torch refuses `foreach`.
                settings = group["lr"], *group.get("betas", ())
                group["foreach"] = not any(map(torch.is_tensor, settings))
        gradients = list(gradients_dict.values())
        plain = self._lr_scheduler_classes is None and self._grad_scalers is None
        if not (plain and gradients and _are_finite(gradients)):
            super().apply_gradients(gradients_dict)
            return
        for reference, gradient in gradients_dict.items():
            self._params[reference].grad = gradient
        for optimizer in self._named_optimizers.values():
            optimizer.step()


def _are_finite(tensors: list[Any]) -> bool:
    """A sum that overflows gives False too, which only costs RLlib's own check."""
    return bool(torch.stack([tensor.sum() for tensor in tensors]).sum().isfinite())
