"""The insides of RLlib's SAC learner. Checkpoints name the class by this module's path."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from ray.rllib.algorithms.sac.sac_learner import SACLearner
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner


class LeagueSACLearner(SACTorchLearner):
    """Mends SAC for modules that come and go, and for several learners.

    It skips `SACLearner`'s own `add_module` and `remove_module`, which are both faulty. The first
    returns no spec, so that checkpoints lack the module, and replaces the temperature that the
    optimizer was given. The second does not take the arguments that it is called with.
    """

    def build(self) -> None:
        super().build()
        self._unedited: dict[Any, Any] = {}
        """The `grad_fn` of each loss that `minimise` was given, which any edit replaces."""

    def add_module(self, **kwargs: Any) -> Any:
        return super(SACLearner, self).add_module(**kwargs)

    def remove_module(self, module_id: Any, **kwargs: Any) -> Any:
        spec = super(SACLearner, self).remove_module(module_id, **kwargs)
        self._params.pop(self.get_param_ref(self.curr_log_alpha.pop(module_id, None)), None)
        self.target_entropy.pop(module_id, None)
        return spec

    def minimise(self, module_id: Hashable, losses: Mapping[str, torch.Tensor]) -> None:
        """Put a module's losses where RLlib's SAC has them, since users' subclasses edit them."""
        for name, loss in losses.items():
            self._temp_losses[module_id, name] = loss
            self._unedited[module_id, name] = loss.grad_fn

    def compute_gradients(self, loss_per_module: Any, **kwargs: Any) -> Any:
        """One backward pass for all optimizers, where RLlib makes one for each.

        A module's loss is the one that was returned, unless a subclass has set its parts.
        """
        parts, unedited = self._temp_losses, self._unedited
        edited = {key[0] for key, loss in parts.items() if loss.grad_fn is not unedited.get(key)}
        totals = {m: sum(loss for key, loss in parts.items() if key[0] == m) for m in edited}
        parts.clear()
        unedited.clear()
        gradients = super(SACTorchLearner, self).compute_gradients(
            loss_per_module | totals, **kwargs
        )
        # A temperature is no part of its module, so torch does not average its gradient.
        tempered = loss_per_module.keys() & self.curr_log_alpha.keys() if self.distributed else ()
        for module_id in sorted(tempered, key=str):
            if (gradient := self.curr_log_alpha[module_id].grad) is not None:
                torch.distributed.all_reduce(gradient.div_(self.config.num_learners))
        return gradients
