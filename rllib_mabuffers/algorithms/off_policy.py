"""What our DQN and SAC add to RLlib's."""

import functools
from typing import Any

from ray.rllib.algorithms.dqn.dqn import calculate_rr_weights
from ray.rllib.execution.rollout_ops import synchronous_parallel_sample
from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID
from ray.rllib.utils import metrics as names
from ray.rllib.utils.from_config import from_config

from ..batches.uniform import MultiAgentReplayBuffer
from ..compat.buffer_types import buffer_class
from ..compat.learners import (
    ask_learner,
    batch_arguments,
    can_skip_connector,
    take_td_errors,
    trained_policies,
)
from ..compat.metrics import keep_only
from ..core.common.options import flag
from ..episodes.prioritized import MultiAgentPrioritizedEpisodeReplayBuffer
from ..episodes.uniform import MultiAgentEpisodeReplayBuffer
from .checkpoints import ReplayInCheckpoints
from .league import League
from .reporting import report_replay
from .settings import ReplayChanges

_BETA = ("beta", "prioritized_replay_beta")


class OffPolicy(ReplayInCheckpoints, League):
    """Goes before RLlib's algorithm among the bases."""

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> Any:
        options = dict(config["replay_buffer_config"])
        self._replay_changes = ReplayChanges(options)
        if flag("no_local_replay_buffer", options.get("no_local_replay_buffer") or False):
            return None
        kind = buffer_class(options.pop("type"))
        if not issubclass(kind, MultiAgentReplayBuffer):
            window = "metrics_num_episodes_for_smoothing"
            options.setdefault(window, config[window])
        elif options.get("min_sample_size") is None:
            # RLlib asks for `total_train_batch_size` rows and learns on `train_batch_size`.
            options["min_sample_size"] = max(config.train_batch_size, config.total_train_batch_size)
        return from_config(kind, options)

    def step(self) -> dict[str, Any]:
        followed = _BETA if self.config.enable_env_runner_and_connector_v2 else ()
        self._replay_changes.warn(self.config.replay_buffer_config, followed)
        self.__dict__.pop("_takes_columns", None)  # A callback may have changed the connector.
        results: dict[str, Any] = super().step()
        buffer = self.local_replay_buffer
        if isinstance(buffer, MultiAgentReplayBuffer | MultiAgentEpisodeReplayBuffer):
            report_replay(results, buffer.stats(debug=True))
        return results

    def _run_one_training_iteration(self) -> Any:
        results, context = super()._run_one_training_iteration()
        if isinstance(self.local_replay_buffer, MultiAgentEpisodeReplayBuffer):
            # Once an iteration is enough: they cost more than a sample does.
            key, figures = names.REPLAY_BUFFER_RESULTS, self.local_replay_buffer.get_metrics()
            self.metrics.aggregate([figures], key=key)
            named = {name for own in figures.values() if isinstance(own, dict) for name in own}
            keep_only(self.metrics.stats[key], named)
            results[key] = self.metrics.peek(key)
        return results, context

    def remove_policy(self, policy_id: Any = DEFAULT_POLICY_ID, **kwargs: Any) -> None:
        super().remove_policy(policy_id, **kwargs)
        if isinstance(self.local_replay_buffer, MultiAgentReplayBuffer):
            self.local_replay_buffer._discard(policy_id)

    def training_step(self) -> Any:
        buffer = self.local_replay_buffer
        if isinstance(buffer, MultiAgentReplayBuffer):
            with buffer._drawing_for(trained_policies(self.env_runner)):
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
            self.env_runner_group.sync_weights(
                from_worker_or_learner_group=self.learner_group, inference_only=True
            )
        return None

    @functools.cached_property
    def _takes_columns(self) -> bool:
        return not self._module_is_stateful and ask_learner(self.learner_group, can_skip_connector)

    def _timed(self, timer: str) -> Any:
        return self.metrics.log_time((names.TIMERS, timer))

    def _collect(self) -> None:
        with self._timed(names.ENV_RUNNER_SAMPLING_TIMER):
            episodes, results = synchronous_parallel_sample(
                worker_set=self.env_runner_group,
                sample_timeout_s=self.config.sample_timeout_s,
                _uses_new_env_runners=True,
                _return_metrics=True,
            )
        self.metrics.aggregate(results, key=names.ENV_RUNNER_RESULTS)
        with self._timed(names.REPLAY_BUFFER_ADD_DATA_TIMER):
            self.local_replay_buffer.add(episodes)

    def _learn(self, modules: list[Any], sampled: dict[str, Any]) -> None:
        """One update of `modules` from replay."""
        config, buffer = self.config, self.local_replay_buffer
        request = {"n_step": config.n_step, "gamma": config.gamma, "batch_length_T": 0}
        request["modules_to_sample"] = modules
        # As in RLlib, a callback may anneal beta by changing the config.
        betas = map(config.replay_buffer_config.get, _BETA)
        request["beta"] = next((beta for beta in betas if beta is not None), None)
        if self._module_is_stateful:
            request["batch_length_T"] = config.model_config.get("max_seq_len", 0)
            request |= {"lookback": 1, "min_batch_length_T": getattr(config, "burn_in_len", 0)}
        with self._timed(names.REPLAY_BUFFER_SAMPLE_TIMER):
            if not self._takes_columns:
                ids, data = (
                    None,
                    {"episodes": buffer.sample(config.total_train_batch_size, **request)},
                )
            else:
                batch = buffer.sample_batch(config.total_train_batch_size, **request)
                batch.count = batch.agent_steps()  # As the learner counts episodes.
                ids = {m: rows.pop("batch_indexes") for m, rows in batch.policy_batches.items()}
                data = batch_arguments(self.learner_group, batch)
        with self._timed(names.LEARNER_UPDATE_TIMER):
            results = self.learner_group.update(timesteps=sampled, **data)
            errors = take_td_errors(results)
            self.metrics.aggregate(results, key=names.LEARNER_RESULTS)
        if isinstance(buffer, MultiAgentPrioritizedEpisodeReplayBuffer):
            with self._timed(names.REPLAY_BUFFER_UPDATE_PRIOS_TIMER):
                if ids is None:
                    for module, values in errors.items():
                        buffer.update_priorities(values, module)
                else:
                    buffer.update_priorities({m: (ids[m], values) for m, values in errors.items()})
