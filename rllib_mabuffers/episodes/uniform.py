"""`MultiAgentEpisodeReplayBuffer`, on which the prioritized one builds."""

import os
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils.replay_buffers import multi_agent_episode_buffer as rllib

from ..core import options
from ..core.buffer import Buffer
from ..core.data import Array
from ..core.selector import Ranking, Selector
from ..core.storage import Storage, storage_options
from ..core.stream import Dump
from ..plugin.learners import learners_of_caller
from ..plugin.naming import AnswersToItsName
from ..plugin.options import given_weight, priority_options, warn_of_unknown
from ..plugin.sample_batches import make_batch
from . import dressing, sampling
from .chunks import label, read_chunks
from .metrics import Metrics
from .request import Request, is_synchronized, parse
from .store import Store


class MultiAgentEpisodeReplayBuffer(
    Buffer, rllib.MultiAgentEpisodeReplayBuffer, metaclass=AnswersToItsName
):
    """Uniform replay of single- and multi-agent episodes, which may arrive in chunks.

    Args:
        capacity: Env steps.
        batch_size_B: The default for `sample`'s `num_items`.
        batch_length_T: The default for `sample`'s `batch_length_T`.
        metrics_num_episodes_for_smoothing: The window of RLlib's mean metrics.
        replay_mode: "independent", or "synchronized" (also "lockstep") to draw the same env
            steps for all modules.
        num_learners: How many learners share the episodes of a sample, which decides the order
            of their errors. By default it is that of the algorithm that builds the buffer.
        frame_stack: Observations are this many frames along their last axis; store each once.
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
        replay_mode: Any = "independent",
        num_learners: int | None = None,
        frame_stack: int | None = None,
        storage_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        window = "metrics_num_episodes_for_smoothing"
        shape = {
            "batch_size_B": options.integer("batch_size_B", batch_size_B),
            "batch_length_T": options.integer("batch_length_T", batch_length_T, 0),
            window: options.integer(window, metrics_num_episodes_for_smoothing),
        }
        num_learners = options.optional_integer("num_learners", num_learners, 0)
        settings = {
            "capacity": options.integer("capacity", capacity),
            "replay_mode": "synchronized" if is_synchronized(replay_mode) else "independent",
            "num_learners": learners_of_caller() if num_learners is None else num_learners,
            **shape,
            **storage_options({"frame_stack": frame_stack, "storage_dir": storage_dir}),
            **priority_options(1.0, kwargs),
        }
        warn_of_unknown(self._public_name(), kwargs, [*settings, "seed"])
        super().__init__(capacity=1, **shape)  # RLlib allocates by capacity, for its own storage.
        self._start(settings, seed)
        self.capacity = settings["capacity"]
        self.sampled_timesteps = self._samples = 0
        self.sampled_timesteps_per_module: Counter[Hashable] = Counter()
        self._store = self._new_store()
        self._metrics = Metrics(self._store)

    def add(self, episodes: Any, weight: Any = None) -> None:
        """Store a copy of an episode chunk or a list of them, evicting the oldest env steps.

        A chunk that continues an earlier one is joined to it. In a prioritized buffer `weight`
        sets the new rows' priority: one number, or a dict of them by module. If anything is
        wrong a `ValueError` says what, and nothing is stored.
        """
        chunks = read_chunks(episodes)
        weight = weight if self._prioritized else None
        with self._lock:
            self._store.add(chunks, lambda module: given_weight(weight, module))

    def sample(self, num_items: int | None = None, **kwargs: Any) -> list[SingleAgentEpisode]:
        """Draw, with replacement, `num_items` transitions for each module, as one-step episodes.

        Args:
            num_items: Or `batch_size_B`. Env steps if replay is synchronized. With sequences,
                as many are drawn as hold this many steps.
            **kwargs: RLlib's: `n_step` (a number, or an inclusive range), `gamma`, `beta`,
                `batch_length_T`, `lookback`, `min_batch_length_T` (the burn-in),
                `include_infos`, `include_extra_model_outputs`, `replay_mode`,
                `modules_to_sample` and `to_numpy`.
        """
        request = parse(self._settings, num_items, **kwargs)
        with self._lock:
            sample = self._draw(request, self._settings["num_learners"])
            return dressing.episodes(self._store, sample, request, self._samples)

    def sample_batch(self, num_items: int | None = None, **kwargs: Any) -> MultiAgentBatch:
        """As `sample`, but as the columns that a learner takes, with `batch_indexes`."""
        request = parse(self._settings, num_items, **kwargs)
        with self._lock:
            sample = self._draw(request, 1)
        batches = {}
        for module, drawn in sample.items():
            batch = make_batch(sampling.columns(drawn, request), int(drawn.lengths.sum()))
            if request.length:
                batch.zero_padded, batch.max_seq_len = True, request.length
            batches[module] = batch
        if request.synchronized and batches and not request.length:
            return MultiAgentBatch(batches, request.count)
        return MultiAgentBatch(batches, sum(map(len, batches.values())))

    def priorities(self, policy_id: Hashable | None = None) -> Array:
        """A module's priorities before the exponent, oldest first; env steps' if synchronized.

        `policy_id` may be left out where there is just one set of them.
        """
        with self._lock:
            return self._selector(policy_id).priorities()

    def stats(self, debug: bool = False) -> dict[str, Any]:
        """Figures for each module under ``policy_<id>``. `debug` adds the priorities' spread."""
        with self._lock:
            store = self._store
            return {
                f"policy_{module}": {
                    "added_count": group.rows.tail,
                    "sampled_count": self.sampled_timesteps_per_module[module],
                    "est_size_bytes": group.nbytes + store.runs[module].ends.nbytes,
                    "num_entries": len(group.rows),
                    "fill": len(store.table) / self.capacity,
                    **self._selector(module).health(debug),
                }
                for module, group in store.table.groups.items()
            }

    def get_metrics(self) -> dict[str, Any]:
        """RLlib's replay metrics, for the time since the last call."""
        with self._lock:
            self._update_add_metrics(**self._metrics.of_adding())
            if (sampled := self._metrics.of_sampling()) is not None:
                self._update_sample_metrics(**sampled)
            metrics: dict[str, Any] = super().get_metrics()
        return metrics

    def get_module_ids(self) -> list[Hashable]:
        """The modules that have rows."""
        with self._lock:
            return [m for m, group in self._store.table.groups.items() if len(group.rows)]

    def get_num_timesteps(self, module_id: Hashable | None = None) -> int:
        """The env steps held, or one module's rows."""
        with self._lock:
            table = self._store.table
            if module_id is None:
                return len(table)
            return len(table.groups[module_id].rows) if module_id in table.groups else 0

    def get_added_timesteps(self, module_id: Hashable | None = None) -> int:
        """The env steps ever added, or one module's rows."""
        with self._lock:
            groups = self._store.table.groups
            if module_id is None:
                return self._store.steps_added
            return groups[module_id].rows.tail if module_id in groups else 0

    def get_sampled_timesteps(self, module_id: Hashable | None = None) -> int:
        """The steps ever asked for, or those that one module has given."""
        if module_id is None:
            return self.sampled_timesteps
        return self.sampled_timesteps_per_module[module_id]

    def get_num_agent_timesteps(self) -> int:
        """The rows held, over all modules."""
        with self._lock:
            return sum(map(self.get_num_timesteps, self._store.runs))

    def get_added_agent_timesteps(self) -> int:
        """The rows ever added, over all modules."""
        with self._lock:
            return self._store.rows_added.total()

    def get_num_episodes(self, module_id: Hashable | None = None) -> int:
        """The episodes that have a step here, or one module's agent episodes."""
        with self._lock:
            store = self._store
            return store.episodes if module_id is None else len(store.runs.get(module_id, ()))

    def get_num_episodes_evicted(self, module_id: Hashable | None = None) -> int:
        """The episodes whose last step has left, or one module's agent episodes."""
        with self._lock:
            store = self._store
            if module_id is None:
                return store.episodes_added - store.episodes
            return int(store.runs[module_id].evicted[:, 1].sum()) if module_id in store.runs else 0

    def _new_store(self) -> Store:
        settings = self._settings
        ranking = Ranking(settings["alpha"], settings["eps"]) if self._prioritized else None
        storage = Storage(settings["frame_stack"], settings["storage_dir"])
        return Store(self.capacity, storage, ranking, settings["replay_mode"] == "synchronized")

    def _selector(self, module: Hashable | None) -> Selector:
        """What holds a module's priorities."""
        table = self._store.table
        if module is None and (self._store.synchronized or len(table.groups) < 2):
            module = next(iter(table.groups), None)
        if table.groups and module not in table.groups:
            raise ValueError(f"unknown {label(module)}; the known modules are {list(table.groups)}")
        if self._store.synchronized or not table.groups:
            return table.selector
        return table.groups[module].selector

    def _draw(self, request: Request, num_learners: int) -> dict[Hashable, sampling.Drawn]:
        beta = options.value_at(request.beta, self._store.steps_added)
        sample = sampling.draw(self._store, request, self._rng, beta)
        self._metrics.count(sample)
        self._samples += 1
        self.sampled_timesteps += request.count * bool(sample)
        for module, drawn in sample.items():
            self.sampled_timesteps_per_module[module] += int(drawn.lengths.sum())
        return sample

    def _dump(self) -> Dump:
        counts = [self._samples, self.sampled_timesteps, dict(self.sampled_timesteps_per_module)]
        return {
            "episodes": self._store.dump(),
            "sampled": counts,
            "frames": self._store.storage.dump(),
        }

    def _restore(self, dump: Dump) -> Callable[[], None]:
        if "episodes" not in dump:
            raise ValueError(f"it is the state of a {dump['class']}, not of an episode buffer")
        theirs, ours = dump["options"]["replay_mode"], self._settings["replay_mode"]
        if theirs != ours:
            raise ValueError(f"it has replay_mode={theirs!r}, expected {ours!r}")
        store = self._new_store()
        with store.storage.restoring(dump["frames"]):
            store.restore(dump["episodes"])
        metrics = Metrics(store)
        samples, steps, by_module = dump["sampled"]
        counts = int(samples), int(steps), Counter(by_module)

        def adopt() -> None:
            self._store, self._metrics = store, metrics
            self._samples, self.sampled_timesteps, self.sampled_timesteps_per_module = counts

        return adopt


EpisodeReplayBuffer = MultiAgentEpisodeReplayBuffer
