"""What our DQN and SAC add to RLlib's."""

import functools
import logging
from collections.abc import Callable, Hashable
from typing import Any

from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID, MultiAgentBatch
from ray.rllib.utils import metrics as names
from ray.rllib.utils.from_config import from_config

from ..batches.uniform import MultiAgentReplayBuffer
from ..compat.algorithms import env_to_module_pieces
from ..compat.buffer_types import buffer_class
from ..compat.frame_stacking import frames_left_to_replay, unstacked
from ..compat.learners import (
    ask_learner,
    batch_arguments,
    can_skip_connector,
    episode_arguments,
    module_spaces,
    trained_policies,
)
from ..compat.metrics import aggregate_runners, detached, keep_only
from ..compat.runners import force_weights, modules_of, set_weights_number
from ..core import Query, backend_of, chunks, options, subclasses
from ..episodes.prioritized import MultiAgentPrioritizedEpisodeReplayBuffer
from ..episodes.uniform import MultiAgentEpisodeReplayBuffer
from .collect.runner import collect
from .connector_checks import spoiled_demonstrations
from .demonstrations import fitted
from .draws import LearnerSampler
from .pace import steps_in
from .reporting import report_replay
from .run import Run
from .settings import ReplayChanges
from .weights import Follower, followers

logger = logging.getLogger(__name__)

_BETA = ("beta", "prioritized_replay_beta")


