"""Where the server listens and what it accepts. Nothing here needs gRPC."""

import contextlib
import ipaddress
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

MAX_MESSAGE_BYTES = 64 << 20
MAX_BATCH_SIZE = 65536
MAX_STREAMS = 256
LARGEST_MESSAGE = 2**31 - 1
"""What protobuf allows."""


@dataclass(frozen=True)
class Endpoint:
    """The server's address, who may call it, and its limits."""

    host: str = "127.0.0.1"
    port: int = 0
    token: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = False
    tls: tuple[bytes, bytes] | None = field(default=None, repr=False)
    """A private key and its certificate chain, as PEM."""
    max_message_bytes: int = MAX_MESSAGE_BYTES
    max_batch_size: int = MAX_BATCH_SIZE
    max_streams: int = MAX_STREAMS

    def __post_init__(self) -> None:
        if not (re.fullmatch(r"[\w.-]+", self.host) or _ip_address(self.host)):
            raise ValueError(f"host must be a name or an address with no port, got {self.host!r}")
        if self.token is not None:
            bearer(self.token)
        elif not (is_loopback(self.host) or self.allow_unauthenticated):
            raise ValueError(
                f"anyone who reaches {self.host!r} could read and write games: "
                "give --token, or --allow-unauthenticated on a network that you trust"
            )
        if self.port > 65535:
            raise ValueError(f"port must be at most 65535, got {self.port}")
        if self.max_message_bytes > LARGEST_MESSAGE:
            raise ValueError(f"max_message_bytes must be at most {LARGEST_MESSAGE:,}")

    def address(self, port: int) -> str:
        """The host with `port`, as gRPC spells it."""
        host = self.host.strip("[]")
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach `host`. No name is looked up."""
    address = _ip_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def bearer(token: str, name: str = "token") -> str:
    """The `authorization` header that carries `token`."""
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]([ -~]*[!-~])?", token)):
        raise ValueError(f"{name} must be printable ASCII, not empty, with no space at its ends")
    return f"Bearer {token}"


@contextlib.contextmanager
def needing_grpc() -> Iterator[None]:
    """Say what to install if an import in the block fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("grpc", "grpc_health", "google"):
            raise
        raise ModuleNotFoundError(
            f"{error.name} is missing; install the grpc extra: pip install '.[grpc]' in a clone"
        ) from None
