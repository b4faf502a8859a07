"""Minari data sets, in any layout that the `minari` package reads."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from ...core import Array, Data, nests
from .. import extension_types
from ..dataset import Batch, Source, Wanted, library
from ..naming import LAST, Naming
from . import arrays, hdf5

_METADATA, _HDF5_FILE = "metadata.json", "main_data.hdf5"


def read(
    directory: Path, files: list[Path], numbers: Any, naming: Naming, allow_pickle: bool
) -> Source:
    """The episodes with these `numbers`, or with None all, of the data set in `directory`.

    `files` are all those that can be reached from there.
    """
    minari = library("minari", "a Minari data set")
    metadata = json.loads((directory / _METADATA).read_bytes())
    if not (allow_pickle or metadata.keys() >= {"observation_space", "action_space"}):
        raise ValueError(
            "it does not state its spaces, so Minari would run the code of its env. Pass "
            "allow_pickle=True if you trust it"
        )
    try:
        storage = minari.MinariDataset(directory).storage  # It opens only the metadata.
    except AssertionError as error:
        raise ValueError(f"its {_METADATA} is not Minari's") from error
    if storage.FORMAT == "hdf5":
        hdf5.check(directory / _HDF5_FILE, allow_pickle)
    elif not allow_pickle:
        for path in files:
            extension_types.check(path)
    numbers = range(storage.total_episodes) if numbers is None else numbers
    has_jpegs = getattr(storage, "jpeg_encoding", True)  # Minari 0.5.3 always encodes.

    def batches(wanted: Wanted) -> Iterator[Batch]:
        stored = (_in_hdf5 if storage.FORMAT == "hdf5" else _in_arrow)(storage, numbers)
        for number, episode in enumerate(stored):
            steps = episode["rewards"].shape[0]
            columns = {name: episode[name] for name in ("rewards", "terminations", "truncations")}
            columns |= {
                "observations": _in_space(
                    storage.observation_space, episode["observations"], has_jpegs
                ),
                "actions": _in_space(storage.action_space, episode["actions"], has_jpegs),
                LAST: np.arange(steps) == steps - 1,
            }
            yield from arrays.batches(columns, naming, wanted, episode=number)

    return Source(batches)


def _in_hdf5(storage: Any, numbers: Any) -> Iterator[Any]:
    with library("h5py", "a Minari data set").File(storage.data_path / _HDF5_FILE, "r") as file:
        yield from (file[f"episode_{number}"] for number in numbers)


def _in_arrow(storage: Any, numbers: Any) -> Iterator[Data]:
    """Minari's own reader takes each record batch for an episode, though a long one has several.

    An episode has a row for each observation, so the other columns may end with padding.
    """
    from pyarrow import dataset

    from .parquet import columns_of

    names = ["observations", "actions", "rewards", "terminations", "truncations"]
    for number, about in zip(numbers, storage.get_episode_metadata(numbers), strict=True):
        parts = sorted(map(str, (storage.data_path / str(number)).glob(f"[!._]*.{storage.FORMAT}")))
        episode = columns_of(dataset.dataset(parts, format=storage.FORMAT).to_table(names))
        seen, steps = episode.pop("observations"), about["total_steps"]
        if len(episode["rewards"]) - steps not in (0, 1):
            raise ValueError(f"episode {number} has {len(episode['rewards'])} rows, not {steps}")
        yield nests.select(episode, slice(steps)) | {"observations": seen}


def _in_space(space: Any, stored: Any, has_jpegs: bool) -> Any:
    """A space's values from the arrays or HDF5 nodes that Minari has stored."""
    if isinstance(space, spaces.Dict):
        return {key: _in_space(own, stored[key], has_jpegs) for key, own in space.items()}
    if isinstance(space, spaces.Tuple):
        key = "{}" if "0" in stored else "_index_{}"
        return tuple(
            _in_space(own, stored[key.format(n)], has_jpegs) for n, own in enumerate(space)
        )
    if has_jpegs and library("minari.dataset.minari_storage", "Minari").is_image_space(space):
        return _Images(stored, space.shape)
    if isinstance(stored, np.ndarray):
        return stored.reshape(len(stored), *(space.shape or ()))
    return stored.asstr()[()] if isinstance(space, spaces.Text) else stored


class _Images:
    """Decodes only JPEG. Minari lets Pillow guess the format, and Pillow runs PostScript."""

    dtype = np.dtype(np.uint8)

    def __init__(self, encoded: Any, shape: tuple[int, ...]) -> None:
        self._encoded, self.shape = encoded, (len(encoded), *shape)

    def __getitem__(self, rows: slice) -> Array:
        pillow = library("PIL.Image", "a Minari data set")
        try:
            images = [pillow.open(io.BytesIO(own), formats=["JPEG"]) for own in self._encoded[rows]]
        except pillow.UnidentifiedImageError:
            raise ValueError(
                "it has an image that is no JPEG, and other formats can run code. Write the data "
                "set again with Minari"
            ) from None
        return np.stack(images)
