"""Calls the shards, and works around those that die."""

import logging
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .actors import Keeper, Loss, Seat

logger = logging.getLogger(__name__)

_PATIENCE_S = 30.0  # Between warnings about a shard that does not answer.
_GRACE_S = 0.05  # For a new shard to show that it is up already.


def this_node() -> Any:
    """The scheduling strategy that puts an actor beside this process."""
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


class Roster:
    """One user's view of the shards. A call waits for its replies, so none pile up."""

    def __init__(self, keeper: Any, seats: list[Seat]) -> None:
        self.keeper = keeper
        self.seats = seats
        self.held = [Loss()] * len(seats)
        """What each shard would lose, by its latest reply."""
        self._pings: dict[int, Any] = {}  # Of the shards that are not known to be up.

    @classmethod
    def started(cls, recipe: bytes, count: int, actor_options: Mapping[str, Any]) -> "Roster":
        """Start the actors. They end when the last copy of the roster is gone."""
        keeper = ray.remote(Keeper).options(num_cpus=0, scheduling_strategy=this_node())
        keeper = keeper.remote(recipe, count, dict(actor_options))
        return cls(keeper, ray.get(keeper.seats.remote()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Roster, (self.keeper, self.seats), {"_pings": {}, "held": self.held}

    def __len__(self) -> int:
        return len(self.seats)

    def ask_keeper(self, method: str, *args: Any) -> Any:
        try:
            return ray.get(getattr(self.keeper, method).remote(*args))
        except ActorDiedError as error:
            raise RuntimeError(
                "this ShardedReplay is closed, or the process that made it has ended"
            ) from error

    def up(self, at_least: int = 0) -> list[int]:
        """The shards that serve, once there are `at_least` of them."""
        while self._pings:
            lacking = len(self) - len(self._pings) < at_least
            pings = {ping: index for index, ping in self._pings.items()}
            if lacking:
                _wait(pings, 1)
            ready, _ = ray.wait(list(pings), num_returns=len(pings), timeout=0)
            for ping in ready:
                del self._pings[pings[ping]]
            self._collect({ping: pings[ping] for ping in ready})
            if len(self) - len(self._pings) >= at_least:
                break
        return [index for index in range(len(self)) if index not in self._pings]

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """The replies of the shards named in `arguments`, less those that are out of reach."""
        calls = {
            self.seats[index].actor.call.remote(method, *args): index
            for index, args in arguments.items()
        }
        _wait(calls, len(calls))
        return self._collect(calls)

    def call_all(self, method: str, *args: Any) -> dict[int, Any]:
        """The replies of all shards that serve."""
        return self.call(method, dict.fromkeys(self.up(), args))

    def insist(self, index: int, method: str, *args: Any) -> Any:
        """The reply of a shard that cannot be done without."""
        replies = self.call(method, {index: args})
        if not replies:
            raise RuntimeError(f"replay shard {index} was lost while it was saved or loaded")
        return replies[index]

    def close(self) -> None:
        for actor in (self.keeper, *(seat.actor for seat in self.seats)):
            ray.kill(actor)

    def _collect(self, calls: Mapping[Any, int]) -> dict[int, Any]:
        replies, refusals = {}, []
        for call, index in calls.items():
            try:
                replies[index] = ray.get(call)
            except RayTaskError as error:
                refusals.append(error.cause if isinstance(error.cause, ValueError) else error)
            except RayActorError as error:
                if error.actor_init_failed:
                    raise
                self._set_aside(index, dead=isinstance(error, ActorDiedError))
        if refusals:
            raise refusals[0]
        return replies

    def _set_aside(self, index: int, dead: bool) -> None:
        """Pass a shard over until it, or its successor, answers."""
        if dead:
            loss, self.held[index] = self.held[index], Loss()
            self.seats[index] = self.ask_keeper("replace", self.seats[index].life, loss)
            logger.warning(
                "Replay shard %d died and is restarted empty. It lost the %d items that it held "
                "when it last answered.", index, loss.items,
            )  # fmt: skip
        self._pings[index] = self.seats[index].actor.call.remote("status")
        ray.wait([self._pings[index]], timeout=_GRACE_S)


def _wait(calls: Mapping[Any, int], count: int) -> None:
    while calls:
        ready, late = ray.wait(list(calls), num_returns=count, timeout=_PATIENCE_S)
        if len(ready) >= count:
            return
        logger.warning(
            "Still waiting for replay shards %s. They are busy, or the cluster lacks the "
            "resources to start them: it has %s free.",
            sorted(calls[call] for call in late), ray.available_resources(),
        )  # fmt: skip
