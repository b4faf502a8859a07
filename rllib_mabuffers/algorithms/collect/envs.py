"""A runner's vector env as the collector sees it: steps by agent, and figures for the results."""

import collections
from collections.abc import Hashable
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from ray.rllib.core import DEFAULT_MODULE_ID

from ...compat.chunks import column
from ...compat.episode_view import EpisodeView
from ...core import nests
from .recording import Recording
from .roster import ALL, ByAgent, Step, as_reward, copied, copied_info

_SET: ByAgent = {None: True, ALL: True}
_UNSET: ByAgent = {None: False, ALL: False}


class Envs:
    """The figures go under RLlib's keys, through the runner's own methods."""

    def __init__(self, runner: Any) -> None:
        self.runner = runner

    def reset(self) -> list[Step]:
        raise NotImplementedError

    def step(self, actions: list[ByAgent]) -> list[Step] | None:
        """Each env's step. None means that the envs are new, as after a failure."""
        raise NotImplementedError

    def spaces_of(self, agent: Hashable) -> tuple[Any, Any]:
        raise NotImplementedError

    def view_of(self, episode_id: str) -> EpisodeView:
        raise NotImplementedError

    def module_named(self, module_id: Hashable) -> Any:
        raise NotImplementedError

    def count_step(self, step: Step, recording: Recording) -> None:
        pass

    def count_episode(self, recording: Recording) -> None:
        raise NotImplementedError

    def count_sample(self, env_steps: int, episodes: int) -> None:
        self.runner.count_for_prometheus(env_steps)


class SingleAgentEnvs(Envs):
    """The one agent is called None. Envs in this process are stepped one by one.

    Gymnasium's vector env would join their results, which would only be taken apart again.
    """

    def reset(self) -> list[Step]:
        observations, infos = self.runner.reset_envs()
        env = self.runner.env
        self._spaces = env.single_observation_space, env.single_action_space
        self._steps_each = self._is_plain()
        self._actions: list[Any] = [None] * len(infos)
        rows = zip(nests.unbatched(observations), infos, strict=True)
        return [_step(observation, 0.0, False, False, info) for observation, info in rows]

    def step(self, actions: list[ByAgent]) -> list[Step] | None:
        if self._is_plain() != self._steps_each:  # A user has wrapped the vector env.
            return None
        if self._steps_each:
            return cast(list[Step] | None, self.runner.step_envs(actions, self._step_each))
        # An env that resets in this step ignores its action, which stays what it was.
        pairs = zip(actions, self._actions, strict=True)
        self._actions = [own.get(None, earlier) for own, earlier in pairs]
        if (results := self.runner.step_envs(column("actions", self._actions))) is None:
            return None
        observations, rewards, terminateds, truncateds, infos = results
        scalars = rewards.tolist(), terminateds.tolist(), truncateds.tolist()
        return list(map(_step, nests.unbatched(copied(observations)), *scalars, infos))

    def _is_plain(self) -> bool:
        env, is_box = self.runner.env, isinstance(self._spaces[0], gym.spaces.Box)
        return is_box and type(env) is DictInfoToList and type(env.env) is SyncVectorEnv

    def _step_each(self, actions: list[ByAgent]) -> list[Step]:
        steps, space = [], self._spaces[0]
        for env, own in zip(self.runner.env.env.envs, actions, strict=True):
            if own:
                seen, reward, terminated, truncated, info = env.step(own[None])
            else:
                (seen, info), reward, terminated, truncated = env.reset(), 0.0, False, False
            if (seen := np.array(seen, space.dtype)).shape != space.shape:
                raise ValueError(f"an observation has the shape {seen.shape}, unlike {space}")
            steps.append(_step(seen, as_reward(reward), terminated, truncated, copied_info(info)))
        return steps

    def spaces_of(self, agent: Hashable) -> tuple[Any, Any]:
        return self._spaces

    def view_of(self, episode_id: str) -> EpisodeView:
        return EpisodeView(lambda *_: DEFAULT_MODULE_ID, episode_id)

    def module_named(self, module_id: Hashable) -> Any:
        return self.runner.module

    def count_episode(self, recording: Recording) -> None:
        (trail,) = recording.trails
        self.runner.count_episode(recording.length, trail.episode_return, recording.duration)

    def count_sample(self, env_steps: int, episodes: int) -> None:
        super().count_sample(env_steps, episodes)
        self.runner.count_steps(env_steps, episodes)


class MultiAgentEnvs(Envs):
    """The runner's rosters have the steps."""

    def reset(self) -> list[Step]:
        self.runner.reset_envs()
        self._spaces: dict[Hashable, tuple[Any, Any]] = {}
        return [roster.latest for roster in self.runner.rosters]

    def step(self, actions: list[ByAgent]) -> list[Step] | None:
        if self.runner.step_envs(actions) is None:
            return None
        return [roster.latest for roster in self.runner.rosters]

    def spaces_of(self, agent: Hashable) -> tuple[Any, Any]:
        if agent not in self._spaces:
            env = self.runner.env.envs[0].unwrapped
            self._spaces[agent] = env.get_observation_space(agent), env.get_action_space(agent)
        return self._spaces[agent]

    def view_of(self, episode_id: str) -> EpisodeView:
        return EpisodeView(self.runner.config.policy_mapping_fn, episode_id)

    def module_named(self, module_id: Hashable) -> Any:
        if module_id not in (modules := self.runner.module):
            raise ValueError(
                f"policy_mapping_fn gave {module_id!r}, but the modules are {list(modules.keys())}"
            )
        return modules[module_id]

    def count_step(self, step: Step, recording: Recording) -> None:
        self.runner.count_steps(1, step.observations, recording.view)

    def count_episode(self, recording: Recording) -> None:
        agents: dict[str, float] = collections.defaultdict(float)
        modules: dict[Hashable, float] = collections.defaultdict(float)
        steps: dict[str, int] = collections.defaultdict(int)
        for trail in recording.trails:
            agents[str(trail.agent)] += trail.episode_return
            modules[trail.module] += trail.episode_return
            steps[str(trail.agent)] += trail.t + len(trail.steps)
        whole = recording.length, sum(agents.values()), recording.duration
        self.runner.count_episode(*whole, agents, modules, steps)


def _step(observation: Any, reward: float, terminated: Any, truncated: Any, info: Any) -> Step:
    flags = _SET if terminated else _UNSET, _SET if truncated else _UNSET
    return Step({None: observation}, {None: reward}, *flags, {None: info})
