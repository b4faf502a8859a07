"""The backend of a `ShardedReplay`, which spreads each call over the shards.

A *user* is one copy of a `ShardedReplay`, such as the driver's or a runner's. All users share the
shards. Each keeps its own *turn*: the index of the shard that gets its next batch, unless an
episode decides that.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from ray import cloudpickle

from ..core import Backend, Data, Dump, backend_of, dumps, refusals, snapshots, subclasses
from . import saving
from .client import ShardClient
from .input_checks import InputChecks
from .sending import Sender
from .server import ShardServer, Status
from .store import ShardStore

_SHARED = (
    "class_name", "options", "functions", "settings", "client", "for_learner", "own_keywords",
    "takes_updates",
)  # fmt: skip
_SUMMED_STATS = (
    "added_count", "sampled_count", "est_size_bytes", "num_entries", "dropped_updates",
    "mean_sample_age",  # Each shard has about its share of the items that are newer.
)  # fmt: skip
_SPREAD_STATS = ("num_entries", "priority_min", "priority_mean", "priority_max", "priority_std")


class ShardBackend(Backend):
    """Starts `count` shards, each of which holds a ``shard_class(**given)``.

    There is a subclass for batch buffers, and one for episode buffers.
    """

    _server: type[ShardServer[Any]]

    def __init__(
        self,
        kind: type,
        shard_class: Any,
        given: dict[str, Any],
        count: int,
        seed: Any,
        actor_options: Mapping[str, Any],
    ) -> None:
        model = backend_of(shard_class(**given, seed=0))  # It checks the options.
        self.settings = model.settings
        """Those of one shard."""
        config = {name: value for name, value in model.options.items() if name != "seed"}
        config |= {"type": model.class_name, "capacity": self.settings.capacity * count}
        super().__init__(kind, {"replay_buffer_config": config, "num_shards": count}, seed)
        self.functions = model.functions
        self.takes_updates = hasattr(subclasses.own_class(shard_class), "update_priorities")
        self.own_keywords: list[str] | None = None
        """The arguments that a subclass's own `add` names. None if `add` is this package's."""
        recipe = functools.partial(self._server, shard_class, given, int(self.rng.integers(2**62)))
        self.client = ShardClient.started(cloudpickle.dumps(recipe), count, actor_options)
        self.guard = threading.RLock()  # It does not defer signals: calls wait on the network.
        self._reset_user_state(turn=0)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SHARED}

    def __setstate__(self, shared: dict[str, Any]) -> None:
        """An unpickled copy is another user of the same shards, and starts at a random shard."""
        vars(self).update(shared)
        self.guard, self.rng = threading.RLock(), np.random.default_rng()
        self._reset_user_state(turn=int(self.rng.integers(len(self.client))))

    @property
    def capacity(self) -> int:
        return int(self.options["replay_buffer_config"]["capacity"])

    @property
    def has_priorities(self) -> bool:
        return self.takes_updates

    def count_items(self) -> int:
        with self.guard:
            return sum(status.held.items for status in self._fetch_statuses().values())

    def count_added(self) -> int:
        with self.guard:
            return self.store().steps_added

    def store(self) -> ShardStore:
        """The shards, for one sample or update."""
        raise NotImplementedError

    def add(self, given: Any, keywords: dict[str, Any]) -> None:
        """`keywords` are for the shards' own `add`."""
        raise NotImplementedError

    def sample(
        self, num_items: Any, policy_id: Hashable | None, beta: Any, others: dict[str, Any]
    ) -> Any:
        raise NotImplementedError

    def update(self, priorities: Any, module_id: Any, /) -> None:
        """Set priorities in the shards, or in none if any refuses its part."""
        raise NotImplementedError

    def discard(self, policy_id: Hashable) -> None:
        """Drop the items of a policy that is gone, unless new items will evict them."""

    def stats(self, debug: bool) -> dict[str, Any]:
        client = self.client
        with self.guard:
            self._sender.settle()
            replies = client.call_all("stats", debug)
            for index, (held, _, _) in replies.items():
                client.held[index] = held
            lost_counts = client.ask_supervisor("losses")
            stale = self._undelivered_updates + sum(stale for _, stale, _ in replies.values())
        stats: dict[str, Any] = {
            "num_entries": sum(held.items for held, _, _ in replies.values()),
            "num_shards": len(client),
            "num_shards_up": len(replies),
            "shard_restarts": len(lost_counts),
            "lost_items": sum(counts.items for counts in lost_counts),
            "stale_updates": stale,
        }
        shards = {f"shard_{index}": found for index, (_, _, found) in replies.items()}
        for name in dict.fromkeys(name for found in shards.values() for name in found):
            if name.startswith("policy_"):
                figures = [found[name] for found in shards.values() if name in found]
                stats[name] = _summed(figures, len(client))
        return stats | shards

    def get_state(self) -> dict[str, Any]:
        with self._dumping() as dump:
            state: dict[str, Any] = dumps.freeze(dump)
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        with self.guard:
            self.client.call_all("ping")  # Report a closed buffer as such, not as a bad state.
            super().set_state(state)

    def save(self, path: snapshots.Path, allow_pickle: bool) -> None:
        with self._dumping() as dump:
            snapshots.save(path, dump, allow_pickle)

    def restore(self, dump: Dump) -> None:
        with self.guard, saving.transfer(self.client) as self._ticket:
            super().restore(dump)

    def _new_checks(self) -> InputChecks:
        raise NotImplementedError

    def _new_dealer(self) -> saving.Dealer:
        raise NotImplementedError

    def _reset_user_state(self, turn: int) -> None:
        self._sender = Sender(self.client, turn)
        self._warn = refusals.Warner()
        self._checks = self._new_checks()
        self._undelivered_updates = 0

    def _admit(
        self, pieces: Sequence[tuple[Hashable, Data]], deliver: Callable[[list[Data]], None]
    ) -> None:
        with self.guard:
            self._sender.settle()
            self._checks.admit(pieces, deliver)

    def _fetch_statuses(self, *args: Any) -> dict[int, Status]:
        self._sender.settle()
        statuses: dict[int, Status] = self.client.call_all("status", *args)
        for index, status in statuses.items():
            self.client.held[index] = status.held
        return statuses

    def _count_undelivered(self, errors: int) -> None:
        self._undelivered_updates += errors

    @contextlib.contextmanager
    def _dumping(self) -> Iterator[Dump]:
        """A dump with those of all shards, whose streams can be read within the block."""
        with self.guard, saving.transfer(self.client) as ticket:
            self._sender.settle(wait=True)
            yield self.dump() | {"shards": saving.dump_shards(self.client, ticket)}

    def _dump_contents(self) -> Dump:
        return {"turn": self._sender.turn}

    def _stage_contents(self, dump: Dump) -> Callable[[], None]:
        if "shards" not in dump:
            raise ValueError(f"it is the state of a {dump['class']}, not of a ShardedReplay")
        client, turn = self.client, int(dump["turn"])
        generations = saving.stage_shards(client, self._ticket, dump["shards"], self._new_dealer())

        def commit() -> None:
            # This comes first, since the shards commit even if the wait is interrupted.
            self._reset_user_state(turn % len(client))
            saving.adopt_shards(client, self._ticket, generations)

        return commit


def _summed(figures: list[dict[str, Any]], shards: int) -> dict[str, Any]:
    """One table's statistics over all `shards`. Those that are missing count as empty."""
    totals = {name: sum(stats[name] for stats in figures) for name in _SUMMED_STATS}
    totals["fill"] = sum(stats["fill"] / shards for stats in figures)
    if spreads := [stats for stats in figures if "priority_mean" in stats]:
        counts, lows, means, highs, deviations = (
            np.array([stats[name] for stats in spreads]) for name in _SPREAD_STATS
        )
        mean = np.average(means, weights=counts)
        variance = np.average(deviations**2 + (means - mean) ** 2, weights=counts)
        spread = lows.min(), mean, highs.max(), np.sqrt(variance)
        totals |= zip(_SPREAD_STATS[1:], map(float, spread), strict=True)
    return totals
