"""Makes an import of many blocks whole or absent, without holding it in memory.

One block is one add, which is whole or absent by itself. For more, the buffer is first saved to a
temporary file, and restored if anything goes wrong. Saving a large buffer for each small import
would take too long, so there the blocks are rehearsed and kept in a file, and are stored only once
nothing is left that could be refused.
"""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from ..core import Dump, Rehearsal, Trajectories, snapshots, waiting_signals
from .progress import progress
from .reader import Block
from .spool import Spool

SMALL_BYTES = 32 << 20
"""A buffer up to this size is saved whatever the size of the import."""


class Target(Protocol):
    guard: Any
    trajectories: Trajectories

    def store_block(self, trajectories: Trajectories, block: Block) -> None: ...

    def replace_trajectories(self, dump: Dump) -> None: ...


def add_whole(target: Target, read: Callable[[], Iterator[Block]], directory: str | None) -> int:
    """Store the blocks that `read` gives, while other threads wait. Returns the env steps added.

    If a signal arrives, the import is undone before its handler runs. If that returns, the import
    starts again, and from then on that signal waits.
    """
    waiting: set[int] = set()
    while True:
        with target.guard.lock, Spool(directory) as spool:
            before = target.trajectories.steps_added
            if _attempt(target, read(), spool, waiting):
                return target.trajectories.steps_added - before


def _attempt(target: Target, blocks: Iterator[Block], spool: Spool, waiting: set[int]) -> bool:
    first = list(itertools.islice(blocks, 2))
    blocks, can_undo = itertools.chain(iter(first), blocks), len(first) > 1
    del first
    if can_undo and (size := target.trajectories.stats(False)["est_size_bytes"]) > SMALL_BYTES:
        rehearsal, places = Rehearsal(target.trajectories), []
        for block in blocks:
            places.append(spool.put(block))
            target.store_block(rehearsal, block)
        blocks = map(spool.get, progress("Storing", len(places), places, " blocks"))
        can_undo = size <= spool.size or rehearsal.rewrites_held_rows
    with target.guard:
        if can_undo:
            return _store_or_undo(target, blocks, spool.directory, waiting)
        for block in blocks:
            target.store_block(target.trajectories, block)
    return True


def _store_or_undo(
    target: Target, blocks: Iterator[Block], directory: str | None, waiting: set[int]
) -> bool:
    """Returns False if a new signal has had the import undone. It is then added to `waiting`."""
    held, is_whole = target.trajectories, False
    agent_counts = held.owners.counts.copy()
    if directory is not None:
        os.makedirs(directory, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        with open(saved := os.path.join(folder, "buffer"), "wb") as file:
            dump = {"format_version": snapshots.FORMAT_VERSION} | held.dump()
            snapshots.write(file, dump, allow_pickle=True)
        try:
            for block in blocks:
                target.store_block(held, block)
                if arrived := waiting_signals() - waiting:
                    waiting |= arrived
                    return False
            is_whole = True
        finally:
            if not is_whole:
                with snapshots.opened(saved, allow_pickle=True) as dump:
                    target.replace_trajectories(dump)
                target.trajectories.resume_counting(held, agent_counts)
    return True
