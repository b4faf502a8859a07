"""The loop that steps a runner's envs without episode objects, for all algorithms."""

from collections.abc import Hashable

from ...core import chunks
from .acting import Actor
from .envs import Envs
from .recording import Recording, Trail
from .roster import ByAgent, Step


class Collector:
    """Resets a runner's envs, and from then on holds the episodes that are under way.

    As under RLlib, an env spends the step after an episode's last on its reset.
    """

    def __init__(self, envs: Envs) -> None:
        self._envs, self._runner = envs, envs.runner
        self._actor = Actor(envs.runner, envs.spaces_of)
        self._recordings: list[Recording | None] = []
        """Each env's episode, or None if that has ended."""
        self._reset()

    def collect(
        self, steps: float | None, episodes: int | None, explore: bool, t: int
    ) -> list[chunks.EpisodeChunk]:
        """The chunks of at least `steps` steps, or else of the next `episodes` episodes to end.

        `t` is the env steps that the whole run has sampled so far.
        """
        envs, config = self._envs, self._runner.config
        by_agent, runners = config.count_steps_by == "agent_steps", config.num_env_runners or 1
        done: list[chunks.EpisodeChunk] = []
        env_steps = counted = ended = 0
        while counted < steps if steps is not None else ended < (episodes or 0):
            if (results := envs.step(self._act(explore, t + env_steps * runners))) is None:
                done += [] if steps is None else self._cut()  # Failed envs' steps are kept.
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
                        done += recording.cut()
                        envs.count_episode(recording)
        envs.count_sample(env_steps, ended)
        return done if steps is None else done + self._cut()

    def _reset(self) -> None:
        self._recordings = list(map(self._begin, self._envs.reset()))
        self._runner.must_reset = False

    def _begin(self, first: Step) -> Recording:
        return Recording(first, self._envs.spaces_of, self._envs.view_of)

    def _cut(self) -> list[chunks.EpisodeChunk]:
        return [chunk for recording in self._recordings if recording for chunk in recording.cut()]

    def _act(self, explore: bool, t: int) -> list[ByAgent]:
        """Each env's actions."""
        actions: list[ByAgent] = [{} for _ in self._recordings]
        by_module: dict[Hashable, list[tuple[Trail, ByAgent]]] = {}
        for recording, of_env in zip(self._recordings, actions, strict=True):
            for trail in recording.to_act if recording else ():
                by_module.setdefault(trail.module, []).append((trail, of_env))
        for module_id, agents in by_module.items():
            module, trails = self._envs.module_named(module_id), [own for own, _ in agents]
            chosen = self._actor.act(module, trails, explore, t)
            for (trail, of_env), action in zip(agents, chosen, strict=True):
                of_env[trail.agent] = action
        return actions
