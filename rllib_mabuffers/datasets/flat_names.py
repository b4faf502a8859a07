"""Names the arrays of nested columns with dots, as in ``obs.action_mask``."""

from collections.abc import Container, Iterable, Iterator, Mapping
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


def nested(flat: Mapping[Any, Any], kept: Container[Any] = ()) -> Data:
    """Columns with dotted names as dicts. Those `kept` stay, as do any whose parent is a column."""
    table, members = Data(), Data()
    for name, values in flat.items():
        parent, _, member = str(name).partition(".")
        if parent and member and parent not in flat and name not in kept:
            table[parent] = members.setdefault(parent, {})
            members[parent][member] = values
        else:
            table[name] = values
    return table | {parent: nested(own) for parent, own in members.items()}


def find(table: Any, name: str) -> tuple[Any, ...]:
    """The keys that lead to a column or a member, whose name has dots or slashes. () if none do."""
    for key, values in _members(table):
        if name == (start := str(key)):
            return (key,)
        is_below = name.startswith((start + ".", start + "/"))
        if is_below and (rest := find(values, name[len(start) + 1 :])):
            return (key, *rest)
    return ()


def at(table: Any, keys: tuple[Any, ...]) -> Any:
    return at(table[keys[0]], keys[1:]) if keys else table


def without(table: Data, keys: tuple[Any, ...]) -> Data:
    """`table` less what `keys` lead to, and less the dicts that this leaves empty."""
    key, *rest = keys
    if rest and not isinstance(table[key], dict):
        return table
    left = rest and without(table[key], tuple(rest))
    return table | {key: left} if left else {n: own for n, own in table.items() if n != key}


def _members(values: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(values, dict):
        return values.items()
    return enumerate(values) if isinstance(values, tuple) else ()


def _named(name: str, values: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(values, dict | tuple):
        for key, member in _members(values):
            yield from _named(f"{name}.{key}", member)
    else:
        yield name, values
