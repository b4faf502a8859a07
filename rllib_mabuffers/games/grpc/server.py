"""The service on a socket: tokens, TLS, health, status codes, snapshots and stopping."""

import asyncio
import contextlib
import hmac
import logging
import signal
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from ..replay import GameReplay
from .endpoint import Endpoint, bearer
from .protocol import BUSY, CALLS, SERVICE
from .service import Busy, Service
from .tensors import TooLarge

_log = logging.getLogger(__name__)
_GRACE_SECONDS = 1.0


@contextlib.asynccontextmanager
async def listening(replay: GameReplay, endpoint: Endpoint) -> AsyncIterator[str]:
    """Serve `replay` for the length of the block, which is given the address."""
    options = {
        "grpc.max_receive_message_length": endpoint.max_message_bytes,
        "grpc.so_reuseport": 0,  # Or a second server would quietly take half the calls.
        # Pings find the clients that vanished without closing their connection.
        "grpc.keepalive_time_ms": 60_000,
        "grpc.keepalive_timeout_ms": 60_000,
        "grpc.http2.max_pings_without_data": 0,
        # Clients ping too. By default gRPC hangs up on more than one ping in five minutes.
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 250,
    }
    server = grpc.aio.server(options=list(options.items()))
    service = Service(replay, endpoint)
    handlers = {name: _handler(service, name, endpoint.token) for name in CALLS}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    status = health.aio.HealthServicer()
    await status.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)

    address = endpoint.address(endpoint.port)
    try:
        if endpoint.tls:
            port = server.add_secure_port(address, grpc.ssl_server_credentials([endpoint.tls]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        question = "is the host this machine, and is the port free"
        also = ", and do the TLS key and certificate match" if endpoint.tls else ""
        raise OSError(f"cannot listen on {address}: {question}{also}?") from None
    await server.start()
    try:
        yield endpoint.address(port)
    finally:
        await status.enter_graceful_shutdown()
        await server.stop(_GRACE_SECONDS)


def _handler(service: Service, name: str, token: str | None) -> Any:
    """One call, behind the token check and with its refusals as status codes."""
    arity, request_kind, response_kind = CALLS[name]
    call: Callable[..., Any] = getattr(service, name)
    expected = None if token is None else bearer(token).encode()

    async def handle(request: Any, context: Any) -> Any:
        if expected is not None:
            given = dict(context.invocation_metadata()).get("authorization", "")
            if not hmac.compare_digest(given.encode(errors="replace"), expected):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is wrong or absent")
        try:
            if arity.startswith("stream"):
                return await call((request_kind.FromString(raw) async for raw in request), context)
            return await call(request_kind.FromString(request), context)
        except Busy as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error), ((BUSY, "1"),))
        except TooLarge as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except (ValueError, DecodeError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except grpc.aio.BaseError:
            raise  # The client has gone.
        except Exception as error:
            # gRPC would answer UNKNOWN, which is also how a broken connection can show.
            _log.exception("%s failed", name)
            failure = f"the server failed with {type(error).__name__}: {error}"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, failure)

    make = getattr(grpc, f"{arity}_rpc_method_handler")
    return make(handle, response_serializer=response_kind.SerializeToString)


def serve(replay: GameReplay, endpoint: Endpoint, snapshot: str | None, seconds: float) -> None:
    """Serve until SIGTERM or SIGINT, saving to `snapshot` every `seconds` and at the end."""

    async def main() -> None:
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()
        wake = loop.call_soon_threadsafe
        # Left in place, so that a second signal does not cut the last snapshot short.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: loop.is_closed() or wake(stopping.set))
        async with listening(replay, endpoint) as address:
            print(f"Serving {replay.num_games()} games on {address}", flush=True)
            due = loop.time() + seconds
            while not stopping.is_set():
                # Python handles a signal that another thread took only once this one wakes.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stopping.wait(), 0.2)
                if snapshot and loop.time() >= due and not stopping.is_set():
                    try:
                        await asyncio.to_thread(replay.save, snapshot)
                    except Exception:  # Ending here would lose the games that are not saved.
                        _log.exception("cannot save %s, and will try again", snapshot)
                    due = loop.time() + seconds

    asyncio.run(main())  # Waits for the threads, so the snapshot has every game that was taken.
    if snapshot:
        replay.save(snapshot)
