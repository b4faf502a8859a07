"""RLlib's DQN learner, with a cheaper optimizer step that gives the same weights."""

from typing import Any

import torch
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner


class LeanDQNLearner(DQNTorchLearner):
    """Checks all gradients for finiteness at once, and steps Adam on all tensors together.

    RLlib checks each gradient twice. Anything but the plain case is left to it.
    """

    def apply_gradients(self, gradients_dict: dict[Any, Any]) -> None:
        gradients = list(gradients_dict.values())
        plain = self._lr_scheduler_classes is None and self._grad_scalers is None
        if not (plain and gradients and _are_finite(gradients)):
            super().apply_gradients(gradients_dict)
            return
        for reference, gradient in gradients_dict.items():
            self._params[reference].grad = gradient
        for optimizer in self._named_optimizers.values():
            optimizer.step()

    def configure_optimizers_for_module(self, module_id: Any, config: Any = None) -> None:
        super().configure_optimizers_for_module(module_id, config)
        for group in self.get_optimizer(module_id).param_groups:
            group["foreach"] = True


def _are_finite(tensors: list[Any]) -> bool:
    """A sum that overflows gives False too, which only costs RLlib's own check."""
    return bool(torch.stack([tensor.sum() for tensor in tensors]).sum().isfinite())
