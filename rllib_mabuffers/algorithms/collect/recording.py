"""Episodes under way, as plain lists from which chunks are cut."""

import secrets
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ...compat.chunks import OUTPUT, column, label
from ...core import Data, chunks, nests, refusals
from .roster import ALL, Step

Spaces = Callable[[Hashable], tuple[Any, Any]]
"""Gives an agent's observation and action space."""


class Trail:
    """One agent's steps since the last cut. A step is complete once the agent is observed again."""

    def __init__(self, agent: Hashable, module: Hashable, spaces: tuple[Any, Any]) -> None:
        self.agent, self.module, self.spaces = agent, module, spaces
        self.t, self.episode_return = 0, 0.0
        """The steps that have been cut, and the rewards of all complete ones."""
        self.terminated = self.truncated = False
        self.observations: list[Any] = []
        self.infos: list[Any] = []
        self.steps: list[tuple[Any, float, Mapping[str, Any], int]] = []
        """Each complete step's action, reward, outputs and env step."""

        # The step under way.
        self.action: Any = None
        self.action_for_env: Any = None
        self.outputs: Mapping[str, Any] = {}
        """What else the module gave with the action, such as its recurrent state."""
        self.reward = 0.0


class Recording:
    """One episode of one env, from its `first` observations on.

    Args:
        view_of: Given the episode's id, it returns what maps the agents to their modules.
    """

    def __init__(self, first: Step, spaces: Spaces, view_of: Callable[[str], Any]) -> None:
        self.view = view_of(secrets.token_hex(16))
        self.length = self.cut_at = 0
        self.trails: list[Trail] = []
        """All agents, in the order in which they joined."""
        self.to_act: list[Trail] = []
        self._alive: dict[Hashable, Trail] = {}
        self._spaces, self._started = spaces, time.perf_counter()
        self._observe(first, 0)

    def add(self, step: Step) -> None:
        env_step = self.length - self.cut_at
        self.length = self.view.env_t = self.length + 1
        for agent, reward in step.rewards.items():
            self._alive[agent].reward += reward
        self._observe(step, env_step)

    @property
    def duration(self) -> float:
        return time.perf_counter() - self._started

    def _observe(self, step: Step, env_step: int) -> None:
        observations, _, terminateds, truncateds, infos = step
        self.view.is_terminated, self.view.is_truncated = terminateds[ALL], truncateds[ALL]
        self.to_act = []
        for agent, observation in observations.items():
            if (trail := self._alive.get(agent)) is None:
                trail = Trail(agent, self.view.module_for(agent), self._spaces(agent))
                self._alive[agent] = trail
                self.trails.append(trail)
            else:
                trail.steps.append((trail.action, trail.reward, trail.outputs, env_step))
                trail.episode_return += trail.reward
                trail.reward = 0.0
            trail.observations.append(observation)
            trail.infos.append(infos[agent])
            if terminateds.get(agent) or truncateds.get(agent):
                trail.terminated, trail.truncated = terminateds[agent], truncateds[agent]
                del self._alive[agent]
            else:
                self.to_act.append(trail)


def cut(recordings: Sequence[Recording]) -> list[chunks.EpisodeChunk]:
    """Each episode's chunk of the env steps since the last cut, if there are any."""
    by_module: dict[Hashable, list[tuple[Trail, list[chunks.AgentSteps]]]] = {}
    found = []
    for recording in recordings:
        if steps := recording.length - recording.cut_at:
            recording.cut_at, view = recording.length, recording.view
            found.append(chunks.EpisodeChunk(view.id_, steps, view.is_done, view.is_terminated, []))
            for trail in recording.trails:
                if trail.steps:
                    by_module.setdefault(trail.module, []).append((trail, found[-1].agents))
    for module, trails in by_module.items():
        try:
            _cut_trails(trails)
        except ValueError as error:
            raise refusals.located(label(module), error) from None
    return found


def _cut_trails(trails: list[tuple[Trail, list[chunks.AgentSteps]]]) -> None:
    """Move one module's trails' steps to their lists. Arrays are made once, and then sliced."""
    observations, infos, steps = [], [], []
    for trail, _ in trails:
        observations += trail.observations
        infos += trail.infos
        steps += trail.steps
    actions, rewards, outputs, env_steps = zip(*steps, strict=True)
    observation_space, action_space = trails[0][0].spaces
    seen, objects = column("obs", observations, observation_space), nests.objects(infos)
    taken: Data = {
        "actions": column("actions", actions, action_space),
        "rewards": np.array(rewards),
    }
    for name in outputs[0]:
        taken[OUTPUT + name] = column(name, [own[name] for own in outputs])
    offsets, start = np.array(env_steps), 0
    for earlier, (trail, agents) in enumerate(trails):  # Each earlier trail has a last observation.
        count = len(trail.steps)
        rows, last = slice(start, start + count), start + earlier + count
        before, after = slice(last - count, last), slice(last, last + 1)
        data = {
            "obs": nests.select(seen, before),
            **nests.select(taken, rows),
            "infos": objects[before],
        }
        end = {"obs": nests.select(seen, after), "infos": objects[after]}
        agents.append(
            chunks.AgentSteps(
                trail.module, trail.agent, trail.t, count, data, end,
                trail.terminated, trail.truncated, offsets[rows], trail.spaces, is_unbroken=True,
            )
        )  # fmt: skip
        start, trail.t, trail.steps = start + count, trail.t + count, []
        del trail.observations[:-1], trail.infos[:-1]
