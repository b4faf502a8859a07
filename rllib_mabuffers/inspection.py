"""What is in a snapshot, read without building the buffer, importing Ray or unpickling."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .core import snapshot
from .core.data import PRIVATE, Array
from .core.spans import stored_starts
from .core.stream import Dump, Stream

_QUANTILES = {"min": 0.0, "p05": 0.05, "median": 0.5, "p95": 0.95, "max": 1.0}


@dataclass
class Contents:
    """A summary that JSON can hold, and each policy's values behind its spreads."""

    summary: dict[str, Any]
    values: dict[str, dict[str, Array]]


def inspect(path: snapshot.Path) -> Contents:
    """Summarise a snapshot, and verify all its checksums."""
    policies, values = {}, {}
    with snapshot.opened(path, allow_pickle=None) as dump:
        tables = [node for node in _nodes(dump) if isinstance(node, dict) and "groups" in node]
        for table in tables:
            for group in table["groups"]:
                name, copies = str(group["key"]), 1
                while name in policies:  # Each shard has its own.
                    copies += 1
                    name = f"{group['key']} ({copies})"
                policies[name], values[name] = _describe(table, group)
        for stream in _streams(dump):
            for _ in stream.chunks():
                pass
        summary = {key: dump[key] for key in ("class", "format_version", "options")}
    pools = [node["frames"] for node in _nodes(dump) if isinstance(node, dict) and "frames" in node]
    frames = sum(stream.nbytes for stream in _streams(pools))
    return Contents(summary | {"policies": policies, "frame_bytes": frames}, values)


def _nodes(node: Any) -> Iterator[Any]:
    yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _nodes(child)


def _streams(node: Any) -> Iterator[Stream]:
    return (child for child in _nodes(node) if isinstance(child, Stream))


def _describe(table: Dump, group: Dump) -> tuple[dict[str, Any], dict[str, Array]]:
    head, tail = table["selector"]["head"], table["selector"]["tail"]
    steps, rows = (stored_starts(spans, head, tail) for spans in (table["clock"], group["spans"]))
    columns = group["rows"]["columns"]
    values = {}
    for selector in (group["selector"], table["selector"]):
        if "priorities" in selector:
            values["priorities"] = selector["priorities"].read()
    rewards = columns.get("rewards", {}).get("values")
    if rewards is not None and rewards.dtype.kind in "biuf":
        values["rewards"] = rewards.read().astype(np.float64).ravel()
    values["ages"] = (steps[-1] - steps[1:]).repeat(np.diff(rows))
    figures = {
        "rows": int(rows[-1] - rows[0]),
        "items": tail - head,
        "capacity": table["capacity"],
        "fill": float(steps[-1] - steps[0]) / table["capacity"],
        "bytes": sum(stream.nbytes for stream in _streams(group)),
        "columns": {
            path: description
            for name, column in columns.items()
            if not name.startswith(PRIVATE)
            for path, description in _columns(name, column)
        },
    }
    return figures | {name: _spread(array) for name, array in values.items()}, values


def _columns(path: str, column: Dump) -> Iterator[tuple[str, dict[str, Any]]]:
    if "members" in column:
        for key, member in column["members"]:
            yield from _columns(f"{path}.{key}", member)
        return
    if column["kind"] == "array":
        dtype, shape = str(column["values"].dtype), list(column["values"].shape[1:])
    else:
        dtype, shape = str(np.dtype(column.get("dtype", object))), column["shape"]
    size = sum(stream.nbytes for stream in _streams(column))
    yield path, {"dtype": dtype, "shape": shape, "bytes": size}


def _spread(values: Array) -> dict[str, Any]:
    finite = values[np.isfinite(values)]
    figures: dict[str, Any] = {"count": len(values), "not_finite": len(values) - len(finite)}
    if len(finite):
        with np.errstate(all="ignore"):
            found = [*np.quantile(finite, list(_QUANTILES.values())), finite.mean(), finite.std()]
        for name, value in zip([*_QUANTILES, "mean", "std"], found, strict=True):
            figures[name] = float(value) if math.isfinite(value) else None
    return figures
