"""From a snapshot's class name to the class."""

import importlib
from typing import Any

from .core import Buffer, from_dump, snapshots


def load(path: snapshots.Path, *, allow_pickle: bool = False, **options: Any) -> Any:
    """The buffer that `buffer.save(path)` wrote.

    It builds only this package's classes, and runs no code from the file unless `allow_pickle`
    is true. `options`, such as `capacity` or `storage_dir`, replace the saved ones. A file that
    is truncated, damaged, foreign or from a newer release gets a `ValueError` that says which.
    """
    package = importlib.import_module(__name__.rpartition(".")[0])
    with snapshots.opened(path, allow_pickle) as dump:
        kind = getattr(package, dump["class"]) if dump["class"] in package.__all__ else None
        if not (isinstance(kind, type) and issubclass(kind, Buffer)):
            raise ValueError(f"{dump['class']!r} is not one of this package's buffers")
        if dump["class"] == "ShardedReplay":
            from .shards.replay import sharded_from_dump  # Only this needs Ray.

            return sharded_from_dump(dump, options)
        return from_dump(kind, dump, options)
