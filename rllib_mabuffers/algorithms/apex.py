"""`ApexDQN`: distributed prioritized experience replay (Horgan et al., 2018)."""

import collections
import functools
import logging
import time
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import ray
import torch
from ray.rllib.algorithms.dqn import DQN
from ray.rllib.utils import metrics as keys
from ray.util import placement_group, remove_placement_group

from ..compat.learners import ask_learner, batch_arguments, can_skip_connector, module_spaces
from ..compat.metrics import aggregate_runners
from ..compat.modules import StoredModules
from ..core import backend_of
from ..shards.placement import this_node
from ..shards.replay import ShardedReplay
from .apex_flow import Feeders, Prefetcher
from .apex_runner import HORIZONS, horizons_of
from .apex_settings import NO_CONNECTORS, ApexSettings, replay_flag
from .draws import Draw
from .pace import Pace
from .reporting import report_replay
from .run import Run
from .settings import ReplayChanges

logger = logging.getLogger(__name__)

_POLL_S = 0.02  # How long an idle driver waits for its runners at a time.
_STEP_S = 1.0  # The longest that a training step waits for something to do.
_PROBE_S = 2.0  # The time between checks for failed runners that have restarted.
_STARVED_S = 30.0  # The time without any runner's report after which a warning is logged.


class ApexDQNConfig(ApexSettings):
    """DQN's settings, with those of Ray 2.8's Ape-X. docs/reference/apex.md lists them.

    Example:
        >>> config = ApexDQNConfig().environment("CartPole-v1").env_runners(num_env_runners=8)
        >>> config = config.training(optimizer={"num_replay_buffer_shards": 2})
        >>> config.num_shards, config.replay_buffer_config["capacity"]
        (2, 2000000)
    """

    def __init__(self, algo_class: Any = None) -> None:
        super().__init__(algo_class or ApexDQN)


