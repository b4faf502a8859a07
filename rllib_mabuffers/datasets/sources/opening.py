"""Tells which kind of data set a source is, and which files belong to it.

No library may open a file before it has passed `hdf5.check` or `extension_types.check`. With those
and `_files_in`, a data set runs no code without `allow_pickle`, and reads no file but its own.
Adapters that need pyarrow or gymnasium are imported late, since that takes a while.
"""

import contextlib
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...core import refusals
from .. import extension_types
from ..dataset import Source, is_a
from ..layout import Layout
from ..naming import Naming
from ..spool import Spool
from . import arrays, episodes, hdf5, npz

_KINDS = (
    "a dict of flat arrays, a data frame, an iterable with a dict for each episode, a Minari data "
    "set, or the path of HDF5, .npz or Parquet files or of RLlib's recordings"
)
_TABLES = ("pandas", "DataFrame"), ("minari", "MinariDataset"), ("pyarrow", "Table")
_JSON, _CSV = (".json", ".jsonl"), (".csv", ".tsv")


@contextlib.contextmanager
def opened(
    given: Any, naming: Naming, allow_pickle: bool, directory: str | None
) -> Iterator[Source]:
    """The source. Within the block, an error in reading it becomes one that names it.

    Temporary files go into `directory`.
    """
    with Spool(directory) as spool:
        source, label = None, "the data set"
        if isinstance(given, str | os.PathLike):
            given = Path(given).expanduser()
            given.stat()
            label = repr(str(given))
        elif not (isinstance(given, Mapping) or any(is_a(given, *kind) for kind in _TABLES)):
            if not isinstance(given, Iterable):
                raise ValueError(f"a data set is {_KINDS}; got {type(given).__name__}")
            source = episodes.read(given, naming, allow_pickle, spool)
        with refusals.reading(label):
            try:
                yield source or _open(given, naming, allow_pickle)
            except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                if getattr(error, "errno", None):
                    raise
                raise ValueError(f"it is damaged ({error})") from error


def _open(given: Any, naming: Naming, allow_pickle: bool) -> Source:
    if isinstance(given, Mapping):
        has_extras = is_a(given, "numpy", "NpzFile") or is_a(given, "h5py", "Group")
        return Source(lambda wanted: arrays.batches(given, naming, wanted, has_extras=has_extras))
    if isinstance(given, Path):
        # pyarrow would take the start of a relative path for a home directory or a URL.
        return _open_path(given.absolute(), naming, allow_pickle)
    if is_a(given, "minari", "MinariDataset"):
        from . import minari_data

        data = Path(given.storage.data_path).absolute()
        numbers = given.episode_indices.tolist()
        return minari_data.read(data, _files_in(data, data), numbers, naming, allow_pickle)
    from . import frames, parquet

    if is_a(given, "pyarrow", "Table"):
        return parquet.read_table(given, allow_pickle)
    layout = Layout.from_attrs(given.attrs, allow_pickle)
    return Source(
        lambda wanted: frames.batches(given, naming, wanted, allow_pickle),
        "recorded" if layout and layout.has_rllib_actions else "env",
    )


def _open_path(path: Path, naming: Naming, allow_pickle: bool) -> Source:
    if data := _minari_directory(path):
        from . import minari_data

        root = data if data == path.parent else path  # A file stands for its directory.
        return minari_data.read(data, _files_in(root, path), None, naming, allow_pickle)
    files = _data_files(path) if path.is_dir() else [path]
    if files and files[0].suffix.lower() in _CSV:
        raise ValueError("CSV has no types. Give the data frame that pandas.read_csv makes of it")
    if files:
        with files[0].open("rb") as file:
            signature = file.read(4)
        if not signature and len(files) == 1:
            raise ValueError("it is empty")
        if signature == b"PK\x03\x04" and files == [path]:
            return npz.read(path, naming, allow_pickle)
        if signature == b"PAR1":
            from . import parquet, recordings

            for own in () if allow_pickle else files:
                extension_types.check(own)
            if recordings.is_recording(files):
                return recordings.read_parquet(files, naming, allow_pickle)
            return parquet.read(files, path, allow_pickle)
        if files[0].suffix.lower() in _JSON:
            from . import recordings

            return recordings.read_json(files, naming, allow_pickle)
        if files == [path] and hdf5.is_hdf5(path):
            return hdf5.read(path, naming, allow_pickle)
    raise ValueError(f"its layout is unknown. A data set is {_KINDS}")


def _minari_directory(path: Path) -> Path | None:
    """Where the data are, if `path` is a data set's directory, its `data`, or the file in that."""
    places = [path.parent] if path.name == "main_data.hdf5" else [path / "data", path]
    return next((place for place in places if (place / "metadata.json").is_file()), None)


def _data_files(directory: Path) -> list[Path]:
    """Its Parquet files, or else its JSON ones, with ``part-2`` before ``part-10``.

    Names that start with a dot or an underscore are what tools leave behind.
    """
    files = [
        path
        for path in _files_in(directory, directory)
        if not any(part[0] in "._" for part in path.relative_to(directory).parts)
    ]
    files.sort(key=lambda path: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), str(path)))
    by_kind = ([f for f in files if f.suffix.lower() in kind] for kind in ((".parquet",), _JSON))
    return next(filter(None, by_kind), [])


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
