"""Sends one user's batches to the shards, so that each is stored once.

When the reply to an `add` is lost, the shard may or may not have stored the batch. So no other
shard gets it while that one lives. The request is repeated once the shard answers again, and the
shard knows a repeat by its sender and number. If the shard proves dead, the batch goes to the next.
"""

import collections
import logging
import time
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from ray import cloudpickle

from .client import ShardClient
from .routing import Delivery

logger = logging.getLogger(__name__)

_PATIENCE_S = 2.0  # How long an `add` waits for a shard whose reply was lost.
_PAUSE_S = 0.02


class _Request(NamedTuple):
    """The deliveries for one shard, which are numbered from `first` on."""

    generation: int
    first: int
    deliveries: list[Delivery]
    options: dict[str, Any]


class Sender:
    """One user's adds. `turn` is the index of the shard that gets its next batch."""

    def __init__(self, client: ShardClient, turn: int) -> None:
        self.turn = turn
        self._client = client
        self._name, self._next_number = uuid.uuid4().bytes, 0
        self._unconfirmed: dict[int, _Request] = {}
        """By shard, the request whose reply was lost. That shard gets no other in the meantime."""

    def send(self, deliveries: list[Delivery], options: dict[str, Any]) -> None:
        """Add the parts of one batch, all sent at once.

        A part for a shard that stays out of reach is kept for a later `settle`.
        """
        first = self._next_number
        self._distribute(deliveries, options)
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline and (
            waiting := [index for index, sent in self._unconfirmed.items() if sent.first >= first]
        ):
            time.sleep(_PAUSE_S)
            for index in waiting:
                self._repeat(index)

    def settle(self, *, wait: bool = False) -> None:
        """Repeat the unconfirmed requests whose shards have answered or died. `wait` for all."""
        while self._unconfirmed:
            if wait:
                self._client.up(at_least=len(self._client))
            for index in list(self._unconfirmed):
                try:
                    self._repeat(index)
                except ValueError as error:  # The `add` that should have raised it has returned.
                    logger.warning("Replay shard %d refused an earlier batch: %s", index, error)
            if not wait:
                break

    def _distribute(self, deliveries: list[Delivery], options: dict[str, Any]) -> None:
        """Send each delivery to its shard, or if that does not serve, to the next that does."""
        client = self._client
        while not (serving := [i for i in client.up(at_least=1) if i not in self._unconfirmed]):
            self.settle()
        turn, shares = self.turn, collections.defaultdict(list)
        for delivery in deliveries:
            first = turn if delivery.home is None else delivery.home
            index = next((index for index in serving if index >= first), serving[0])
            shares[index].append(delivery)
            if delivery.home is None:
                turn = (index + delivery.ends_turn) % len(client)
        number, self._next_number = self._next_number, self._next_number + len(deliveries)
        requests = {
            index: _Request(client.handles[index].generation, number, parts, options)
            for index, parts in shares.items()
        }
        for index in requests.keys() - self._call(requests):
            # The caller may change its arrays once `add` has returned, hence the copy.
            self._unconfirmed[index] = cloudpickle.loads(cloudpickle.dumps(requests[index]))
        self.turn = turn

    def _repeat(self, index: int) -> None:
        """Send a shard's unconfirmed request again, unless the shard is still out of reach."""
        serving, request = self._client.up(), self._unconfirmed.get(index)
        if request is None:
            return
        if self._client.handles[index].generation != request.generation:  # The shard has died.
            del self._unconfirmed[index]
            self._distribute(request.deliveries, request.options)
        elif index in serving:
            try:
                if self._call({index: request}):
                    del self._unconfirmed[index]
            except Exception:  # A refusal is an answer too.
                del self._unconfirmed[index]
                raise

    def _call(self, requests: Mapping[int, _Request]) -> set[int]:
        """Returns the shards that confirmed their requests."""
        arguments = {
            index: (self._name, first, [delivery.batch for delivery in deliveries], options)
            for index, (_, first, deliveries, options) in requests.items()
        }
        replies = self._client.call("add", arguments)
        for index, held in replies.items():
            self._client.held[index] = held
        return set(replies)
