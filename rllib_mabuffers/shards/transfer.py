"""A shard's side of saving and loading. Contents pass through a temporary file, in chunks."""

import tempfile
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from ..batches.mixin import MultiAgentMixInReplayBuffer
from ..batches.uniform import MultiAgentReplayBuffer
from ..core import snapshot
from ..core.data import Array
from ..core.manifest import PickleRefused
from ..core.selector import PrioritySelector
from .parcel import Parcel


class Departure:
    """A snapshot of a shard, which goes on serving while this is read."""

    def __init__(self, buffer: MultiAgentReplayBuffer, allow_pickle: bool) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        pickled, dump = False, buffer._whole_dump()
        try:
            snapshot.write(self._file, dump, allow_pickle=False)
        except PickleRefused as refusal:  # It comes before anything is written.
            if not allow_pickle:
                raise ValueError(str(refusal)) from None
            pickled = True
            snapshot.write(self._file, dump, allow_pickle=True)
        self.summary = {"items": len(buffer), "pickled": pickled, "size": self._file.tell()}

    def read(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        return self._file.read(count)

    def close(self) -> None:
        self._file.close()


class Arrival:
    """A shard's next contents: one saved shard as it is, or items dealt from several."""

    def __init__(self, new_buffer: Callable[..., MultiAgentReplayBuffer]) -> None:
        self.buffer = new_buffer()
        self._new_buffer = new_buffer
        self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._guests: list[tuple[MultiAgentReplayBuffer, dict[Hashable, Array]]] = []

    def write(self, chunk: Array) -> None:
        self._file.write(chunk.data)

    def unpack(self, pickled: bool, as_guest: bool) -> None:
        """Open the saved shard that was written. A guest is only kept to be dealt out."""
        self._file.flush()
        with snapshot.opened(self._file.name, pickled) as dump:
            if as_guest:
                guest = self._new_buffer(capacity=dump["options"]["capacity"], num_shards=1)
                guest._adopt(dump)
                self._guests.append((guest, {k: guest.priorities(k) for k in guest.replay_buffers}))
                self.buffer._num_added += guest.num_added
            else:
                self.buffer._adopt(dump)
        self._file.seek(0)
        self._file.truncate()

    def deal(self, turn: int, turns: int) -> list[tuple[Hashable, Parcel, float]]:
        """The guests' items of one of `turns` ages, with the largest priority ever set."""
        found = []
        for guest, priorities in self._guests:
            for key, source in guest.replay_buffers.items():
                table, count = source._table, len(source)
                places = np.arange(count * turn // turns, count * (turn + 1) // turns)
                if len(places):
                    ids, values = table.selector.head + places, priorities[key][places]
                    largest = getattr(table.selector, "largest", 1.0)
                    found.append((key, Parcel.read(table, 0, ids, values), largest))
        return found

    def take(self, parcels: Mapping[Hashable, tuple[Parcel, float]]) -> None:
        """Store dealt items."""
        buffer = self.buffer
        for key, (parcel, largest) in parcels.items():
            if key not in buffer.replay_buffers:
                buffer.replay_buffers[key] = buffer._new_policy_buffer(key)
            table = buffer.replay_buffers[key]._table
            table.add(parcel.as_items())
            if isinstance(table.selector, PrioritySelector):
                table.selector.largest = max(table.selector.largest, largest)
        if isinstance(buffer, MultiAgentMixInReplayBuffer):
            nothing_fresh: Any = {}
            buffer.last_added_batches = nothing_fresh

    def close(self) -> None:
        self._file.close()
