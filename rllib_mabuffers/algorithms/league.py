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
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO

from ..compat.algorithms import replace_mapping, wants_component
from ..compat.learners import ask_learner, trained_modules
from ..compat.metrics import forget_module
from ..compat.modules import StoredModules
from ..compat.runners import force_weights
from .checkpoints import locate

_COMPONENT, _FILE = "league", "league.pkl"
_MODULES = f"{COMPONENT_LEARNER_GROUP}/{COMPONENT_LEARNER}/{COMPONENT_RL_MODULE}"
_NEW_MAPPING, _NEW_TRAINED = "new_agent_to_module_mapping_fn", "new_should_module_be_updated"


@dataclass
class _Changes:
    """How calls of `add_module` and `remove_module` have changed the initial config."""

    added: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    """The arguments of `add_module` for each module that was added and is still there."""
    removed: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    """The arguments of `remove_module` for each module of the initial config that was removed.

    A module that is in `added` too has been replaced.
    """
    originals: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    """The arguments that would add each of `removed` again."""
    mapping: Any = None
    evaluation_mapping: Any = None

    def note_mapping(self, arguments: dict[str, Any], evaluation_flag: str) -> dict[str, Any]:
        """Record the agent-to-module mapping among a call's `arguments`, if there is one.

        Returns the arguments without the mapping and the choice of modules to train, since later
        calls may replace those.
        """
        if (mapping := arguments.get(_NEW_MAPPING)) is not None:
            self.mapping = mapping
            if arguments.get(evaluation_flag, True):
                self.evaluation_mapping = mapping
        return {k: v for k, v in arguments.items() if k not in (_NEW_MAPPING, _NEW_TRAINED)}


