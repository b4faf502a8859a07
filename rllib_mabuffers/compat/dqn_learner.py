"""How a learner steps, saves and restores its optimizers, in RLlib's private attributes.

Checkpoints name the class by this module's path.
"""

import copy
import logging
import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.core import ALL_MODULES, COMPONENT_METRICS_LOGGER, COMPONENT_OPTIMIZER
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from ..core import subclasses
from .gradients import QuickGradients, global_norm, step_optimizer
from .sample_batches import make_batch, make_multi_agent
from .tensors import as_tensors

logger = logging.getLogger(__name__)

_RUN = "run"


class LeanDQNLearner(DQNTorchLearner, QuickGradients):
    """A learner whose state, whenever it has the optimizers, also has `get_run_state()`.

    After a restore the optimizers go on with the saved moments but with the config's settings,
    which PBT may have changed.
    """

    steps_sampled = 0
    """The clock of the learning rates' schedules."""

    def build(self) -> None:
        super().build()
        self._uncounted = np.zeros(2, np.int64)

    @property
    def num_updates(self) -> int:
        return int(self._weights_seq_no)

    def obstacle_to_lean_update(self) -> str | None:
        """What needs RLlib's `update`, if anything."""
        if self.config.torch_compile_learner:
            return "torch_compile_learner"
        return None if self._grad_scalers is None else "the gradient scaler"

    def _lean_update(self, batch: Any, timesteps: dict[str, Any]) -> None:
        """The steps of RLlib's `update` that matter for one whole batch in one process."""
        by_module = batch.policy_batches
        for module_id in list(by_module):
            if not (len(by_module[module_id]) and self.should_module_be_updated(module_id, batch)):
                del by_module[module_id]
        if not by_module:
            return
        self._weights_seq_no += 1
        self.before_gradient_based_update(timesteps=timesteps)
        _, losses, _ = self._update({m: self._tensors(m, rows) for m, rows in by_module.items()})
        self._uncounted += batch.env_steps(), batch.agent_steps()
        self._log_steps_trained_metrics(batch)
        for module_id, loss in losses.items():
            self.metrics.log_value((module_id, self.TOTAL_LOSS_KEY), loss.item(), window=1)
        self.after_gradient_based_update(timesteps=timesteps)

    def _count_for_prometheus(self) -> None:
        """Pass on the steps of the lean updates since the last call. Ray 2.49 has no counters."""
        if self._uncounted.all() and hasattr(self, "_log_metrics"):
            env_steps, rows = self._uncounted.tolist()
            self._log_metrics(
                batch=make_multi_agent({ALL_MODULES: make_batch({}, rows)}, env_steps)
            )
        self._uncounted[:] = 0

    def _tensors(self, module_id: Hashable, rows: Any) -> Any:
        """A `SampleBatch` is slow to read, so our own modules get a dict."""
        tensors = as_tensors(dict(dict.items(rows)), self.device)
        is_ours = subclasses.is_own(type(self.module[module_id]))
        return tensors if is_ours else make_batch(tensors, len(rows))

    def register_optimizer(self, *, optimizer: Any, **kwargs: Any) -> None:
        super().register_optimizer(optimizer=optimizer, **kwargs)
        self._follow_schedule(optimizer)
        for group in optimizer.param_groups:
            is_plain = not (group.get("fused") or torch.is_tensor(group["lr"]))
            if is_plain and group.get("foreach", False) is None:  # One call for all tensors.
                fuses = type(optimizer) is torch.optim.Adam and self._grad_scalers is None
                is_dense = all(w.is_contiguous() and w.is_floating_point() for w in group["params"])
                group["fused" if fuses and is_dense and not optimizer.state else "foreach"] = True
        # RLlib makes these in the first update, too late for a restore, and keeps one a module.
        if kinds := self._lr_scheduler_classes:
            module_id = kwargs.get("module_id", ALL_MODULES)
            name = self._module_optimizers[module_id][-1]
            kinds = kinds[module_id] if isinstance(kinds, dict) else kinds
            self._lr_schedulers.setdefault(module_id, {})[name] = [k(optimizer) for k in kinds]

    def remove_module(self, module_id: Hashable, **kwargs: Any) -> Any:
        spec = super().remove_module(module_id, **kwargs)
        self._lr_schedulers.pop(module_id, None)
        self.config._per_module_overrides.pop(module_id, None)  # A successor would inherit them.
        return spec

    def apply_gradients(self, gradients_dict: dict[Any, Any]) -> None:
        """Step the optimizers. RLlib's test for `torch_skip_nan_gradients` is inverted."""
        if self._grad_scalers is not None:
            super().apply_gradients(gradients_dict)
            return
        for reference, gradient in gradients_dict.items():
            self._params[reference].grad = gradient
        for module_id, names in self._module_optimizers.items():
            optimizers = [self._named_optimizers[name] for name in names]
            weights = (own for each in optimizers for own in self._optimizer_parameters[each])
            gradients = [own.grad for own in weights if own.grad is not None]
            if gradients and self._made_finite(module_id, gradients):
                for optimizer in optimizers:
                    step_optimizer(optimizer)

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state(*args, **kwargs)
        if COMPONENT_OPTIMIZER in state:
            state[_RUN] = self.get_run_state()
        return _unshared(state, COMPONENT_METRICS_LOGGER, _RUN)

    def set_state(self, state: dict[str, Any]) -> None:
        # RLlib passes over weights whose number is not higher than its own.
        if WEIGHTS_SEQ_NO in state:
            self._weights_seq_no = 0
        state = _unshared(state, COMPONENT_OPTIMIZER, COMPONENT_METRICS_LOGGER, _RUN)
        super().set_state(state)
        if _RUN in state:
            self.set_run_state(state[_RUN])

    def get_run_state(self) -> dict[str, Any]:
        """What the next update depends on and RLlib's state lacks, as plain values."""
        connector = self._learner_connector
        return {
            "steps_sampled": self.steps_sampled,
            "connector": {} if connector is None else connector.get_state(),
            "lr_schedulers": {
                name: [scheduler.state_dict() for scheduler in own]
                for name, own in self._torch_schedulers().items()
            },
            "grad_scalers": {m: own.state_dict() for m, own in (self._grad_scalers or {}).items()},
        }

    def set_run_state(self, state: Mapping[str, Any]) -> None:
        self.steps_sampled = state["steps_sampled"]
        if self._learner_connector is not None:
            self._learner_connector.set_state(state["connector"])
        for name, own in self._torch_schedulers().items():
            for scheduler, saved in zip(own, state["lr_schedulers"].get(name, ()), strict=False):
                scheduler.load_state_dict(saved)
        for module_id, saved in state["grad_scalers"].items():
            if self._grad_scalers is not None:
                self._grad_scalers[module_id].load_state_dict(saved)
        for optimizer in () if self._lr_schedulers else self._named_optimizers.values():
            self._follow_schedule(optimizer)

    def _set_optimizer_state(self, state: dict[str, Any]) -> None:
        """Ray 2.49 would turn the weights' numbers into tensors, and so lose all their moments."""
        for name in self._named_optimizers.keys() & state.keys():
            optimizer, saved = self._named_optimizers[name], state[name]["state"]
            pairs = zip(optimizer.state_dict()["param_groups"], saved["param_groups"], strict=True)
            groups = [own | {"lr": float(old["lr"]), "params": old["params"]} for own, old in pairs]
            moments = convert_to_torch_tensor(saved["state"])  # torch moves them to the weights.
            optimizer.load_state_dict({"state": moments, "param_groups": groups})

    def _follow_schedule(self, optimizer: Any) -> None:
        if (schedule := self._optimizer_lr_schedules.get(optimizer)) is not None:
            self._set_optimizer_lr(optimizer, schedule.update(self.steps_sampled))

    def _torch_schedulers(self) -> dict[str, list[Any]]:
        return {name: own for each in self._lr_schedulers.values() for name, own in each.items()}

    def _made_finite(self, module_id: Hashable, gradients: list[torch.Tensor]) -> bool:
        """Whether to apply `gradients`. Unless the config says to skip them, NaN becomes 0."""
        # The norm is the cheap test, but it may overflow.
        if math.isfinite(global_norm(gradients)) or all(own.isfinite().all() for own in gradients):
            return True
        skips = self.config.get_config_for_module(module_id).torch_skip_nan_gradients
        outcome = "The update is skipped" if skips else "NaN is taken for 0"
        logger.warning("Module %r has gradients that are not finite. %s.", module_id, outcome)
        for gradient in () if skips else gradients:
            gradient.nan_to_num_()
        return not skips


def _unshared(state: dict[str, Any], *names: str) -> dict[str, Any]:
    """`state` with copies of these parts, whose arrays and lists the learner would go on using."""
    return state | {name: copy.deepcopy(state[name]) for name in state.keys() & names}
