"""The private steps and attributes of RLlib's algorithms and configs that ours depend on."""

from collections.abc import Callable
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.execution.rollout_ops import synchronous_parallel_sample


class AlgorithmHooks(Algorithm):
    """Overrides two private methods of RLlib's `Algorithm`, to give subclasses stable hooks."""

    def _build_replay(self, config: Any) -> Any:
        """The algorithm's `local_replay_buffer`."""
        raise NotImplementedError

    def _finish_iteration(self, results: dict[str, Any]) -> None:
        """Add to the `results` of an iteration's training steps, before they are compiled."""

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> Any:
        return self._build_replay(config)

    def _run_one_training_iteration(self) -> Any:
        results, context = super()._run_one_training_iteration()
        self._finish_iteration(results)
        return results, context


def is_recurrent(algorithm: Any) -> bool:
    return bool(algorithm._module_is_stateful)


def wants_component(algorithm: Any, name: str, components: Any, not_components: Any) -> bool:
    """Whether those arguments of `get_state` ask for the component `name`."""
    return bool(algorithm._check_component(name, components, not_components))


def sample_runners(algorithm: Any) -> tuple[list[Any], list[dict[str, Any]]]:
    """The episodes and the metrics of one round of all runners."""
    episodes, metrics = synchronous_parallel_sample(
        worker_set=algorithm.env_runner_group,
        sample_timeout_s=algorithm.config.sample_timeout_s,
        _uses_new_env_runners=True,
        _return_metrics=True,
    )
    return episodes, metrics


def is_frozen(config: Any) -> bool:
    return bool(config._is_frozen)


def replace_mapping(config: Any, mapping: Any) -> None:
    """Change the agent-to-module mapping of a frozen config, as RLlib's `add_module` does."""
    config._is_frozen = False
    config.multi_agent(policy_mapping_fn=mapping).freeze()


def changes_learner_pipeline(config: Any) -> bool:
    return bool(config._learner_connector or not config.add_default_connectors_to_learner_pipeline)


def uses_lstm(config: Any) -> bool:
    """Whether the user's model config, a dict or a `DefaultModelConfig`, asks for an LSTM."""
    given = config._model_config
    return bool(given.get("use_lstm") if isinstance(given, dict) else given.use_lstm)


def extend_learner_class(config: Any, extend: Callable[[Any], Any]) -> None:
    """Replace the learner class that the user has given, if any, with `extend` of it."""
    if config._learner_class is not None:
        config._learner_class = extend(config._learner_class)


def attribute_for(config: Any, key: str) -> str:
    """The attribute of `config` that a key of a config dict sets."""
    return str(config._translate_special_keys(key, warn_deprecated=False))
