"""RLlib's SAC learner, mended for modules that are added, removed or left out of a batch."""

from typing import Any

from ray.rllib.algorithms.sac.sac_learner import SACLearner
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner


class LeagueSACLearner(SACTorchLearner):
    """Skips `SACLearner`'s own `add_module` and `remove_module`, which are both faulty.

    The first returns no spec, so that checkpoints lack the module, and replaces the temperature
    that the optimizer was given. The second does not take the arguments that it is called with.
    """

    def add_module(self, **kwargs: Any) -> Any:
        return super(SACLearner, self).add_module(**kwargs)

    def remove_module(self, module_id: Any, **kwargs: Any) -> Any:
        spec = super(SACLearner, self).remove_module(module_id, **kwargs)
        self._params.pop(self.get_param_ref(self.curr_log_alpha.pop(module_id, None)), None)
        self.target_entropy.pop(module_id, None)
        return spec

    def compute_gradients(self, loss_per_module: Any, **kwargs: Any) -> Any:
        # RLlib steps every optimizer, but clears only the gradients of modules in the batch. A
        # frozen module would follow its last gradient for ever.
        for optimizer in self._optimizer_parameters:
            optimizer.zero_grad(set_to_none=True)
        return super().compute_gradients(loss_per_module, **kwargs)
