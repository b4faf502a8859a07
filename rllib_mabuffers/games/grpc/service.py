"""What each call does. Waiting happens on the event loop, and work in its threads.

So a reader that stalls holds one message and no thread, and never the buffer's lock.
"""

import asyncio
import contextlib
import tempfile
import threading
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

from ...core import backend_of, options
from ..replay import GameReplay
from . import tensors, wire
from .endpoint import Endpoint
from .protocol import SAVE_ID, messages
from .tensors import TooLarge

_CHUNK_BYTES = 1 << 20
_FRAMING_BYTES = 512  # More than a batch's dtypes, shapes and field headers take.
_REMEMBERED_SAVES = 16384
_EXACT_IN_BFLOAT16 = 256  # From here on, several whole numbers share a value.
_MAX_COPIES = 2
_STALLED_SECONDS = 10.0


class Busy(Exception):
    """The server has no room for a call now, but may have later."""


class Service:
    """The calls, as coroutines that take a request and its context. Refusals are ValueErrors."""

    def __init__(self, replay: GameReplay, endpoint: Endpoint) -> None:
        self._replay = replay
        self._limits = endpoint
        self._streams = 0
        self._copies = _Copies(replay)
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
            # Wake waiting samplers from this thread, since the call may have been cancelled.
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
        size = batch_size * backend_of(self._replay).sample_bytes() + _FRAMING_BYTES
        if size > (limit := self._limits.max_message_bytes):
            raise TooLarge(f"batch_size {batch_size:,} takes {size:,} bytes, over {limit:,}")
        return wire.encode_batch(self._replay.sample(batch_size))

    async def UpdatePriorities(self, request: Any, context: Any) -> Any:
        def update() -> None:
            limit = self._limits.max_message_bytes
            ids = tensors.decode("batch_indexes", request.batch_indexes, limit)
            if (
                request.batch_indexes.dtype == tensors.BFLOAT16
                and (ids >= _EXACT_IN_BFLOAT16).any()
            ):
                raise ValueError(
                    "batch_indexes this large have been rounded as bfloat16; keep them as int64"
                )
            self._replay.update_priorities(ids, tensors.decode("errors", request.errors, limit))

        await asyncio.to_thread(update)
        return messages.Empty()

    async def Stats(self, request: Any, context: Any) -> Any:
        metrics = await asyncio.to_thread(self._replay.stats, request.detailed)
        return messages.StatsResponse(metrics=metrics)

    async def BackupBuffer(self, request: Any, context: Any) -> None:
        with self._stream():
            histories = (wire.encode_game(*held) for held in backend_of(self._replay).games())
            await _send(lambda: next(histories, None), context)

    async def StalestGames(self, request: Any, context: Any) -> None:
        count = options.count("num_games", request.num_games, 0)
        with self._stream():
            answers = (
                messages.HeldGame(id=game_id, history=wire.encode_game(game, None))
                for game_id, game in backend_of(self._replay).stalest_games(count)
            )
            await _send(lambda: next(answers, None), context)

    async def RefreshGame(self, request: Any, context: Any) -> Any:
        def refresh() -> None:
            results = wire.decode_refresh(request, self._limits.max_message_bytes)
            self._replay.refresh_game(request.id, **results)

        await asyncio.to_thread(refresh)
        return messages.Empty()

    async def Snapshot(self, request: Any, context: Any) -> None:
        with self._stream():
            async with self._copies.fresh() as copy:
                for start in range(0, copy.size, _CHUNK_BYTES):
                    await context.write(await asyncio.to_thread(copy.chunk, start))

    @contextlib.contextmanager
    def _stream(self) -> Iterator[None]:
        if self._streams >= self._limits.max_streams:
            raise Busy(f"the limit of {self._limits.max_streams} open streams is reached")
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1


class _Copy:
    """A snapshot in a temporary file, so that the buffer is not locked while readers take it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._path = Path(self.directory.name, "snapshot")
        self.size = self.readers = 0
        self.last_used = time.monotonic()

    def write(self, replay: GameReplay) -> None:
        replay.save(self._path)
        self.size, self.last_used = self._path.stat().st_size, time.monotonic()

    def chunk(self, start: int) -> Any:
        self.last_used = time.monotonic()
        try:
            with self._path.open("rb") as file:
                file.seek(start)
                return messages.Chunk(content=file.read(_CHUNK_BYTES))
        except FileNotFoundError:
            raise Busy("the reader stalled, and its snapshot made way for another") from None


class _Copies:
    """The temporary snapshots that clients are downloading, at most `_MAX_COPIES` at a time.

    Further clients wait until a download has finished or stalled, and then share a new snapshot.
    """

    def __init__(self, replay: GameReplay) -> None:
        self._replay = replay
        self._held: set[_Copy] = set()
        self._begun = 0
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def fresh(self) -> AsyncIterator[_Copy]:
        """A copy that was begun after this call, so it has every game that was saved before."""
        begun = self._begun
        async with self._turn:
            copy = next((held for held in self._held if held.number > begun), None)
            copy = copy or await self._write()
            copy.readers += 1
        try:
            yield copy
        finally:
            copy.readers -= 1
            if not copy.readers:
                self._remove(copy)

    async def _write(self) -> _Copy:
        while len(self._held) >= _MAX_COPIES:
            idlest = min(self._held, key=lambda held: held.last_used)
            if time.monotonic() - idlest.last_used >= _STALLED_SECONDS:
                self._remove(idlest)
            else:
                await asyncio.sleep(0.05)
        self._begun += 1
        copy = _Copy(self._begun)
        writing = asyncio.get_running_loop().run_in_executor(None, copy.write, self._replay)
        try:
            await asyncio.shield(writing)
        except BaseException:
            await asyncio.wait([writing])  # A cancelled call does not stop its thread.
            self._remove(copy)
            raise
        self._held.add(copy)
        return copy

    def _remove(self, copy: _Copy) -> None:
        self._held.discard(copy)
        copy.directory.cleanup()


async def _send(make: Callable[[], Any], context: Any) -> None:
    """Stream messages until `make` gives None, each made once the last has been taken."""
    while (message := await asyncio.to_thread(make)) is not None:
        await context.write(message)