class League(Algorithm):
    """Keeps changes to the modules in states and checkpoints, and the runners in step with them.

    Tune restores a trial into an algorithm that it builds from the initial config, and Ray
    restarts a runner with that config too. RLlib alone would lose the league in both cases.
    """

    _writing_record = False
    """Makes `get_state` omit `_record()`. A checkpoint has it in a file that is read first."""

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
        module = self.get_module(module_id)
        overrides = self.config.algorithm_config_overrides_per_module.get(module_id)
        spec = super().remove_module(module_id, **kwargs)
        arguments = self._changes.note_mapping(kwargs, "remove_from_eval_env_runners")
        if self._changes.added.pop(module_id, None) is None:
            self._changes.removed[module_id] = arguments
            if module is not None:
                original = {"module_spec": RLModuleSpec.from_module(module)}
                self._changes.originals[module_id] = original | {"config_overrides": overrides}
        forget_module(self.metrics.stats, module_id)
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
        wanted = wants_component(self, _COMPONENT, components, not_components)
        if wanted and self.config.is_multi_agent and not self._writing_record:
            state[_COMPONENT] = self._record()
        return state

    def save_to_path(
        self, path: Any = None, *, state: Any = None, filesystem: Any = None, **kwargs: Any
    ) -> str:
        given, self._writing_record = dict(state or {}), True
        record = given.pop(_COMPONENT, None)
        try:
            written = super().save_to_path(
                path, state=given or None, filesystem=filesystem, **kwargs
            )
        finally:
            self._writing_record = False
        if self.config.is_multi_agent:
            files, target = locate(path or written, filesystem, _FILE)
            with files.open_output_stream(target) as file:
                file.write(record or self._record())
        return str(written)

    def set_state(self, state: dict[str, Any]) -> None:
        learner = state.get(COMPONENT_LEARNER_GROUP, {}).get(COMPONENT_LEARNER, {})
        if _COMPONENT in state:
            modules, changes = cloudpickle.loads(state[_COMPONENT])
            self._apply_saved_changes(_Changes(**changes), modules)
        else:
            self._warn_of_missing(learner.get(COMPONENT_RL_MODULE, ()))
        super().set_state(state)
        if learner:
            self._modules_changed()

    def restore_from_path(self, path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("component") is None and self.config.is_multi_agent:
            # RLlib restores the learners before it calls `set_state`, which would be too late.
            modules, changes = _saved_league(path, kwargs.get("filesystem"))
            if changes is None:
                self._warn_of_missing(modules)
            else:
                self._apply_saved_changes(changes, modules)
        super().restore_from_path(path, *args, **kwargs)
        self._modules_changed()

    def _record(self) -> bytes:
        """The module ids and the changes, pickled for a state or a checkpoint."""
        return bytes(cloudpickle.dumps((list(self.config.policies), vars(self._changes))))

    def _trained_modules(self) -> list[Hashable]:
        """The modules being trained. It asks the learners, as a restore bypasses the config."""
        trained: list[Hashable] = ask_learner(self.learner_group, trained_modules)
        stored = StoredModules.parse(self.config.replay_buffer_config)
        if starved := [module for module in trained if stored.home_of(module) != module]:
            warnings.warn(
                f"The modules {starved} are to be trained, but get no rows: "
                "check policies_to_train, modules_to_store and store_others_as.",
                stacklevel=1,  # From one place, so that Python shows it once.
            )
        return trained

    def _learner_weights(self) -> dict[str, Any]:
        part = f"{COMPONENT_LEARNER}/{COMPONENT_RL_MODULE}"
        state = self.learner_group.get_state(part, inference_only=True)[COMPONENT_LEARNER]
        return {name: state[name] for name in (COMPONENT_RL_MODULE, WEIGHTS_SEQ_NO)}

    def _modules_changed(self) -> None:
        """Give the runners the learners' weights.

        Otherwise they would play with a new module's random weights, or ignore a checkpoint's.
        """
        update_runner = functools.partial(force_weights, weights=self._learner_weights())
        for group in filter(None, (self.env_runner_group, self.eval_env_runner_group)):
            group.foreach_env_runner(update_runner)

    def _apply_saved_changes(self, saved: _Changes, modules: list[Hashable]) -> None:
        """Add and remove modules, and set the mapping, as a saved algorithm with `modules` had."""
        changes = self._changes
        for module_id, arguments in saved.removed.items():
            if module_id in self.config.policies and module_id not in changes.removed:
                changes.added.pop(module_id, None)
                self.remove_module(module_id, **arguments)
        for module_id in (changes.removed.keys() & changes.added.keys()) - saved.removed.keys():
            self.remove_module(module_id)  # It has been replaced since.
        for module_id in modules:
            arguments = saved.added.get(module_id) or changes.originals.get(module_id, {})
            if arguments and module_id not in self.config.policies:
                self.add_module(module_id, **arguments)
        for name in ("added", "removed", "originals"):
            setattr(changes, name, getattr(changes, name) | getattr(saved, name))
        if not self._warn_of_missing(modules) and saved.mapping is not None:
            changes.mapping, changes.evaluation_mapping = saved.mapping, saved.evaluation_mapping
            replace_mapping(self.config, saved.mapping)
            for group in filter(None, (self.env_runner_group, self.eval_env_runner_group)):
                self._send_mapping(group)
        newer = [module_id for module_id in changes.added if module_id not in modules]
        if newer or (changes.mapping is not None and saved.mapping is None):
            warnings.warn(
                f"Restoring does not undo later changes: the modules {newer} stay, and so does the "
                "mapping if the saved algorithm had not changed its own. To go back to the saved "
                "league, use Algorithm.from_checkpoint.",
                stacklevel=3,
            )

    def _send_mapping(self, group: Any) -> None:
        training = group is self.env_runner_group
        mapping = self._changes.mapping if training else self._changes.evaluation_mapping

        def update_runner(runner: Any) -> None:
            runner.config.multi_agent(policy_mapping_fn=mapping)

        if mapping is not None:
            group.foreach_env_runner(update_runner)

    def _warn_of_missing(self, saved: Iterable[Hashable]) -> bool:
        if missing := sorted({str(m) for m in saved} - {str(m) for m in self.config.policies}):
            warnings.warn(
                f"The modules {missing} were not restored, because this algorithm does not have "
                "them. Use Algorithm.from_checkpoint, which builds the saved algorithm whole.",
                stacklevel=3,
            )
        return bool(missing)


def _saved_league(path: Any, filesystem: Any) -> tuple[list[Hashable], _Changes | None]:
    """A checkpoint's module ids and changes.

    A checkpoint of format 1 records no changes. Its ids are the names of its module directories.
    """
    files, record = locate(path, filesystem, _FILE)
    if files.get_file_info(record).is_file:
        with files.open_input_stream(record) as file:
            modules, changes = cloudpickle.loads(file.read())
        return modules, _Changes(**changes)
    directory = fs.FileSelector(locate(path, filesystem, _MODULES)[1], allow_not_found=True)
    return [f.base_name for f in files.get_file_info(directory) if not f.is_file], None