class OffPolicy(Run):
    """Builds the buffer, runs the training step on it, and reports its statistics.

    It must come before RLlib's algorithm among the bases. On the old API stack, and with a buffer
    that is not this package's, the training step is RLlib's.
    """

    _has_own_demonstrations = False
    _missing_demonstrations: Exception | None = None

    def _prepare(self) -> None:
        super()._prepare()
        buffer, given = self.local_replay_buffer, self.config.replay_buffer_config
        source = given.get("demonstrations")
        if source is not None and isinstance(buffer, MultiAgentEpisodeReplayBuffer):
            self._demonstrate(source)

    def _demonstrate(self, source: Any) -> None:
        """RLlib builds the buffer before it knows the spaces, which demonstrations need."""
        for problem in spoiled_demonstrations(env_to_module_pieces(self)):
            self.config.refuse(problem)
        spaces = {
            module: (unstacked(seen, self._stacked_frames), actions)
            for module, (seen, actions) in ask_learner(self.learner_group, module_spaces).items()
        }
        fit = functools.partial(fitted, spaces, self.config.normalize_actions)
        try:
            backend_of(self.local_replay_buffer).demonstrate(source, fit)
            self._has_own_demonstrations = True
        except FileNotFoundError as error:  # A checkpoint may yet bring them.
            self._missing_demonstrations = error
            logger.warning("%s. Training needs a checkpoint that has the demonstrations.", error)
        except ValueError as error:
            self._missing_demonstrations = error
            self.config.refuse(str(error))

    def _restore_replay(self, restore: Callable[[Any], None]) -> bool:
        if not self._has_own_demonstrations:
            return super()._restore_replay(restore)
        with backend_of(self.local_replay_buffer).keeping_demonstrations():
            return super()._restore_replay(restore)

    def _build_replay(self, config: Any, **derived: Any) -> Any:
        """`derived` are options that follow from something other than the config."""
        given = dict(config["replay_buffer_config"])
        self._replay_changes = ReplayChanges(given)
        if options.flag("no_local_replay_buffer", given.get("no_local_replay_buffer") or False):
            return None
        kind = buffer_class(given.pop("type"))
        if issubclass(kind, MultiAgentEpisodeReplayBuffer):
            given.pop("demonstrations", None)
            if given.get("num_learners") is None:
                given["num_learners"] = max(1, config.num_learners or 1)
        if not issubclass(kind, MultiAgentReplayBuffer):
            window = "metrics_num_episodes_for_smoothing"
            given.setdefault(window, config[window])
        elif given.get("min_sample_size") is None:
            # RLlib asks for `total_train_batch_size` rows and learns on `train_batch_size`.
            given["min_sample_size"] = max(config.train_batch_size, config.total_train_batch_size)
        return from_config(kind, given | derived)

    def step(self) -> dict[str, Any]:
        followed = _BETA if self.config.enable_env_runner_and_connector_v2 else ()
        self._replay_changes.warn(self.config.replay_buffer_config, followed)
        self.__dict__.pop("_takes_columns", None)  # A callback may have changed the connector.
        results: dict[str, Any] = super().step()
        buffer = self.local_replay_buffer
        if isinstance(buffer, MultiAgentReplayBuffer | MultiAgentEpisodeReplayBuffer):
            report_replay(results, buffer.stats(debug=True))
        return results

    def _finish_iteration(self, results: dict[str, Any]) -> None:
        if isinstance(self.local_replay_buffer, MultiAgentEpisodeReplayBuffer):
            # Replay metrics cost more than a sample does, so they are read once an iteration.
            key, figures = names.REPLAY_BUFFER_RESULTS, self.local_replay_buffer.get_metrics()
            self.metrics.aggregate([figures], key=key)
            named = {name for own in figures.values() if isinstance(own, dict) for name in own}
            keep_only(self.metrics.stats[key], named)
            results[key] = self.metrics.peek(key)

    def remove_policy(self, policy_id: Any = DEFAULT_POLICY_ID, **kwargs: Any) -> None:
        super().remove_policy(policy_id, **kwargs)
        if isinstance(self.local_replay_buffer, MultiAgentReplayBuffer):
            backend_of(self.local_replay_buffer).discard(policy_id)

    def training_step(self) -> Any:
        buffer = self.local_replay_buffer
        if isinstance(buffer, MultiAgentReplayBuffer):
            with backend_of(buffer).for_learner(Query(trained_policies(self.env_runner))):
                return super().training_step()
        if not isinstance(buffer, MultiAgentEpisodeReplayBuffer):
            return super().training_step()
        if self._missing_demonstrations and backend_of(buffer).demonstrations is None:
            raise self._missing_demonstrations
        for cache in ("_modules_to_train", "_followers"):  # A user may have changed anything.
            self.__dict__.pop(cache, None)
        self._run_rounds()
        return None

    def _round(self) -> None:
        self._collect()
        if self._pace.may_train:
            self._train()

    def _collect(self) -> None:
        """Add one rollout fragment of every runner to replay."""
        runners, buffer = self.env_runner_group, self.local_replay_buffer
        obstacle = "the buffer's own add" if subclasses.overrides(type(buffer), "add") else None
        with self._timed(names.ENV_RUNNER_SAMPLING_TIMER):
            if runners.num_remote_env_runners():
                samples = self._collect_remotely(obstacle)
            else:
                samples = collect(self.env_runner, self._env_steps, obstacle)
                self._unreported.sampled += sum(each.env_steps() for each in samples)
                # A user's callbacks or learner may count on a report for each round.
                is_collected = samples and isinstance(samples[0], chunks.EpisodeChunk)
                if not (is_collected and self._lean_learner):
                    self._report_local_runner()
        with self._timed(names.REPLAY_BUFFER_ADD_DATA_TIMER):
            buffer.add(samples)
        self._count_sampled(steps_in(samples, self.config))

    def _collect_remotely(self, obstacle: str | None) -> list[Any]:
        answers = self.env_runner_group.foreach_env_runner(
            functools.partial(_sample, steps=self._env_steps, obstacle=obstacle),
            local_env_runner=False,
            timeout_seconds=self.config.sample_timeout_s,
        )
        if not answers:
            logger.warning("No env runner has sampled. If they are slow, raise sample_timeout_s.")
        aggregate_runners(self.metrics, [results for _, results in answers])
        return [each for own, _ in answers for each in own]

    def _report_local_runner(self) -> None:
        aggregate_runners(self.metrics, [detached(self.env_runner.get_metrics())])
        self._unreported.sampled = 0

    def _report(self) -> None:
        if self._unreported.sampled:
            self._report_local_runner()
        super()._report()

    @functools.cached_property
    def _modules_to_train(self) -> list[Hashable]:
        return self._trained_modules()

    def _train(self) -> None:
        """Make the updates that are due. Without a `training_intensity`, that is one."""
        # Other modules' rows stay until they are evicted, but the learner has no use for them.
        held, pace = self.local_replay_buffer.get_module_ids(), self._pace
        modules = [module for module in self._modules_to_train if module in held]
        while pace.may_train:
            steps = self._learn(modules) if modules else None
            pace.count_trained(steps or self.config.total_train_batch_size)
            if not pace.intensity:
                break
        with self._timed(names.SYNCH_WORKER_WEIGHTS_TIMER):
            self._send_weights()

    @functools.cached_property
    def _takes_columns(self) -> bool:
        """Whether the learner can take `sample_batch`'s columns instead of `sample`'s episodes."""
        if subclasses.overrides(type(self.local_replay_buffer), "sample"):
            return False
        return ask_learner(self.learner_group, can_skip_connector)

    @functools.cached_property
    def _stacked_frames(self) -> int:
        return ask_learner(self.learner_group, frames_left_to_replay)

    def _send_weights(self) -> None:
        runners = self.env_runner_group
        if runners.num_remote_env_runners():
            runners.sync_weights(
                from_worker_or_learner_group=self.learner_group, inference_only=True
            )
        elif self._followers is None:  # RLlib would put them into Ray's object store, for nobody.
            force_weights(self.env_runner, self._learner_weights())
        else:
            for follower in self._followers:
                follower.follow()
            set_weights_number(self.env_runner, self._lean_learner.num_updates)

    @functools.cached_property
    def _followers(self) -> list[Follower] | None:
        """What copies the learner's weights straight to the local runner, if that can be done."""
        learner = self._lean_learner
        is_ours = subclasses.is_own(type(self.env_runner))
        return (
            followers(modules_of(self.env_runner), learner.module) if learner and is_ours else None
        )

    def _learn(self, modules: list[Hashable]) -> int | None:
        """One update of `modules` from replay. It returns its steps if no setting fixes them."""
        buffer = self.local_replay_buffer
        with self._timed(names.REPLAY_BUFFER_SAMPLE_TIMER):
            if self._takes_columns:
                data = batch_arguments(self.learner_group, self._sample_columns(modules))
            else:
                data = episode_arguments(self.learner_group, self._sampler(modules).episodes())
        errors = self._update_learners(data, self._timesteps()) if data else {}
        if isinstance(buffer, MultiAgentPrioritizedEpisodeReplayBuffer):
            with self._timed(names.REPLAY_BUFFER_UPDATE_PRIOS_TIMER):
                for module, values in errors.items():
                    buffer.update_priorities(values, module)
        return None

    def _sampler(self, modules: list[Hashable]) -> LearnerSampler:
        draws, buffer = {own: self._draws[own] for own in modules}, self.local_replay_buffer
        return LearnerSampler(buffer, draws, self.config, self._beta(), self._stacked_frames)

    def _sample_columns(self, modules: list[Hashable]) -> MultiAgentBatch:
        batches = self._sampler(modules).columns()
        for rows in batches.values():
            del rows["batch_indexes"]
        return MultiAgentBatch(batches, sum(map(len, batches.values())))  # As episodes are counted.

    def _beta(self) -> Any:
        """As in RLlib, a callback may anneal beta by changing the config."""
        betas = map(self.config.replay_buffer_config.get, _BETA)
        return self._beta_now(next((beta for beta in betas if beta is not None), None))


def _sample(runner: Any, steps: int, obstacle: str | None) -> tuple[list[Any], dict[str, Any]]:
    return collect(runner, steps, obstacle), runner.get_metrics()
