"""The user's side of saving and loading. It holds one chunk at a time."""

import collections
import contextlib
import functools
import uuid
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from ..core.data import Array
from ..core.stream import Dump
from .parcel import Parcel
from .roster import Roster
from .transfer import CHUNK_BYTES, stowed, unstowed

_LEAST_TURNS = 32  # How finely the ages of the saved shards' items are interleaved.


@contextlib.contextmanager
def transfer(roster: Roster) -> Iterator[str]:
    """A ticket, under which every shard keeps a transfer until the block ends."""
    roster.call_all("status")  # Finds the dead, so that their successors are waited for.
    roster.up(at_least=len(roster))
    ticket = uuid.uuid4().hex
    try:
        yield ticket
    finally:
        roster.call_all("end_transfer", ticket)


def dump_shards(roster: Roster, ticket: str) -> list[Dump]:
    """Each shard's life and dump. The streams can be read while the ticket lasts."""
    outlines = roster.call_all("depart", ticket)
    if len(outlines) < len(roster):
        raise RuntimeError("a replay shard was lost while it was saved")
    return [
        unstowed(outline, functools.partial(roster.insist, index, "transfer", ticket, "read"))
        for index, outline in outlines.items()
    ]


def stage_shards(roster: Roster, ticket: str, nodes: list[Dump]) -> list[int]:
    """Have the shards build their next contents. Returns the lives to adopt them under."""
    count, lives = len(roster), [int(node["life"]) for node in nodes]
    if not lives or any(life < 0 or life % len(lives) != i for i, life in enumerate(lives)):
        raise ValueError("its shards are missing or out of order")
    for index in range(count):
        roster.insist(index, "arrive", ticket)
    size = 0

    def send(index: int, chunk: Array) -> None:
        nonlocal size
        size += chunk.nbytes
        roster.insist(index, "transfer", ticket, "write", chunk)

    for place, node in enumerate(nodes):
        outline = stowed(node["buffer"], functools.partial(send, place % count))
        roster.insist(place % count, "transfer", ticket, "unpack", outline, len(nodes) != count)
    new_lives: list[int] = roster.ask_keeper("new_lives", max(lives))
    if len(nodes) == count:
        return lives
    _deal(roster, ticket, max(_LEAST_TURNS, size // CHUNK_BYTES))
    return new_lives


def _deal(roster: Roster, ticket: str, turns: int) -> None:
    """Deal the saved items out like cards, oldest first, so that the shards end up even."""
    count = len(roster)
    dealt: collections.Counter[Hashable] = collections.Counter()
    for turn in range(turns):
        piles: dict[Hashable, list[Any]] = collections.defaultdict(list)
        for index in range(count):
            for key, *pile in roster.insist(index, "transfer", ticket, "deal", turn, turns):
                piles[key].append(pile)
        hands: dict[int, dict[Hashable, tuple[Parcel, float]]] = collections.defaultdict(dict)
        for key, pile in piles.items():
            parcels, largest = zip(*pile, strict=True)
            deck = Parcel.join(parcels)
            for first in range(min(count, len(deck.ids))):
                hand = deck.take(np.arange(first, len(deck.ids), count))
                hands[(dealt[key] + first) % count][key] = hand, max(largest)
            dealt[key] += len(deck.ids)
        for index, hand_by_key in hands.items():
            roster.insist(index, "transfer", ticket, "take", hand_by_key)
