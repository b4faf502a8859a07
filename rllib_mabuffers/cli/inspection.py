"""What is in a snapshot, read without building the buffer, importing Ray or unpickling."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core import Array, Dump, dumps, snapshots
from .diagnosis import Diagnosis

_QUANTILES = {"min": 0.0, "p05": 0.05, "median": 0.5, "p95": 0.95, "max": 1.0}


@dataclass
class Contents:
    """A summary that JSON can hold, and the raw values behind each policy's spreads."""

    summary: dict[str, Any]
    values: dict[str, dict[str, Array]]


def inspect(path: snapshots.Path) -> Contents:
    """Summarise a snapshot, and verify all its checksums."""
    policies: dict[str, Any] = {}
    values = {}
    with snapshots.opened(path, allow_pickle=None) as dump:
        buffers = [shard["buffer"] for shard in dump.get("shards", ())] or [dump]
        tables = []
        for buffer in buffers:
            tables += (own := _tables(buffer))
            found = [(str(g.key), g, buffer) for table in own for g in table.groups_held]
            if demonstrations := buffer.get("demonstrations"):
                (table,) = _tables(demonstrations)
                found += [
                    (f"{g.key}, demonstrations", g, demonstrations) for g in table.groups_held
                ]
            for key, group, holder in found:
                name, copies = key, 1
                while name in policies:  # Each shard has its own.
                    copies += 1
                    name = f"{key} ({copies})"
                diagnosis = Diagnosis(group, _ends(holder).get(group.key), holder)
                values[name] = group.values | diagnosis.values
                spreads = {spread: _spread(own) for spread, own in values[name].items()}
                policies[name] = group.figures | spreads | diagnosis.figures()
        for stream in _streams(dump):
            for _ in stream.chunks():
                pass
    capacity = sum(table.capacity for table in tables)
    summary = {key: dump[key] for key in ("class", "format_version", "options")} | {
        "capacity": capacity,
        "fill": sum(table.steps for table in tables) / max(1, capacity),
        "policies": policies,
        "frame_bytes": sum(
            own.nbytes for buffer in buffers for own in _streams(buffer.get("frames"))
        ),
    }
    return Contents(summary, values)


def _streams(node: Any) -> Iterator[dumps.Stream]:
    if isinstance(node, dumps.Stream):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _streams(child)


def _tables(buffer: Dump) -> list[Any]:
    """The summaries of one buffer's tables, wherever its front keeps them."""
    holders = buffer["policies"] if "policies" in buffer else [buffer.get("episodes", buffer)]
    other_rows = {
        policy["key"]: [own["rows"] for own in policy["unfinished"]["episodes"] if own["rows"]]
        for policy in buffer.get("policies", ())
    }
    other_rows |= {key: [ends] for key, ends in _ends(buffer).items()}
    return snapshots.summarize(
        [holder["table"] for holder in holders], other_rows, buffer.get("frames", ()), "rewards"
    )


def _ends(buffer: Dump) -> dict[Any, Dump]:
    """Each module's observations after its runs, in a buffer that has runs."""
    modules = buffer.get("episodes", {}).get("modules", ())
    return {module["key"]: module["runs"]["ends"] for module in modules}


def _spread(values: Array) -> dict[str, Any]:
    finite = values[np.isfinite(values)]
    figures: dict[str, Any] = {"count": len(values), "not_finite": len(values) - len(finite)}
    if len(finite):
        with np.errstate(all="ignore"):
            found = [*np.quantile(finite, list(_QUANTILES.values())), finite.mean(), finite.std()]
        for name, value in zip([*_QUANTILES, "mean", "std"], found, strict=True):
            figures[name] = float(value) if math.isfinite(value) else None
    return figures
