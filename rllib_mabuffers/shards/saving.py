"""Saves and loads all shards, from the caller's side. Arrays pass through in chunks."""

import collections
import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..core import Array, Dump
from .client import ShardClient
from .transfer import CHUNK_BYTES, spooled, unspooled

Dealer = Callable[[list[Any]], Mapping[int, Any]]
"""Turns what `StagedContents.deal` gave in one round into what each shard is to `take`."""

_LEAST_BLOCKS = 32  # How finely the ages of the saved shards' items are interleaved.
_NOT_SAVED = "while it was being saved, so nothing was saved"
_NOT_LOADED = "while the state was being loaded. The other shards are as they were"
_PARTLY_LOADED = (
    "as the state was put in place. The other shards have their parts of it; load it again"
)


@contextlib.contextmanager
def transfer(client: ShardClient) -> Iterator[str]:
    """Wait for all shards, and yield a ticket: the id of one save or load.

    Each shard keeps its temporary file and staged contents under the ticket until the block ends.
    """
    client.call_all("ping")  # Finds the dead, so that their successors are waited for.
    client.up(at_least=len(client))
    ticket = uuid.uuid4().hex
    try:
        yield ticket
    finally:
        # Nothing waits for the replies, so that an interrupt is not held up by a busy shard.
        client.send("end_transfer", dict.fromkeys(range(len(client)), (ticket,)))


def dump_shards(client: ShardClient, ticket: str) -> list[Dump]:
    """Each shard's generation and dump. The streams can be read while the ticket lasts."""

    def read(index: int, start: int, count: int) -> bytes:
        content: bytes = _step(client, ticket, index, "read", start, count, outcome=_NOT_SAVED)
        return content

    outlines = client.insist(
        "start_saving", dict.fromkeys(range(len(client)), (ticket,)), _NOT_SAVED
    )
    return [unspooled(node, functools.partial(read, index)) for index, node in outlines.items()]


def stage_shards(client: ShardClient, ticket: str, nodes: list[Dump], dealer: Dealer) -> list[int]:
    """Have the shards build their next contents. Returns the generations to adopt them under."""
    count, generations = len(client), [int(node["life"]) for node in nodes]
    if not generations or any(
        generation < 0 or generation % len(generations) != i
        for i, generation in enumerate(generations)
    ):
        raise ValueError("its shards are missing or out of order")
    client.insist("start_loading", dict.fromkeys(range(count), (ticket,)), _NOT_LOADED)
    size = 0

    def send(index: int, chunk: Array) -> None:
        nonlocal size
        size += chunk.nbytes
        _step(client, ticket, index, "write", chunk)

    for place, node in enumerate(nodes):
        outline = spooled(node["buffer"], functools.partial(send, place % count))
        _step(client, ticket, place % count, "unpack", outline, len(nodes) != count)
    new_generations: list[int] = client.ask_supervisor("new_generations", max(generations))
    if len(nodes) != count:
        _deal(client, ticket, max(_LEAST_BLOCKS, size // CHUNK_BYTES), dealer)
    _check_room(client, ticket)
    return generations if len(nodes) == count else new_generations


def adopt_shards(client: ShardClient, ticket: str, generations: list[int]) -> None:
    """Put the staged contents in place. An interrupt lets all shards do so, or none."""
    work = {index: (ticket, generation) for index, generation in enumerate(generations)}
    for index, held in client.insist("adopt", work, _PARTLY_LOADED).items():
        client.held[index] = held


def _step(
    client: ShardClient, ticket: str, index: int, *request: Any, outcome: str = _NOT_LOADED
) -> Any:
    """Call a method of the `Spool` that shard `index` keeps under `ticket`."""
    return client.insist("transfer", {index: (ticket, *request)}, outcome)[index]


def _check_room(client: ShardClient, ticket: str) -> None:
    """Refuse the staged contents if a node lacks the room to fill all its shards with such rows."""
    replies = client.insist("held_columns", dict.fromkeys(range(len(client)), ([],)), _NOT_LOADED)
    neighbours = collections.Counter(reply.node for reply in replies.values())
    work = {index: (neighbours[reply.node], ticket) for index, reply in replies.items()}
    client.insist("check_staged_room", work, _NOT_LOADED)


def _deal(client: ShardClient, ticket: str, blocks: int, dealer: Dealer) -> None:
    """Redistribute the saved shards over a different number, in `blocks` rounds, oldest first."""
    for _ in range(blocks):
        found = [
            own for i in range(len(client)) for own in _step(client, ticket, i, "deal", blocks)
        ]
        for index, share in dealer(found).items():
            _step(client, ticket, index, "take", share)
