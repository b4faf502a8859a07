"""`GameReplay`'s methods, on a server."""

import logging
import math
import ssl
import time
import uuid
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from ...core import Array, Data, nests, options, snapshots
from ..game import Game, checked, checked_priorities, checked_refresh
from . import endpoint

with endpoint.needing_grpc():
    import grpc

    from . import protocol, tensors, wire
    from .protocol import messages

T = TypeVar("T")

_log = logging.getLogger(__name__)
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
_WARNING_SECONDS = 10.0
_SHORTEST_PING_SECONDS, _LONGEST_PING_SECONDS = 1.0, 10.0
_LONGEST_ATTEMPT_SECONDS = 1e8  # A deadline past the year 2262 overflows gRPC's clock.
_LARGEST_BATCH = 2**31 - 1

# How gRPC reports a lost peer. A server that stops cancels its calls, and a stream that a proxy
# resets ends as INTERNAL or UNKNOWN. The server reports its own failures with other codes.
_LOST = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
)
# TLS failures that a retry cannot fix. Only gRPC's message tells them from a lost peer.
_TLS_MISMATCHES = {
    "Hostname Verification": "the server's certificate is not for this host name",
    "not in peer certificate": "the server's certificate is not for this host name",
    "CERTIFICATE_VERIFY_FAILED": "the server's certificate is expired, or not trusted by `tls`",
    "WRONG_VERSION_NUMBER": "`tls` is set, but the server does not use TLS",
}
_ERRORS: dict[Any, type[Exception]] = {
    grpc.StatusCode.INVALID_ARGUMENT: ValueError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ValueError,
    grpc.StatusCode.UNAUTHENTICATED: PermissionError,
}


