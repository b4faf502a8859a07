"""Ape-X's env runners, which explore at their own rates and feed the shards themselves."""

import contextlib
from typing import Any, NamedTuple

from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.apis import QNetAPI
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils import metrics as keys
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.rllib.utils.schedules.scheduler import Scheduler

from ..compat.metrics import successor
from ..compat.modules import StoredModules
from ..compat.runners import SelectivelyReporting, device_of, force_weights, sample_once
from ..compat.sample_batches import make_batch
from ..compat.task_events import UnrecordedCalls, unrecorded
from ..shards.replay import ShardedReplay
from .apex_networks import td_errors
from .apex_transitions import ApexTransitions
from .pace import steps_in

HORIZONS = "horizons"
"""Beside the weights that `feed` gets: each module's `n_step` and `gamma`."""

_TIMED_EACH_STEP = {
    keys.ENV_STEP_TIMER,
    keys.RLMODULE_INFERENCE_TIMER,
    keys.ENV_TO_MODULE_CONNECTOR,
    keys.MODULE_TO_ENV_CONNECTOR,
}
_UNTIMED = contextlib.nullcontext()


def epsilon_of(index: int, count: int) -> float:
    """The epsilon of runner `index` of `count`, counted from 0."""
    return float(0.4 ** (1 + 7 * index / max(1, count - 1)))


class Report(NamedTuple):
    """A runner's answer to `feed`."""

    steps: int = 0
    metrics: dict[str, Any] | None = None
    """None if the runner has not been given the replay, as after a restart."""
    refusal: ValueError | None = None
    """The error with which the replay refused the transitions, for the driver to raise."""


class _RunnerMetrics(MetricsLogger):
    """Leaves out RLlib's 15 timers within a step, which take longer than a small env does."""

    def log_time(self, key: Any, **kwargs: Any) -> Any:
        if (key if isinstance(key, str) else key[0]) in _TIMED_EACH_STEP:
            return _UNTIMED
        return super().log_time(key, **kwargs)


class ApexRunner(UnrecordedCalls, SelectivelyReporting):
    """What Ape-X adds to either of RLlib's runners. Evaluation runners are left as they are."""

    metrics: Any

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        count, index = config.num_env_runners, (kwargs.get("worker_index") or 0) - 1
        explores = not config.in_evaluation and (index >= 0 or not count)
        reporters = max(1, count // 3)
        self._reports_returns = not explores or index >= count - reporters
        self._epsilon = Scheduler(epsilon_of(max(0, index), count))
        if explores:
            config = config.copy(copy_frozen=False)
            config.epsilon = self._epsilon.get_current_value()
            # RLlib divides the smoothing window among all runners, but only some report returns.
            config.metrics_num_episodes_for_smoothing *= max(1, count) / reporters
        super().__init__(config=config, **kwargs)
        if explores:
            self.metrics = successor(self.metrics, _RunnerMetrics)
        self._replay: ShardedReplay | None = None
        stored = StoredModules.parse(config.replay_buffer_config)
        self._transitions = ApexTransitions(
            int(config.n_step), config.gamma, config.clip_rewards, stored
        )
        self._prioritizes = config.prioritizes_on_runners

    @unrecorded
    def feed(self, replay: ShardedReplay | None = None, weights: Any = None) -> Report:
        """Sample one rollout fragment, and add its transitions to the replay last given."""
        if replay is not None:
            self._replay = replay
        if self._replay is None:
            return Report()
        if weights is not None:
            force_weights(self, weights)  # They may be those of a restored, older checkpoint.
            self._transitions.horizons = weights.get(HORIZONS, {})
        modules = dict(
            self.module.items()
            if self.config.is_multi_agent
            else [(DEFAULT_MODULE_ID, self.module)]
        )
        for module in modules.values():
            if hasattr(module, "epsilon_schedule"):  # A module added later has its own schedule.
                module.epsilon_schedule = self._epsilon
        chunks, batches = sample_once(self), {}
        for module_id, rows in self._transitions.of(chunks).items():
            if isinstance(module := modules.get(module_id), QNetAPI):  # Not scripted, nor removed.
                if self._prioritizes:
                    _, gamma = self._transitions.horizon_of(module_id)
                    rows["weights"] = td_errors(module, rows, gamma, device_of(self))
                batches[module_id] = make_batch(rows, len(rows["rewards"]))
        env_steps = sum(chunk.env_steps() for chunk in chunks)
        try:
            self._replay.add(MultiAgentBatch(batches, env_steps))
        except ValueError as refusal:  # If it were raised, RLlib would restart us for ever.
            return Report(refusal=refusal)
        return Report(steps_in(chunks, self.config), self.get_metrics())

    def forget_episodes(self) -> None:
        """Drop the steps of a run that a restore has replaced."""
        self._transitions.forget()


class ApexSingleAgentRunner(ApexRunner, SingleAgentEnvRunner):
    """The default runner for a gymnasium env."""


class ApexMultiAgentRunner(ApexRunner, MultiAgentEnvRunner):
    """The default runner for a `MultiAgentEnv`."""


DEFAULT_RUNNERS = (ApexSingleAgentRunner, ApexMultiAgentRunner)


def runner_class(given: Any, multi_agent: bool) -> Any:
    """The class to use for a config's `env_runner_cls`."""
    if given in (None, *DEFAULT_RUNNERS):
        return ApexMultiAgentRunner if multi_agent else ApexSingleAgentRunner
    return given if issubclass(given, ApexRunner) else type(given.__name__, (ApexRunner, given), {})
