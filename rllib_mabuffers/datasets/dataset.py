"""What every source gives the reader: batches of rows, under the source's own column names."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from ..core import Data
from .layout import Layout

BLOCK_BYTES = 8 << 20
"""About how much is read or written at a time."""

Wanted = Callable[[str], bool]
"""Says by a column's name whether to read it."""

Actions = Literal["env", "normalized", "recorded", "unknown"]
"""The scale of continuous actions: as the env got them, in [-1, 1], or as RLlib's modules gave
them. "unknown" is for a format in which the first two are both common."""


class Batch(NamedTuple):
    """Consecutive rows of a source."""

    columns: Data
    """Arrays, or nests of them. An array may be masked, and may have an object for each row."""
    rows: int
    row_bytes: int
    """About the memory that a row takes in all its columns, whether they were wanted or not."""
    episode: int | None = None
    """The episode's number, if the source comes episode by episode."""
    following: Data | None = None
    """The values after each row, in those columns that have one more than the episode has steps."""
    agents: Any = None
    """The agents along the arrays' second axis, if the source names them: a list, or lists by
    team."""
    layout: Layout | None = None
    """Given if the rows come from one of our buffers."""
    left_out: tuple[str, ...] = ()
    """The names of a file's other arrays, which may yet mark its episodes."""
    is_seam: bool = False
    """Whether it starts a file that may not go on with the rows before it."""


class Source(NamedTuple):
    batches: Callable[[Wanted], Iterator[Batch]]
    """Reads from the start. Batches may have unwanted columns too, or without them, be joined."""
    actions: Actions = "env"


def everything(_: str) -> bool:
    return True


def rows_per_block(row_bytes: int) -> int:
    return max(1, BLOCK_BYTES // max(1, row_bytes))


def is_a(value: Any, package: str, *classes: str) -> bool:
    """As `isinstance`, without importing the package."""
    kinds = type(value).__mro__
    return any(k.__name__ in classes and k.__module__.split(".")[0] == package for k in kinds)


def library(name: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ValueError(
            f"{needed_for} needs {name}: install the 'data' extra of rllib_mabuffers ({error})"
        ) from None
