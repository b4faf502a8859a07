"""The progress bar of importing and exporting."""

from typing import Any

from tqdm import tqdm


def progress(verb: str, rows: int | None) -> Any:
    """A bar that appears after a second, and only on a terminal."""
    return tqdm(desc=verb, total=rows, unit=" rows", unit_scale=True, delay=1, disable=None)
