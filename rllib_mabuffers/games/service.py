"""What each call does. Waiting happens on the event loop, and work in its threads.

So a reader that stalls holds one message and no thread, and never the buffer's lock.
"""

import asyncio
import contextlib
import tempfile
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

from . import tensors, wire
from .endpoint import Endpoint
from .protocol import SAVE_ID, messages
from .replay import GameReplay
from .tensors import TooLarge

_CHUNK_BYTES = 1 << 20
_FRAMING_BYTES = 512  # More than a batch's dtypes, shapes and field headers take.
_REMEMBERED_SAVES = 16384


class Service:
    """The calls, as coroutines that take a request and its context. Refusals are ValueErrors."""

    def __init__(self, replay: GameReplay, endpoint: Endpoint) -> None:
        self._replay = replay
        self._limits = endpoint
        self._streams = 0
        self._saved: OrderedDict[str, None] = OrderedDict()
        self._saving = threading.Lock()
        self._has_games = asyncio.Event()
        if replay.num_games():
            self._has_games.set()

    async def NumGames(self, request: Any, context: Any) -> Any:
        return messages.NumGamesResponse(num_games=await asyncio.to_thread(self._replay.num_games))

    async def SaveHistory(self, history: Any, context: Any) -> Any:
        await self._save(history, dict(context.invocation_metadata()).get(SAVE_ID))
        return messages.NumGamesResponse(num_games=1)

    async def SaveMultipleHistory(self, histories: AsyncIterator[Any], context: Any) -> Any:
        saved = 0
        async for history in histories:
            try:
                await self._save(history, None)
            except ValueError as error:
                kind = TooLarge if isinstance(error, TooLarge) else ValueError
                raise kind(f"{error} (games saved before this one: {saved})") from None
            saved += 1
        return messages.NumGamesResponse(num_games=saved)

    async def _save(self, history: Any, save_id: str | None) -> None:
        loop = asyncio.get_running_loop()

        def save() -> None:
            game, priorities = wire.decode_game(history, self._limits.max_message_bytes)
            with self._saving:
                if save_id in self._saved:
                    return
                self._replay.save_game(game, priorities)
                if save_id is not None:
                    self._saved[save_id] = None
                    if len(self._saved) > _REMEMBERED_SAVES:
                        self._saved.popitem(last=False)
            # From here, since the call may have been cancelled meanwhile.
            if not self._has_games.is_set():
                loop.call_soon_threadsafe(self._has_games.set)

        await asyncio.to_thread(save)

    async def SampleOneBatch(self, request: Any, context: Any) -> Any:
        await self._await_games(request.batch_size)
        return await asyncio.to_thread(self._batch, request.batch_size)

    async def SampleBatch(self, request: Any, context: Any) -> None:
        with self._stream():
            await self._await_games(request.batch_size)
            await _send(lambda: self._batch(request.batch_size), context)

    async def _await_games(self, batch_size: int) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        if batch_size > (limit := self._limits.max_batch_size):
            raise TooLarge(f"batch_size {batch_size:,} is over the limit {limit:,}")
        await self._has_games.wait()

    def _batch(self, batch_size: int) -> Any:
        size = batch_size * self._replay._sample_bytes() + _FRAMING_BYTES
        if size > (limit := self._limits.max_message_bytes):
            raise TooLarge(f"batch_size {batch_size:,} takes {size:,} bytes, over {limit:,}")
        return wire.encode_batch(self._replay.sample(batch_size))

    async def UpdatePriorities(self, request: Any, context: Any) -> Any:
        def update() -> None:
            limit = self._limits.max_message_bytes
            ids = tensors.decode("batch_indexes", request.batch_indexes, limit)
            self._replay.update_priorities(ids, tensors.decode("errors", request.errors, limit))

        await asyncio.to_thread(update)
        return messages.Empty()

    async def Stats(self, request: Any, context: Any) -> Any:
        metrics = await asyncio.to_thread(self._replay.stats, request.detailed)
        return messages.StatsResponse(metrics=metrics)

    async def BackupBuffer(self, request: Any, context: Any) -> None:
        with self._stream():
            histories = (wire.encode_game(*held) for held in self._replay._backup())
            await _send(lambda: next(histories, None), context)

    async def Snapshot(self, request: Any, context: Any) -> None:
        # Through a file, so that the buffer is not locked for as long as the reader takes.
        with self._stream(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            path = Path(directory, "snapshot")
            await asyncio.to_thread(self._replay.save, path)
            with path.open("rb") as file:
                pieces = iter(lambda: file.read(_CHUNK_BYTES), b"")
                chunks = (messages.Chunk(content=piece) for piece in pieces)
                await _send(lambda: next(chunks, None), context)

    @contextlib.contextmanager
    def _stream(self) -> Iterator[None]:
        if self._streams >= self._limits.max_streams:
            raise TooLarge(f"the limit of {self._limits.max_streams} open streams is reached")
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1


async def _send(make: Callable[[], Any], context: Any) -> None:
    """Stream messages until `make` gives None, each made once the last has been taken."""
    while (message := await asyncio.to_thread(make)) is not None:
        await context.write(message)