class ApexDQN(Run, DQN):
    """Ape-X: DQN whose env runners fill a sharded buffer while the learner trains from it.

    `local_replay_buffer` is the `ShardedReplay`. Runners add their steps to it directly, and
    send the driver only step counts and metrics.

    Example:
        >>> config = ApexDQNConfig().environment("CartPole-v1").env_runners(num_env_runners=2)
        >>> algorithm = config.build_algo()  # doctest: +SKIP
        >>> results = algorithm.train()  # doctest: +SKIP
        >>> algorithm.stop()  # doctest: +SKIP
    """

    @classmethod
    def get_default_config(cls) -> ApexDQNConfig:
        return ApexDQNConfig()

    @classmethod
    def default_resource_request(cls, config: Any) -> Any:
        """The resources of the driver, runners and learners. Shards reserve none."""
        request = super().default_resource_request(config)
        held = ray.cluster_resources() if ray.is_initialized() else None
        if held and any(n > held.get(name, 0) for name, n in request.required_resources.items()):
            logger.warning(
                "%s The trial waits until the cluster grows.", _describe_shortage(request.bundles)
            )
        return request

    def setup(self, config: Any) -> None:
        self._check_resources()
        super().setup(config)
        self._probed_at = self._fed_at = time.monotonic()

    def _prepare(self) -> None:
        super()._prepare()
        length = max((own.length for own in self._draws.values()), default=0)
        if length and not self.config.holds_episodes:
            raise ValueError(
                "shards of single transitions cannot train recurrent modules. Use R2D2Config, "
                "whose replay_buffer_config has an episode buffer as its type"
            )
        if length * self.config.num_shards > self.local_replay_buffer.capacity:
            raise ValueError(
                f"each shard's share of the capacity must hold max_seq_len={length} steps"
            )
        if not ask_learner(self.learner_group, can_skip_connector):
            raise ValueError(NO_CONNECTORS)

    # These are made on first use, which may be by a callback at the end of RLlib's `setup`.
    @functools.cached_property
    def _feeders(self) -> Feeders:
        replay = self.local_replay_buffer
        return Feeders(self.env_runner_group, replay, self.config, self._weights_for_runners)

    @functools.cached_property
    def _pace(self) -> Pace:
        config = self.config
        envs = max(1, config.num_env_runners) * config.num_envs_per_env_runner
        one_round = envs * config.get_rollout_fragment_length()
        intensity = float(config.training_intensity or 0)
        slack = 2 * config.total_train_batch_size + intensity * one_round
        return Pace(int(config.num_steps_sampled_before_learning_starts), intensity, slack)

    @functools.cached_property
    def _prefetcher(self) -> Prefetcher:
        prefetcher = Prefetcher(self.local_replay_buffer, self.config)
        prefetcher.draw_for(self._trained_draws())
        return prefetcher

    def _trained_draws(self) -> dict[Hashable, Draw]:
        return {module_id: self._draws[module_id] for module_id in self._trained_modules()}

    def step(self) -> dict[str, Any]:
        self._replay_changes.warn(self.config.replay_buffer_config)
        # A learner in this process keeps to its CPUs, as Ray makes one in an actor do. More
        # threads would spin on the cores that the runners need.
        config, threads = self.config, torch.get_num_threads()
        own = 1 if config.num_cpus_per_learner == "auto" else config.num_cpus_per_learner
        torch.set_num_threads(max(1, int(own), int(config.num_cpus_for_main_process)))
        self._fed_at = time.monotonic()
        self._prefetcher.draw_for(self._trained_draws())
        self._check_stored_spaces()
        try:
            results: dict[str, Any] = super().step()
        finally:
            torch.set_num_threads(threads)
        if self.env_runner is not None:  # `get_module` returns the local runner's copy.
            self.env_runner.set_state(self._learner_weights())
        stats = self.local_replay_buffer.stats(debug=True)
        totals = {name: value for name, value in stats.items() if not isinstance(value, dict)}
        results[keys.REPLAY_BUFFER_RESULTS] = totals
        report_replay(results, stats)
        return results

    def training_step(self) -> None:
        self._run_rounds()

    def _round(self) -> None:
        """Collect the runners' reports, request more samples, and train on at most one batch."""
        pace, deadline = self._pace, time.monotonic() + _STEP_S
        reports = self._feeders.collect(0.0)
        while True:
            self._count_sampled(sum(report.steps for report in reports))
            if pace.may_sample:
                self._feeders.request()
            if reports or pace.may_train or time.monotonic() > deadline:
                break
            reports = self._feeders.collect(_POLL_S)
            if not reports and not self.env_runner_group.num_in_flight_async_reqs():
                time.sleep(_POLL_S)
        if reports:
            aggregate_runners(self.metrics, [r.metrics for r in reports if r.metrics])
            self._fed_at = time.monotonic()
        elif pace.may_sample and self.config.num_env_runners:
            self._watch_runners()
        if pace.may_train:
            self._learn()

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        """As RLlib's, but at most once in `_PROBE_S`, since probing a dead runner blocks."""
        if env_runner_group is not self.env_runner_group:
            return list(super().restore_env_runners(env_runner_group))
        if time.monotonic() < self._probed_at + _PROBE_S:
            return []
        restored: list[int] = super().restore_env_runners(env_runner_group)
        self._feeders.restarted(restored)
        self._probed_at = time.monotonic()
        return restored

    def remove_module(self, module_id: Any, **kwargs: Any) -> Any:
        """As RLlib's. It also drops the module's transitions, if nothing else would evict them."""
        spec = super().remove_module(module_id, **kwargs)
        if kwargs.get("remove_from_learners", True):
            self._prefetcher.drain()
            backend_of(self.local_replay_buffer).discard(module_id)
        return spec

    def cleanup(self) -> None:
        if "_prefetcher" in vars(self):
            self._prefetcher.close()
        super().cleanup()
        if self.local_replay_buffer is not None:
            self.local_replay_buffer.close()

    def _build_replay(self, config: Any) -> ShardedReplay:
        self._replay_changes = ReplayChanges(config.replay_buffer_config)
        colocated = replay_flag(config, "replay_buffer_shards_colocated_with_driver")
        placement = {"scheduling_strategy": this_node()} if colocated else {}
        options = config.shard_config()
        if not config.holds_episodes:  # Without this, a mix-in buffer gives short batches.
            options.setdefault("min_sample_size", config.total_train_batch_size)
        return ShardedReplay(options, config.num_shards, actor_options=placement)

    def _settle(self) -> None:
        self._prefetcher.drain()

    def _stop_sampling(self) -> None:
        self._feeders.discard_reports(_STARVED_S)

    def _resume(self, state: dict[str, Any], has_replay: bool) -> None:
        super()._resume(state, has_replay)
        self.env_runner_group.foreach_env_runner(lambda runner: runner.forget_episodes())

    def _weights_for_runners(self) -> dict[str, Any]:
        return self._learner_weights() | {HORIZONS: self._horizons}

    @functools.cached_property
    def _horizons(self) -> dict[Hashable, tuple[int, float]]:
        return ask_learner(self.learner_group, horizons_of)

    def _timesteps(self) -> dict[str, Any]:
        return super()._timesteps() | {keys.NUM_ENV_STEPS_TRAINED_LIFETIME: self._trained_steps}

    def _learn(self) -> None:
        with self._timed(keys.REPLAY_BUFFER_SAMPLE_TIMER):
            beta = self._beta_now(backend_of(self.local_replay_buffer).settings.beta)
            batch, ids = self._prefetcher.next_batch(beta)
        if not batch.count:  # The shards were lost, or nothing has been completed yet.
            self._pace.wait_for_more()
            return
        self._pace.count_trained(batch.count)
        if data := batch_arguments(self.learner_group, batch):
            timesteps = self._timesteps()
            timesteps[keys.NUM_ENV_STEPS_TRAINED_LIFETIME] += batch.count
            self._prefetcher.report(ids, self._update_learners(data, timesteps))
            self._feeders.weights_changed()

    def _modules_changed(self) -> None:
        self.__dict__.pop("_horizons", None)
        super()._modules_changed()
        self._prefetcher.draw_for(self._trained_draws())
        self._feeders.weights_changed(urgently=True)

    def _check_stored_spaces(self) -> None:
        stored = StoredModules.parse(self.config.replay_buffer_config)
        if stored.store_others_as is not None:
            spaces = ask_learner(self.learner_group, module_spaces)
            for module_id, own in spaces.items():
                stored.check_spaces(module_id, own, spaces.get(stored.home_of(module_id), own))

    def _watch_runners(self) -> None:
        """Warn if no runner has reported for a while, and raise if none ever will."""
        if time.monotonic() < self._fed_at + _STARVED_S:
            return
        self._fed_at = time.monotonic()
        healthy = self.env_runner_group.num_healthy_remote_env_runners()
        if not healthy and not self.config.restart_failed_env_runners:
            raise RuntimeError("all env runners have failed, and restart_failed_env_runners is off")
        logger.warning(
            "No env runner has delivered for %d s. %d of %d are up, and the cluster has %s free.",
            _STARVED_S, healthy, self.config.num_env_runners, ray.available_resources(),
        )  # fmt: skip

    def _check_resources(self) -> None:
        """Refuse to start actors that the cluster has no room for, as they would wait for ever.

        Within a placement group, as in a Tune trial, the resources are reserved already.
        """
        if ray.util.get_current_placement_group() is not None:
            return
        request = super().default_resource_request(self.config.to_dict())
        bundles = request.bundles if request.head_bundle_is_empty else request.bundles[1:]
        if bundles := [bundle for bundle in bundles if bundle]:
            probe = placement_group(bundles)  # An autoscaler sees this, and adds nodes.
            fits = probe.wait(self.config.resource_timeout_s)
            remove_placement_group(probe)
            if not fits:
                raise ValueError(
                    f"{_describe_shortage(bundles)} Lower num_env_runners or "
                    "num_cpus_per_env_runner, or if the cluster is growing, raise "
                    "resources(resource_timeout_s=...)"
                )


def _describe_shortage(bundles: Iterable[Mapping[str, float]]) -> str:
    needed: dict[str, float] = collections.defaultdict(float)
    for bundle in bundles:
        for name, amount in bundle.items():
            needed[name] += amount

    def listed(held: Mapping[str, float]) -> str:
        return ", ".join(f"{held.get(name, 0):g} {name}" for name in needed)

    return (
        f"Ape-X needs these resources: {listed(needed)}. The cluster has "
        f"{listed(ray.cluster_resources())}, with {listed(ray.available_resources())} free."
    )
