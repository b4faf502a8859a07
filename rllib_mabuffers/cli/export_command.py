"""`rllib-mabuffers export`: a snapshot's rows as a Parquet file."""

import argparse
import warnings
from pathlib import Path

from ..core import snapshots
from ..loading import load

_EXPORTED = ("StepReplay", "MultiAgent")
"""How the names of the classes that have `export` start."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("snapshot", metavar="SNAPSHOT", help="a buffer's save(), or a checkpoint")
    parser.add_argument("path", metavar="PATH", help="the Parquet file to write")
    parser.add_argument(
        "--allow-pickle", action="store_true", help="read and write pickles, which can run code"
    )
    parser.add_argument(
        "--storage-dir", metavar="DIR", help="keep large columns there, if memory is too small"
    )


def run(args: argparse.Namespace) -> int:
    target, source = (Path(own).expanduser().resolve() for own in (args.path, args.snapshot))
    if target in (source, source / snapshots.IN_CHECKPOINT):
        raise ValueError("PATH is the snapshot itself, which would be lost")
    with snapshots.opened(args.snapshot, allow_pickle=None) as dump:
        kind = dump["class"]
    if not kind.startswith(_EXPORTED):
        raise ValueError(
            f"the saved {kind} cannot be exported, only a batch buffer, an episode buffer or a "
            "StepReplay"
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The saved buffer had hindsight|load ignores the saved")
        buffer = load(args.snapshot, allow_pickle=args.allow_pickle, storage_dir=args.storage_dir)
    buffer.export(args.path, allow_pickle=args.allow_pickle)
    return 0
