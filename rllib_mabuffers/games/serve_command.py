"""Serve a MuZero replay buffer over gRPC."""

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core import options
from . import endpoint

if TYPE_CHECKING:
    from .replay import GameReplay

TOKEN_VARIABLE = "RLLIB_MABUFFERS_TOKEN"

_REPLAY_OPTIONS = (
    "window_size", "unroll_steps", "td_steps", "discount",
    "alpha", "beta", "eps", "seed", "value_support", "reward_support",
)  # fmt: skip
_LIMITS = ("max_message_bytes", "max_batch_size", "max_streams")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the command's options."""
    add = parser.add_argument_group("replay").add_argument
    add("--window-size", required=True, metavar="N", help="the games that are kept")
    add("--unroll-steps", required=True, metavar="K", help="the moves after each position")
    add("--td-steps", required=True, metavar="N", help="the rewards in a value target")
    add("--discount", required=True, metavar="D")
    add("--alpha", default=0.0, help="the exponent of priorities (default: 0, uniform)")
    add("--beta", default=1.0, help="the exponent of importance weights (default: 1)")
    add("--eps", default=1e-6, help="is added to each error (default: %(default)s)")
    add("--seed")
    for name in ("value", "reward"):
        add(f"--{name}-support", nargs=3, metavar=("LOW", "HIGH", "SIZE"), help=f"two-hot {name}s")
    add("--snapshot", metavar="PATH", help="load at start; save periodically and on SIGTERM")
    add("--snapshot-seconds", default=300, metavar="S", help="between saves (default: 300)")

    add = parser.add_argument_group("network").add_argument
    add("--port", required=True, help="0 takes a free one")
    add("--host", default="127.0.0.1", help="any but loopback needs a token or the opt-out")
    add("--token", help=f"what clients must present (default: ${TOKEN_VARIABLE})")
    add("--allow-unauthenticated", action="store_true", help="need no token on any address")
    add("--tls-cert", metavar="PEM", help="the certificate chain's file")
    add("--tls-key", metavar="PEM", help="the private key's file")
    for name in _LIMITS:
        default = getattr(endpoint.Endpoint, name)
        add("--" + name.replace("_", "-"), default=default, metavar="N", help=f"default: {default}")


def run(args: argparse.Namespace) -> int:
    """Serve until told to stop, and return the exit status."""
    try:
        with endpoint.needing_grpc():
            from .server import serve
        where = _endpoint(args)
        seconds = options.number("snapshot_seconds", args.snapshot_seconds)
        path = options.optional_path("snapshot", args.snapshot)
        replay = _replay({name: getattr(args, name) for name in _REPLAY_OPTIONS}, path)
        serve(replay, where, path, seconds)
    except (ImportError, OSError, ValueError) as error:
        print(f"rllib-mabuffers serve: {error}", file=sys.stderr)
        return 1
    return 0


def _endpoint(args: argparse.Namespace) -> endpoint.Endpoint:
    tls = None
    if args.tls_key or args.tls_cert:
        if not (args.tls_key and args.tls_cert):
            raise ValueError("--tls-cert and --tls-key go together")
        tls = Path(args.tls_key).read_bytes(), Path(args.tls_cert).read_bytes()
    return endpoint.Endpoint(
        args.host,
        options.integer("port", args.port, low=0),
        os.environ.get(TOKEN_VARIABLE) if args.token is None else args.token,
        args.allow_unauthenticated,
        tls,
        *(options.integer(name, getattr(args, name)) for name in _LIMITS),
    )


def _replay(settings: dict[str, Any], path: str | None) -> "GameReplay":
    from ..core import snapshot
    from .replay import GameReplay

    replay = GameReplay(**settings)
    if path and os.path.exists(path):
        with snapshot.opened(path, False) as dump:
            replay._adopt(dump)
    elif path:
        replay.save(path)  # A path that cannot be written shows now, with nothing to lose.
    return replay


if __name__ == "__main__":
    _parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(_parser)
    sys.exit(run(_parser.parse_args()))
