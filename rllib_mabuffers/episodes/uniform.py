"""`MultiAgentEpisodeReplayBuffer`, on which the prioritized one builds."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils.replay_buffers import multi_agent_episode_buffer as rllib

from ..compat.learners import learners_of_caller
from ..compat.metrics import keep_only
from ..compat.modules import StoredModules
from ..compat.naming import AnswersToItsName
from ..compat.replay_options import (
    given_weight,
    priority_options,
    warn_of_idle_priorities,
    warn_of_idle_weight,
)
from ..compat.sample_batches import make_batch
from ..core.buffer import Buffer
from ..core.columns.factory import ColumnFactory, storage_options
from ..core.common import options
from ..core.common.dumps import Dump
from ..core.common.errors import within_memory
from ..core.common.nests import Array
from ..core.common.options import warn_of_unknown
from ..core.selection.selector import PriorityRule, Selector
from . import output, sampling
from .chunks import EpisodeChunk, read_chunks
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
        modules_to_store: Store only these modules' rows, and drop those of the others.
        store_others_as: Store the other modules' rows as this module's instead.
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
        modules_to_store: Iterable[Hashable] | None = None,
        store_others_as: Hashable | None = None,
        num_learners: int | None = None,
        frame_stack: int | None = None,
        storage_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        window = "metrics_num_episodes_for_smoothing"
        shape = {
            "batch_size_B": options.count("batch_size_B", batch_size_B),
            "batch_length_T": options.integer(
                "batch_length_T", batch_length_T, 0, options.MOST_STEPS
            ),
            window: options.integer(window, metrics_num_episodes_for_smoothing),
        }
        num_learners = options.optional_integer("num_learners", num_learners, 0)
        self._stored = StoredModules.parse(
            {"modules_to_store": modules_to_store, "store_others_as": store_others_as}
        )
        settings = {
            "capacity": options.integer("capacity", capacity),
            "replay_mode": "synchronized" if is_synchronized(replay_mode) else "independent",
            "num_learners": learners_of_caller() if num_learners is None else num_learners,
            **shape,
            **self._stored._asdict(),
            **storage_options({"frame_stack": frame_stack, "storage_dir": storage_dir}),
            **priority_options(1.0, kwargs),
        }
        warn_of_unknown(self._public_name(), kwargs, [*settings, "seed"])
        warn_of_idle_priorities(self._public_name(), self._prioritized, kwargs)
        super().__init__(capacity=1, **shape)  # RLlib allocates by capacity, for its own storage.
        self._start(settings, seed)
        self.capacity = settings["capacity"]
        self.sampled_timesteps = self._samples = 0
        self.sampled_timesteps_per_module: Counter[Hashable] = Counter()
        self._matching: set[Hashable] = set()
        self._store = self._new_store()
        self._metrics = Metrics(self._store)

    def add(self, episodes: Any, weight: Any = None) -> None:
        """Store a copy of an episode chunk or a list of them, evicting the oldest env steps.

        A chunk that continues an earlier one is joined to it. In a prioritized buffer `weight`
        sets the new rows' priority: one number, or a dict of them by module. If anything is
        wrong a `ValueError` says what, and nothing is stored.
        """
        chunks = read_chunks(episodes, self._stored)
        if weight is not None and not self._prioritized:
            warn_of_idle_weight(self._public_name())
            weight = None
        with self._guard:
            if self._stored.store_others_as is not None:
                self._check_spaces(chunks)
            self._store.add(chunks, lambda module: given_weight(weight, module))
            if not self._store.runs_added:
                self._stored.warn_if_none_came(self._store.steps_added, self._store.storage.warn)

    @within_memory("num_items, batch_length_T or lookback")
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
        request = parse(self._settings, num_items, **kwargs)
        with self._guard.lock:
            sample = self._draw(request, self._settings["num_learners"])
            return output.episodes(self._store, sample, request, self._samples)

    @within_memory("num_items, batch_length_T or lookback")
    def sample_batch(self, num_items: int | None = None, **kwargs: Any) -> MultiAgentBatch:
        """As `sample`, but as the columns that a learner takes, with `batch_indexes`."""
        request = parse(self._settings, num_items, **kwargs)
        with self._guard.lock:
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
        with self._guard.lock:
            return self._selector(policy_id).priorities()

    def stats(self, debug: bool = False) -> dict[str, Any]:
        """The buffer's `fill`, and each module's figures under ``policy_<id>``.

        `debug` adds the spread of the priorities.
        """
        with self._guard.lock:
            store = self._store
            modules = {f"policy_{m}": self._module_stats(m, debug) for m in store.runs_added}
            return {"fill": len(store.table) / self.capacity, **modules}

    def get_metrics(self) -> dict[str, Any]:
        """RLlib's replay metrics, for the time since the last call."""
        with self._guard.lock:
            adding, sampling = self._metrics.report()
            self._update_add_metrics(**adding)
            if sampling is not None:
                self._update_sample_metrics(**sampling)
            named = adding["agent_to_num_steps_added"] | adding["module_to_num_steps_added"]
            keep_only(self.metrics.stats, named)
            metrics: dict[str, Any] = super().get_metrics()
        return metrics

    def get_module_ids(self) -> list[Hashable]:
        """The modules that have rows."""
        with self._guard.lock:
            return list(self._store.table.groups)

    def get_num_timesteps(self, module_id: Hashable | None = None) -> int:
        """The env steps held, or one module's rows."""
        with self._guard.lock:
            table = self._store.table
            return len(table if module_id is None else table.row_selector(module_id) or ())

    def get_added_timesteps(self, module_id: Hashable | None = None) -> int:
        """The env steps ever added, or one module's rows."""
        with self._guard.lock:
            store = self._store
            return store.steps_added if module_id is None else store.totals(module_id)[0]

    def get_sampled_timesteps(self, module_id: Hashable | None = None) -> int:
        """The steps ever asked for, or those that one module has given."""
        if module_id is None:
            return self.sampled_timesteps
        return self.sampled_timesteps_per_module[module_id]

    def get_num_agent_timesteps(self) -> int:
        """The rows held, over all modules."""
        with self._guard.lock:
            return sum(map(self.get_num_timesteps, self._store.runs))

    def get_added_agent_timesteps(self) -> int:
        """The rows ever added, over all modules."""
        with self._guard.lock:
            return sum(map(self.get_added_timesteps, self._store.runs_added))

    def get_num_episodes(self, module_id: Hashable | None = None) -> int:
        """The episodes that have a step here, or one module's agent episodes."""
        with self._guard.lock:
            store = self._store
            return store.episodes if module_id is None else len(store.runs.get(module_id, ()))

    def get_num_episodes_evicted(self, module_id: Hashable | None = None) -> int:
        """The episodes whose last step has left, or one module's agent episodes."""
        with self._guard.lock:
            store = self._store
            if module_id is None:
                return store.episodes_added - store.episodes
            return store.totals(module_id)[3]

    def _new_store(self) -> Store:
        settings = self._settings
        priority_rule = (
            PriorityRule(settings["alpha"], settings["eps"]) if self._prioritized else None
        )
        storage = ColumnFactory(settings["frame_stack"], settings["storage_dir"], self._guard)
        return Store(
            self.capacity, storage, priority_rule, settings["replay_mode"] == "synchronized"
        )

    def _check_spaces(self, chunks: list[EpisodeChunk]) -> None:
        """Compare each module that is stored as another with that one, the first time it plays."""
        home = self._stored.store_others_as
        expected = self._store.spaces.get(home)
        for piece in (piece for chunk in chunks for piece in chunk.pieces):
            if piece.module == home and piece.played_by not in self._matching:
                expected = expected or piece.spaces
                self._stored.check_spaces(piece.played_by, piece.spaces, expected)
                self._matching.add(piece.played_by)

    def _module_stats(self, module: Hashable, debug: bool) -> dict[str, Any]:
        store, table = self._store, self._store.table
        held = module in table.groups
        return {
            "added_count": self.get_added_timesteps(module),
            "sampled_count": self.sampled_timesteps_per_module[module],
            "est_size_bytes": table.bytes_of(module) + store.runs[module].ends.nbytes
            if held
            else 0,
            "num_entries": self.get_num_timesteps(module),
            "fill": table.groups[module].steps / self.capacity if held else 0.0,
            **self._selector(module).health(debug and held),
        }

    def _selector(self, module: Hashable | None) -> Selector:
        """What holds a module's priorities."""
        store = self._store
        if module is None and (store.synchronized or len(store.runs_added) < 2):
            module = next(iter(store.runs_added), None)
        store.check_known(module)
        rows = store.table.row_selector(module)
        return store.table.selector if store.synchronized or rows is None else rows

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
