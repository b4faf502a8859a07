"""Serve a MuZero replay buffer over gRPC."""

import argparse
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from ..core import backend_of, options, snapshots
from ..games.grpc import endpoint
from ..games.replay import GameReplay

TOKEN_VARIABLE = "RLLIB_MABUFFERS_TOKEN"

_REPLAY_OPTIONS = (
    "window_size", "unroll_steps", "td_steps", "discount",
    "alpha", "beta", "eps", "seed", "value_support", "reward_support",
    "draw", "normalize_weights", "new_priority",
)  # fmt: skip
_LIMITS = ("max_message_bytes", "max_batch_size", "max_streams")
_SNAPSHOT_SECONDS = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the command's options."""
    add = parser.add_argument_group("replay").add_argument
    add("--window-size", required=True, metavar="N", help="the games that are kept")
    add("--unroll-steps", required=True, metavar="K", help="the moves after each position")
    add("--td-steps", required=True, metavar="N", help="the rewards in a value target")
    add("--discount", required=True, metavar="D")
    add("--alpha", default=0.0, help="the exponent of priorities (default: 0, uniform)")
    add("--beta", help="the exponent of importance weights (default: 1)")
    add("--eps", default=1e-6, help="is added to each error (default: %(default)s)")
    add("--seed")
    for name in ("value", "reward"):
        add(f"--{name}-support", nargs=3, metavar=("LOW", "HIGH", "SIZE"), help=f"two-hot {name}s")
    add("--draw", metavar="HOW", help="among all 'positions' (default), or 'games' evenly first")
    add(
        "--normalize-weights", metavar="BY", help="the largest in the 'buffer' (default) or 'batch'"
    )
    add("--new-priority", metavar="WHICH", help="the largest 'ever' set (default), or now 'held'")
    add("--snapshot", metavar="PATH", help="load at start; save periodically and on SIGTERM")
    add("--snapshot-seconds", metavar="S", help=f"between saves (default: {_SNAPSHOT_SECONDS})")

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
            from ..games.grpc.server import serve
        where = _endpoint(args)
        path, seconds = _saving(args)
        given = {name: getattr(args, name) for name in _REPLAY_OPTIONS}
        replay = _replay({name: value for name, value in given.items() if value is not None}, path)
        if args.allow_unauthenticated and where.token:
            _say("--allow-unauthenticated has no effect, since a token is set")
        serve(replay, where, path, seconds)
    except (ImportError, OSError, ValueError) as error:
        _say(str(error))
        return 1
    return 0


def _say(message: str) -> None:
    print(f"rllib-mabuffers serve: {message}", file=sys.stderr)


def _file(flag: str, typed: str) -> str:
    """The path that a flag names. A shell leaves the ~ of ``--flag=~/file`` as it is."""
    path = os.path.expanduser(typed)
    if not os.path.basename(path).strip() or os.path.isdir(path):
        raise ValueError(f"{flag} must name a file, got {typed!r}")
    return path


def _content(flag: str, typed: str) -> bytes:
    try:
        return Path(_file(flag, typed)).read_bytes()
    except OSError as error:
        raise OSError(f"cannot read {flag}: {error}") from None


def _saving(args: argparse.Namespace) -> tuple[str | None, float]:
    """The snapshot's path, and the seconds between saves."""
    typed = None if args.snapshot is None else _file("--snapshot", args.snapshot)
    path = options.optional_path("--snapshot", typed)
    if args.snapshot_seconds is None:
        return path, _SNAPSHOT_SECONDS
    if path is None:
        raise ValueError("--snapshot-seconds needs --snapshot, or nothing is saved")
    return path, options.number("snapshot_seconds", args.snapshot_seconds)


def _endpoint(args: argparse.Namespace) -> endpoint.Endpoint:
    tls = None
    if (args.tls_key is None) != (args.tls_cert is None):
        raise ValueError("--tls-cert and --tls-key go together")
    if args.tls_key is not None:
        tls = _content("--tls-key", args.tls_key), _content("--tls-cert", args.tls_cert)
    token = args.token
    if token is None and (token := os.environ.get(TOKEN_VARIABLE)) is not None:
        endpoint.bearer(token, f"${TOKEN_VARIABLE}")
    return endpoint.Endpoint(
        args.host,
        options.integer("port", args.port, low=0),
        token,
        args.allow_unauthenticated,
        tls,
        *(options.integer(name, getattr(args, name)) for name in _LIMITS),
    )


def _replay(settings: dict[str, Any], path: str | None) -> GameReplay:
    with warnings.catch_warnings(record=True, action="always") as caught:
        replay = GameReplay(**settings)
    for warning in caught or ():
        _say(str(warning.message))
    if path and os.path.exists(path):
        with snapshots.opened(path, False) as dump:
            # A restart carries on with the saved random state, unless it brings a new seed.
            seed = backend_of(replay).options["seed"]
            is_new = seed not in (None, dump["options"]["seed"])
            backend_of(replay).resume(dump, keep_seed=is_new)
    elif path:
        replay.save(path)  # A path that cannot be written shows now, with nothing to lose.
    return replay
