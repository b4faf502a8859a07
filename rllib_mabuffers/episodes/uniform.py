"""`MultiAgentEpisodeReplayBuffer`, on which the prioritized one builds."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch

from ..compat.buffer_bases import EpisodeBufferBase
from ..compat.chunks import read_chunks
from ..compat.learners import learners_of_caller
from ..compat.modules import StoredModules
from ..compat.replay_options import (
    priority_options,
    warn_of_idle_priorities,
    warn_of_idle_weight,
    warn_of_unknown,
)
from ..core import STATE, Array, Trajectories, options, refusals, subclasses
from ..trajectory_backend import DEMONSTRATION_SHARE
from ..trajectory_buffer import TrajectoryBuffer
from .backend import EpisodeBackend
from .batch_output import to_batch
from .episode_output import to_episodes
from .held_episodes import episodes_in
from .request import EpisodeSettings, is_synchronized, parse


class MultiAgentEpisodeReplayBuffer(TrajectoryBuffer[EpisodeBackend], EpisodeBufferBase):
    """Uniform replay of single- and multi-agent episodes, which may arrive in chunks.

    Args:
        capacity: Env steps.
        batch_size_B: The default for `sample`'s `num_items`.
        batch_length_T: The default for `sample`'s `batch_length_T`.
        metrics_num_episodes_for_smoothing: The window of RLlib's mean metrics.
        include_extra_model_outputs: The default for `sample`'s option of that name. It lets a
            column that a subclass's `add` puts among those outputs reach the loss.
        replay_mode: "independent", or "synchronized" (also "lockstep") to draw the same env
            steps for all modules.
        state_key: Names a global state in the agents' Dict observations or infos. It is stored
            once an env step, and joint samples have it as `state`.
        modules_to_store: Store only these modules' rows, and drop those of the others.
        store_others_as: Store the other modules' rows as this module's instead.
        demonstrations: A data set, as `add_dataset` takes it, that is never evicted. Or a dict
            with it as `source`, and `columns`, `allow_pickle` or `actions`.
        demonstration_share: How much of each sample comes from them: a number, or a schedule.
        hindsight: ``{"reward_fn": f}``, and optionally `strategy`, `share` and `terminated_fn`.
        num_learners: How many learners share the episodes of a sample, which decides the order
            of their errors. By default it is that of the algorithm that builds the buffer.
        frame_stack: Observations are stacks of this many frames; store each frame once.
        compress: Store images as their differences from earlier ones, without loss.
        storage_dir: Keep large columns in memory-mapped files in this directory.
        seed: Makes samples repeatable. By default it comes from NumPy's global generator.

    Example:
        >>> episode = SingleAgentEpisode(
        ...     observations=[0, 1, 2], actions=[0, 0], rewards=[1.0, 1.0], len_lookback_buffer=0
        ... )
        >>> buffer = MultiAgentEpisodeReplayBuffer(capacity=100)
        >>> buffer.add(episode)
        >>> batch = buffer.sample_batch(50, n_step=2, gamma=0.5)["default_policy"]
        >>> sorted(set(batch["rewards"].tolist()))
        [1.0, 1.5]
    """

    _prioritized = False

    def __init__(
        self,
        capacity: int | float | str = 10000,
        *,
        batch_size_B: int = 16,
        batch_length_T: int = 1,
        metrics_num_episodes_for_smoothing: int = 100,
        include_extra_model_outputs: bool = False,
        replay_mode: Any = "independent",
        state_key: str | None = None,
        modules_to_store: Iterable[Hashable] | None = None,
        store_others_as: Hashable | None = None,
        demonstrations: Any = None,
        demonstration_share: Any = DEMONSTRATION_SHARE,
        hindsight: Mapping[str, Any] | None = None,
        num_learners: int | None = None,
        frame_stack: int | None = None,
        compress: bool = False,
        storage_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        window = "metrics_num_episodes_for_smoothing"
        shape: dict[str, Any] = {
            "batch_size_B": options.count("batch_size_B", batch_size_B),
            "batch_length_T": options.integer(
                "batch_length_T", batch_length_T, 0, options.MOST_STEPS
            ),
            window: options.integer(window, metrics_num_episodes_for_smoothing),
        }
        num_learners = options.optional_integer("num_learners", num_learners, 0)
        stored = StoredModules.parse(
            {"modules_to_store": modules_to_store, "store_others_as": store_others_as}
        )
        settings = EpisodeSettings(
            capacity=options.integer("capacity", capacity),
            replay_mode="synchronized" if is_synchronized(replay_mode) else "independent",
            num_learners=learners_of_caller() if num_learners is None else num_learners,
            **shape,
            include_extra_model_outputs=options.flag(
                "include_extra_model_outputs", include_extra_model_outputs
            ),
            state_key=options.optional_name("state_key", state_key),
            **stored._asdict(),
            demonstration_share=options.schedule("demonstration_share", demonstration_share, 1),
            **options.storage(
                {"frame_stack": frame_stack, "compress": compress, "storage_dir": storage_dir}
            ),
            **priority_options(1.0, kwargs),
        )
        name = subclasses.own_class(type(self)).__name__
        warn_of_unknown(name, kwargs, [*vars(settings), "seed", "demonstrations", "hindsight"])
        warn_of_idle_priorities(name, self._prioritized, kwargs)
        self._backend = EpisodeBackend(type(self), settings, seed, hindsight, self._prioritized)
        self._backend.demonstrate(demonstrations)
        super().__init__(capacity=1, **shape)  # RLlib allocates by capacity, for its own storage.
        self.capacity = settings.capacity
        del self.__dict__["episodes"]

    @property
    def episodes(self) -> Any:
        """A list of all that `iter_episodes` yields, unless a subclass has set this attribute."""
        return (
            self.__dict__["episodes"] if "episodes" in self.__dict__ else list(self.iter_episodes())
        )

    @episodes.setter
    def episodes(self, value: Any) -> None:
        self.__dict__["episodes"] = value

    @property
    def sampled_timesteps(self) -> int:
        """The steps ever asked for."""
        return self._backend.trajectories.table.sampled_steps

    @sampled_timesteps.setter
    def sampled_timesteps(self, steps: int) -> None:
        self._backend.trajectories.table.sampled_steps = int(steps)

    @property
    def sampled_timesteps_per_module(self) -> Counter[Hashable]:
        """The steps ever sampled from each module."""
        return self._backend.trajectories.table.sampled_rows

    @sampled_timesteps_per_module.setter
    def sampled_timesteps_per_module(self, steps: Mapping[Hashable, int]) -> None:
        self._backend.trajectories.table.sampled_rows = Counter(steps)

    def add(self, episodes: Any, weight: Any = None) -> None:
        """Store a copy of an episode chunk or a list of them, evicting the oldest env steps.

        A chunk that continues an earlier one is joined to it. In a prioritized buffer `weight`
        sets the new rows' priority: one number, or a dict of them by module. If anything is
        wrong a `ValueError` says what, and nothing is stored.
        """
        backend = self._backend
        chunks = read_chunks(episodes, backend.stored)
        if weight is not None and not self._prioritized:
            warn_of_idle_weight(backend.class_name)
            weight = None
        with backend.guard:
            backend.add(chunks, weight)

    @refusals.within_memory("num_items, batch_length_T or lookback")
    def sample(self, num_items: int | None = None, **kwargs: Any) -> list[SingleAgentEpisode]:
        """Draw, with replacement, `num_items` transitions for each module, as one-step episodes.

        Args:
            num_items: Or `batch_size_B`. Env steps if replay is synchronized. With sequences,
                as many are drawn as hold this many steps.
            **kwargs: RLlib's: `n_step` (a number, or an inclusive range), `gamma`, `beta`,
                `batch_length_T`, `lookback`, `min_batch_length_T` (the burn-in),
                `include_infos`, `include_extra_model_outputs`, `replay_mode`,
                `modules_to_sample` and `to_numpy`. And `include_ids`, which adds each step's
                `agent_id`, `t` and `eps_id`.
        """
        backend = self._backend
        request = parse(backend.settings, num_items, **kwargs)
        with backend.guard.lock:
            samples = backend.sample(request, backend.settings.num_learners)
            stack = (backend.for_learner.query or request.query).stack
            return to_episodes(samples, backend.spaces, request, backend.samples, stack)

    @refusals.within_memory("num_items, batch_length_T or lookback")
    def sample_batch(self, num_items: int | None = None, **kwargs: Any) -> MultiAgentBatch:
        """As `sample`, but as the columns that a learner takes, with `batch_indexes`."""
        request = parse(self._backend.settings, num_items, **kwargs)
        with self._backend.guard.lock:
            samples = self._backend.sample_columns(request)
        return to_batch(samples, request)

    def iter_episodes(self) -> Iterator[Any]:
        """Yield copies of the held episodes, oldest first, as single- or multi-agent episodes."""
        return itertools.chain.from_iterable(self._backend.each_episode(episodes_in))

    def priorities(self, policy_id: Hashable | None = None) -> Array:
        """A module's priorities before the exponent, oldest first; env steps' if synchronized.

        `policy_id` may be left out where there is just one set of them.
        """
        with self._reading() as trajectories:
            return trajectories.table.priorities(self._backend.meant_by(policy_id))

    def stats(self, debug: bool = False) -> dict[str, Any]:
        """The buffer's `fill`, and each module's figures under ``policy_<id>``.

        `debug` adds the spread of the priorities.
        """
        with self._reading() as trajectories:
            known = trajectories.known_groups
            modules = {f"policy_{m}": trajectories.group_stats(m, debug) for m in known}
            if STATE in trajectories.table.held_groups:
                modules["state"] = trajectories.group_stats(STATE, False)
            if (demonstrations := self._backend.demonstrations) is not None:
                modules["demonstrations"] = {
                    f"policy_{module}": demonstrations.group_stats(module, debug)
                    for module in demonstrations.held_groups
                }
            return {"fill": len(trajectories.table) / self.capacity, **modules}

    def get_metrics(self) -> dict[str, Any]:
        """RLlib's replay metrics, for the time since the last call."""
        with self._reading() as trajectories:
            self._log_metrics(*self._backend.metrics.report(trajectories))
            metrics: dict[str, Any] = super().get_metrics()
        return metrics

    def get_module_ids(self) -> list[Hashable]:
        """The modules that have rows, or demonstrations."""
        with self._reading():
            return [module for module in self._backend.spaces if module != STATE]

    def get_num_timesteps(self, module_id: Hashable | None = None) -> int:
        """The env steps held, or one module's rows."""
        with self._reading() as trajectories:
            table = trajectories.table
            return len(table if module_id is None else table.positions(module_id))

    def get_added_timesteps(self, module_id: Hashable | None = None) -> int:
        """The env steps ever added, or one module's rows."""
        return int(self._counts(module_id).steps_added)

    def get_sampled_timesteps(self, module_id: Hashable | None = None) -> int:
        """The steps ever asked for, or those sampled from one module."""
        return int(self._counts(module_id).steps_sampled)

    def get_num_agent_timesteps(self) -> int:
        """The rows held, over all modules."""
        with self._reading() as trajectories:
            return sum(map(self.get_num_timesteps, trajectories.held_groups))

    def get_added_agent_timesteps(self) -> int:
        """The rows ever added, over all modules."""
        with self._reading() as trajectories:
            return sum(map(self.get_added_timesteps, trajectories.known_groups))

    def get_num_episodes(self, module_id: Hashable | None = None) -> int:
        """The episodes that have a step here, or one module's agent episodes."""
        counts = self._counts(module_id)
        return int(counts.episodes_added - counts.episodes_evicted)

    def get_num_episodes_evicted(self, module_id: Hashable | None = None) -> int:
        """The episodes that have been evicted entirely, or one module's agent episodes."""
        return int(self._counts(module_id).episodes_evicted)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Trajectories]:
        with self._backend.guard.lock:
            yield self._backend.trajectories

    def _counts(self, module: Hashable | None) -> Any:
        with self._reading() as trajectories:
            return trajectories.counts() if module is None else trajectories.group_counts(module)


EpisodeReplayBuffer = MultiAgentEpisodeReplayBuffer
