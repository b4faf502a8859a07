"""The user's side of saving and loading. It holds one chunk at a time."""

import collections
import contextlib
import uuid
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from ..core.data import Array
from ..core.stream import Dump, Stream
from .parcel import Parcel
from .roster import Roster

_CHUNK_BYTES = 8 << 20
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


def dump_shards(roster: Roster, ticket: str, allow_pickle: bool) -> list[Dump]:
    """For each shard, its own snapshot file as an array of bytes."""

    def stream(index: int, size: int) -> Stream:
        def chunks() -> Iterator[Array]:
            for start in range(0, size, _CHUNK_BYTES):
                content = roster.insist(index, "transfer", ticket, "read", start, _CHUNK_BYTES)
                yield np.frombuffer(content, np.uint8)

        return Stream(np.dtype(np.uint8), (size,), chunks)

    summaries = roster.call_all("depart", ticket, allow_pickle)
    if len(summaries) < len(roster):
        raise RuntimeError("a replay shard was lost while it was saved")
    nodes = []
    for index, summary in summaries.items():
        # Declared as a column of objects is, so that its pickles need the same consent.
        saved = {"kind": "objects", "pickled": summary.pop("pickled")}
        saved["bytes"] = stream(index, summary.pop("size"))
        nodes.append({"key": f"shard {index}", **summary, "columns": {"snapshot": saved}})
    return nodes


def stage_shards(roster: Roster, ticket: str, nodes: list[Dump]) -> list[int]:
    """Have the shards build their next contents. Returns the lives to adopt them under."""
    count, lives = len(roster), [int(node["life"]) for node in nodes]
    if not lives or any(life < 0 or life % len(lives) != i for i, life in enumerate(lives)):
        raise ValueError("its shards are missing or out of order")
    for index in range(count):
        roster.insist(index, "arrive", ticket)
    size = 0
    for place, node in enumerate(nodes):
        saved = node["columns"]["snapshot"]
        if saved["kind"] != "objects":
            raise ValueError(f"shard {place} does not declare its pickles")
        size += len(saved["bytes"])
        for chunk in saved["bytes"].chunks():
            roster.insist(place % count, "transfer", ticket, "write", chunk)
        how = (bool(saved["pickled"]), len(nodes) != count)
        roster.insist(place % count, "transfer", ticket, "unpack", *how)
    new_lives: list[int] = roster.ask_keeper("new_lives", max(lives))
    if len(nodes) == count:
        return lives
    _deal(roster, ticket, max(_LEAST_TURNS, size // _CHUNK_BYTES))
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
