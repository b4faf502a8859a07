"""Keeps Ape-X's runners and learner both busy, and in step with each other."""

import collections
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import ray
from ray.rllib.policy.sample_batch import MultiAgentBatch

from ..compat.metrics import detached
from ..compat.runners import ready_answers, send_request
from ..core import Array, Query, backend_of
from ..shards.replay import ShardedReplay
from .apex_runner import Report
from .draws import Draw, LearnerSampler

_PREFETCHED = 2


class Feeders:
    """Sends `feed` requests to the env runners, and collects their reports.

    A request carries the replay if the runner may not have it yet. It carries the learner's weights
    once the runner has been asked for `max_weight_sync_delay` steps with its old ones.
    """

    def __init__(
        self, group: Any, replay: ShardedReplay, config: Any, get_weights: Callable[[], Any]
    ) -> None:
        self._group, self._replay, self._get_weights = group, replay, get_weights
        self._max_in_flight = config.max_requests_in_flight_per_env_runner
        self._max_age = config.max_weight_sync_delay
        self._steps_per_request = (
            config.get_rollout_fragment_length() * config.num_envs_per_env_runner
        )
        self._in_flight: collections.Counter[int] = collections.Counter()
        # The steps requested of each runner since it got weights. A new runner has no entry.
        self._weight_ages: dict[int, int] = {}
        self._weights: Any = None
        self._local_reports: list[Report] = []

    def weights_changed(self, *, urgently: bool = False) -> None:
        """Note that the learner has new weights. If `urgently`, all next requests carry them."""
        self._weights = None
        if urgently:
            self._weight_ages = dict.fromkeys(self._weight_ages, self._max_age)

    def restarted(self, runners: Iterable[int]) -> None:
        for runner in runners:
            self._in_flight.pop(runner, None)
            self._weight_ages.pop(runner, None)

    def request(self) -> None:
        """Send each healthy runner requests until it has the maximum in flight."""
        if not self._group.num_remote_env_runners():
            report = self._group.local_env_runner.feed(**self._arguments(0))
            self._local_reports.append(report._replace(metrics=detached(report.metrics)))
        for runner in self._group.healthy_env_runner_ids():
            while self._in_flight[runner] < self._max_in_flight:
                self._in_flight[runner] += 1
                send_request(self._group, runner, "feed", self._arguments(runner))

    def collect(self, timeout: float) -> list[Report]:
        """The reports that are in, or come in within `timeout` seconds."""
        reports, self._local_reports = self._local_reports, []
        for runner, report in ready_answers(self._group, "feed", timeout):
            self._in_flight[runner] -= 1
            if report.metrics is None:
                self._weight_ages.pop(runner, None)
            reports.append(report)
        for report in reports:
            if report.refusal is not None:
                raise report.refusal
        return [report for report in reports if report.metrics is not None]

    def discard_reports(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the requests in flight, and drop their reports."""
        deadline, healthy = time.monotonic() + timeout, self._group.healthy_env_runner_ids
        self.collect(0.0)
        while any(self._in_flight[runner] for runner in healthy()) and time.monotonic() < deadline:
            self.collect(0.1)

    def _arguments(self, runner: int) -> dict[str, Any]:
        arguments: dict[str, Any] = {} if runner in self._weight_ages else {"replay": self._replay}
        if self._weight_ages.get(runner, self._max_age) >= self._max_age:
            if self._weights is None:
                self._weights = ray.put(self._get_weights())
            arguments["weights"] = self._weights if runner else ray.get(self._weights)
            self._weight_ages[runner] = 0
        self._weight_ages[runner] += self._steps_per_request
        return arguments


class Prefetcher:
    """Samples batches and sends priority updates on a thread, while the learner works."""

    def __init__(self, replay: ShardedReplay, config: Any) -> None:
        self._replay, self._config = replay, config
        self._draws: dict[Hashable, Draw] = {}
        self._thread = ThreadPoolExecutor(1, "apex-prefetch")
        self._batches: collections.deque[Future[dict[Hashable, Any]]] = collections.deque()
        self._updates: collections.deque[Future[None]] = collections.deque()

    def draw_for(self, draws: dict[Hashable, Draw]) -> None:
        """From now on, batches have the rows of these modules alone."""
        if draws != self._draws:
            self.drain()
            self._draws = draws

    def next_batch(self, beta: Any) -> tuple[MultiAgentBatch, dict[Hashable, Array]]:
        """A batch for the learner, and its ids. It has no policies while the shards are empty.

        Its count is the most steps with a loss that any module has.
        """
        while len(self._batches) <= _PREFETCHED:
            self._batches.append(self._thread.submit(self._sample, beta))
        batches, ids, count = self._batches.popleft().result(), {}, 0
        while self._updates and self._updates[0].done():
            self._updates.popleft().result()
        for module_id, rows in batches.items():
            if "batch_indexes" in rows:
                ids[module_id] = rows.pop("batch_indexes")
                count = max(count, int((ids[module_id] >= 0).sum()))
            else:
                rows["weights"], count = np.ones(len(rows), np.float32), max(count, len(rows))
        return MultiAgentBatch(batches, count), ids

    def _sample(self, beta: Any) -> dict[Hashable, Any]:
        replay, config = self._replay, self._config
        if config.holds_episodes:
            return LearnerSampler(replay, self._draws, config, beta, is_trimmed=True).columns()
        with backend_of(replay).for_learner(Query(list(self._draws))):
            return dict(replay.sample(config.total_train_batch_size, beta=beta).policy_batches)

    def report(self, ids: dict[Hashable, Array], errors: dict[Hashable, Array]) -> None:
        """Send the learner's errors back to the shards."""
        updates = {key: (ids[key], errors[key]) for key in ids if key in errors}
        if updates and backend_of(self._replay).takes_updates:
            self._updates.append(self._thread.submit(self._replay.update_priorities, updates))

    def drain(self) -> None:
        """Finish what is under way, and drop the batches that were fetched ahead."""
        while self._updates:
            self._updates.popleft().result()
        while self._batches:
            self._batches.popleft().result()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
