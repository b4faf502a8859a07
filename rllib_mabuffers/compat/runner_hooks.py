"""The private steps of RLlib's two env runners, as stable hooks and calls."""

import collections
import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors import env_to_module, module_to_env
from ray.rllib.env.env_runner import ENV_STEP_FAILURE, EnvRunner
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME as _CLOCK

from ..core import nests
from .tally import Tally

_EPISODE_EVENTS = (
    "on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end", "on_sample_end",
)  # fmt: skip

DEFAULT_PIECES = {
    env_to_module.AddObservationsFromEpisodesToBatch,
    env_to_module.AddStatesFromEpisodesToBatch,
    env_to_module.AddTimeDimToBatchAndZeroPad,
    env_to_module.AgentToModuleMapping,
    env_to_module.BatchIndividualItems,
    env_to_module.NumpyToTensor,
    module_to_env.GetActions,
    module_to_env.ListifyDataForVectorEnv,
    module_to_env.ModuleToAgentUnmapping,
    module_to_env.NormalizeAndClipActions,
    module_to_env.RemoveSingleTsTimeRankFromBatch,
    module_to_env.TensorToNumpy,
    module_to_env.UnBatchToIndividualItems,
}
"""The connectors that RLlib gives a runner by itself."""


class RunnerHooks(EnvRunner):
    """It must come before `SingleAgentEnvRunner` or `MultiAgentEnvRunner` among the bases."""

    env: Any
    metrics: Any
    _needs_initial_reset: bool

    def __init__(self, **kwargs: Any) -> None:
        self._tally, self._counts = Tally(), collections.Counter[Any]()
        super().__init__(**kwargs)

    def get_metrics(self) -> Any:
        self._tally.flush(self.metrics)
        for counter, steps in (+self._counts).items():
            counter.inc(value=steps)
        self._counts.clear()
        return super().get_metrics()

    @contextlib.contextmanager
    def tallying(self) -> Iterator[None]:
        """Within the block, RLlib's figures are only summed, until `get_metrics` reports them.

        The envs and their callbacks, which may log in any way, still get the real logger.
        """
        self._logger, self.metrics = self.metrics, self._tally
        try:
            yield
        finally:
            self.metrics = self._logger

    @property
    def steps_of_run(self) -> int:
        """The env steps of all runners. Those of Ray 2.49 count their own, in their logger."""
        if hasattr(self, _CLOCK):
            return int(getattr(self, _CLOCK))
        return int(self.metrics.peek(_CLOCK, default=0) * max(1, self.config.num_env_runners))

    @property
    def must_reset(self) -> bool:
        """Whether RLlib wants new episodes, as for new envs or after a module's removal."""
        return self._needs_initial_reset

    @must_reset.setter
    def must_reset(self, value: bool) -> None:
        self._needs_initial_reset = value

    def reset_envs(self) -> Any:
        """This and the methods up to `count_episode` are for a `tallying` block."""
        self.metrics = self._logger
        results = self._try_env_reset(seed=self._seed if self.must_reset else None, options=None)
        self.metrics = self._tally
        return results

    def step_envs(self, actions: Any, step: Callable[[Any], Any] | None = None) -> Any:
        """What the vector env returns, or None if it has failed and been made anew.

        `step` is called in place of the env's own method, with the same handling of failures.
        """

        def real_step(actions: Any) -> Any:
            self.env, self.metrics = env, self._logger
            return (step or env.step)(actions)

        env, self.env = self.env, types.SimpleNamespace(step=real_step)
        try:
            results = self._try_env_step(actions)
        except BaseException:
            self.env = env
            raise
        self.metrics = self._tally
        return None if results == ENV_STEP_FAILURE else results

    def count_steps(self, *counts: Any) -> None:
        """Takes (steps, episodes), or with several agents (1, observations, episode)."""
        self._increase_sampled_metrics(*counts)

    def count_for_prometheus(self, steps: int) -> None:
        if hasattr(self, "_metrics_num_env_steps_sampled"):  # Ray 2.49 has no such counters.
            self._counts[self._metrics_num_env_steps_sampled] += steps

    def _log_env_steps(self, metric: Any, num_steps: int) -> None:
        """A call to Prometheus takes longer than a small env's step."""
        self._counts[metric] += num_steps

    def count_episode(self, *figures: Any) -> None:
        """Takes the length, return and seconds. Then agents' and modules' returns, and steps."""
        self._log_episode_metrics(*figures)

    def connector_pieces(self) -> list[Any]:
        return [*self._env_to_module.connectors, *self._module_to_env.connectors]

    def episode_callbacks(self) -> Iterator[str]:
        """The events with episodes for which the user has a callback."""
        for event in _EPISODE_EVENTS:
            methods = [getattr(getattr(own, event), "__func__", None) for own in self._callbacks]
            is_overridden = any(own is not getattr(RLlibCallback, event) for own in methods)
            if is_overridden or getattr(self.config, f"callbacks_{event}"):
                yield event


class MultiAgentHooks(RunnerHooks):
    """Lets a subclass change what the envs return, and mend what RLlib's episodes make of it."""

    def after_reset(self, observations: Any, infos: Any) -> Any:
        raise NotImplementedError

    def after_step(self, results: Any) -> Any:
        raise NotImplementedError

    def mend_episode(self, index: int, episode: Any) -> None:
        """Called when env `index` has made a step, before callbacks and connectors see it."""
        raise NotImplementedError

    def end_episode(self, index: int) -> None:
        """Have the vector env reset env `index` in its next step, whatever that has said."""
        self.env.unwrapped._autoreset_envs[index] = True

    def _sample(self, **kwargs: Any) -> Any:
        samples = super()._sample(**kwargs)
        if hasattr(self, "_episodes") and self._cached_to_module:
            self._drop_departed_agents()
        return samples

    def _drop_departed_agents(self) -> None:
        """Ray 2.49 acts for an agent that has just ended, and fails if a cut has dropped it."""
        agents = {own.id_: own.agent_episodes for own in self._episodes}
        batches, owners = self._cached_to_module, self._shared_data["memorized_map_structure"]
        for module_id in list(batches):
            pairs = owners[module_id]
            kept = [row for row, (id_, agent) in enumerate(pairs) if agent in agents.get(id_, ())]
            owners[module_id] = [pairs[row] for row in kept]
            batches[module_id] = nests.select(batches[module_id], kept)
            if not kept:
                del batches[module_id]

    def _try_env_reset(self, **kwargs: Any) -> Any:
        return self.after_reset(*super()._try_env_reset(**kwargs))

    def _try_env_step(self, actions: Any) -> Any:
        results = super()._try_env_step(actions)
        return results if results == ENV_STEP_FAILURE else self.after_step(results)

    def _make_on_episode_callback(self, which: str, idx: int, episodes: Any) -> None:
        if which == "on_episode_step":
            self.mend_episode(idx, episodes[idx])
        super()._make_on_episode_callback(which, idx, episodes)
