"""What our DQN and SAC add to RLlib's."""

import functools
from typing import Any

from ray.rllib.algorithms.dqn.dqn import calculate_rr_weights
from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID
from ray.rllib.utils import metrics as names
from ray.rllib.utils.from_config import from_config

from ..batches.uniform import MultiAgentReplayBuffer
from ..compat.algorithms import is_recurrent, sample_runners
from ..compat.buffer_types import buffer_class
from ..compat.frame_stacking import frames_left_to_replay, unstacked
from ..compat.learners import (
    ask_learner,
    batch_arguments,
    can_skip_connector,
    episode_arguments,
    module_spaces,
    take_td_errors,
    trained_policies,
)
from ..compat.metrics import keep_only
from ..core import backend_of, options, subclasses
from ..episodes.prioritized import MultiAgentPrioritizedEpisodeReplayBuffer
from ..episodes.uniform import MultiAgentEpisodeReplayBuffer
from .checkpoints import ReplayInCheckpoints
from .demonstrations import fitted
from .league import League
from .reporting import report_replay
from .settings import ReplayChanges

_BETA = ("beta", "prioritized_replay_beta")


class OffPolicy(ReplayInCheckpoints, League):
    """Builds the buffer, runs the training step on it, and reports its statistics.

    It must come before RLlib's algorithm among the bases. On the old API stack, and with a buffer
    that is not this package's, the training step is RLlib's.
    """

    def setup(self, config: Any) -> None:
        super().setup(config)
        self._fit_replay_to_modules()

    def _fit_replay_to_modules(self) -> None:
        """RLlib builds the buffer before it knows the spaces, which demonstrations need."""
        source = self.config.replay_buffer_config.get("demonstrations")
        if source is not None and isinstance(
            self.local_replay_buffer, MultiAgentEpisodeReplayBuffer
        ):
            spaces = {
                module: (unstacked(seen, self._stacked_frames), actions)
                for module, (seen, actions) in ask_learner(
                    self.learner_group, module_spaces
                ).items()
            }
            fit = functools.partial(fitted, spaces, self.config.normalize_actions)
            backend_of(self.local_replay_buffer).demonstrate(source, fit)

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
            with backend_of(buffer).sampling_only(trained_policies(self.env_runner)):
                return super().training_step()
        if not isinstance(buffer, MultiAgentEpisodeReplayBuffer):
            return super().training_step()
        rollouts, updates = calculate_rr_weights(self.config)
        for _ in range(rollouts):
            self._collect()
        sampled = {
            key: self.metrics.peek((names.ENV_RUNNER_RESULTS, key), default=default)
            for key, default in [
                (names.NUM_ENV_STEPS_SAMPLED_LIFETIME, 0),
                (names.NUM_AGENT_STEPS_SAMPLED_LIFETIME, {}),
            ]
        }
        steps, agent_steps = sampled.values()
        if self.config.count_steps_by == "agent_steps":
            steps = sum(agent_steps.values())
        if steps < self.config.num_steps_sampled_before_learning_starts:
            return None
        # Other modules' rows stay until they are evicted, but the learner has no use for them.
        held = buffer.get_module_ids()
        if not (modules := [module for module in self._trained_modules() if module in held]):
            return None
        for _ in range(updates):
            self._learn(modules, sampled)
        with self._timed(names.SYNCH_WORKER_WEIGHTS_TIMER):
            self._send_weights()
        return None

    @functools.cached_property
    def _takes_columns(self) -> bool:
        """Whether the learner can take `sample_batch`'s columns instead of `sample`'s episodes."""
        if is_recurrent(self) or subclasses.overrides(type(self.local_replay_buffer), "sample"):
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
        else:  # RLlib would put the weights into Ray's object store, for nobody.
            self.env_runner.set_state(self._learner_weights())

    def _timed(self, timer: str) -> Any:
        return self.metrics.log_time((names.TIMERS, timer))

    def _collect(self) -> None:
        with self._timed(names.ENV_RUNNER_SAMPLING_TIMER):
            episodes, results = sample_runners(self)
        self.metrics.aggregate(results, key=names.ENV_RUNNER_RESULTS)
        with self._timed(names.REPLAY_BUFFER_ADD_DATA_TIMER):
            self.local_replay_buffer.add(episodes)

    def _learn(self, modules: list[Any], sampled: dict[str, Any]) -> None:
        """One update of `modules` from replay."""
        buffer = self.local_replay_buffer
        with (
            self._timed(names.REPLAY_BUFFER_SAMPLE_TIMER),
            backend_of(buffer).sampling_for_learner(modules, self._stacked_frames),
        ):
            if self._takes_columns:
                batch = buffer.sample_batch(**self._sample_arguments())
                batch.count = batch.agent_steps()  # As the learner counts episodes.
                for rows in batch.policy_batches.values():
                    del rows["batch_indexes"]
                data = batch_arguments(self.learner_group, batch)
            else:
                data = episode_arguments(
                    self.learner_group, buffer.sample(**self._sample_arguments())
                )
        errors = self._update_learners(data, sampled) if data else {}
        if isinstance(buffer, MultiAgentPrioritizedEpisodeReplayBuffer):
            with self._timed(names.REPLAY_BUFFER_UPDATE_PRIOS_TIMER):
                for module, values in errors.items():
                    buffer.update_priorities(values, module)

    def _update_learners(self, data: dict[str, Any], sampled: dict[str, Any]) -> dict[Any, Any]:
        """Train on `data`, the arguments of the learner group's `update`. Returns the TD errors."""
        with self._timed(names.LEARNER_UPDATE_TIMER):
            results = self.learner_group.update(timesteps=sampled, **data)
            errors = take_td_errors(results)
            self.metrics.aggregate(results, key=names.LEARNER_RESULTS)
        return errors

    def _beta(self) -> Any:
        """As in RLlib, a callback may anneal beta by changing the config."""
        betas = map(self.config.replay_buffer_config.get, _BETA)
        return next((beta for beta in betas if beta is not None), None)

    def _sample_arguments(self) -> dict[str, Any]:
        """The keywords that RLlib passes, which a subclass's `sample` may have spelled out."""
        config, recurrent = self.config, is_recurrent(self)
        return {
            "num_items": config.total_train_batch_size,
            "n_step": config.n_step,
            "batch_length_T": config.model_config.get("max_seq_len", 0) if recurrent else 0,
            "lookback": int(recurrent),
            "min_batch_length_T": getattr(config, "burn_in_len", 0) if recurrent else 0,
            "gamma": config.gamma,
            "beta": self._beta(),
            "sample_episodes": True,
        }
