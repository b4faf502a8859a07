"""Minari data sets, in any layout that the `minari` package reads."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..core import Data, nests
from . import extension_types, hdf5
from .dataset import LAST, Block, Dataset, library

_METADATA, _HDF5_FILE = "metadata.json", "main_data.hdf5"


def data_directory(path: Path) -> Path | None:
    """Where the data are, if `path` is a data set's directory, its `data`, or the file in that."""
    places = [path.parent] if path.name == _HDF5_FILE else [path / "data", path]
    return next((place for place in places if (place / _METADATA).is_file()), None)


def read(directory: Path, files: list[Path], allow_pickle: bool) -> Dataset:
    """The data set in `directory`. `files` are all those that Minari can reach from there."""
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

    def blocks() -> Iterator[Block]:
        for episode in _episodes(storage):
            yield [_rows(episode)]

    return Dataset(blocks)


def _episodes(storage: Any) -> Iterator[dict[str, Any]]:
    """The episodes of a Minari storage, whose images are decoded here and only as JPEG.

    Minari would let Pillow guess each image's format, and Pillow runs PostScript in Ghostscript.
    """
    numbers = range(storage.total_episodes)
    if not getattr(storage, "jpeg_encoding", True):  # Minari 0.5.3 always encodes.
        yield from storage.get_episodes(numbers)
        return
    spaces = {"observations": storage.observation_space, "actions": storage.action_space}
    encoded = type(storage)(storage.data_path, *map(_without_images, spaces.values()))
    for episode in encoded.get_episodes(numbers):
        yield episode | {name: _decoded(space, episode[name]) for name, space in spaces.items()}


def _without_images(space: Any) -> Any:
    """`space` with a bare space for each image, whose values Minari gives as they are stored."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _without_images(own)) for key, own in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_without_images, space))
    return spaces.Space() if _is_image(space) else space


def _decoded(space: Any, values: Any) -> Any:
    if isinstance(values, dict):
        return {key: _decoded(space[key], own) for key, own in values.items()}
    if isinstance(values, tuple):
        return tuple(map(_decoded, space, values))
    if not _is_image(space):
        return values
    images = library("PIL.Image", "a Minari data set")
    try:
        return np.stack([images.open(io.BytesIO(own), formats=["JPEG"]) for own in values])
    except images.UnidentifiedImageError:
        raise ValueError(
            "it has an image that is no JPEG, and other formats can run code. Write the data set "
            "again with Minari"
        ) from None


def _is_image(space: Any) -> bool:
    return bool(library("minari.dataset.minari_storage", "a Minari data set").is_image_space(space))


def _rows(episode: dict[str, Any]) -> Data:
    steps, seen = len(episode["rewards"]), nests.as_values(episode["observations"])
    table = {
        LAST: np.arange(steps) == steps - 1,
        "obs": seen,
        "actions": episode["actions"],
        "rewards": episode["rewards"],
        "terminateds": episode["terminations"],
        "truncateds": episode["truncations"],
    }
    if len(next(nests.leaves(seen))) == steps + 1:  # Some episodes lack their last observation.
        table |= {
            "obs": nests.select(seen, slice(-1)),
            "new_obs": nests.select(seen, slice(1, None)),
        }
    return table
