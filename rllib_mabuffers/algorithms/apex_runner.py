"""Ape-X's env runners, which explore at their own rates and feed the shards themselves."""

from typing import Any, NamedTuple

from ray.rllib.core.rl_module.apis import QNetAPI
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils.schedules.scheduler import Scheduler

from ..compat.modules import StoredModules
from ..compat.runners import SelectivelyReporting, device_of, force_weights, modules_of
from ..compat.sample_batches import make_batch
from ..compat.task_events import UnrecordedCalls, unrecorded
from ..shards.replay import ShardedReplay
from .apex_networks import td_errors
from .apex_transitions import ApexTransitions
from .collect.runner import MultiAgentRunner, SingleAgentRunner, collect
from .pace import steps_in

HORIZONS = "horizons"
"""Beside the weights that `feed` gets: each module's `n_step` and `gamma`."""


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


class ApexRunner(UnrecordedCalls, SelectivelyReporting):
    """What Ape-X adds to either of RLlib's runners. Evaluation runners are left as they are."""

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
        modules = modules_of(self)
        for module in modules.values():
            if hasattr(module, "epsilon_schedule"):  # A module added later has its own schedule.
                module.epsilon_schedule = self._epsilon
        chunks, batches = collect(self), {}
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


class ApexSingleAgentRunner(ApexRunner, SingleAgentRunner):
    """The default runner for a Gymnasium env."""


class ApexMultiAgentRunner(ApexRunner, MultiAgentRunner):
    """The default runner for an env with several agents."""