class RemoteGameReplay:
    """A client of ``rllib-mabuffers serve``. Threads may share it, and it can be pickled.

    A call waits for the server, and is repeated if the server is lost or busy, until its deadline.
    Then it raises `TimeoutError` with the last failure. Refused input raises `ValueError`, a
    wrong token `PermissionError`, and any other failure, such as a wrong certificate,
    `ConnectionError`.

    Args:
        address: ``host:port``.
        timeout: The seconds that a call may take in all. None is no limit.
        token: The server's token.
        tls: True to trust the system's authorities, or the PEM certificates to trust.

    Example:
        >>> game = Game([[0.0], [1.0]], [1], [4.0], [3.0], [[0.25, 0.75]])
        >>> with RemoteGameReplay("127.0.0.1:50051") as replay:  # doctest: +SKIP
        ...     replay.save_game(game)
        ...     batch = replay.sample(32)
    """

    def __init__(
        self,
        address: str,
        timeout: float | None = 60.0,
        token: str | None = None,
        tls: bool | bytes = False,
    ) -> None:
        if not (isinstance(address, str) and address.strip()):
            raise ValueError(f"address must be 'host:port', got {address!r}")
        self.address = address
        self.timeout = None if timeout is None else options.number("timeout", timeout)
        self._access = token, tls
        self._headers = [] if token is None else [("authorization", endpoint.bearer(token))]
        settings = _channel_settings(address, self.timeout)
        self._secure = isinstance(tls, bytes) or options.flag("tls", tls)
        if self._secure:
            trusted = _certificates(tls) if isinstance(tls, bytes) else None
            credentials = grpc.ssl_channel_credentials(trusted)
            self._channel = grpc.secure_channel(address, credentials, settings)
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
        batch_size = options.integer("batch_size", batch_size)
        if batch_size > _LARGEST_BATCH:
            raise ValueError(f"batch_size {batch_size:,} is over the limit {_LARGEST_BATCH:,}")
        request = messages.MiniBatchRequest(batch_size=batch_size)
        return self._call("SampleOneBatch", request, wire.decode_batch)

    def update_priorities(self, batch_indexes: Any, errors: Any) -> None:
        """Set priorities to |error| + eps. A position may have a row of errors."""
        try:
            ids, errors = (
                np.asarray(nests.as_values(batch_indexes)),
                np.array(nests.as_values(errors), float),
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"expected arrays of batch_indexes and errors ({error})") from None
        request = messages.PriorityUpdate()
        tensors.encode("batch_indexes", ids, request.batch_indexes)
        tensors.encode("errors", errors, request.errors)
        self._call("UpdatePriorities", request, _ignore)

    def priorities(self) -> Array:
        """The priority of every position held, oldest first. It costs as much as `games`."""

        def read(histories: Any) -> Array:
            return np.array([value for history in histories for value in history.priorities])

        return self._call("BackupBuffer", messages.Empty(), read)

    def stats(self, detailed: bool = False) -> dict[str, float]:
        """As `GameReplay.stats`, rounded to float32."""
        request = messages.StatsRequest(detailed=options.flag("detailed", detailed))
        return self._call("Stats", request, lambda answer: dict(sorted(answer.metrics.items())))

    def games(self) -> list[Game]:
        """The games held, oldest first, except any that are evicted during the transfer."""

        def read(histories: Any) -> list[Game]:
            return [wire.decode_game(history)[0] for history in histories]

        return self._call("BackupBuffer", messages.Empty(), read)

    def stalest_games(self, n: int) -> list[tuple[int, Game]]:
        """As `GameReplay.stalest_games`, except for any that are evicted during the transfer."""

        def read(answers: Any) -> list[tuple[int, Game]]:
            return [(held.id, wire.decode_game(held.history)[0]) for held in answers]

        request = messages.StalestGamesRequest(num_games=options.count("n", n, 0))
        return self._call("StalestGames", request, read)

    def refresh_game(self, id: int, root_values: Any = None, policies: Any = None) -> None:
        """As `GameReplay.refresh_game`."""
        request = wire.encode_refresh(*checked_refresh(id, root_values, policies))
        self._call("RefreshGame", request, _ignore)

    def save(self, path: snapshots.Path) -> None:
        """Write a snapshot of the server's buffer to `path`, on this machine."""

        def write(chunks: Any) -> None:
            snapshots.copy_in(path, (chunk.content for chunk in chunks))

        self._call("Snapshot", messages.Empty(), write)

    def close(self) -> None:
        """Drop the connection for good."""
        self._channel.close()

    def _call(self, name: str, request: Any, read: Callable[[Any], T], *extra: Any) -> T:
        began, pause, warned = time.monotonic(), _FIRST_PAUSE_SECONDS, False
        deadline = math.inf if self.timeout is None else began + self.timeout
        call, headers = getattr(self._stub, name), (*self._headers, *extra)
        what, failure = f"{name} on {self.address}", None
        while (left := deadline - time.monotonic()) > 0:
            # Not with `wait_for_ready`, under which gRPC never says why it cannot connect.
            try:
                seconds = min(left, _LONGEST_ATTEMPT_SECONDS)
                return read(call(request, timeout=seconds, metadata=headers))
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    break
                failure = self._transient_failure(what, error)
            if not warned and time.monotonic() - began >= _WARNING_SECONDS:
                _log.warning("%s is still being retried: %s", what, failure)
                warned = True
            time.sleep(max(0.0, min(pause, deadline - time.monotonic())))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        cause = f"; the last failure was: {failure}" if failure else ""
        raise TimeoutError(f"{what}: no answer within the timeout of {self.timeout} s{cause}")

    def _transient_failure(self, what: str, error: Any) -> str:
        """Describe a failure that another attempt may get past, and raise any other."""
        details = str(error.details())
        if protocol.BUSY in dict(error.trailing_metadata() or ()):
            return details
        if error.code() not in _LOST:
            raise _ERRORS.get(error.code(), ConnectionError)(f"{what}: {details}") from None
        for words, cause in _TLS_MISMATCHES.items():
            if words in details:
                raise ConnectionError(f"{what}: {cause} ({details})") from None
        # A TLS port hangs up on plain text, but so does a relay while its server restarts.
        if not self._secure and "failed to connect" in details and "refused" not in details:
            return f"{details} (if the server uses TLS, give `tls`)"
        return details

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.address, self.timeout, *self._access)


def _channel_settings(address: str, timeout: float | None) -> list[tuple[str, int]]:
    """gRPC's options. A silent connection is given up early enough for a call to try another."""
    quarter = math.inf if timeout is None else timeout / 4
    ping_ms = int(1000 * min(max(quarter, _SHORTEST_PING_SECONDS), _LONGEST_PING_SECONDS))
    return [
        ("grpc.max_receive_message_length", -1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 2000),
        ("grpc.min_reconnect_backoff_ms", 2 * ping_ms),  # This is the time for a handshake.
        ("grpc.keepalive_time_ms", ping_ms),
        ("grpc.keepalive_timeout_ms", ping_ms),
        ("grpc.http2.ping_timeout_ms", ping_ms),  # The line above alone misses some silences.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.enable_http_proxy", int(not endpoint.is_loopback(address.rpartition(":")[0]))),
    ]


def _certificates(pem: bytes) -> bytes:
    """`pem`, if it holds certificates. gRPC would report other bytes as a lost server."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(
            cadata=pem.decode("ascii", "ignore")
        )
    except (ssl.SSLError, ValueError):
        raise ValueError("tls must be true, false or the bytes of PEM certificates") from None
    return pem


def _ignore(answer: Any) -> None:
    """The `read` function for calls whose answer is not needed."""
