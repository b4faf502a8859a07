"""`GameReplay`'s methods, on a server."""

import time
import uuid
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from ..core import atomic, options, snapshot
from ..core.data import Array, Data, as_values
from . import endpoint
from .game import Game, checked, checked_priorities

with endpoint.needing_grpc():
    import grpc

    from . import protocol, tensors, wire
    from .protocol import messages

T = TypeVar("T")

_RETRY_SECONDS = 0.05
# A server that stops cancels the calls that outlast its grace period.
_INTERRUPTED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_ERRORS: dict[Any, type[Exception]] = {
    grpc.StatusCode.INVALID_ARGUMENT: ValueError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ValueError,
    grpc.StatusCode.UNAUTHENTICATED: PermissionError,
    grpc.StatusCode.DEADLINE_EXCEEDED: TimeoutError,
}


class RemoteGameReplay:
    """A client of ``rllib-mabuffers serve``. Threads may share it, and it can be pickled.

    A call waits for the server, and is repeated if the connection breaks, until its deadline.
    Then it raises `TimeoutError`. Refused input raises `ValueError`, a wrong token
    `PermissionError`, and any other failure `ConnectionError`.

    Args:
        address: ``host:port``.
        timeout: The seconds that a call may take in all. None is no limit.
        token: The server's token.
        tls: True to trust the system's authorities, or the PEM certificates to trust.
    """

    def __init__(
        self,
        address: str,
        timeout: float | None = 60.0,
        token: str | None = None,
        tls: bool | bytes = False,
    ) -> None:
        self.address = address
        self.timeout = None if timeout is None else options.number("timeout", timeout)
        self._access = token, tls
        self._headers = [] if token is None else [("authorization", endpoint.bearer(token))]
        settings = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 2000),
            ("grpc.enable_http_proxy", int(not endpoint.is_loopback(address.rpartition(":")[0]))),
        ]
        if isinstance(tls, bytes) or options.flag("tls", tls):
            trusted = grpc.ssl_channel_credentials(tls if isinstance(tls, bytes) else None)
            self._channel = grpc.secure_channel(address, trusted, settings)
        else:
            self._channel = grpc.insecure_channel(address, settings)
        self._stub = protocol.stub(self._channel)

    def save_game(self, game: Game, priorities: Any = None) -> None:
        """Store `game`, once even if the call is repeated. Metadata values are sent as bytes."""
        game = checked(game)
        history = wire.encode_game(game, checked_priorities(priorities, len(game)))
        self._call("SaveHistory", history, _ignore, (protocol.SAVE_ID, uuid.uuid4().hex))

    def num_games(self) -> int:
        """The games held."""
        return self._call("NumGames", messages.Empty(), lambda answer: int(answer.num_games))

    def sample(self, batch_size: int) -> Data:
        """As `GameReplay.sample`, but it waits for the first game."""
        request = messages.MiniBatchRequest(batch_size=options.integer("batch_size", batch_size))
        return self._call("SampleOneBatch", request, wire.decode_batch)

    def update_priorities(self, batch_indexes: Any, errors: Any) -> None:
        """Set priorities to |error| + eps. A position may have a row of errors."""
        request = messages.PriorityUpdate()
        for name, values in {"batch_indexes": batch_indexes, "errors": errors}.items():
            tensors.encode(name, np.asarray(as_values(values)), getattr(request, name))
        self._call("UpdatePriorities", request, _ignore)

    def priorities(self) -> Array:
        """The priority of every position held, oldest first. It costs as much as `games`."""

        def read(histories: Any) -> Array:
            return np.array([value for history in histories for value in history.priorities])

        return self._call("BackupBuffer", messages.Empty(), read)

    def stats(self, detailed: bool = False) -> dict[str, float]:
        """Figures over the games held, rounded to float32."""
        request = messages.StatsRequest(detailed=options.flag("detailed", detailed))
        return self._call("Stats", request, lambda answer: dict(sorted(answer.metrics.items())))

    def games(self) -> list[Game]:
        """The games held, oldest first, but for any that are evicted on the way."""

        def read(histories: Any) -> list[Game]:
            return [wire.decode_game(history)[0] for history in histories]

        return self._call("BackupBuffer", messages.Empty(), read)

    def save(self, path: snapshot.Path) -> None:
        """Write a snapshot of the server's buffer to `path`, on this machine."""

        def write(chunks: Any) -> None:
            with atomic.replacing(path) as file:
                file.writelines(chunk.content for chunk in chunks)

        self._call("Snapshot", messages.Empty(), write)

    def close(self) -> None:
        """Drop the connection for good."""
        self._channel.close()

    def _call(self, name: str, request: Any, read: Callable[[Any], T], *extra: Any) -> T:
        deadline = None if self.timeout is None else time.monotonic() + self.timeout
        call, headers = getattr(self._stub, name), (*self._headers, *extra)
        while True:
            left = None if deadline is None else max(0.0, deadline - time.monotonic())
            try:
                return read(call(request, timeout=left, metadata=headers, wait_for_ready=True))
            except grpc.RpcError as error:
                if error.code() not in _INTERRUPTED or left == 0.0:
                    kind = _ERRORS.get(error.code(), ConnectionError)
                    raise kind(f"{name} on {self.address}: {error.details()}") from None
            time.sleep(_RETRY_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.address, self.timeout, *self._access)


def _ignore(answer: Any) -> None:
    """Read an answer that says nothing."""
