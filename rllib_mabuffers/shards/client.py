"""Calls the shards, and works around those that are lost."""

import logging
import time
import uuid
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError

from ..core import signals_waiting
from .actors import ShardCounts, ShardHandle, Supervisor, forget_records, start_shard
from .failures import Fate, fate_of
from .placement import shard_options, supervisor_options

logger = logging.getLogger(__name__)

_WARNING_INTERVAL_S = 30.0  # The time between warnings about a shard that does not answer.
_GRACE_S = 0.05  # The wait for a new shard's first reply, and the pause between retries.

Arguments = Mapping[int, tuple[Any, ...]]
"""The arguments of one request for each of some shards, by index."""


class ShardClient:
    """One user's connection to the shards. A call waits for its replies, so none pile up.

    An interrupt may end any method at any point. At worst the client then takes a dead shard for a
    live one, and the next call finds out again.
    """

    def __init__(self, supervisor: Any, handles: list[ShardHandle], key: bytes) -> None:
        self.supervisor = supervisor
        self.handles = handles
        self.held = [ShardCounts()] * len(handles)
        """Each shard's counts as of its latest reply, for the supervisor if the shard dies."""
        self._key = key  # The key of the supervisor's records in Ray's key-value store.
        self._pings: dict[int, Any] = {}  # The pending ping of each shard not known to be up.

    @classmethod
    def started(cls, recipe: bytes, count: int, actor_options: Mapping[str, Any]) -> "ShardClient":
        """Start the actors. They end when the last copy of the client is gone."""
        options, key = shard_options(actor_options), f"rllib_mabuffers:{uuid.uuid4()}".encode()
        handles = [start_shard(recipe, generation, options) for generation in range(count)]
        supervisor = ray.remote(Supervisor).options(**supervisor_options())
        return cls(supervisor.remote(recipe, count, options, key), handles, key)

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardClient, (self.supervisor, self.handles, self._key), {"held": self.held}

    def __len__(self) -> int:
        return len(self.handles)

    def actors(self) -> list[Any]:
        """Each shard's latest actor, even if another user had it replaced."""
        successors = self.ask_supervisor("successors")
        return [successors.get(index, handle).actor for index, handle in enumerate(self.handles)]

    def ask_supervisor(self, method: str, *args: Any) -> Any:
        """The supervisor's reply. If the supervisor is lost, this waits for Ray to restart it."""
        while True:
            try:
                return ray.get(getattr(self.supervisor, method).remote(*args))
            except RayTaskError as error:
                raise error.cause from None
            except RayError as error:
                if (fate := fate_of(error)) is None:
                    raise
                # Ray reports a restartable actor as dead only once it will not restart it.
                if fate is Fate.CANNOT_START or isinstance(error, ActorDiedError):
                    raise RuntimeError(
                        "this ShardedReplay is closed, or the process that made it has ended"
                    ) from error
            time.sleep(_GRACE_S)

    def up(self, at_least: int = 0) -> list[int]:
        """The indexes of the shards that are up. It waits until there are `at_least` of them."""
        while self._pings:
            lacking = len(self) - len(self._pings) < at_least
            pings = {ping: index for index, ping in self._pings.items()}
            if lacking:
                _wait(pings, 1)
            ready, _ = ray.wait(list(pings), num_returns=len(pings), timeout=0)
            for ping in ready:
                self._pings.pop(pings[ping], None)
            self._collect({ping: pings[ping] for ping in ready})
            if len(self) - len(self._pings) >= at_least:
                break
        return [index for index in range(len(self)) if index not in self._pings]

    def send(self, method: str, arguments: Arguments) -> dict[Any, int]:
        """Send the requests, and return each shard's index by the reference to its reply.

        An interrupt lets all of them go or none. A shard serves a request that was sent whether
        or not its reply is awaited, and before this user's later requests.
        """

        def send_each() -> dict[Any, int]:
            return {
                self.handles[index].actor.call.remote(method, *args): index
                for index, args in arguments.items()
            }

        with signals_waiting():
            return send_each()

    def call(self, method: str, arguments: Arguments) -> dict[int, Any]:
        """The replies of the shards named in `arguments`, less those that are lost."""
        calls = self.send(method, arguments)
        _wait(calls, len(calls))
        return self._collect(calls)

    def call_all(self, method: str, *args: Any) -> dict[int, Any]:
        """The replies of all shards that serve."""
        return self.call(method, dict.fromkeys(self.up(), args))

    def insist(self, method: str, arguments: Arguments, outcome: str) -> dict[int, Any]:
        """As `call`, but a lost shard raises a `ConnectionError` whose text ends in `outcome`."""
        replies = self.call(method, arguments)
        if lost := arguments.keys() - replies.keys():
            raise ConnectionError(f"replay shard {min(lost)} was lost {outcome}")
        return replies

    def close(self) -> None:
        def end_all() -> None:
            for actor in (self.supervisor, *(handle.actor for handle in self.handles)):
                ray.kill(actor)
            forget_records(self._key)

        if ray.is_initialized():  # Otherwise they have ended, and `ray.kill` would start Ray anew.
            with signals_waiting():
                end_all()

    def _collect(self, calls: Mapping[Any, int]) -> dict[int, Any]:
        replies, failures = {}, []
        for call, index in calls.items():
            try:
                replies[index] = ray.get(call)
            except RayError as error:
                if (fate := fate_of(error)) is None:
                    refused = isinstance(error, RayTaskError) and isinstance(
                        error.cause, ValueError
                    )
                    failures.append(error.cause if refused else error)
                elif fate is Fate.CANNOT_START:
                    raise
                else:
                    self._set_aside(index, fate)
        if failures:
            raise failures[0]
        return replies

    def _set_aside(self, index: int, fate: Fate) -> None:
        """Skip a shard until it answers a ping. If it is dead, have it replaced first."""
        if fate is Fate.DEAD:
            counts = self.held[index]
            successor = self.ask_supervisor("replace", self.handles[index].generation, counts)
            self.handles[index], self.held[index] = successor, ShardCounts()
            logger.warning(
                "Replay shard %d died and is restarted empty. It lost the %d items that it held "
                "when it last answered.", index, counts.items,
            )  # fmt: skip
        (self._pings[index],) = self.send("ping", {index: ()})
        ray.wait([self._pings[index]], timeout=_GRACE_S)


def _wait(calls: Mapping[Any, int], count: int) -> None:
    while calls:
        ready, late = ray.wait(list(calls), num_returns=count, timeout=_WARNING_INTERVAL_S)
        if len(ready) >= count:
            return
        logger.warning(
            "Still waiting for replay shards %s. They are busy, or the cluster lacks the "
            "resources to start them: it has %s free.",
            sorted(calls[call] for call in late), ray.available_resources(),
        )  # fmt: skip
