"""The private steps and attributes of RLlib's algorithms and configs that ours depend on."""

import contextlib
from typing import Any, cast

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import COMPONENT_ENV_TO_MODULE_CONNECTOR, COMPONENT_MODULE_TO_ENV_CONNECTOR

# How the names of a Tune `Trainable`'s own attributes start.
_OF_THE_TRIAL = (
    "_episodes_total", "_iteration", "_logdir", "_result_logger", "_stderr_", "_stdout_",
    "_time_since_", "_time_total", "_timesteps_since_", "_timesteps_total", "_trial_info",
)  # fmt: skip


class AlgorithmHooks(Algorithm):
    """Overrides private methods of RLlib's `Algorithm`, to give subclasses stable hooks."""

    def _build_replay(self, config: Any) -> Any:
        """The algorithm's `local_replay_buffer`."""
        raise NotImplementedError

    def _finish_iteration(self, results: dict[str, Any]) -> None:
        """Add to the `results` of an iteration's training steps, before they are compiled."""

    def _evaluating(self) -> contextlib.AbstractContextManager[None]:
        """Wraps RLlib's own sampling for an evaluation, which only counts the episodes' steps."""
        raise NotImplementedError

    def _evaluate_on_local_env_runner(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super()._evaluate_on_local_env_runner(*args, **kwargs)

    def _evaluate_with_fixed_duration(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super()._evaluate_with_fixed_duration(*args, **kwargs)

    def _evaluate_with_auto_duration(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super()._evaluate_with_auto_duration(*args, **kwargs)

    @staticmethod
    def _get_env_id_and_creator(env: Any, config: Any) -> Any:
        """RLlib refuses a function. The default stack's runners never use the creator."""
        is_function = callable(env) and not isinstance(env, type)
        if is_function and config.enable_env_runner_and_connector_v2:
            return getattr(env, "__name__", "env"), lambda env_config: env(**env_config)
        return Algorithm._get_env_id_and_creator(env, config)

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> Any:
        return self._build_replay(config)

    def _run_one_training_iteration(self) -> Any:
        results, context = super()._run_one_training_iteration()
        self._finish_iteration(results)
        return results, context


def wants_component(algorithm: Any, name: str, components: Any, not_components: Any) -> bool:
    """Whether those arguments of `get_state` ask for the component `name`."""
    return bool(algorithm._check_component(name, components, not_components))


def connectors_of(algorithm: Any) -> dict[str, Any]:
    """The driver's env-to-module and module-to-env pipelines, named as in a runner's state."""
    pipelines = algorithm.env_to_module_connector, algorithm.module_to_env_connector
    if (runner := algorithm.env_runner) is not None:
        pipelines = getattr(runner, "_env_to_module", None), getattr(runner, "_module_to_env", None)
    names = COMPONENT_ENV_TO_MODULE_CONNECTOR, COMPONENT_MODULE_TO_ENV_CONNECTOR
    return {name: own for name, own in zip(names, pipelines, strict=True) if own is not None}


def env_to_module_pieces(algorithm: Any) -> list[Any]:
    """Empty for a user's runner class that has no connectors."""
    pipeline = connectors_of(algorithm).get(COMPONENT_ENV_TO_MODULE_CONNECTOR)
    return [] if pipeline is None else list(pipeline.connectors)


def rebuild(algorithm: Any, config: Any) -> None:
    """Make `algorithm` a new one for `config`. It keeps only what Tune has set up for its trial."""
    kept = {name: own for name, own in vars(algorithm).items() if name.startswith(_OF_THE_TRIAL)}
    arguments = {"storage": algorithm._storage}
    if "_result_logger" in kept:  # Ray 2.49 would start another logger.
        arguments["logger_creator"] = lambda _: kept["_result_logger"]
    if hasattr(algorithm, "_monitor"):  # It is missing until `setup` has returned.
        algorithm._monitor.stop()
    algorithm.cleanup()
    vars(algorithm).clear()
    algorithm.__init__(config=config, **arguments)
    vars(algorithm).update(kept)


def runner_for_output(config: Any) -> type:
    """The runner class that RLlib chooses for a config with an `output`."""
    from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner  # It is slow.

    if config.is_multi_agent:
        raise ValueError("RLlib cannot record the episodes of several agents; leave output unset")
    return cast(type, OfflineSingleAgentEnvRunner)


def is_frozen(config: Any) -> bool:
    return bool(config._is_frozen)


def replace_mapping(config: Any, mapping: Any) -> None:
    """Change the agent-to-module mapping of a frozen config, as RLlib's `add_module` does."""
    config._is_frozen = False
    config.multi_agent(policy_mapping_fn=mapping).freeze()


def changes_learner_pipeline(config: Any) -> bool:
    return bool(config._learner_connector or not config.add_default_connectors_to_learner_pipeline)


def attribute_for(config: Any, key: str) -> str:
    """The attribute of `config` that a key of a config dict sets."""
    return str(config._translate_special_keys(key, warn_deprecated=False))
