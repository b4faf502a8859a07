"""An episode under way, as plain lists from which chunks are cut."""

import time
import uuid
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from ...compat.chunks import agent_columns
from ...core import chunks
from .roster import ALL, Step

Spaces = Callable[[Hashable], tuple[Any, Any]]
"""Gives an agent's observation and action space."""


class Trail:
    """One agent's steps since the last cut. A step is complete once the agent is observed again."""

    def __init__(self, agent: Hashable, module: Hashable, observation: Any, info: Any) -> None:
        self.agent, self.module = agent, module
        self.t, self.episode_return = 0, 0.0
        self.terminated = self.truncated = False
        self.action: Any = None
        self.outputs: Mapping[str, Any] = {}
        """What else the module gave with its latest action, such as its recurrent state."""
        self.reward = 0.0
        """The sum of the rewards since that action."""
        self.observations, self._infos = [observation], [info]
        self._steps: list[tuple[Any, float, Mapping[str, Any], int]] = []

    def complete(self, observation: Any, info: Any, env_step: int) -> None:
        self._steps.append((self.action, self.reward, self.outputs, env_step))
        self.observations.append(observation)
        self._infos.append(info)
        self.t += 1
        self.episode_return += self.reward
        self.reward = 0.0

    def cut(self, spaces: Spaces) -> chunks.AgentSteps | None:
        """The completed steps, if there are any. The trail goes on from the last observation."""
        if not (rows := len(self._steps)):
            return None
        actions, rewards, outputs, env_steps = map(list, zip(*self._steps, strict=True))
        by_name = {name: [own[name] for own in outputs] for name in outputs[0]}
        own = spaces(self.agent)
        data, end = agent_columns(
            self.module, rows, self.observations, self._infos, actions, rewards, by_name, own
        )
        self.observations, self._infos, self._steps = self.observations[-1:], self._infos[-1:], []
        return chunks.AgentSteps(
            self.module, self.agent, self.t - rows, rows, data, end,
            self.terminated, self.truncated, np.array(env_steps), own,
        )  # fmt: skip


class Recording:
    """One episode of one env, from the `first` step of its roster on.

    Args:
        view_of: Given the episode's id, it returns what maps the agents to their modules.
    """

    def __init__(self, first: Step, spaces: Spaces, view_of: Callable[[str], Any]) -> None:
        self.id, self.length = uuid.uuid4().hex, 0
        self.view = view_of(self.id)
        self.trails: list[Trail] = []
        """All agents, in the order in which they joined."""
        self.to_act: list[Trail] = []
        self._alive: dict[Hashable, Trail] = {}
        self._spaces, self._cut_at, self._started = spaces, 0, time.perf_counter()
        for agent, observation in first.observations.items():
            self.to_act.append(self._join(agent, observation, first.infos[agent]))

    def add(self, step: Step) -> None:
        observations, rewards, terminateds, truncateds, infos = step
        alive, env_step, self.to_act = self._alive, self.length - self._cut_at, []
        self.length = self.view.env_t = self.length + 1
        for agent, reward in rewards.items():
            alive[agent].reward += reward
        for agent, observation in observations.items():
            if (trail := alive.get(agent)) is None:
                self.to_act.append(self._join(agent, observation, infos[agent]))
                continue
            trail.complete(observation, infos[agent], env_step)
            if terminateds.get(agent) or truncateds.get(agent):
                trail.terminated, trail.truncated = terminateds[agent], truncateds[agent]
                del alive[agent]
            else:
                self.to_act.append(trail)
        self.view.is_terminated, self.view.is_truncated = terminateds[ALL], truncateds[ALL]

    @property
    def duration(self) -> float:
        return time.perf_counter() - self._started

    def cut(self) -> list[chunks.EpisodeChunk]:
        """The chunk of the env steps since the last cut, if there are any."""
        steps, self._cut_at, view = self.length - self._cut_at, self.length, self.view
        if not steps:
            return []
        agents = [own for trail in self.trails if (own := trail.cut(self._spaces))]
        return [chunks.EpisodeChunk(self.id, steps, view.is_done, view.is_terminated, agents)]

    def _join(self, agent: Hashable, observation: Any, info: Any) -> Trail:
        trail = self._alive[agent] = Trail(agent, self.view.module_for(agent), observation, info)
        self.trails.append(trail)
        return trail
