"""Makes `store_buffer_in_checkpoints=True` work on the default API stack."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyarrow import fs
from ray.rllib.algorithms.algorithm import Algorithm

from ..core.snapshot.snapshots import IN_CHECKPOINT

_COMPONENT = "replay_buffer"


class ReplayInCheckpoints(Algorithm):
    """Keeps `local_replay_buffer` in states, and as a snapshot file in checkpoints.

    The buffer is not one of RLlib's checkpointable components, because RLlib would copy all of
    it into memory before it writes.
    """

    _writing_checkpoint = False

    @property
    def _stores_replay(self) -> bool:
        return bool(self.config.store_buffer_in_checkpoints) and hasattr(
            self.local_replay_buffer, "_load"
        )

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state(
            components, not_components=not_components, **kwargs
        )
        wanted = self._check_component(_COMPONENT, components, not_components)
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
        filesystem, target = locate(path or written, filesystem)
        if filesystem.get_file_info(target).is_file and (given or not self._stores_replay):
            filesystem.delete_file(target)  # It is from an earlier checkpoint in this place.
        if self.config.store_buffer_in_checkpoints and not self._stores_replay:
            warnings.warn("Only rllib_mabuffers' buffers are kept in checkpoints.", stacklevel=2)
        if self._stores_replay and not given:
            with _local(filesystem, target) as local:
                # Checkpoints are pickles already, and must not fail hours into a run.
                self.local_replay_buffer.save(local, allow_pickle=True)
                if local != target:
                    fs.copy_files(local, target, destination_filesystem=filesystem)
        return written

    def restore_from_path(self, path: Any, *args: Any, **kwargs: Any) -> None:
        super().restore_from_path(path, *args, **kwargs)
        if not self._stores_replay or kwargs.get("component") is not None:
            return
        filesystem, source = locate(path, kwargs.get("filesystem"))
        if filesystem.get_file_info(source).is_file:
            with _local(filesystem, source) as local:
                if local != source:
                    fs.copy_files(source, local, source_filesystem=filesystem)
                self.local_replay_buffer._load(local, allow_pickle=True)
        elif not len(self.local_replay_buffer):
            warnings.warn(f"The checkpoint {path} holds no replay buffer.", stacklevel=2)


def locate(checkpoint: Any, filesystem: Any, name: str = IN_CHECKPOINT) -> tuple[Any, str]:
    """The file system and the path of a checkpoint's snapshot, or of another of its parts."""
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
            yield os.path.join(directory, IN_CHECKPOINT)
