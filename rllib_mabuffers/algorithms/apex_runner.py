"""Ape-X's env runners, which explore at their own rates and feed the shards themselves."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from ray.rllib.core.rl_module.apis import QNetAPI
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils.schedules.scheduler import Scheduler

from ..compat.chunks import read_chunks
from ..compat.modules import StoredModules
from ..compat.runners import SelectivelyReporting, device_of, force_weights, modules_of
from ..compat.sample_batches import make_batch
from ..compat.task_events import UnrecordedCalls, unrecorded
from ..core import Array, chunks, options
from ..shards.replay import ShardedReplay
from .apex_priorities import Critic, RunPriorities
from .apex_transitions import ApexTransitions
from .collect.runner import MultiAgentRunner, SingleAgentRunner, collect
from .pace import steps_in

Chunks = list[chunks.EpisodeChunk]

HORIZONS = "horizons"
"""Beside the weights that `feed` gets: each module's `n_step` and `gamma`."""


def horizons_of(learner: Any) -> dict[Hashable, tuple[int, float]]:
    configs = {key: learner.config.get_config_for_module(key) for key, _ in learner.module.items()}
    return {key: (options.integer("n_step", c.n_step), c.gamma) for key, c in configs.items()}


def epsilon_of(index: int, count: int) -> float:
    """The epsilon of runner `index` of `count`, counted from 0."""
    return float(0.4 ** (1 + 7 * index / max(1, count - 1)))


class Report(NamedTuple):
    """A runner's answer to `feed`."""

    steps: int = 0
    metrics: dict[str, Any] | None = None
    """None if the runner has not been given the replay, as after a restart."""
    refusal: ValueError | None = None
    """The error with which the replay refused the steps, for the driver to raise."""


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
        self._stored = StoredModules.parse(config.replay_buffer_config)
        self._prioritizes = config.prioritizes_on_runners
        self._sends_episodes = config.holds_episodes
        self._horizons: dict[Hashable, tuple[int, float]] = {}
        self.forget_episodes()

    @unrecorded
    def feed(self, replay: ShardedReplay | None = None, weights: Any = None) -> Report:
        """Sample one rollout fragment, and add its steps to the replay last given."""
        if replay is not None:
            self._replay = replay
        if self._replay is None:
            return Report()
        if weights is not None:
            force_weights(self, weights)  # They may be those of a restored, older checkpoint.
            self._horizons = weights.get(HORIZONS, {})
        critics = {}
        for module_id, module in modules_of(self).items():
            if hasattr(module, "epsilon_schedule"):  # A module added later has its own schedule.
                module.epsilon_schedule = self._epsilon
            if isinstance(module, QNetAPI):  # The rows of a scripted module are of no use.
                settings = *self._horizon_of(module_id), self.config.rescales_values
                critics[module_id] = Critic(module, *settings, torch.device(device_of(self)))
        samples = collect(self)
        found = self._stored.rehomed(read_chunks(samples, self._stored))
        for data in (steps.data for chunk in found for steps in chunk.agents if steps.rows):
            data["rewards"] = _clipped(data["rewards"], self.config.clip_rewards)
        pack = self._as_episodes if self._sends_episodes else self._as_transitions
        packed = pack(found, critics)
        try:
            self._replay.add(packed)
        except ValueError as refusal:  # If it were raised, RLlib would restart us for ever.
            return Report(refusal=refusal)
        return Report(steps_in(samples, self.config), self.get_metrics())

    def forget_episodes(self) -> None:
        """Drop what is kept of unfinished episodes, as when a restore has replaced the run."""
        self._transitions, self._priorities = ApexTransitions(self._horizon_of), RunPriorities()

    def _horizon_of(self, module_id: Hashable) -> tuple[int, float]:
        return self._horizons.get(module_id) or (int(self.config.n_step), self.config.gamma)

    def _as_transitions(self, found: Chunks, critics: dict[Hashable, Critic]) -> MultiAgentBatch:
        batches = {}
        for module_id, rows in self._transitions.of(found).items():
            if module_id in critics:
                if self._prioritizes:
                    rows["weights"] = critics[module_id].of_transitions(rows).astype(np.float32)
                batches[module_id] = make_batch(rows, len(rows["rewards"]))
        return MultiAgentBatch(batches, sum(chunk.steps for chunk in found))

    def _as_episodes(self, found: Chunks, critics: dict[Hashable, Critic]) -> Chunks:
        found = [
            c._replace(agents=[own for own in c.agents if own.group in critics]) for c in found
        ]
        if self._prioritizes:
            self._priorities.add_to(found, critics)
        return found


def _clipped(rewards: Array, clip: bool | float | None) -> Array:
    if clip is True:
        return np.asarray(np.sign(rewards))
    return rewards.clip(-clip, clip) if clip else rewards


class ApexSingleAgentRunner(ApexRunner, SingleAgentRunner):
    """The default runner for a Gymnasium env."""


class ApexMultiAgentRunner(ApexRunner, MultiAgentRunner):
    """The default runner for an env with several agents."""
