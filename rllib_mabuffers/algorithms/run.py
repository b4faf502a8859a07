"""The run state: all that the next update or action depends on, through every way of restoring.

The learner's part is in `learner.py`, and the league's in `league.py`. This file has the buffer,
the pace and the connectors' statistics, and starts the runners again after a restore.
"""

import contextlib
import copy
import functools
import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import tree
from ray.rllib.core import COMPONENT_METRICS_LOGGER
from ray.rllib.utils import metrics as names
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from ..compat.algorithms import (
    connectors_of,
    env_to_module_pieces,
    rebuild,
    wants_component,
)
from ..compat.learners import ask_learner, tell_learners
from ..compat.metrics import last_results
from ..compat.runners import start_afresh
from ..core import Buffer
from .checkpoints import ReplayFile, locate
from .connector_checks import spoiled_members
from .learner import OffPolicyLearner
from .loop import Loop
from .model_versions import MODEL_VERSION, versioned
from .observations import MASK, STATE, has_bytes, has_member

_RUN, _REPLAY = "run", "replay_buffer"
_MODEL_OF_EARLIER_RELEASES = {MODEL_VERSION: 1, "value_rescaling": False}


@dataclass
class _Restore:
    """What a restore that is under way has found."""

    state: dict[str, Any] = field(default_factory=dict)
    has_replay: bool = False


