"""The progress bar of importing and exporting."""

from typing import Any

from tqdm import tqdm


def progress(verb: str, total: int | None, items: Any = None, unit: str = " rows") -> Any:
    """A bar that appears after a second, and only on a terminal."""
    return tqdm(items, verb, total, unit=unit, unit_scale=True, delay=1, disable=None)
