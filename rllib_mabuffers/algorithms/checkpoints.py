"""Makes `store_buffer_in_checkpoints=True` work on the default API stack."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyarrow import fs
from ray import cloudpickle

from ..compat.algorithms import AlgorithmHooks, wants_component
from ..core import Buffer, backend_of, snapshots, subclasses

_COMPONENT = "replay_buffer"
_PICKLED_STATE = "replay_buffer.pkl"


class ReplayInCheckpoints(AlgorithmHooks):
    """Keeps `local_replay_buffer` in states, and as a snapshot file in checkpoints.

    The buffer is not one of RLlib's checkpointable components, because RLlib would copy all of
    it into memory before it writes. A subclass with a `get_state` or `set_state` of its own is
    kept as its pickled state instead, so that those methods are called.
    """

    _writing_checkpoint = False

    @property
    def _stores_replay(self) -> bool:
        return bool(self.config.store_buffer_in_checkpoints) and isinstance(
            self.local_replay_buffer, Buffer
        )

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state(
            components, not_components=not_components, **kwargs
        )
        wanted = wants_component(self, _COMPONENT, components, not_components)
        if wanted and self._stores_replay and not self._writing_checkpoint:
            state[_COMPONENT] = self.local_replay_buffer.get_state()
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)  # First, since it may remove modules, and their rows with them.
        if _COMPONENT in state and self._stores_replay:
            self.local_replay_buffer.set_state(state[_COMPONENT])

    def save_to_path(
        self, path: Any = None, *, state: Any = None, filesystem: Any = None, **kwargs: Any
    ) -> str:
        given, self._writing_checkpoint = bool(state), True
        try:
            written = str(super().save_to_path(path, state=state, filesystem=filesystem, **kwargs))
        finally:
            self._writing_checkpoint = False
        for name in (snapshots.IN_CHECKPOINT, _PICKLED_STATE):
            files, target = locate(path or written, filesystem, name)
            if name == self._replay_file and not given:
                self._write_replay(files, target)
            elif files.get_file_info(target).is_file:
                files.delete_file(target)  # It is from an earlier checkpoint in this place.
        if self.config.store_buffer_in_checkpoints and not self._stores_replay:
            warnings.warn("Only rllib_mabuffers' buffers are kept in checkpoints.", stacklevel=2)
        return written

    def restore_from_path(self, path: Any, *args: Any, **kwargs: Any) -> None:
        super().restore_from_path(path, *args, **kwargs)
        if not self._stores_replay or kwargs.get("component") is not None:
            return
        files, snapshot = locate(path, kwargs.get("filesystem"), snapshots.IN_CHECKPOINT)
        _, pickled = locate(path, kwargs.get("filesystem"), _PICKLED_STATE)
        if files.get_file_info(snapshot).is_file:
            with _local(files, snapshot) as local:
                if local != snapshot:
                    fs.copy_files(snapshot, local, source_filesystem=files)
                backend_of(self.local_replay_buffer).load(local, allow_pickle=True)
        elif files.get_file_info(pickled).is_file:
            with files.open_input_file(pickled) as file:
                self.local_replay_buffer.set_state(cloudpickle.load(file))
        elif not len(self.local_replay_buffer):
            warnings.warn(f"The checkpoint {path} holds no replay buffer.", stacklevel=2)

    @property
    def _replay_file(self) -> str | None:
        """The name of the file that holds the buffer in a new checkpoint."""
        if not self._stores_replay:
            return None
        has_own_state = subclasses.overrides(
            type(self.local_replay_buffer), "get_state", "set_state"
        )
        return _PICKLED_STATE if has_own_state else snapshots.IN_CHECKPOINT

    def _write_replay(self, filesystem: Any, target: str) -> None:
        if self._replay_file == _PICKLED_STATE:
            state = self.local_replay_buffer.get_state()
            with filesystem.open_output_stream(target) as file:
                cloudpickle.dump(state, file)
            return
        with _local(filesystem, target) as local:
            # Checkpoints are pickles already, and must not fail hours into a run.
            self.local_replay_buffer.save(local, allow_pickle=True)
            if local != target:
                fs.copy_files(local, target, destination_filesystem=filesystem)


def locate(checkpoint: Any, filesystem: Any, name: str) -> tuple[Any, str]:
    """The file system and the path of the part of a checkpoint that is called `name`."""
    directory = os.fspath(checkpoint)
    if not filesystem:
        filesystem, directory = fs.FileSystem.from_uri(directory)
    return filesystem, Path(directory, name).as_posix()


@contextlib.contextmanager
def _local(filesystem: Any, path: str) -> Iterator[str]:
    """`path` itself, or a scratch path that stands in for a remote one."""
    if isinstance(filesystem, fs.LocalFileSystem):
        yield path
    else:
        with tempfile.TemporaryDirectory() as directory:
            yield os.path.join(directory, snapshots.IN_CHECKPOINT)