class Run(Loop):
    """An algorithm that resumes as it stopped. It comes before RLlib's among the bases.

    Envs alone start afresh. On the old API stack, states and checkpoints are RLlib's.
    """

    _needed_members: tuple[str, ...] = (MASK,)
    """The members of a Dict observation that our modules must get as they are."""

    _restore: _Restore | None = None
    _writing_checkpoint = _has_restored_replay = _is_prepared = False

    # Building.

    def setup(self, config: Any) -> None:
        try:
            self.config = self.config.for_its_env()
            super().setup(self.config)
            self._prepare_once()
        except BaseException:
            self.cleanup()
            raise

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Lets Tune reuse the actor for another trial, of which only the process is kept."""
        rebuild(self, new_config)
        return True

    def add_module(self, module_id: Any, module_spec: Any, **kwargs: Any) -> Any:
        if self._restore is None:
            overrides = kwargs.get("config_overrides")
            spec = self.config.for_added_module(module_id, module_spec, overrides)
        else:  # It is a recorded call, and those of 0.2 do not say their model's version.
            spec = replace(module_spec, model_config=versioned(module_spec.model_config))
        return super().add_module(module_id, spec, **kwargs)

    def _prepare_once(self) -> None:
        """A restore calls this too, since a callback may make one at the end of RLlib's `setup`."""
        if self.config.enable_rl_module_and_learner and not self._is_prepared:
            self._is_prepared = True
            self._prepare()

    def _prepare(self) -> None:
        """Check and complete what RLlib has built, now that the modules are known."""
        if ask_learner(self.learner_group, _finds_masks):
            for problem in spoiled_members(env_to_module_pieces(self), self._needed_members):
                self.config.refuse(problem)
        if self.config.get("burn_in_len") and not any(own.length for own in self._draws.values()):
            self._lacks_recurrent_module()

    def _lacks_recurrent_module(self) -> None:
        name = type(self.config).__name__
        warnings.warn(f"{name} ignores burn_in_len, as no module is recurrent.", stacklevel=2)

    # Saving.

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state(
            components, not_components=not_components, **kwargs
        )
        state[_RUN] = self._get_run_state()
        for name in (_RUN, COMPONENT_METRICS_LOGGER):  # They refer to arrays and lists in use.
            state[name] = copy.deepcopy(state[name])
        wanted = wants_component(self, _REPLAY, components, not_components)
        if wanted and self._stores_replay and not self._writing_checkpoint:
            self._settle()
            state[_REPLAY] = self.local_replay_buffer.get_state()
        return state

    def _get_run_state(self) -> dict[str, Any]:
        """A subclass that adds plain values finds them in `_set_run_state`."""
        return {
            **self._model(),
            "pace": [self._pace.collected, self._pace.backlog],
            "connectors": {name: own.get_state() for name, own in connectors_of(self).items()},
        }

    def get_metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = super().get_metadata()
        return metadata | self._model()

    def _model(self) -> dict[str, Any]:
        """The settings that give the weights their meaning, which a restore must agree with."""
        version, rescales = self.config.model_config[MODEL_VERSION], self.config.rescales_values
        return {MODEL_VERSION: version, "value_rescaling": rescales}

    def save_to_path(
        self, path: Any = None, *, state: Any = None, filesystem: Any = None, **kwargs: Any
    ) -> str:
        self._settle()
        given, self._writing_checkpoint = bool(state), True
        try:
            written = str(super().save_to_path(path, state=state, filesystem=filesystem, **kwargs))
        finally:
            self._writing_checkpoint = False
        file = ReplayFile(path or written, filesystem)
        # A run that has come from a checkpoint with a buffer does not take the buffer out of one.
        if not given and (self._stores_replay or (self._has_restored_replay and file.exists())):
            file.write(self.local_replay_buffer)
        else:
            file.delete()
        if self.config.store_buffer_in_checkpoints and not self._stores_replay:
            warnings.warn("Only rllib_mabuffers' buffers are kept in checkpoints.", stacklevel=2)
        return written

    @property
    def _stores_replay(self) -> bool:
        is_ours = isinstance(self.local_replay_buffer, Buffer)
        return is_ours and bool(self.config.store_buffer_in_checkpoints)

    def _settle(self) -> None:
        """Finish whatever is being done to the buffer in the background."""

    # Restoring.

    def set_state(self, state: dict[str, Any]) -> None:
        """As RLlib's. A state without the step counts, such as some weights, is no restore."""
        if COMPONENT_METRICS_LOGGER not in state:
            super().set_state(state)
            self._restore_replay_from(state)
            return
        with self._restoring(state.get(_RUN, {})) as restore:
            restore.state, metrics = state, copy.deepcopy(state[COMPONENT_METRICS_LOGGER])
            super().set_state(state | {COMPONENT_METRICS_LOGGER: metrics})
            # This comes last, since RLlib may remove modules, and their rows with them.
            restore.has_replay = self._restore_replay_from(state)

    def restore_from_path(self, path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("component") is not None:
            super().restore_from_path(path, *args, **kwargs)
            return
        filesystem = kwargs.get("filesystem")
        files, metadata = locate(path, filesystem, self.METADATA_FILE_NAME)
        with files.open_input_stream(metadata) as stream:
            saved = json.loads(stream.read())
        with self._restoring(saved) as restore:
            super().restore_from_path(path, *args, **kwargs)  # It calls `set_state`.
            if (file := ReplayFile(path, filesystem)).exists():
                restore.has_replay = self._restore_replay(file.read_into)
            if self._stores_replay and not (restore.has_replay or len(self.local_replay_buffer)):
                warnings.warn(f"The checkpoint {path} holds no replay buffer.", stacklevel=2)

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        restored = list(super().restore_env_runners(env_runner_group))
        is_training = env_runner_group is self.env_runner_group
        if restored and is_training and self.config.enable_rl_module_and_learner:
            env_runner_group.foreach_env_runner(
                functools.partial(start_afresh, steps=self._env_steps, connectors={}),
                local_env_runner=False,
                remote_worker_ids=restored,
            )
        return restored

    @contextlib.contextmanager
    def _restoring(self, saved: dict[str, Any]) -> Iterator[_Restore]:
        """Wraps a restore, of which an inner one is part. `saved` has its `_model`."""
        if self._restore is not None:
            yield self._restore
            return
        self._prepare_once()
        saved = _MODEL_OF_EARLIER_RELEASES | saved
        differs = (version := saved[MODEL_VERSION]) != self.config.model_config[MODEL_VERSION]
        if differs and ask_learner(self.learner_group, _depends_on_version):
            rebuild(self, self.config.with_model_version(version))
        for name, own in self._model().items():
            if name != MODEL_VERSION and saved.get(name, own) != own:
                raise ValueError(
                    f"the saved run has {name}={saved[name]}, but the config has {own}"
                )
        self._stop_sampling()
        self._settle()
        restore = self._restore = _Restore()
        try:
            yield restore
        finally:
            self._restore = None
        self._resume(restore.state, restore.has_replay)

    def _stop_sampling(self) -> None:
        """Wait for whatever runners are still sampling for the run that a restore replaces."""

    def _restore_replay_from(self, state: dict[str, Any]) -> bool:
        return _REPLAY in state and self._restore_replay(lambda own: own.set_state(state[_REPLAY]))

    def _restore_replay(self, restore: Callable[[Any], None]) -> bool:
        """Call `restore` on the buffer, and say whether it is one of ours that can be restored."""
        if not isinstance(self.local_replay_buffer, Buffer):
            return False
        self._settle()
        restore(self.local_replay_buffer)
        self._has_restored_replay = True
        return True

    def _resume(self, state: dict[str, Any], has_replay: bool) -> None:
        """Set what RLlib's restore leaves out, or overwrites with what the runners had before."""
        run, pace = state.get(_RUN), self._pace
        if run is None:
            results = last_results(state[COMPONENT_METRICS_LOGGER], names.LEARNER_RESULTS)
            infer = functools.partial(_infer_run_state, self._timesteps(), results)
            tell_learners(self.learner_group, infer)
            run = {"pace": [self._env_steps, 0.0], "connectors": {}}
        # Without the saved buffer, the warm-up goes on from what this one has been given.
        pace.collected, pace.backlog = run["pace"] if has_replay else (pace.collected, 0.0)
        self._set_run_state(run)

    def _set_run_state(self, run: dict[str, Any]) -> None:
        for name, own in connectors_of(self).items():
            own.set_state(copy.deepcopy(run["connectors"].get(name, {})))
        self.env_runner_group.foreach_env_runner(
            functools.partial(start_afresh, steps=self._env_steps, connectors=run["connectors"])
        )


def _finds_masks(learner: Any) -> bool:
    return any(getattr(own.unwrapped(), "finds_masks", False) for own in learner.module.values())


def _infer_run_state(timesteps: dict[str, Any], results: dict[Any, Any], learner: Any) -> None:
    if isinstance(learner, OffPolicyLearner):
        learner.infer_run_state(timesteps, results)


def _depends_on_version(learner: Any) -> bool:
    """Whether another version would give any of the learner's modules other networks."""

    def depends(module_id: Any, module: Any) -> bool:
        model, seen = module.model_config or {}, module.observation_space
        return bool(
            (has_member(seen, MASK) and has_member(seen, STATE) and not model.get("hides_state"))
            or any(map(has_bytes, tree.flatten(get_base_struct_from_space(seen))))
            or (model.get("dueling") and model.get("num_atoms", 1) > 1)
            or not model.get("normalize_actions", True)
            or learner.config.model_overrides(module_id)
        )

    return learner.config.trains_one_team or any(depends(*item) for item in learner.module.items())
