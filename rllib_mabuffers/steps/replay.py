"""`StepReplay`."""

import functools
import inspect
import os
from collections.abc import Generator, Hashable, Iterable, Iterator, Mapping
from typing import Any

from ..core import STATE, Array, Data, options, refusals
from ..tensors import checked_device, to_device
from ..trajectory_backend import DEMONSTRATION_SHARE, agent_list
from ..trajectory_buffer import TrajectoryBuffer, transition_query
from . import envs
from .backend import StepBackend, StepSettings
from .prefetch import made_ahead
from .turns import Turn

_BETA, _EPS = 0.4, 1e-6
_MOST_ENVS = 10**6


class StepReplay(TrajectoryBuffer[StepBackend]):
    """Replay for a plain training loop over a Gymnasium or PettingZoo env.

    It takes what the env returns, follows each env's episodes, and stores each observation once.

    Args:
        capacity: Env steps, over all envs.
        num_envs: Every value has a leading axis of this length.
        agents: The ids of all agents. Values are then dicts by agent, or have an agent axis.
        autoreset: How the env starts a new episode: "next_step", "same_step", or None if every
            `add` is a real step. It must be given with `num_envs`.
        alpha: P(i) = p_i ** alpha / sum, so 0 is uniform.
        beta: The exponent of the importance weights, or a schedule ``[[step, value], ...]``.
        eps: An update sets p = |error| + eps.
        seed: Makes samples repeatable. By default it comes from NumPy's global generator.
        demonstrations: A data set, as `add_dataset` takes it, that is never evicted. Or a dict
            with it as `source`, and `columns`, `allow_pickle` or `actions`.
        demonstration_share: How much of each sample comes from them: a number, or a schedule.
        hindsight: ``{"reward_fn": f}``, and optionally `strategy`, `share` and `terminated_fn`.
        frame_stack: Observations are stacks of this many frames; store each frame once.
        compress: Store images as their differences from earlier ones, without loss.
        storage_dir: Keep large columns in memory-mapped files in this directory.

    Example:
        >>> replay = StepReplay(100)
        >>> replay.add(0.0, 1, 1.0, 1.0, False, False)
        >>> replay.add(1.0, 0, 4.0, 2.0, True, False)
        >>> batch = replay.sample(50, n_step=2, gamma=0.5)
        >>> sorted(set(zip(batch["obs"].tolist(), batch["rewards"].tolist())))
        [(0.0, 3.0), (1.0, 4.0)]
    """

    def __init__(
        self,
        capacity: int | float | str,
        *,
        num_envs: int | None = None,
        agents: Iterable[Hashable] | None = None,
        autoreset: Any = envs.NOT_GIVEN,
        alpha: float = 0,
        beta: Any = _BETA,
        eps: float = _EPS,
        seed: int | None = None,
        demonstrations: Any = None,
        demonstration_share: Any = DEMONSTRATION_SHARE,
        hindsight: Mapping[str, Any] | None = None,
        frame_stack: int | None = None,
        compress: bool = False,
        storage_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        settings = StepSettings(
            capacity=options.integer("capacity", capacity),
            num_envs=options.optional_integer("num_envs", num_envs, 1, _MOST_ENVS),
            agents=agent_list(agents),
            autoreset=envs.autoreset_mode(autoreset, num_envs),
            alpha=options.number("alpha", alpha),
            beta=options.schedule("beta", beta),
            eps=options.number("eps", eps),
            demonstration_share=options.schedule("demonstration_share", demonstration_share, 1),
            **options.storage(
                {"frame_stack": frame_stack, "compress": compress, "storage_dir": storage_dir}
            ),
        )
        if settings.capacity < (settings.num_envs or 1):
            raise ValueError(f"capacity must be at least num_envs, {num_envs}; got {capacity!r}")
        for name in {STATE, "__all__", None}.intersection(settings.agents or ()):
            raise ValueError(f"agents cannot include {name!r}")
        if not settings.alpha and (settings.beta, settings.eps) != (_BETA, _EPS):
            options.warn_once("step beta", "StepReplay ignores beta and eps, since alpha is 0.")
        self._backend = StepBackend(type(self), settings, seed, hindsight)
        self._backend.demonstrate(demonstrations)

    @classmethod
    def for_env(cls, env: Any, capacity: int | float | str, **options: Any) -> "StepReplay":
        """A buffer with the `num_envs`, `agents` and `autoreset` of `env`, unless `options` say."""
        takes_turns = envs.is_turn_based(env)
        shown = options.pop("demonstrations", None) if takes_turns else None
        replay = cls(capacity, **envs.settings_of(env, options))
        replay._backend.adder.resets.needs_infos = envs.may_go_on_after_endings(env)
        if takes_turns:
            replay._backend.take_turns()  # That decides how a data set's states are read.
            replay._backend.demonstrate(shown)
        return replay

    def __len__(self) -> int:
        """The env steps held."""
        with self._backend.guard.lock:
            return len(self._backend.trajectories.table)

    @property
    def capacity(self) -> int:
        return self._backend.trajectories.table.capacity

    def add(
        self,
        obs: Any,
        actions: Any,
        rewards: Any,
        new_obs: Any,
        terminateds: Any,
        truncateds: Any,
        infos: Any = None,
        *,
        env_ids: Any = None,
        **columns: Any,
    ) -> None:
        """Store a copy of one step of all envs. If anything is wrong, nothing is stored.

        Args:
            infos: As the env returned them. They tell of final observations and lost lives, and
                are stored only for `hindsight`.
            env_ids: The step is of only these envs, and the values are in their order.
            **columns: Further values to store, shaped as `actions` are. Four names are special.
                `state` and `new_state` belong to the env and not to an agent. `weight` is the new
                steps' priority. `alive` marks the agents that act, where `actions` has them all.
                A column `x` with a `new_x` or `next_x` is sampled as `obs` and `new_obs` are.
        """
        step = {"obs": obs, "actions": actions, "rewards": rewards, "new_obs": new_obs}
        with self._backend.guard:
            self._backend.add(step, terminateds, truncateds, infos, env_ids, columns)

    def add_turn(
        self,
        agent: Hashable,
        obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        action: Any,
        **columns: Any,
    ) -> None:
        """Take a copy of one turn of a turn-based env: `env.last()`, and the action.

        It stores the step from the agent's last turn to this one. If anything is wrong, nothing
        changes.

        Args:
            action: None for an agent that has ended.
            **columns: Further values of this turn. Samples have each `x`, and as `new_x` that of
                the agent's next turn. `weight` and `infos` are as in `add`.
        """
        with self._backend.guard:
            self._backend.add_turn(agent, Turn(obs, reward, terminated, truncated, action, columns))

    def mark_reset(self, env_ids: Any = None) -> None:
        """Say that you have reset these envs, or all, yourself. Their next step starts an episode.

        `env_ids` are indexes, or a mask. Turns that still await their outcome are dropped.
        """
        with self._backend.guard:
            self._backend.mark_reset(env_ids)

    @refusals.within_memory("batch_size")
    def sample(
        self,
        batch_size: int,
        n_step: int = 1,
        gamma: float = 0.99,
        *,
        agents: Any = None,
        beta: Any = None,
        device: Any = None,
    ) -> Data:
        """Draw n-step transitions, with replacement. For a team this is `sample_joint`.

        After `add_turn`, a step goes from an agent's turn to its own next one. The column `agent`
        then has its index among the buffer's agents, and `agents` limits the draw to theirs.

        A return stops where its episode does, and the column `n_step` says how many steps it spans.
        So the target is ``rewards + gamma ** n_step * ~terminateds * value(new_obs)``.

        Returns:
            `obs`, `actions`, `rewards`, `new_obs`, `terminateds`, `truncateds`, `n_step`,
            `weights`, `batch_indexes` and the further columns, shaped (B, ...). With a `device`
            they are torch tensors there, with rewards and weights as float32.
        """
        count, device = options.count("batch_size", batch_size, 0), checked_device(device)
        sample = self._backend.sample(count, transition_query(n_step, gamma), agents, beta)
        return to_device(sample, device)

    def batches(
        self, batch_size: int, prefetch: int = 2, **options: Any
    ) -> Generator[Data, None, None]:
        """Yield samples without end, while a thread draws the next `prefetch` of them.

        `options` are those of `sample`, or of `sample_sequences` if they include `length`. An error
        on the thread is raised here. The thread ends when the iterator is closed or dropped.
        """
        device = checked_device(options.pop("device", None))
        method = self.sample_sequences if "length" in options else self.sample
        inspect.signature(method).bind(batch_size, **options)
        draw = functools.partial(method, batch_size, **options)
        return made_ahead(lambda: to_device(draw(), device, pinned=True), prefetch)

    def update_priorities(self, batch_indexes: Any, errors: Any) -> None:
        """Set priorities from TD errors: one for each index, or a row of them that is combined.

        A sequence's errors set the priority of each of its steps that had a loss. Those on burn-in,
        padding and absent agents are ignored. If anything is wrong, nothing changes.
        """
        self._backend.update(batch_indexes, errors)

    def iter_episodes(self, *, agents: Any = None) -> Iterator[Data]:
        """Yield each episode's held steps, oldest first, with the columns of a `sample`.

        They have `t` in place of `weights` and `n_step`, and a team's also have `follows_reset`.
        `agents` is as in `sample_joint`.
        """
        return self._backend.iter_episodes(agents)

    def priorities(self) -> Array:
        """The env steps' priorities before the exponent, oldest first."""
        with self._backend.guard.lock:
            return self._backend.trajectories.table.priorities()

    def stats(self, debug: bool = False) -> dict[str, Any]:
        """Monitoring statistics. `debug` adds the spread of the priorities."""
        with self._backend.guard.lock:
            stats, *others = (source.stats(debug) for source in self._backend.sources)
            return stats | ({"demonstrations": others[0]} if others else {})
