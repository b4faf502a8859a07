"""From a snapshot's class name to the class."""

import importlib
import warnings
from collections.abc import Mapping
from typing import Any

from .core import Backend, Buffer, snapshots

PATH_OPTIONS = ("demonstrations", "log_dir", "storage_dir")
"""Every option of a buffer that can name a path. Only the caller may set them, never a file."""


def load(path: snapshots.Path, *, allow_pickle: bool = False, **options: Any) -> Any:
    """The buffer that `buffer.save(path)` wrote.

    It builds only this package's classes, and runs no code from the file unless `allow_pickle`
    is true. `options`, such as `capacity`, replace the saved ones. It touches no other file, so a
    saved `storage_dir` or `log_dir` must be given again. A file that is truncated, damaged, foreign
    or from a newer release gets a `ValueError` that says which.
    """
    package = importlib.import_module(__name__.rpartition(".")[0])
    with snapshots.opened(path, allow_pickle) as dump:
        kind = getattr(package, dump["class"]) if dump["class"] in package.__all__ else None
        if not (isinstance(kind, type) and issubclass(kind, Buffer)):
            raise ValueError(f"{dump['class']!r} is not one of this package's buffers")
        dump["options"] = _without_paths(dump["options"], options)
        if dump["class"] == "ShardedReplay":
            from .shards.replay import sharded_from_dump  # Only this needs Ray.

            saved = dump["options"]
            saved["replay_buffer_config"] = _without_paths(saved["replay_buffer_config"], options)
            return sharded_from_dump(dump, options)
        return Backend.rebuilt(kind, dump, options)


def _without_paths(saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`saved` options less those that name a path. It warns of each that is not `given` anew."""
    for name in PATH_OPTIONS:
        if saved.get(name) is not None and name not in given:
            warnings.warn(
                f"load ignores the saved {name}, {saved[name]!r}, since a snapshot may not choose "
                f"paths. Pass {name}=... to use one, or {name}=None to do without.",
                stacklevel=3,
            )
    return {name: value for name, value in saved.items() if name not in PATH_OPTIONS}
