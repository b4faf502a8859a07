"""Modules that are added, frozen and removed while an algorithm runs."""

import functools
import warnings
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from pyarrow import fs
from ray import cloudpickle
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import COMPONENT_LEARNER, COMPONENT_LEARNER_GROUP, COMPONENT_RL_MODULE
from ray.rllib.utils.metrics import LEARNER_RESULTS, WEIGHTS_SEQ_NO

from ..plugin.learners import trained_modules
from .checkpoints import locate

_COMPONENT = "league"
_MODULES = f"{COMPONENT_LEARNER_GROUP}/{COMPONENT_LEARNER}/{COMPONENT_RL_MODULE}"
_NEW_MAPPING, _NEW_TRAINED = "new_agent_to_module_mapping_fn", "new_should_module_be_updated"


@dataclass
class _Changes:
    """What calls of `add_module` and `remove_module` have made of the config."""

    added: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    """Each module's arguments, as in `removed`."""
    removed: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    mapping: Any = None
    evaluation_mapping: Any = None

    def note_mapping(self, arguments: dict[str, Any], evaluation_flag: str) -> dict[str, Any]:
        """Take a call's mapping. Returns its arguments, less those that later calls replace."""
        if (mapping := arguments.get(_NEW_MAPPING)) is not None:
            self.mapping = mapping
            if arguments.get(evaluation_flag, True):
                self.evaluation_mapping = mapping
        return {k: v for k, v in arguments.items() if k not in (_NEW_MAPPING, _NEW_TRAINED)}


class League(Algorithm):
    """Keeps changes to the modules in states and checkpoints, and the runners in step with them.

    Tune restores a trial into an algorithm that it builds from the first config, and Ray restarts
    a runner with that config too. RLlib alone would lose the league in both cases.
    """

    @functools.cached_property
    def _changes(self) -> _Changes:
        return _Changes()

    def add_module(self, module_id: Any, module_spec: Any, **kwargs: Any) -> Any:
        spec = super().add_module(module_id, module_spec, **kwargs)
        arguments = self._changes.note_mapping(kwargs, "add_to_eval_env_runners")
        self._changes.added[module_id] = arguments | {"module_spec": module_spec}
        self._modules_changed()
        return spec

    def remove_module(self, module_id: Any, **kwargs: Any) -> Any:
        spec = super().remove_module(module_id, **kwargs)
        arguments = self._changes.note_mapping(kwargs, "remove_from_eval_env_runners")
        if self._changes.added.pop(module_id, None) is None:
            self._changes.removed[module_id] = arguments
        self.metrics.stats.get(LEARNER_RESULTS, {}).pop(module_id, None)
        self._modules_changed()
        return spec

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        restored = list(super().restore_env_runners(env_runner_group))
        if restored:
            self._send_mapping(env_runner_group)
        return restored

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state(
            components, not_components=not_components, **kwargs
        )
        changed = any(vars(self._changes).values())
        if changed and self._check_component(_COMPONENT, components, not_components):
            state[_COMPONENT] = cloudpickle.dumps(vars(self._changes))
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        if _COMPONENT in state:
            self._redo(_Changes(**cloudpickle.loads(state[_COMPONENT])))
        super().set_state(state)
        if learner := state.get(COMPONENT_LEARNER_GROUP, {}).get(COMPONENT_LEARNER):
            self._warn_of_missing(learner.get(COMPONENT_RL_MODULE, ()))
            self._modules_changed()

    def restore_from_path(self, path: Any, *args: Any, **kwargs: Any) -> None:
        added = dict(self._changes.added)
        super().restore_from_path(path, *args, **kwargs)
        if self._changes.added.keys() - added.keys():
            # RLlib restores the learners before it calls `set_state`, which added these modules.
            super().restore_from_path(path, *args, **kwargs)
        if kwargs.get("component") is None:
            filesystem, modules = locate(path, kwargs.get("filesystem"), _MODULES)
            found = filesystem.get_file_info(fs.FileSelector(modules, allow_not_found=True))
            self._warn_of_missing(f.base_name for f in found if f.type == fs.FileType.Directory)
        self._modules_changed()

    def _trained_modules(self) -> list[Hashable]:
        """The learners know best: restoring, for one, tells them and not the config."""
        group = self.learner_group
        if group.is_local:
            return trained_modules(group._learner)
        answers: list[list[Hashable]] = group._get_results(group.foreach_learner(trained_modules))
        return answers[0]

    def _learner_weights(self) -> dict[str, Any]:
        part = f"{COMPONENT_LEARNER}/{COMPONENT_RL_MODULE}"
        state = self.learner_group.get_state(part, inference_only=True)[COMPONENT_LEARNER]
        return {name: state[name] for name in (COMPONENT_RL_MODULE, WEIGHTS_SEQ_NO)}

    def _modules_changed(self) -> None:
        """Give the runners the learners' weights.

        RLlib's runners refuse weights unless there have been more updates than for those they
        hold. So they would play with a new module's random weights, or ignore a checkpoint's.
        """
        weights = self._learner_weights()

        def take(runner: Any) -> None:
            runner._weights_seq_no = 0
            runner.set_state(weights)

        for group in filter(None, (self.env_runner_group, self.eval_env_runner_group)):
            group.foreach_env_runner(take)

    def _redo(self, saved: _Changes) -> None:
        """Make the changes that a saved algorithm had made, where this one has not."""
        changes = self._changes
        for module_id, arguments in saved.removed.items():
            if module_id in self.config.policies and module_id not in saved.added:
                self.remove_module(module_id, **arguments)
        for module_id, arguments in saved.added.items():
            if module_id not in self.config.policies:
                self.add_module(module_id, **arguments)
        changes.added, changes.removed = (
            saved.added | changes.added,
            saved.removed | changes.removed,
        )
        if saved.mapping is not None:
            changes.mapping, changes.evaluation_mapping = saved.mapping, saved.evaluation_mapping
            self.config._is_frozen = False
            self.config.multi_agent(policy_mapping_fn=saved.mapping).freeze()
            for group in filter(None, (self.env_runner_group, self.eval_env_runner_group)):
                self._send_mapping(group)

    def _send_mapping(self, group: Any) -> None:
        training = group is self.env_runner_group
        mapping = self._changes.mapping if training else self._changes.evaluation_mapping

        def take(runner: Any) -> None:
            runner.config.multi_agent(policy_mapping_fn=mapping)

        if mapping is not None:
            group.foreach_env_runner(take)

    def _warn_of_missing(self, saved: Iterable[Hashable]) -> None:
        if missing := sorted({str(m) for m in saved} - {str(m) for m in self.config.policies}):
            warnings.warn(
                f"The modules {missing} were not restored, because this algorithm does not have "
                "them. Use Algorithm.from_checkpoint, which builds the saved algorithm whole.",
                stacklevel=3,
            )
