"""What all our configs share on the default API stack: their learner, and their modules' specs."""

import dataclasses
import inspect
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, Self

from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.utils.from_config import NotProvided

from ..compat.algorithms import attribute_for, runner_for_output
from ..core import options
from .actions import shift_where_needed
from .collect import runner, sharing
from .collect.adapters import StatePlace
from .learner import OffPolicyLearner, extended
from .model_versions import MODEL_VERSION, NEWEST
from .observations import STATE
from .settings import CheckedConfig

_BY_MODULE = frozenset({
    "_model_config", "actor_lr", "adam_epsilon", "alpha_lr", "burn_in_len", "critic_lr", "double_q",
    "dueling", "epsilon", "gamma", "grad_clip", "grad_clip_by", "initial_alpha",
    "learner_config_dict", "log_gradients", "lr", "n_step", "num_atoms", "target_entropy",
    "target_network_update_freq", "tau", "td_error_loss_fn", "torch_skip_nan_gradients", "twin_q",
    "v_max", "v_min",
})  # fmt: skip


class RunConfig(CheckedConfig):
    """It must come before RLlib's config among the bases."""

    _learner: type[OffPolicyLearner]
    """The default learner class, whose behaviour a user's own is given too."""

    _runners: tuple[type, type] = runner.SingleAgentRunner, runner.MultiAgentRunner
    """The default runner classes, whose behaviour a user's own is given too."""

    trains_one_team = False
    """Whether all agents learn from one reward."""

    _has_agents = False
    """Whether the env was found to have several agents, which may all use the default module."""

    _shared_settings: frozenset[str] = frozenset()
    """The settings that a module may override in our other algorithms, but not in this one."""

    _model_version = 1
    """The version of a config that 0.1 or 0.2 pickled. See `model_versions.py`."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class)
        self._model_version, self._has_agents = NEWEST, False

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Any:
        return super().from_state({"_model_version": RunConfig._model_version} | state)

    def update_from_dict(self, config_dict: Any) -> Self:
        """As RLlib's. The entries of a `model_config` replace those that the config has."""
        given = dict(config_dict)
        if "model_config" in given:
            model = as_dict(given.get("_model_config", self._model_config))
            given["_model_config"] = model | as_dict(given.pop("model_config"))
        return super().update_from_dict(given)

    def environment(self, env: Any = NotProvided, **kwargs: Any) -> Self:
        """As RLlib's. docs/reference/envs.md lists the other kinds of `env` that it takes."""
        if inspect.ismodule(env) or (hasattr(env, "step") and not isinstance(env, type)):
            raise ValueError(f"environment takes a function that makes the env, not {env!r}")
        super().environment(env, **kwargs)
        return self

    def multi_agent(self, **kwargs: Any) -> Self:
        """As RLlib's. A set of `policies` is sorted: their order decides their first weights."""
        if isinstance(kwargs.get("policies"), set):
            kwargs["policies"] = sorted(kwargs["policies"], key=str)
        super().multi_agent(**kwargs)
        return self

    def get_default_learner_class(self) -> Any:
        super().get_default_learner_class()  # Refuses other frameworks than torch.
        return self._learner

    @property
    def learner_class(self) -> Any:
        ours: type = self._learner
        return extended(super().learner_class, ours)

    @property
    def env_runner_cls(self) -> Any:
        """The class that RLlib builds. The config's state has only the user's choice."""
        given = vars(self)["env_runner_cls"]
        if not self.enable_env_runner_and_connector_v2:
            return given
        if given is None and self.output and "output" not in self._ignored_settings():
            given = runner_for_output(self)
        if given is None or given in self._runners:
            return self._runners[self.is_multi_agent]
        return runner.extended(given, *self._runners)

    @env_runner_cls.setter
    def env_runner_cls(self, given: Any) -> None:
        self.__dict__["env_runner_cls"] = given

    @property
    def is_multi_agent(self) -> bool:
        return self._has_agents or bool(super().is_multi_agent)

    @property
    def place_of_state(self) -> StatePlace:
        """Where the runners put an adapted env's `state()`. The networks would see observations."""
        if self.trains_one_team:
            return "observations"
        return "infos" if self.replay_buffer_config.get("state_key") == STATE else None

    @property
    def sums_rewards(self) -> bool:
        """Whether only the sum of the agents' rewards counts, so that the dead's are of use."""
        return False

    @property
    def rescales_values(self) -> bool:
        """Whether the networks' values are rescaled returns."""
        return False

    def with_inputs(self, env: Any) -> Any:
        """A multi-agent `env`, with whatever else the networks are to observe."""
        return env

    def for_its_env(self) -> Any:
        """This config, or a copy with modules for an env's agents if `multi_agent` gave none."""
        mapping, default = self.policy_mapping_fn, self._defaults().policy_mapping_fn
        is_derived = isinstance(mapping, sharing.BySpaces) and (
            set(self.policies) == {DEFAULT_MODULE_ID, *mapping.modules.values()}
        )
        is_given = super().is_multi_agent and not is_derived
        if is_given or not self.enable_env_runner_and_connector_v2:
            return self
        found = sharing.mapping_for(self)
        if found is None and not self._has_agents:
            return self
        config = self.copy(copy_frozen=False)
        vars(config)["_has_agents"] = found is not None
        if is_derived or mapping is default:
            config.multi_agent(
                policies={DEFAULT_MODULE_ID, *(found.modules.values() if found else ())},
                policy_mapping_fn=found or default,
            )
        config.validate()
        config.freeze()
        return config

    def build_module_to_env_connector(self, *args: Any, **kwargs: Any) -> Any:
        pipeline = super().build_module_to_env_connector(*args, **kwargs)
        if self.add_default_connectors_to_module_to_env_pipeline:
            shift_where_needed(pipeline)
        return pipeline

    def get_rl_module_spec(self, *args: Any, **kwargs: Any) -> Any:
        return self._fitted(DEFAULT_MODULE_ID, super().get_rl_module_spec(*args, **kwargs))

    def get_multi_rl_module_spec(self, **kwargs: Any) -> Any:
        spec = super().get_multi_rl_module_spec(**kwargs)
        for module_id, own in spec.rl_module_specs.items():
            spec.rl_module_specs[module_id] = self._fitted(module_id, own)
        return spec

    def with_model_version(self, version: int) -> Any:
        config = self.copy(copy_frozen=False)
        vars(config)["_model_version"] = version
        return config

    def for_added_module(self, module_id: Hashable, spec: Any, overrides: Any) -> Any:
        """`spec` completed as the initial modules' specs are, under the checked `overrides`."""
        self._check_overrides(module_id, overrides or {})
        model = self.model_config | as_dict(spec.model_config)
        return self._fitted(
            module_id, dataclasses.replace(spec, model_config=model), overrides or {}
        )

    def model_overrides(self, module_id: Hashable, overrides: Any = None) -> dict[str, Any]:
        """The entries of `model_config` that a module's overrides change."""
        if overrides is None:
            overrides = self.algorithm_config_overrides_per_module.get(module_id)
        if not overrides:
            return {}
        common, own = self.model_config, self._overridden(overrides).model_config
        return {name: value for name, value in own.items() if value != common.get(name)}

    def refuse(self, problem: str) -> None:
        """Raise for what 0.2 accepted. In one of its checkpoints, which must open, only warn."""
        if self._model_version == NEWEST:
            raise ValueError(problem)
        warnings.warn(problem, stacklevel=2)

    @property
    def _model_config_auto_includes(self) -> dict[str, Any]:
        included: dict[str, Any] = super()._model_config_auto_includes
        return included | {MODEL_VERSION: self._model_version}

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.in_evaluation or not self.enable_rl_module_and_learner:
            return
        self.check_values()
        if self.num_aggregator_actors_per_learner:
            raise ValueError(
                "num_aggregator_actors_per_learner must be 0: replay makes the batches"
            )
        for module_id, overrides in self.algorithm_config_overrides_per_module.items():
            self._check_overrides(module_id, overrides)

    def check_values(self) -> None:
        """Refuse the numbers with which RLlib would train, but not as the settings say."""
        model, alpha = self.model_config, self.get("initial_alpha", 1)
        options.number("training_intensity", self.training_intensity or 0)
        options.integer("burn_in_len", self.get("burn_in_len", 0), 0)
        atoms = options.integer("num_atoms", model.get("num_atoms", 1))
        for name in ("gamma", "tau"):
            if options.number(name, self[name]) > 1:
                self.refuse(f"{name} must be from 0 to 1, got {self[name]}")
        if atoms > 1 and not model["v_min"] < model["v_max"]:
            self.refuse(f"v_min must be less than v_max={model['v_max']}")
        if not alpha > 0:
            self.refuse(f"initial_alpha must be above 0, got {alpha}")

    def _check_overrides(self, module_id: Hashable, overrides: Mapping[str, Any]) -> None:
        """A name that is none of our settings passes if a user's learner may read it."""
        ours = self._known_settings() - (_BY_MODULE - self._shared_settings)
        ours |= {name.lstrip("_") for name in ours}
        if names := [name for name in overrides if attribute_for(self, name) in ours]:
            self.refuse(
                f"The module {module_id!r} cannot override {names}: under {type(self).__name__} "
                "they hold for the whole run"
            )
        elif overrides:
            self._overridden(overrides).check_values()
        if self.learner_class is self._learner:
            for name, advice in self._ignored_settings().items():
                if name in overrides:
                    self._warn_of_ignored(name, advice)
            known = {name.lstrip("_") for name in vars(self)}
            options.warn_of_unknown(
                f"The module {module_id!r}", [name.lstrip("_") for name in overrides], known
            )

    def _overridden(self, overrides: Mapping[str, Any]) -> Any:
        return self.copy(copy_frozen=False).update_from_dict(dict(overrides))

    def _fitted(self, module_id: Hashable, spec: Any, overrides: Any = None) -> Any:
        model = dict(spec.model_config)
        model[MODEL_VERSION] = min(model[MODEL_VERSION], self._model_version)
        if self._model_version > 1:
            model |= self.model_overrides(module_id, overrides)
        if model.get("use_lstm"):  # A dict need not have it, unlike a DefaultModelConfig.
            model.setdefault("max_seq_len", DefaultModelConfig.max_seq_len)
        return dataclasses.replace(spec, model_config=model)


def as_dict(model_config: Any) -> dict[str, Any]:
    is_plain = model_config is None or isinstance(model_config, Mapping)
    return dict(model_config or {}) if is_plain else dataclasses.asdict(model_config)
