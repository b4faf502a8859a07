"""`ShardedReplay`."""

import collections
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np
from ray import cloudpickle
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from ..batches.policy_rows import as_multi_agent, label
from ..batches.uniform import MultiAgentReplayBuffer
from ..compat.buffer_types import buffer_class
from ..compat.replay_options import warn_of_idle_weight
from ..core.buffer import Buffer, options_for_loading
from ..core.common import options
from ..core.common.dumps import Dump, freeze
from ..core.common.errors import Warner, within_memory
from ..core.snapshot import atomic, snapshots
from . import routing, saving, updates
from .client import ShardClient
from .columns import without_tensors
from .input_checks import InputChecks
from .sampling import Order, fill
from .server import ShardServer, Status, TableStatus

_DEFAULT_TYPE = "MultiAgentPrioritizedReplayBuffer"
_SAVED_TYPES = (_DEFAULT_TYPE, "MultiAgentReplayBuffer", "MultiAgentMixInReplayBuffer")
_SUMMED = ("added_count", "sampled_count", "est_size_bytes", "num_entries", "dropped_updates")
_SHARED = (
    "capacity", "_settings", "_options", "_own_keywords", "_prioritized", "_replay_ratio", "_client"
)  # fmt: skip

_Choice = Callable[[list[Hashable]], Collection[Hashable]]
"""From the tables that have items, to those that a sample is to come from."""


def batch_buffer_class(kind: Any) -> Any:
    """The batch buffer that a `replay_buffer_config`'s type names."""
    found = buffer_class(kind)
    if not issubclass(found, MultiAgentReplayBuffer):
        raise ValueError(f"type must be one of {', '.join(_SAVED_TYPES)}, got {kind!r}")
    return found


