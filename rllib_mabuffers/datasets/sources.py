"""Tells which kind of data set a source is, and which files belong to it.

No library may open a file before it has passed `hdf5.check` or `extension_types.check`. With those
and `_files_in`, a data set runs no code without `allow_pickle`, and reads no file but its own.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..core import nests, refusals
from . import extension_types, hdf5, minari_data
from .dataset import Dataset, checked
from .flat_names import nested

_KINDS = (
    "a dict of flat arrays, a data frame, or the path of a Minari data set, a D4RL-style HDF5 "
    "file, a Parquet file or RLlib's recorded episodes"
)
_HDF5_SIGNATURE, _PARQUET_SIGNATURE = b"\x89HDF", b"PAR1"


@contextlib.contextmanager
def opened(source: Any, allow_pickle: bool) -> Iterator[Dataset]:
    """The data set. Within the block, an error in reading it becomes one that names it."""
    if hasattr(source, "to_parquet"):
        source = nested(
            {name: source[name].to_numpy() for name in source if source[name].notna().any()}
        )
    if isinstance(source, Mapping):
        with refusals.reading("the data set"):
            table = checked(source)
            yield Dataset(lambda: iter([[table]]), len(next(nests.leaves(table))))
        return
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"a data set is {_KINDS}; got {type(source).__name__}")
    path = Path(source).expanduser()
    path.stat()
    with refusals.reading(repr(str(path))):
        try:
            # pyarrow would take the start of a relative path for a home directory or a URL.
            yield _open_path(path.absolute(), allow_pickle)
        except OSError as error:
            if error.errno:
                raise
            raise ValueError(f"it is damaged ({error})") from error  # As h5py and pyarrow say it.


def _open_path(path: Path, allow_pickle: bool) -> Dataset:
    if data := minari_data.data_directory(path):
        root = data if data == path.parent else path  # A file stands for its directory.
        return minari_data.read(data, _files_in(root, path), allow_pickle)
    files = [path]
    if path.is_dir():
        files = [own for own in _files_in(path, path) if own.name.endswith(".parquet")]
    if files:
        with files[0].open("rb") as file:
            signature = file.read(4)
        if signature == _HDF5_SIGNATURE:
            return hdf5.read(path, allow_pickle)
        if signature == _PARQUET_SIGNATURE:
            from . import parquet, recordings  # They import pyarrow, which takes a while.

            for own in () if allow_pickle else files:
                extension_types.check(own)
            if recordings.is_recording(files):
                return recordings.read(files, allow_pickle)
            return parquet.read(files, allow_pickle)
    raise ValueError(f"its layout is unknown. A data set is {_KINDS}")


def _files_in(directory: Path, typed: Path) -> list[Path]:
    """All files below `directory`. A link that leads out is refused, unless the user `typed` it."""

    def unlisted(error: OSError) -> None:
        if os.access(error.filename, os.X_OK):  # Its files could still be opened by name.
            raise error

    files = []
    for parent, folders, names in os.walk(directory, onerror=unlisted):
        for name in folders + names:
            if (entry := Path(parent, name)) != typed:
                refusals.check_link(entry, directory)
        files += [Path(parent, name) for name in names]
    return sorted(files)
