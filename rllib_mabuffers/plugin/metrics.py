"""RLlib's metrics loggers never drop a key, so they grow with every agent and module."""

from collections.abc import Container
from typing import Any


def keep_only(stats: dict[str, Any], names: Container[str]) -> None:
    """In a logger's replay `stats`, drop the figures of agents and modules not among `names`."""
    for key, by_name in list(stats.items()):
        if isinstance(by_name, dict):
            stats[key] = {name: figure for name, figure in by_name.items() if name in names}
            if not stats[key]:  # RLlib takes an empty dict for a figure.
                del stats[key]