class ShardedReplay(Buffer):
    """A batch buffer spread over Ray actors, which samples as one big buffer would.

    Pass it to other actors or tasks, and they talk to the shards directly. Every call waits
    for the shards' replies, so a fast producer is slowed to their pace. A shard that dies is
    restarted empty while the others keep serving.

    Args:
        replay_buffer_config: The `type` of one of the batch buffers, prioritized by default,
            and its arguments. `capacity` is that of all shards together.
        num_shards: The number of actors.
        actor_options: For ``ray.remote``. By default shards reserve no CPU, and are spread
            over the nodes. A `name` gets a number appended for each shard.
    """

    def __init__(
        self,
        replay_buffer_config: Mapping[str, Any],
        num_shards: int,
        *,
        actor_options: Mapping[str, Any] | None = None,
    ) -> None:
        given = dict(replay_buffer_config)
        kind = batch_buffer_class(given.pop("type", _DEFAULT_TYPE))
        count = options.integer("num_shards", num_shards)
        seed = given.pop("seed", None)
        if options.integer("num_shards", given.get("num_shards", 1)) not in (1, count):
            ignored = "ShardedReplay ignores 'num_shards' in replay_buffer_config"
            warnings.warn(f"{ignored}, and has {count} shards.", stacklevel=2)
        model = kind(**given | {"num_shards": count, "seed": 0})  # Checks the options.
        own = {name: value for name, value in model._settings.items() if name != "seed"}
        self.capacity: int = model.capacity * count
        config = own | {"type": kind._public_name(), "capacity": self.capacity}
        self._start({"replay_buffer_config": config, "num_shards": count}, seed)
        self._lock = threading.RLock()  # Calls wait on the network, so it holds no signal back.
        self._guard: Any = self._lock
        self._options = model._options
        self._own_keywords = _keywords_of_add(kind)
        self._prioritized = kind._prioritized
        self._replay_ratio: float = own.get("replay_ratio", 1.0)
        given["num_shards"] = count
        recipe = functools.partial(ShardServer, kind, given, int(self._rng.integers(2**62)))
        self._client = ShardClient.started(cloudpickle.dumps(recipe), count, actor_options or {})
        self._turn = 0
        self._start_use()

    def _start_use(self) -> None:
        self._warn = Warner()
        self._checks = InputChecks(self._client, self._warn)
        self._undelivered_updates = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy refers to the same shards."""
        return _another_user, (type(self), {name: getattr(self, name) for name in _SHARED})

    @property
    def shards(self) -> list[Any]:
        """The handles of the shards' actors. A restarted shard has a new one."""
        return self._client.actors()

    @property
    def num_added(self) -> int:
        """The env steps ever added."""
        with self._lock:
            return self._added(self._survey())

    def __len__(self) -> int:
        """The items held, over all policies and shards."""
        with self._lock:
            return sum(status.held.items for status in self._survey().values())

    def add(
        self, batch: SampleBatch | MultiAgentBatch | None, weight: Any = None, **kwargs: Any
    ) -> None:
        """Store a copy of `batch` in the shard whose turn it is, and wait until it is there.

        In a prioritized buffer, `weight` sets the priority of all new items: one number, or a
        dict of them by policy.
        """
        if kwargs:
            options.warn_of_unknown(
                "ShardedReplay.add", kwargs, ["weight", *(self._own_keywords or ())]
            )
        if batch is None:
            return
        keywords = {} if self._own_keywords is None else kwargs
        if weight is not None and self._options.priority_rule is None:
            warn_of_idle_weight("ShardedReplay")
        elif weight is not None:
            keywords["weight"] = without_tensors(weight)
        with self._lock:
            self._checks.admit(as_multi_agent(batch), functools.partial(self._deliver, keywords))

    @within_memory("num_items")
    def sample(
        self,
        num_items: int,
        policy_id: Hashable | None = None,
        beta: options.Schedule | None = None,
        **kwargs: Any,
    ) -> MultiAgentBatch:
        """Draw `num_items` items, with replacement, for each policy or for `policy_id` alone.

        In a prioritized buffer, `beta` overrides the exponent of the importance weights.
        """
        if kwargs:
            options.warn_of_unknown("ShardedReplay.sample", kwargs, ["policy_id", "beta"])
        number = options.count("num_items", num_items, 0)
        plan = self._options.beta if beta is None else options.schedule("beta", beta)
        return self._sample(number, plan, lambda known: self._chosen(known, policy_id))

    def update_priorities(self, prio_dict: Mapping[Hashable, tuple[Any, Any]]) -> None:
        """Set priorities from ``{policy_id: (batch_indexes, td_errors)}``.

        Errors for items that were evicted, or lost with their shard, are dropped and counted.
        If anything is wrong a `ValueError` says what, and no priority changes in any shard.
        """
        if not self._prioritized:
            raise ValueError("the shards are not prioritized, so there are no priorities to set")
        if not isinstance(prio_dict, Mapping):
            raise ValueError("expected {policy_id: (batch_indexes, td_errors)}")
        with self._lock:
            self._undelivered_updates += updates.update(self._client, prio_dict)

    def stats(self, debug: bool = False) -> dict[str, Any]:
        """Totals, each policy's under ``policy_<id>``, and each shard's under ``shard_<i>``.

        `lost_items` counts what dead shards held when they last answered anyone who has since
        missed them. `stale_updates` counts errors that were meant for those items.
        """
        with self._lock:
            replies = self._client.call_all("stats", debug)
            for index, (held, _, _) in replies.items():
                self._client.held[index] = held
            losses = self._client.ask_supervisor("losses")
            stale = self._undelivered_updates + sum(stale for _, stale, _ in replies.values())
        stats: dict[str, Any] = {
            "num_entries": sum(held.items for held, _, _ in replies.values()),
            "num_shards": len(self._client),
            "num_shards_up": len(replies),
            "shard_restarts": len(losses),
            "lost_items": sum(loss.items for loss in losses),
            "stale_updates": stale,
        }
        for index, (_, _, own) in replies.items():
            stats[f"shard_{index}"] = own
            for name in (name for name in own if name.startswith("policy_")):
                total = stats.setdefault(name, dict.fromkeys((*_SUMMED, "fill"), 0))
                total["fill"] += own[name]["fill"] / len(self._client)
                for figure in _SUMMED:
                    total[figure] += own[name][figure]
        return stats

    def save(self, path: snapshots.Path, *, allow_pickle: bool = False) -> None:
        """Write one snapshot of all shards, which ``load(path, num_shards=...)`` opens.

        Each shard writes a temporary file of its own, and serves other users again while that
        is copied here. A crash or a full disk leaves the previous file at `path` whole.
        """
        with atomic.replacing(path) as file:
            self._with_dump(lambda dump: snapshots.write(file, dump, allow_pickle))

    def get_state(self) -> dict[str, Any]:
        """A copy of everything held, as plain values and bytes."""
        state: dict[str, Any] = self._with_dump(freeze)
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace the contents with those of `state`; of more than fit, the newest.

        If the state is refused, nothing changes. If a shard is lost meanwhile, a
        `ConnectionError` says whether the others have changed.
        """
        with self._lock:
            self._client.call_all("ping")  # That the buffer is closed is no fault of the state.
            super().set_state(state)

    def close(self) -> None:
        """End the actors now, for every user. Otherwise they end with the last reference."""
        self._client.close()

    def _sample_for(self, policies: Collection[Hashable], number: int) -> MultiAgentBatch:
        """As `sample`, for those of `policies` that have items."""
        return self._sample(number, self._options.beta, lambda _: policies)

    def _discard(self, policy_id: Hashable) -> None:
        """Drop the items of a policy that is gone."""
        with self._lock:
            self._checks.forget(policy_id)
            self._client.call_all("discard", policy_id)

    def _sample(self, number: int, plan: options.Schedule, choose: _Choice) -> MultiAgentBatch:
        with self._lock:
            while True:  # Until no shard is lost on the way.
                statuses = self._survey()
                orders = self._orders(statuses, number, choose)
                if fill(self._client, orders):
                    break
            added = self._added(statuses) if isinstance(plan, list) else 0
            batches, count = {}, 0
            for order in orders.values():
                served, steps = order.batches(options.value_at(plan, added))
                batches.update(served)
                count += steps
        return MultiAgentBatch(batches, count)

    def _chosen(self, known: list[Hashable], policy_id: Hashable | None) -> list[Hashable]:
        if policy_id is None or not known:
            return known
        if self._options.lockstep:
            raise ValueError("policy_id cannot be given in lockstep mode")
        if policy_id not in known:
            raise ValueError(f"unknown {label(policy_id)}; the known policies are {known}")
        return [policy_id]

    def _survey(self) -> dict[int, Status]:
        statuses: dict[int, Status] = self._client.call_all("status")
        for index, status in statuses.items():
            self._client.held[index] = status.held
        return statuses

    def _added(self, statuses: Mapping[int, Status]) -> int:
        counts = [*self._client.ask_supervisor("losses"), *(s.held for s in statuses.values())]
        return sum(count.added for count in counts)

    def _deliver(self, keywords: dict[str, Any], batch: MultiAgentBatch) -> None:
        parts = routing.route(batch, self._options, len(self._client), self._warn)
        self._turn = routing.deliver(self._client, parts, keywords, self._turn)

    def _orders(
        self, statuses: Mapping[int, Status], number: int, choose: _Choice
    ) -> dict[Hashable, Order]:
        tables: dict[Hashable, dict[int, TableStatus]] = collections.defaultdict(dict)
        for index, status in statuses.items():
            for key, tally in status.tables.items():
                tables[key][index] = tally
        chosen, rules = choose(list(tables)), (number, self._options, self._replay_ratio, self._rng)
        orders = {key: Order(tallies, *rules) for key, tallies in tables.items() if key in chosen}
        return {key: order for key, order in orders.items() if order.wanted}

    def _with_dump(self, use: Callable[[Dump], Any]) -> Any:
        with self._lock, saving.transfer(self._client) as ticket:
            shards = saving.dump_shards(self._client, ticket)
            return use(self._whole_dump() | {"shards": shards})

    def _dump(self) -> Dump:
        return {"turn": self._turn}

    def _adopt(self, dump: Dump) -> None:
        with self._lock, saving.transfer(self._client) as self._ticket:
            super()._adopt(dump)

    def _restore(self, dump: Dump) -> Callable[[], None]:
        if "shards" not in dump:
            raise ValueError(f"it is the state of a {dump['class']}, not of a ShardedReplay")
        client, turn = self._client, int(dump["turn"])
        generations = saving.stage_shards(client, self._ticket, dump["shards"])

        def adopt() -> None:
            self._start_use()  # First, since the shards adopt even if the wait is interrupted.
            saving.adopt_shards(client, self._ticket, generations)
            self._turn = turn % len(client)

        return adopt

    @classmethod
    def _from_dump(cls, dump: Dump, overrides: Mapping[str, Any]) -> "ShardedReplay":
        saved, changes = dump["options"], dict(overrides)
        if saved["replay_buffer_config"]["type"] not in _SAVED_TYPES:
            raise ValueError("its shards are not one of this package's batch buffers")
        count = changes.pop("num_shards", saved["num_shards"])
        actor_options = changes.pop("actor_options", None)
        config = options_for_loading(saved["replay_buffer_config"], changes)
        replay = cls(config, count, actor_options=actor_options)
        try:
            replay._adopt_loaded(dump, changes)
        except BaseException:
            replay.close()
            raise
        return replay


def _another_user(kind: type[ShardedReplay], shared: dict[str, Any]) -> ShardedReplay:
    replay = kind.__new__(kind)
    vars(replay).update(shared)
    replay._lock, replay._rng = threading.RLock(), np.random.default_rng()
    replay._guard = replay._lock
    replay._turn = int(replay._rng.integers(len(replay._client)))  # Users do not move in step.
    replay._start_use()
    return replay


def _keywords_of_add(kind: Any) -> list[str] | None:
    """The arguments that a subclass's own `add` names. None if `add` is this package's."""
    if kind.add.__module__.partition(".")[0] == __name__.partition(".")[0]:
        return None
    return list(inspect.signature(kind.add).parameters)[2:]
