"""The progress bar of importing and exporting."""

from typing import Any

from tqdm import tqdm

DELAY = 1.0
"""The seconds before a bar appears."""


def progress(verb: str, total: int | None, items: Any = None, unit: str = " rows") -> Any:
    """A bar that appears only on a terminal."""
    return tqdm(items, verb, total, unit=unit, unit_scale=True, delay=DELAY, disable=None)
