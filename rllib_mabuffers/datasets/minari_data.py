"""Minari data sets, in any layout that the `minari` package reads."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..core import Data, nests
from .dataset import LAST, Block, Dataset, library

_METADATA = "metadata.json"


def data_directory(path: Path) -> Path | None:
    """Where the data are, if `path` is a data set's directory, its `data`, or the file in that."""
    places = [path.parent] if path.name == "main_data.hdf5" else [path / "data", path]
    return next((place for place in places if (place / _METADATA).is_file()), None)


def read(directory: Path, allow_pickle: bool) -> Dataset:
    minari = library("minari", "a Minari data set")
    metadata = json.loads((directory / _METADATA).read_bytes())
    if not (allow_pickle or metadata.keys() >= {"observation_space", "action_space"}):
        raise ValueError(
            "it does not state its spaces, so Minari would run the code of its env. Pass "
            "allow_pickle=True if you trust it"
        )
    try:
        dataset = minari.MinariDataset(directory)
    except AssertionError as error:
        raise ValueError(f"its {_METADATA} is not Minari's") from error

    def blocks() -> Iterator[Block]:
        for episode in dataset.iterate_episodes():
            yield [_rows(episode)]

    return Dataset(blocks)


def _rows(episode: Any) -> Data:
    steps, seen = len(episode.rewards), nests.as_values(episode.observations)
    table = {
        LAST: np.arange(steps) == steps - 1,
        "obs": seen,
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminateds": episode.terminations,
        "truncateds": episode.truncations,
    }
    if len(next(nests.leaves(seen))) == steps + 1:  # Some episodes lack their last observation.
        table |= {
            "obs": nests.select(seen, slice(-1)),
            "new_obs": nests.select(seen, slice(1, None)),
        }
    return table
