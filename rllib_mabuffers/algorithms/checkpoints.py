"""The replay buffer as a file of a checkpoint.

It is not one of RLlib's checkpointable components, because RLlib would copy all of it into memory
before it writes. A subclass with a `get_state` or `set_state` of its own is kept as its pickled
state and not as a snapshot, so that those methods are called.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyarrow import fs
from ray import cloudpickle

from ..core import Buffer, backend_of, snapshots, subclasses

_PICKLED_STATE = "replay_buffer.pkl"


def locate(checkpoint: Any, filesystem: Any, name: str) -> tuple[Any, str]:
    """The file system and the path of the part of a checkpoint that is called `name`."""
    directory = os.fspath(checkpoint)
    if not filesystem:
        filesystem, directory = fs.FileSystem.from_uri(directory)
    return filesystem, Path(directory, name).as_posix()


class ReplayFile:
    """The place of the buffer in one checkpoint."""

    def __init__(self, checkpoint: Any, filesystem: Any) -> None:
        self._files, self._snapshot = locate(checkpoint, filesystem, snapshots.IN_CHECKPOINT)
        _, self._pickled = locate(checkpoint, filesystem, _PICKLED_STATE)

    def exists(self) -> bool:
        return bool(self._existing())

    def write(self, buffer: Buffer[Any]) -> None:
        if subclasses.overrides(type(buffer), "get_state", "set_state"):
            state, written = buffer.get_state(), self._pickled
            with self._files.open_output_stream(written) as file:
                cloudpickle.dump(state, file)
        else:
            with self._local_snapshot() as local:
                # Checkpoints are pickles already, and must not fail hours into a run.
                buffer.save(local, allow_pickle=True)
                if local != (written := self._snapshot):
                    fs.copy_files(local, written, destination_filesystem=self._files)
        self.delete(but_for=written)

    def read_into(self, buffer: Buffer[Any]) -> None:
        if self._snapshot not in self._existing():
            with self._files.open_input_file(self._pickled) as file:
                buffer.set_state(cloudpickle.load(file))
            return
        with self._local_snapshot() as local:
            if local != self._snapshot:
                fs.copy_files(self._snapshot, local, source_filesystem=self._files)
            backend_of(buffer).load(local, allow_pickle=True)

    def delete(self, but_for: str | None = None) -> None:
        """Remove what an earlier checkpoint has left in this place."""
        for path in self._existing() - {but_for}:
            self._files.delete_file(path)

    def _existing(self) -> set[str]:
        paths = self._snapshot, self._pickled
        return {path for path in paths if self._files.get_file_info(path).is_file}

    @contextlib.contextmanager
    def _local_snapshot(self) -> Iterator[str]:
        """The snapshot's path, or a scratch path that stands in for a remote one."""
        if isinstance(self._files, fs.LocalFileSystem):
            yield self._snapshot
        else:
            with tempfile.TemporaryDirectory() as directory:
                yield os.path.join(directory, snapshots.IN_CHECKPOINT)
