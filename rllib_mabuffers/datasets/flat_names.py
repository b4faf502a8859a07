"""Names the arrays of nested columns with dots, as in ``obs.action_mask``."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..core import Array, Data, nests


def flattened(table: Data) -> dict[str, Array]:
    pairs = [pair for name, values in table.items() for pair in _named(name, values)]
    if len(flat := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"two columns are both named {max(names, key=names.count)!r}")
    return flat


def names_in(table: Data) -> Data:
    """`table` with each array replaced by its name."""
    names = iter(flattened(table))
    named: Data = nests.map_leaves(lambda _: next(names), table)
    return named


def nested(flat: Mapping[str, Any]) -> Data:
    """Columns with dotted names as dicts."""
    table: Data = {}
    for name, values in flat.items():
        *parents, last = name.split(".")
        node = table
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = values
    return table


def _named(name: str, values: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(values, dict | tuple):
        for key, member in values.items() if isinstance(values, dict) else enumerate(values):
            yield from _named(f"{name}.{key}", member)
    else:
        yield name, values
