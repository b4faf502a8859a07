"""The update that DQN, SAC, Ape-X and QMIX share, and the learner's part of the run state."""

import collections
import contextlib
import functools
import operator
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
import tree
from ray.rllib.algorithms.dqn import dqn_learner as rllib
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from ..compat.columns import BURN_IN, STARTS_EPISODE
from ..compat.dqn_learner import LeanDQNLearner
from ..compat.learners import log_target_update, log_td_errors, take_td_errors
from ..compat.tally import Tally
from ..core import Array
from .actions import first_action
from .dqn_loss import dqn_loss
from .returns import Batch, Loss
from .weights import Follower


class OffPolicyLearner(LeanDQNLearner):
    """Moves the target networks, and holds all that the next update depends on in its state.

    A subclass supplies the loss. One that adds state extends `get_run_state` and `set_run_state`.
    """

    metrics: Any

    rllib_base: type = rllib.DQNLearner
    """A user's torch learner that extends this class of RLlib's is given our behaviour too."""

    target_clock = NUM_ENV_STEPS_SAMPLED_LIFETIME
    """The entry of an update's `timesteps` that `target_network_update_freq` counts."""

    def build(self) -> None:
        super().build()
        self.last_update_ts_by_mid: dict[Hashable, int] = collections.defaultdict(int)
        seed = torch.randint(2**31, (), device=self.device)
        if self.distributed:
            torch.distributed.broadcast(seed, 0)
        self.noise_seed = int(seed)
        self._tally = Tally()
        self._errors: dict[Hashable, Array] = {}
        self._targets: dict[Hashable, list[Follower]] = {}
        """They are kept only within a training step, after which a user may replace layers."""

    def update(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with self._own_noise():
                return super().update(*args, **kwargs)
        finally:
            self._targets.clear()

    def learn(self, batch: Any, timesteps: dict[str, Any]) -> dict[Hashable, Array]:
        """The lean update: as `update`, but it returns the TD errors, and `figures` the rest."""
        logger, self.metrics, self._errors = self.metrics, self._tally, {}
        try:
            with self._own_noise():
                self._lean_update(batch, timesteps)
        finally:
            self.metrics = logger
        return self._errors

    def figures(self) -> dict[Any, Any]:
        """The results of the lean updates since the last call, in the form of `update`'s."""
        self._tally.flush(self.metrics)
        self._count_for_prometheus()
        self._targets.clear()
        take_td_errors([results := self.metrics.reduce()])
        return dict(results)

    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        # RLlib's DQN learner would move the targets by a clock that no state holds.
        super(rllib.DQNLearner, self).after_gradient_based_update(timesteps=timesteps)
        self.steps_sampled = int(timesteps.get(NUM_ENV_STEPS_SAMPLED_LIFETIME, 0))
        for module_id, module in self.module.items():
            config, network = self.config.get_config_for_module(module_id), module.unwrapped()
            now, period = self._target_time(config, timesteps)
            is_due = not 0 <= now - self.last_update_ts_by_mid[module_id] < period
            if is_due and isinstance(network, TargetNetworkAPI):
                if module_id not in self._targets:
                    pairs = network.get_target_network_pairs()
                    self._targets[module_id] = [Follower(own, online) for online, own in pairs]
                for target in self._targets[module_id]:
                    target.follow(config.tau)
                self.last_update_ts_by_mid[module_id] = now
                log_target_update(self, module_id, now)

    def _target_time(self, config: Any, timesteps: Mapping[str, Any]) -> tuple[int, int]:
        """The time by the clock of a module's target updates, and their period."""
        return int(timesteps.get(self.target_clock, 0)), config.target_network_update_freq

    def remove_module(self, module_id: Hashable, **kwargs: Any) -> Any:
        self.last_update_ts_by_mid.pop(module_id, None)
        return super().remove_module(module_id, **kwargs)

    def get_run_state(self) -> dict[str, Any]:
        own = {"noise_seed": self.noise_seed, "target_updates": dict(self.last_update_ts_by_mid)}
        return super().get_run_state() | own

    def set_run_state(self, state: Mapping[str, Any]) -> None:
        super().set_run_state(state)
        self.noise_seed = state["noise_seed"]
        self.last_update_ts_by_mid = collections.defaultdict(int, state["target_updates"])

    def infer_run_state(self, timesteps: Mapping[str, int], results: Mapping[Any, Any]) -> None:
        """Make up for the run state that checkpoints of 0.1 and 0.2 lack.

        Args:
            timesteps: The run's counts when it was saved.
            results: Each module's figures of its last update.
        """
        self.steps_sampled = timesteps[NUM_ENV_STEPS_SAMPLED_LIFETIME]
        for module_id in self.module.keys():  # noqa: SIM118
            now, period = self._target_time(self.config.get_config_for_module(module_id), timesteps)
            self.last_update_ts_by_mid[module_id] = now - now % max(1, period)

    def report(self, key: Hashable, loss: Loss) -> torch.Tensor:
        """Log `loss` in the results under `key`, and return its total."""
        errors = loss.errors
        if self.config.get_config_for_module(key).torch_skip_nan_gradients:
            errors = errors.nan_to_num(0.0, 0.0)  # Replay would refuse them, and end the run.
        if self.metrics is self._tally:
            self._errors[key] = errors.numpy(force=True)
        else:
            log_td_errors(self, key, errors)
        parts = {name: part.item() for name, part in loss.parts.items()}
        self.metrics.log_dict(parts | loss.figures, key=key, window=1)
        total: torch.Tensor = functools.reduce(operator.add, loss.parts.values())
        return total.clone() if self.metrics is not self._tally else total  # A user may edit it.

    def _update(self, batch: dict[Hashable, Batch]) -> Any:
        return super()._update({key: self._for_module(key, rows) for key, rows in batch.items()})

    def _for_module(self, module_id: Hashable, rows: Batch) -> Batch:
        """`rows` with actions that count from 0, and with all that a recurrent module needs."""
        module, changed = self.module[module_id], {}
        if first := first_action(module.action_space):
            # Padding is zeros, which need not be an action.
            changed[Columns.ACTIONS] = (rows[Columns.ACTIONS] - first).clamp(
                0, int(module.action_space.n) - 1
            )
        if STARTS_EPISODE in rows:
            changed |= _states(rows, module.get_initial_state())
        elif Columns.LOSS_MASK in rows:  # RLlib's own buffers start every sequence with a burn-in.
            burn_in = changed[BURN_IN] = torch.zeros_like(rows[Columns.LOSS_MASK], dtype=torch.bool)
            burn_in[:, : self.config.get("burn_in_len", 0)] = True
        if changed:
            rows = rows.copy(shallow=True) if isinstance(rows, SampleBatch) else dict(rows)
            rows.update(changed)
        return rows

    @contextlib.contextmanager
    def _own_noise(self) -> Iterator[None]:
        """Within the block, torch's random numbers follow from the run state alone."""
        rank = torch.distributed.get_rank() if self.distributed else 0
        seed = hash((self.noise_seed, self.num_updates, rank)) % 2**63
        generators = [torch.default_generator]
        if self.device.type == "cuda":
            index = self.device.index
            index = torch.cuda.current_device() if index is None else index
            generators.append(torch.cuda.default_generators[index])
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(seed)
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


class DQNLearner(OffPolicyLearner):
    """Checkpoints name this class by this module's path."""

    def configure_optimizers_for_module(self, module_id: Any, config: Any = None) -> None:
        super().configure_optimizers_for_module(module_id, config)
        for group in self.get_optimizer(module_id).param_groups:
            group["eps"] = config.adam_epsilon

    def compute_loss_for_module(
        self, *, module_id: Hashable, config: Any, batch: Batch, fwd_out: Batch
    ) -> torch.Tensor:
        return self.report(module_id, dqn_loss(fwd_out, batch, config))


@functools.cache
def extended(given: type, ours: type[OffPolicyLearner]) -> type:
    """The class to use for a user's learner class. Its calls of `super()` then reach `ours`."""
    if issubclass(ours, given):
        return ours
    is_kin = issubclass(given, ours.rllib_base) and issubclass(given, TorchLearner)
    if issubclass(given, ours) or not is_kin:
        return given
    return type(given.__name__, (given, ours), {"__module__": given.__module__})


def _states(rows: Batch, initial_state: Any) -> Batch:
    """The sequences' first states: the module's initial one, wherever replay can have none."""
    fresh = rows[STARTS_EPISODE][:, 0]

    def for_all(state: Any) -> torch.Tensor:
        one = torch.as_tensor(state, dtype=torch.float32, device=fresh.device)
        return one.expand(len(fresh), *one.shape)

    def where_fresh(initial: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
        return initial.where(fresh.reshape(-1, *[1] * (stored.ndim - 1)), stored)

    initial = tree.map_structure(for_all, initial_state)
    if Columns.STATE_IN not in rows:  # Demonstrations have no states.
        return dict.fromkeys([Columns.STATE_IN, Columns.NEXT_STATE_IN], initial)
    return {Columns.STATE_IN: tree.map_structure(where_fresh, initial, rows[Columns.STATE_IN])}
