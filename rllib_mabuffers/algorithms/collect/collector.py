"""The loop that steps a runner's envs without episode objects, for all algorithms."""

import collections
from collections.abc import Hashable

from ray.rllib.utils.metrics import RLMODULE_INFERENCE_TIMER

from ...core import chunks
from .acting import Actor
from .envs import Envs
from .recording import Recording, Trail, cut
from .roster import ByAgent, Step


class Collector:
    """Resets a runner's envs, and from then on holds the episodes that are under way.

    As under RLlib, an env spends the step after an episode's last on its reset.
    """

    def __init__(self, envs: Envs) -> None:
        self._envs, self._runner = envs, envs.runner
        self._recordings: list[Recording | None] = []
        """Each env's episode, or None if that has ended."""
        self._reset()
        self.refresh()

    def refresh(self) -> None:
        """Look at the modules afresh, which a user may have changed between iterations."""
        self._actor = Actor(self._runner)

    def collect(
        self, steps: float | None, episodes: int | None, explore: bool, t: int
    ) -> list[chunks.EpisodeChunk]:
        """The chunks of at least `steps` steps, or else of the next `episodes` episodes to end.

        `t` is the env steps that the whole run has sampled so far.
        """
        envs, config = self._envs, self._runner.config
        by_agent, runners = config.count_steps_by == "agent_steps", config.num_env_runners or 1
        done: list[Recording] = []
        env_steps = counted = ended = 0
        while counted < steps if steps is not None else ended < (episodes or 0):
            if (results := envs.step(self._act(explore, t + env_steps * runners))) is None:
                done += [] if steps is None else self._ongoing()  # Failed envs' steps are kept.
                self._reset()
                continue
            for index, step in enumerate(results):
                if (recording := self._recordings[index]) is None:
                    self._recordings[index] = self._begin(step)
                    continue
                recording.add(step)
                envs.count_step(step, recording)
                env_steps += 1
                counted += len(step.observations) if by_agent else 1
                if step.is_last:
                    self._recordings[index] = None
                    if ended != episodes:
                        ended += 1
                        done.append(recording)
                        envs.count_episode(recording)
        envs.count_sample(env_steps, ended)
        return cut(done if steps is None else done + self._ongoing())

    def _reset(self) -> None:
        self._recordings = list(map(self._begin, self._envs.reset()))
        self._runner.must_reset = False

    def _begin(self, first: Step) -> Recording:
        return Recording(first, self._envs.spaces_of, self._envs.view_of)

    def _ongoing(self) -> list[Recording]:
        return list(filter(None, self._recordings))

    def _act(self, explore: bool, t: int) -> list[ByAgent]:
        """Each env's actions."""
        by_module: dict[Hashable, list[Trail]] = collections.defaultdict(list)
        by_env = [recording.to_act if recording else () for recording in self._recordings]
        for trails in by_env:
            for trail in trails:
                by_module[trail.module].append(trail)
        with self._runner.metrics.log_time(RLMODULE_INFERENCE_TIMER):
            for module_id, trails in by_module.items():
                self._actor.act(self._envs.module_named(module_id), trails, explore, t)
        return [{trail.agent: trail.action_for_env for trail in trails} for trails in by_env]
